"""A strategy as the fields by which transformers hands it to accelerate."""

from pydantic import JsonValue
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from ftmagic.models import libraries
from ftmagic.models.architecture import architecture_of
from ftmagic.records.facts import Strategy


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
