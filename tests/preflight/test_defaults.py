"""What `auto` makes of the learning rate."""

import re
from pathlib import Path

import pytest

from ftmagic.preflight.planning.decide import learning_rate
from tests.support.recorded import LLAMA_7B, healthy_facts, notable, recipe

MANUAL = Path(__file__).parents[2] / "docs" / "defaults.md"


def rate(width=576, steps=60, **keys):
    return learning_rate(recipe(**keys), LLAMA_7B.model_copy(update={"hidden_size": width}), steps)


def test_it_falls_with_the_width_and_the_steps_as_the_manual_says():
    rows = re.findall(r"^\| ([\d,]+) \| (.*) \|$", MANUAL.read_text("utf-8"), re.M)
    assert len(rows) == 3
    for width, said in rows:
        found = [rate(int(width.replace(",", "")), steps) for steps in (5, 300, 10**6)]
        assert found == [*map(float, said.split(" | "))]


@pytest.mark.parametrize(
    ("lora", "share"),
    [
        ({"r": 64}, 1),
        ({"alpha": 8}, 1),
        ({"alpha": 64}, 1 / 2),
        ({"use_rslora": True}, 1 / 4),
        ("none", 1 / 10),
    ],
)
def test_stronger_adapters_and_full_tuning_take_a_share_of_it(lora, share):
    assert rate(lora=lora) == pytest.approx(share * rate())


@pytest.mark.parametrize(("method", "narrow"), [("dpo", 1.5e-3), ("kto", 1e-3)])
def test_preferences_take_their_own_rate_and_a_small_one_on_a_wide_model(method, narrow):
    assert (rate(method=method), rate(4096, method=method)) == (narrow, 5.3e-5)


def test_it_is_never_called_too_low():
    asked = recipe(lora={"r": 256, "use_rslora": True}, max_steps=5000)
    assert "lora-learning-rate-too-low" not in notable(asked, healthy_facts(asked))
