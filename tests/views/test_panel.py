import re
from pathlib import Path

import pytest

from ftmagic.records.events import Ended, RunState, Stage, Step
from ftmagic.records.facts import Facts
from ftmagic.runs.start import first_preflight
from ftmagic.views import live
from ftmagic.views.live import NotebookView, panel_bundle, progress_bundle
from tests.support.recorded import HOST, healthy_facts, recipe

FINISHED = Ended(status="finished", adapter="adapter")


def state_of(facts, asked=None, **fields):
    return RunState(
        "router", "train", "llama-7b", first_preflight(asked or recipe(), facts), **fields
    )


def both_forms(bundle):
    """The text, and the HTML as a reader sees it with the stylesheet gone."""
    unstyled = re.sub(r"<style>.*?</style>|<[^>]+>", "", bundle["text/html"], flags=re.DOTALL)
    return [" ".join(form.lower().split()) for form in (bundle["text/plain"], unstyled)]


def test_both_forms_say_everything_in_words():
    asked = recipe(checkpointing=[0, 2])
    facts = healthy_facts(asked, host={"launcher_variables": {"LOCAL_RANK": "0"}})
    bundle = panel_bundle(state_of(facts, asked, ended=FINISHED))
    assert "<script" not in bundle["text/html"]
    for form in both_forms(bundle):
        assert form.startswith("ready")
        for words in (
            "■□■□□",
            "2 of 32",
            "tesla t4",
            "6.0 gib",
            "1,000 rows",
            "fixed",
            "local_rank",
        ):
            assert words in form


def test_a_difference_is_a_word_and_not_only_a_colour():
    facts = healthy_facts(observed={"recomputed": []})
    for form in both_forms(panel_bundle(state_of(facts, ended=Ended(status="failed")))):
        assert form.startswith("will not work")
        assert "off (differs)" in form


def test_a_plan_does_not_claim_to_have_observed():
    facts = healthy_facts().model_copy(update={"observed": None})
    for form in both_forms(panel_bundle(state_of(facts, ended=FINISHED))):
        assert form.startswith("planned")
        assert "not checked" in form
        assert "✓" not in form


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        (Stage(name="reading", done=4000), "4,000 rows"),
        (Stage(name="tokenizing", done=5, total=10), "5 of 10 rows"),
        (Stage(name="downloading", done=2**29, total=2**31), "512 mib of 2.0 gib"),
        (Stage(name="loading", done=1, total=4), "1 of 4 tensors"),
    ],
)
def test_it_shows_progress_before_anything_is_known(stage, words):
    for form in both_forms(panel_bundle(state_of(Facts(host=HOST), stage=stage))):
        assert form.startswith("checking")
        assert words in form


def test_progress_gives_the_loss_and_the_time_left_and_then_what_to_do_next():
    state = state_of(healthy_facts(), stage=Stage(name="training"), began_after=0)
    for number in range(1, 76):
        rest = {"epoch": 0, "learning_rate": 0, "grad_norm": 0, "tokens": 100 * number}
        state.apply(Step(step=number, loss=3 / number, seconds=30 + 2 * number, **rest))
    for form in both_forms(progress_bundle(state, Path("kept"), "router")):
        assert "update 75 of 375 · 50 tokens/s · about 10 min 0 s left" in form
        assert "3.000 → 0.040" in form
    state.apply(FINISHED)
    for form in both_forms(progress_bundle(state, Path("kept"), "router")):
        assert "router.generate(" in form


def test_the_panel_appears_at_once_and_redraws_are_throttled(monkeypatch):
    sent, clock = [], [100.0]

    class Handle:
        def __init__(self, bundle, **options):
            sent.append(bundle)

        update = __init__

    monkeypatch.setattr("IPython.display.display", Handle)
    monkeypatch.setattr(live.time, "monotonic", lambda: clock[0])
    view, state = NotebookView("run", keeps_panel=True), state_of(Facts(host=HOST))
    for rows in range(100):
        state.apply(Stage(name="reading", done=rows))
        view.show(state)
        assert sent
        clock[0] += 0.125
    assert len(sent) == 25
