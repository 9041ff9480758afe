"""The most memory that a stretch of work takes."""

import threading
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

import torch

from ftmagic.host import internals
from ftmagic.host.tensor_memory import storages_under
from ftmagic.models.device import memory_in_use


class PeakMemory:
    """CUDA's allocator counts its own peak. Elsewhere a thread samples it."""

    _SAMPLE_SECONDS = 0.005

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._finished = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self.bytes = 0
        self.method = {"cuda": "tensors", "mps": "Metal's allocations"}.get(
            device.type, "the whole process"
        )

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            self._sampler.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._device.type == "cuda":
            self.bytes = torch.cuda.max_memory_allocated(self._device)
        else:
            self._finished.set()
            self._sampler.join()

    def _sample(self) -> None:
        while True:
            self.bytes = max(self.bytes, memory_in_use(self._device))
            if self._finished.wait(self._SAMPLE_SECONDS):
                return


class ProfiledPeak:
    """Tensors on a CPU, whose allocator tells only the profiler. It starts from the model's own."""

    method = "tensors"

    def __init__(self, model: torch.nn.Module) -> None:
        self.bytes = sum(storages_under([model]).values())
        self._profile: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)

    def __enter__(self) -> Self:
        self._profile.__enter__()
        # Allocations alone: a record of each operator would slow the step that is being timed.
        internals.profile_operators(False)
        return self

    def __exit__(self, *error: object) -> None:
        internals.profile_operators(True)
        self._profile.__exit__(*error)
        events = sorted(_allocations(self._profile.kineto_results.experimental_event_tree()))
        # By address, since it also reports the freeing of what an earlier profile saw allocated.
        sizes: dict[int, int] = {}
        held = self.bytes
        for _, address, size in events:
            held += max(size, 0) - sizes.pop(address, 0)
            sizes |= {address: size} if size > 0 else {}
            self.bytes = max(self.bytes, held)


def _allocations(events: Any) -> Iterator[tuple[int, int, int]]:
    for event in events:
        if size := getattr(event.extra_fields, "alloc_size", 0):
            yield event.start_time_ns, event.extra_fields.ptr, size
        yield from _allocations(event.children)
