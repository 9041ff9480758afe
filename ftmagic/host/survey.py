"""The host as the kernel sees it: the notebook service and the machine. Nothing imports torch."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from ftmagic.host.autologging import active_integrations
from ftmagic.host.distributed_state import process_group_size, real_launcher
from ftmagic.host.secrets import scrubbed
from ftmagic.host.tensor_memory import pinned_by_history
from ftmagic.host.variables import folklore_variables, launcher_variables, visible_gpus
from ftmagic.host.versions import KERNEL_LIBRARIES, installed_version, stale_imports
from ftmagic.records.host import Host, Runtime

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


@dataclass(frozen=True)
class Signals:
    """Everything that detection reads, so that a host can be a test fixture."""

    environ: Mapping[str, str] = field(default_factory=dict)
    databricks_version_file: str | None = None
    databricks_job: bool | None = None
    shell_module: str = ""


def current_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def read_signals() -> Signals:
    version_file = Path("/databricks/DBR_VERSION")
    shell = current_shell()
    return Signals(
        environ=os.environ,
        databricks_version_file=version_file.read_text().strip() if version_file.exists() else None,
        databricks_job=_databricks_job(),
        shell_module=type(shell).__module__ if shell else "",
    )


def detect_runtime(signals: Signals) -> Runtime:
    # Kaggle comes before Colab because its image is built on Colab's, variables and all.
    return _databricks(signals) or _kaggle(signals) or _colab(signals) or _local(signals)


def _databricks_job() -> bool | None:
    # The context is closed source and differs by runtime, so any failure means "not known".
    with suppress(Exception):
        return bool(sys.modules["dbruntime.databricks_repl_context"].get_context().isInJob)
    return None


def _set(signals: Signals, *names: str) -> list[str]:
    return [f"{name}={signals.environ[name]}" for name in names if signals.environ.get(name)]


def _databricks(signals: Signals) -> Runtime | None:
    environ = signals.environ
    version = environ.get("DATABRICKS_RUNTIME_VERSION") or signals.databricks_version_file
    if not version:
        return None
    evidence = _set(signals, "DATABRICKS_RUNTIME_VERSION") or [f"/databricks/DBR_VERSION={version}"]
    evidence += _set(signals, "DATABRICKS_ENV_VERSION", "IS_SERVERLESS", "DATABRICKS_ACCELERATOR")
    serverless = (
        version.startswith("client.")
        or environ.get("DATABRICKS_ENV_VERSION")
        or environ.get("IS_SERVERLESS", "").upper() == "TRUE"
    )
    variant = "classic"
    if serverless:
        variant = "serverless GPU" if environ.get("DATABRICKS_ACCELERATOR") else "serverless"
    job = signals.databricks_job
    if job is not None:
        evidence.append(f"the notebook's context has isInJob={job}")
    elif cluster := _set(signals, "DB_IS_JOB_CLUSTER"):
        evidence += cluster
        # A job may run on an all-purpose cluster too, so FALSE settles nothing.
        job = environ["DB_IS_JOB_CLUSTER"].upper() == "TRUE" or None
    return Runtime(name="databricks", variant=variant, version=version, job=job, evidence=evidence)


def _kaggle(signals: Signals) -> Runtime | None:
    if evidence := _set(signals, "KAGGLE_KERNEL_RUN_TYPE"):
        job = signals.environ["KAGGLE_KERNEL_RUN_TYPE"] == "Batch"
        return Runtime(name="kaggle", job=job, evidence=evidence)
    return None


def _colab(signals: Signals) -> Runtime | None:
    enterprise = signals.environ.get("VERTEX_PRODUCT") == "COLAB_ENTERPRISE"
    evidence = _set(signals, "COLAB_RELEASE_TAG", *(["VERTEX_PRODUCT"] if enterprise else []))
    if signals.shell_module.startswith("google.colab"):
        evidence.append(f"the shell comes from {signals.shell_module}")
    if not evidence:
        return None
    return Runtime(name="colab", variant="Enterprise" if enterprise else None, evidence=evidence)


def _local(signals: Signals) -> Runtime:
    evidence = ["no sign of Databricks, Kaggle or Colab"]
    remote = ("DATABRICKS_HOST", "DATABRICKS_CLUSTER_ID", "DATABRICKS_SERVERLESS_COMPUTE_ID")
    if names := [name for name in remote if signals.environ.get(name)]:
        evidence.append(f"{names[0]} is set, as for Databricks Connect, but the code runs here")
    return Runtime(name="local", evidence=evidence)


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
    """The MIG instances, as cards.

    No query lists them, and a profile's name tells its memory in GB.
    """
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
