"""One recipe on several cards, from recorded facts. The small model has Qwen2.5-0.5B's shape."""

import pytest

from ftmagic.preflight.planning.decide import decide
from ftmagic.records.facts import Facts
from ftmagic.records.model import Model
from tests.support.recorded import DATA, GIB, HOST, LLAMA_7B, V100, gpu, notable, recipe

A100 = gpu("NVIDIA A100-SXM4-40GB", (8, 0), 39.4)
HALF_A_BILLION = Model(
    name="small",
    architecture="Qwen2ForCausalLM",
    parameters=494_032_768,
    linear_parameters=357_826_560,
    adapter_parameters=0,
    layers=24,
    hidden_size=896,
    layer_width=12_672,
    vocabulary=151_936,
    is_tuned_whole=True,
)
SEVEN_BILLION = LLAMA_7B.model_copy(update={"adapter_parameters": 0, "is_tuned_whole": True})
LONG = DATA.model_copy(update={"longest": 2048, "max_length": 2048, "tokens": 2_000_000})


def planned(on, model=HALF_A_BILLION, **keys):
    asked = recipe(**{"lora": "none", "batch_size": 64} | keys)
    plan = decide(asked, on, model, LONG)
    return plan, notable(asked, Facts(host=HOST, device=on, model=model, data=LONG, plan=plan))


def test_a_v100_gets_fp16_and_smaller_micro_batches_of_the_same_step():
    (large, on_large), (small, on_small) = planned(A100), planned(V100)
    assert (large.precision, small.precision, on_large, on_small) == ("bf16", "fp16", {}, {})
    assert small.micro_batch_tokens < large.micro_batch_tokens
    assert (small.batch_size, small.updates) == (64, large.updates)
    assert small.memory.by_component["weights"] == 4 * HALF_A_BILLION.parameters


def test_bf16_on_the_v100_is_refused_with_its_cure():
    assert "precision: fp16" in planned(V100, precision="bf16")[1]["bf16-on-old-gpu"].fix


def test_seven_billion_is_refused_with_its_shortfall_and_what_would_fit():
    plan, found = planned(V100, SEVEN_BILLION)
    refusal, short = found["quantized-model-spills"], plan.memory.predicted_bytes - V100.free_bytes
    assert refusal.level == "error"
    assert f"{short / GIB:.1f} GiB more than" in refusal.message
    assert "QLoRA" in refusal.fix


@pytest.mark.parametrize(
    ("strategy", "fits"), [("ddp", 0), ("zero2", 0), ("zero3", 1), ("fsdp", 1)]
)
def test_sharding_the_weights_makes_it_fit_on_eight(strategy, fits):
    plan, _ = planned(V100, SEVEN_BILLION, devices=8, strategy=strategy)
    assert (plan.memory.predicted_bytes < 0.9 * V100.free_bytes) == fits


def test_on_one_device_sharding_is_left_out_with_the_reason():
    plan, found = planned(A100, strategy="zero3")
    assert (plan.strategy, found["strategy-not-needed"].level) == ("ddp", "fixed")


def test_sampling_and_vllm_count_in_the_plan():
    keys = {"method": "grpo", "rewards": ["a:b"], "lora": {}, "batch_size": 256}
    plain, _ = planned(A100, LLAMA_7B, **keys)
    assert plain.memory.by_component["sampling"] > 10 * GIB
    assert 1 < plain.sampled_at_once < 256
    assert plain.memory.predicted_bytes <= 0.9 * A100.free_bytes
    with_vllm, _ = planned(A100, LLAMA_7B, **keys, trainer={"use_vllm": True})
    assert with_vllm.memory.by_component["vLLM"] == round(0.3 * A100.total_bytes)
