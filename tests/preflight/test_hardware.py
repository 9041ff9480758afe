import random

import pytest

from ftmagic.preflight.planning.decide import decide
from ftmagic.preflight.planning.precision import precision_to_predict
from tests.support.recorded import (
    A10G,
    DATA,
    GIB,
    H100,
    LLAMA_7B,
    M1,
    NEW_CPU,
    OLD_CPU,
    T4,
    V100,
    healthy_facts,
    notable,
    recipe,
)

DEVICES = [T4, V100, A10G, H100, OLD_CPU, NEW_CPU, M1]


@pytest.mark.parametrize(
    ("device", "precision", "placed"),
    [
        (T4, "fp16", "cuda:0"),
        (V100, "fp16", "cuda:0"),
        (A10G, "bf16", "cuda:0"),
        (H100, "bf16", "cuda:0"),
        (OLD_CPU, "fp32", "cpu"),
        (NEW_CPU, "bf16", "cpu"),
        (M1, "fp32", "mps:0"),
    ],
)
def test_auto_follows_the_hardware(device, precision, placed):
    facts = healthy_facts(on=device)
    plan = facts.plan
    assert (plan.precision, plan.device, plan.quantization) == (precision, placed, "4bit")
    assert notable(recipe(), facts) == {}


@pytest.mark.parametrize(
    ("device", "asked", "id", "cure"),
    [
        (T4, "bf16", "bf16-on-old-gpu", "precision: fp16"),
        (V100, "bf16", "bf16-on-old-gpu", "precision: fp16"),
        (OLD_CPU, "bf16", "bf16-on-old-gpu", "precision: fp32"),
        (OLD_CPU, "fp16", "fp16-needs-cuda", "precision: fp32"),
    ],
)
def test_an_impossible_precision_is_refused_with_the_cure(device, asked, id, cure):
    found = notable(recipe(precision=asked), healthy_facts(on=device))[id]
    assert found.level == "error"
    assert cure in found.fix


@pytest.mark.parametrize(
    "family", ["gemma3_text", "gemma4_text", "glm4_moe", "gpt_oss", "qwen3_5_text", "qwen3_moe"]
)
def test_auto_keeps_a_family_that_overflows_out_of_fp16(family):
    model = LLAMA_7B.model_copy(update={"family": family})
    assert [decide(recipe(), on, model, DATA).precision for on in (T4, A10G)] == ["fp32", "bf16"]
    facts = healthy_facts(model={"family": family})
    assert "precision: fp32" in notable(recipe(precision="bf16"), facts)["bf16-on-old-gpu"].fix
    facts = healthy_facts(on=A10G, model={"family": family}, plan={"quantization": "8bit"})
    assert "8-bit layers" in notable(recipe(), facts)["fp16-overflow-family"].message


@pytest.mark.parametrize(
    ("quantization", "device", "expected"),
    [("4bit", T4, "fp32"), ("none", T4, "bf16"), ("4bit", H100, "bf16"), ("4bit", OLD_CPU, "fp32")],
)
def test_a_run_in_bf16_never_answers_in_fp16(quantization, device, expected):
    plan = decide(recipe(quantization=quantization), A10G, LLAMA_7B, DATA)
    assert precision_to_predict(plan, LLAMA_7B, device) == expected


def test_a_pair_of_t4s_trains_on_one():
    facts = healthy_facts(host={"gpus": ["Tesla T4", "Tesla T4"]})
    assert facts.plan.device == "cuda:0"
    assert {id: f.level for id, f in notable(recipe(), facts).items()} == {
        "dataparallel-multi-gpu": "fixed"
    }


def test_weights_that_would_spill_are_refused_before_the_download():
    asked = recipe(quantization="none", precision="fp32")
    found = notable(asked, healthy_facts(asked))["quantized-model-spills"]
    assert found.level == "error"
    assert "quantization: 4bit" in found.fix
    assert 3.5 * GIB < healthy_facts().plan.memory.by_component["weights"] < 3.7 * GIB


def test_a_fraction_of_an_epoch_rounds_up_but_not_past_itself():
    data = DATA.model_copy(update={"rows": 400})
    assert decide(recipe(epochs=1.1), T4, LLAMA_7B, data).updates == 55
    assert decide(recipe(epochs=0.001), T4, LLAMA_7B, data).updates == 1


def test_hardware_never_changes_the_experiment():
    rng = random.Random(0)
    for _ in range(20):
        asked = recipe(
            batch_size=rng.randint(1, 128),
            epochs=rng.randint(1, 5),
            learning_rate=rng.choice(["auto", 1e-3]),
            quantization=rng.choice(["auto", "none"]),
        )
        plans = [decide(asked, device, LLAMA_7B, DATA) for device in DEVICES]
        assert len({(p.batch_size, p.updates, p.learning_rate, p.quantization) for p in plans}) == 1
        assert plans[0].batch_size == asked.batch_size
