"""The device that this process trains on."""

import platform
import subprocess

import psutil
import torch

from ftmagic.host.survey import host_memory
from ftmagic.messages import FtmagicError, counted
from ftmagic.models.libraries import cpu_has_bf16
from ftmagic.records.facts import Device

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def dtype_name(dtype: torch.dtype) -> str:
    known = (name for name, each in DTYPES.items() if each == dtype)
    return next(known, str(dtype).removeprefix("torch."))


def find_device(index: int = 0) -> Device:
    """The best that there is. `index` chooses among several GPUs."""
    if torch.cuda.is_available():
        return describe_device(torch.device("cuda", index))
    return describe_device(torch.device("mps" if torch.backends.mps.is_available() else "cpu"))


def describe_device(device: torch.device) -> Device:
    if device.type == "cuda":
        free, total = _cuda_memory(device)
        return Device(
            kind="cuda",
            index=device.index or 0,
            name=torch.cuda.get_device_name(device),
            capability=torch.cuda.get_device_capability(device),
            kernels=torch.cuda.get_arch_list(),
            total_bytes=total,
            free_bytes=free,
        )
    total, free = host_memory()
    if device.type == "mps":
        query = ["sysctl", "-n", "machdep.cpu.brand_string"]
        chip = subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()
        usable = torch.mps.recommended_max_memory()
        return Device(
            kind="mps",
            name=chip,
            total_bytes=usable,
            free_bytes=min(free, usable),
            bf16_instructions=apple_gpu_has_bf16(chip, platform.mac_ver()[0]),
        )
    return Device(
        kind="cpu",
        name=f"the CPU ({counted(torch.get_num_threads(), 'thread')})",
        total_bytes=total,
        free_bytes=free,
        bf16_instructions=cpu_has_bf16(),
    )


def _cuda_memory(device: torch.device) -> tuple[int, int]:
    """The free and the total bytes. Asking makes CUDA's context, which takes memory itself."""
    try:
        return torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        raise FtmagicError(
            "Other processes have filled the GPU, so that this one cannot start on it.",
            "End the other notebooks or jobs on this GPU; `nvidia-smi` lists them. "
            "`%finetune free` releases what your own kernel holds.",
            id="out-of-memory",
        ) from None


def apple_gpu_has_bf16(chip: str, macos: str) -> bool:
    """The M1 family emulates it, and torch allows it from macOS 14."""
    words = chip.split()
    return words[:1] == ["Apple"] and "M1" not in words and int(macos.partition(".")[0]) >= 14


def hold_to(limit: int, device: Device) -> None:
    """CUDA's allocator then runs out at the limit, and a leaner plan takes over. No other can."""
    if device.kind == "cuda" and limit < device.free_bytes:
        torch.cuda.set_per_process_memory_fraction(limit / device.total_bytes, device.index)


def forget_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return int(psutil.Process().memory_info().rss)
