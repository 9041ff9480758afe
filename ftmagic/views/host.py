"""What `%finetune env` says."""

from ftmagic.records.facts import Host
from ftmagic.records.wording import code, counted, listing, size
from ftmagic.views.panel import runtime_words


def host_rows(host: Host) -> list[tuple[str, str]]:
    variables = [f"{name}={value}" for name, value in host.launcher_variables.items()]
    libraries = (f"{name} {version or 'missing'}" for name, version in host.versions.items())
    return [
        ("Runtime", runtime_words(host.runtime)),
        ("Evidence", "; ".join(host.runtime.evidence)),
        ("Machine", f"{host.system}, {counted(host.cores, 'core')}, {size(host.memory_bytes)}"),
        ("NVIDIA GPUs", listing(host.gpus) or "none listed by `nvidia-smi`"),
        ("Launcher", f"{code(variables)}: hidden from runs" if variables else "no variables set"),
        ("Autologging", "on: kept away from runs" if host.autologging else "off"),
        ("Hub", host.hub_endpoint or "huggingface.co"),
        ("Versions", f"Python {host.python}, {', '.join(libraries)}"),
    ]
