"""What can be known of FSDP and DeepSpeed without several GPUs, and what needs them."""

import sys

import pytest
import torch

import ftmagic
from ftmagic.engine.distributed import sharding_fields
from ftmagic.models.architecture import empty_architecture
from ftmagic.models.hub import ModelFiles


@pytest.mark.parametrize("stage", [2, 3])
def test_accelerate_reads_the_deepspeed_config(stage):
    from accelerate.utils import DeepSpeedPlugin

    fields = sharding_fields(f"zero{stage}")["deepspeed"]
    plugin = DeepSpeedPlugin(hf_ds_config=fields, zero3_init_flag=False)
    assert (plugin.zero_stage, plugin.zero3_save_16bit_model) == (stage, stage == 3)
    sizes = {"train_batch_size": 2, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.5}
    switches = {"bf16.enabled": True, "fp16.enabled": False, "gradient_accumulation_steps": 1}
    plugin.deepspeed_config_process(must_match=False, **sizes, **switches)
    assert plugin.get_value("gradient_clipping") == 0.5
    assert "auto" not in str(plugin.deepspeed_config)


@pytest.mark.parametrize(
    ("keys", "words"),
    [({}, "unquantized weights only"), ({"method": "grpo", "lora": "none"}, "`method: kto` alone")],
)
def test_what_cannot_be_sharded_is_refused_at_once(recipe, keys, words):
    with pytest.raises(ftmagic.RecipeError, match=words):
        ftmagic.plan(recipe(devices=2, strategy="fsdp", **keys))


def test_the_model_without_weights_is_not_handed_to_zero3(tiny_model, monkeypatch):
    monkeypatch.setattr("transformers.modeling_utils.is_deepspeed_zero3_enabled", lambda: True)
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert len(empty_architecture(ModelFiles("tiny", tiny_model)).layers) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_two_gpus_give_the_losses_of_one(recipe, strategy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    if strategy.startswith("zero"):
        pytest.importorskip("deepspeed")
    keys = {"lora": "none", "learning_rate": 1e-3, "eval_data": 0.25, "save_every": 2}
    one = ftmagic.train(recipe(**keys), "one")
    two = ftmagic.train(recipe(**keys, devices=2, strategy=strategy), "two")
    assert (one.history.loss - two.history.loss).abs().max() < 1e-3
    assert two.generate(["sky?"]) == one.generate(["sky?"])
