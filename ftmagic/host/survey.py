"""The host as the kernel sees it. Nothing here imports torch or starts CUDA."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from ftmagic.host.autologging import active_integrations
from ftmagic.host.distributed_state import process_group_size, real_launcher
from ftmagic.host.runtime import current_shell, detect_runtime, read_signals
from ftmagic.host.secrets import scrubbed
from ftmagic.host.stale import KERNEL_LIBRARIES, installed_version, stale_imports
from ftmagic.host.tensor_memory import pinned_by_history
from ftmagic.host.variables import folklore_variables, launcher_variables, visible_gpus
from ftmagic.records.host import Host

_LIBRARIES = (
    "ftmagic", "torch", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "datasets",
    "ipython",
)  # fmt: skip
# Listed only where they are installed, since each can break the ones above or is seldom needed.
_NEIGHBOURS = ("torchao", "torchvision", "deepspeed", "vllm")
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def survey_host() -> Host:
    versions = {name: installed_version(name) for name in _LIBRARIES}
    versions |= {name: version for name in _NEIGHBOURS if (version := installed_version(name))}
    stale = stale_imports([*versions, *KERNEL_LIBRARIES])
    versions |= {name: installed_version(name) for name in stale}
    gpus, gpu_bytes, driver = _gpus()
    hub = sys.modules.get("huggingface_hub.constants")
    return Host(
        runtime=detect_runtime(read_signals()),
        python=platform.python_version(),
        system=f"{platform.system()} {platform.machine()}",
        cores=os.cpu_count() or 1,
        memory_bytes=host_memory()[0],
        gpus=gpus,
        gpu_bytes=gpu_bytes,
        driver=driver,
        versions=versions,
        stale_imports=stale,
        launcher=real_launcher(),
        launcher_variables={
            name: scrubbed(value) for name, value in launcher_variables(os.environ).items()
        },
        folklore_variables=folklore_variables(os.environ),
        process_group=process_group_size(),
        autologging=active_integrations(),
        hub_endpoint=scrubbed(os.environ.get("HF_ENDPOINT", "")) or None,
        hub_endpoint_in_use=scrubbed(hub.ENDPOINT) if hub else None,
        cuda_bytes=_cuda_bytes(),
        pinned_bytes=sum(pinned_by_history(current_shell()).values()),
    )


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """Total and free bytes. A container's limit counts, which psutil does not see."""
    memory = psutil.virtual_memory()
    for limit_file, stat_file, used in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # the other version of cgroups, or no limit
            limit = int((cgroup / limit_file).read_text())
            counters = dict(line.split() for line in (cgroup / stat_file).read_text().splitlines())
            return min(memory.total, limit), min(memory.available, limit - int(counters[used]))
    return memory.total, memory.available


def _cuda_bytes() -> int | None:
    cuda = sys.modules.get("torch.cuda")
    if not cuda or not cuda.is_initialized():
        return None
    return sum(map(cuda.memory_reserved, range(cuda.device_count())))


def _gpus() -> tuple[list[str], int | None, str | None]:
    """The visible cards' names, the first one's memory, and the driver's version."""
    fields = "--query-gpu=index,uuid,driver_version,memory.total,name"
    listed = _nvidia_smi(fields, "--format=csv,noheader,nounits")
    cards = [line.split(", ", 4) for line in listed if line.count(", ") >= 4]
    visible = visible_gpus(os.environ)
    instances = _mig_instances() if any(each.startswith("MIG-") for each in visible or ()) else []
    seen = [
        (name, mib)
        for entry in ([card[0] for card in cards] if visible is None else visible)
        for index, uuid, _, mib, name in cards + instances
        if entry == index or uuid.startswith(entry)
    ]
    memory = int(seen[0][1]) * 2**20 if seen and seen[0][1].isdigit() else None
    return [name for name, _ in seen], memory, cards[0][2] if cards else None


def _mig_instances() -> list[list[str]]:
    """As cards. No query lists them, and a profile's name tells its memory in GB."""
    instances, card = [], ""
    for line in _nvidia_smi("-L"):
        if found := re.match(r"GPU \d+: (.+) \(UUID", line):
            card = found[1]
        elif found := re.search(r"(MIG \S*?(\d+)gb\S*) .*\(UUID: (\S+)\)", line):
            mib = int(found[2]) * 10**9 // 2**20
            instances.append(["", found[3], "", str(mib), f"{card} {found[1]}"])
    return instances


def _nvidia_smi(*arguments: str) -> list[str]:
    command = ["nvidia-smi", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()
