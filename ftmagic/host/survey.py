"""The host as the kernel sees it. Nothing here imports torch or starts CUDA."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import psutil

from ftmagic.host.autologging import active_integrations
from ftmagic.host.runtime import detect_runtime, read_signals
from ftmagic.host.secrets import scrubbed
from ftmagic.host.variables import launcher_variables, visible_gpus
from ftmagic.records.facts import Host

_LIBRARIES = (
    "ftmagic", "torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "datasets",
    "ipython",
)  # fmt: skip


def survey_host() -> Host:
    return Host(
        runtime=detect_runtime(read_signals()),
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        cores=os.cpu_count() or 1,
        memory_bytes=host_memory()[0],
        gpus=_gpus(),
        versions={name: _version(name) for name in _LIBRARIES},
        launcher_variables={
            name: scrubbed(value) for name, value in launcher_variables(os.environ).items()
        },
        autologging=active_integrations(),
        hub_endpoint=scrubbed(os.environ.get("HF_ENDPOINT", "")) or None,
    )


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """Total and free bytes. A container's limit counts, which psutil does not see."""
    memory = psutil.virtual_memory()
    try:
        limit = int((cgroup / "memory.max").read_text())
        counters = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no cgroup v2, or a limit of "max"
        return memory.total, memory.available
    return min(memory.total, limit), min(memory.available, limit - int(counters["anon"]))


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _gpus() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    cards = [line.split(", ", 2) for line in listed.splitlines() if line.count(", ") >= 2]
    visible = visible_gpus(os.environ)
    if visible is None:
        return [name for _, _, name in cards]
    return [
        name
        for entry in visible
        for index, uuid, name in cards
        if entry == index or uuid.startswith(entry)
    ]
