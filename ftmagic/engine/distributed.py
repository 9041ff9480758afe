"""The processes that share a run: their exchanges, and the fields that ask for sharding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pydantic import JsonValue
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from ftmagic.models import libraries
from ftmagic.models.architecture import architecture_of
from ftmagic.records.facts import Strategy

# One rank may download for hours while the others wait. A dead one is noticed in another way.
_TIMEOUT = timedelta(hours=6)
_BUCKET_BYTES = 2**25

T = TypeVar("T")


class PeerLost(Exception):
    """Another rank has gone, and has its own cause."""


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    device_index: int = 0
    on_this_machine: int = 1

    def join(self) -> None:
        """Join the process group that is named by torchrun's variables."""
        has_gpu = torch.cuda.is_available()
        if has_gpu:
            torch.cuda.set_device(self.device_index)
        with _exchange():
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo", timeout=_TIMEOUT)
            if has_gpu:  # so that NCCL has taken its memory before the rest is planned
                dist.all_reduce(torch.zeros(1, device="cuda"))

    def leave(self) -> None:
        """Leave the group once all ranks have finished.

        Earlier, this could wait for ever, and exiting closes it too.
        """
        dist.destroy_process_group()

    def all_gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with _exchange():
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        return self.all_gather(value)[0]

    def sum_gradients(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        """Sum the ranks' gradients once for a step, so that each rank is free to split its share as
        its memory allows."""
        for bucket in _buckets(parameters):
            flat = bucket[0] if len(bucket) == 1 else torch.cat([each.flatten() for each in bucket])
            with _exchange():
                dist.all_reduce(flat)
            for gradient, part in zip(
                bucket, flat.view(-1).split([*map(torch.numel, bucket)]), strict=True
            ):
                gradient.copy_(part.view_as(gradient))


SINGLE_PROCESS = ProcessGroup()


def _buckets(parameters: Sequence[torch.nn.Parameter]) -> list[list[torch.Tensor]]:
    buckets: list[list[torch.Tensor]] = []
    room = 0
    for parameter in parameters:
        if parameter.grad is None:  # this rank had no row, or none that reached it
            parameter.grad = torch.zeros_like(parameter)
        if parameter.nbytes > room:
            buckets.append([])
            room = _BUCKET_BYTES
        buckets[-1].append(parameter.grad)
        room -= parameter.nbytes
    return buckets


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise PeerLost(str(error)) from error


def shard_layers(frozen: PreTrainedModel, strategy: Strategy) -> None:
    """TRL shards a reference as one unit, which FSDP would gather whole for each pass."""
    for layer in architecture_of(frozen).layers if strategy == "fsdp" else ():
        fully_shard(layer)


def sharding_fields(strategy: Strategy) -> dict[str, object]:
    if strategy == "ddp":
        return {}
    if strategy == "fsdp":
        config = {"version": 2, "state_dict_type": "FULL_STATE_DICT"}
        return {"fsdp": libraries.fsdp_switch(), "fsdp_config": config}
    zero: dict[str, JsonValue] = {"stage": int(strategy[-1]), "overlap_comm": True}
    if strategy == "zero3":
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    from_the_arguments = (
        "gradient_clipping",
        "gradient_accumulation_steps",
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
    )
    precisions = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    config = {"zero_optimization": zero, **precisions, **dict.fromkeys(from_the_arguments, "auto")}
    return {"deepspeed": config}
