"""What `%finetune env`, and the doctor without a trainer, say of the host."""

from ftmagic.messages import code, counted, listing, size
from ftmagic.preflight.planning.precision import best_precision
from ftmagic.records.facts import Facts
from ftmagic.records.host import Host, Runtime


def runtime_words(runtime: Runtime) -> str:
    if runtime.name == "local":
        return "local"
    mode = {True: "job", False: "interactive", None: None}[runtime.job]
    name = " ".join(filter(None, (runtime.name.capitalize(), runtime.version)))
    details = ", ".join(filter(None, (runtime.variant, mode)))
    return f"{name} ({details})" if details else name


def doctor_rows(facts: Facts) -> list[tuple[str, str]]:
    """What its findings do not already say."""
    rows = [row for row in host_rows(facts.host) if row[0] in ("Machine", "Hub", "Versions")]
    if device := facts.device:
        precision, reason = best_precision(device)
        free = f"{size(device.free_bytes)} of {size(device.total_bytes)} free"
        rows[1:1] = [("Device", f"{device.name}, {free}"), ("Precision", f"{precision}: {reason}")]
    return rows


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
