import random

import pytest

from ftmagic.preflight.planning.cards import CARDS, card_named
from ftmagic.preflight.planning.decide import decide
from ftmagic.preflight.planning.memory import Footprint, MicroBatch
from ftmagic.records.costs import TECHNIQUES, StepShape
from tests.support.recorded import DATA, GIB, H100, LLAMA_7B, T4, healthy_facts, notable, recipe


def effort(plan):
    return plan.offload, len(plan.checkpointed), -plan.micro_batch_tokens


def test_a_lower_limit_never_gives_a_faster_plan_or_another_experiment():
    rng = random.Random(0)
    for _ in range(25):
        lengths = [rng.randint(20, rng.choice([200, 4000])) for _ in range(rng.randint(1, 32))]
        update = StepShape(lengths=lengths, trained=lengths, prefix=rng.choice([0, 15]))
        data = DATA.model_copy(update={"heavy_updates": [update]})
        keys = {"batch_size": len(lengths), "fast_path": rng.choice(["auto", "off"])}
        limits = sorted((rng.uniform(4, 70) for _ in range(4)), reverse=True)
        plans = [
            decide(recipe(memory_limit=f"{gib:.2f}GiB", **keys), H100, LLAMA_7B, data)
            for gib in limits
        ]
        assert sorted(plans, key=effort) == plans
        assert len({(plan.batch_size, plan.updates, plan.quantization) for plan in plans}) == 1
        for plan in plans:
            is_leanest = plan.offload and plan.micro_batch_tokens == max(lengths)
            assert is_leanest or plan.memory.predicted_bytes <= 0.9 * plan.memory.limit_bytes


def test_as_few_layers_recompute_as_fit():
    plan = decide(
        recipe(), T4, LLAMA_7B, DATA.model_copy(update={"longest": 2048, "max_length": 2048})
    )
    assert 0 < len(plan.checkpointed) < 32
    fewer = recipe(checkpointing=plan.checkpointed[:-1])
    data = DATA.model_copy(update={"longest": 2048, "max_length": 2048})
    assert decide(fewer, T4, LLAMA_7B, data).memory.predicted_bytes > 0.9 * T4.free_bytes


@pytest.mark.parametrize(
    ("keys", "id", "cure", "cured"),
    [
        (
            {"quantization": "none", "memory_limit": "12GiB"},
            "quantized-model-spills",
            "`quantization: 4bit`",
            {"quantization": "4bit"},
        ),
        (
            {"checkpointing": "off", "memory_limit": "6GiB"},
            "plan-does-not-fit",
            "`checkpointing: auto`",
            {"checkpointing": "auto"},
        ),
        (
            {"memory_limit": "4.3GiB"},
            "plan-does-not-fit",
            "`memory_limit` above 4.9",
            {"memory_limit": "6GiB"},
        ),
    ],
)
def test_what_does_not_fit_is_refused_with_its_shortfall_and_what_would(keys, id, cure, cured):
    def complaints(keys):
        return notable(recipe(**keys), healthy_facts(recipe(**keys), observed={"peak_bytes": GIB}))

    found = complaints(keys)[id]
    assert "more than the" in found.message
    assert cure in found.fix
    assert complaints(keys | cured) == {}


def test_cards_are_found_as_people_name_them():
    for name, key in {
        "t4": "T4",
        "NVIDIA GeForce RTX 4090": "RTX4090",
        "a100 80GB": "A100-80GB",
    }.items():
        assert card_named(name) is CARDS[key]


def test_on_cuda_a_shared_prefix_is_planned_as_kept_once():
    def activations(batch):
        return Footprint(LLAMA_7B, "cuda", "bf16", "4bit", TECHNIQUES).moments(batch, [], False)[0]

    assert activations(MicroBatch(6300, 32, 1650, 100, prefix=1500)) == activations(
        MicroBatch(6300, 1, 6300, 100)
    )


def test_norms_are_fused_only_where_there_is_a_kernel_and_are_not_missed_elsewhere():
    facts = healthy_facts(model={"has_rms_norms": True})
    for kind in ("cuda", "cpu"):
        device = facts.device.model_copy(update={"kind": kind})
        plan = decide(recipe(), device, facts.model, facts.data)
        assert ("fused_norms" in plan.techniques, plan.left_out) == (kind == "cuda", {})
