import pytest

from ftmagic.api.views.panel import panel_view
from ftmagic.records.events import Ended, Stage
from ftmagic.records.facts import Facts
from tests.support.recorded import HOST, healthy_facts, recipe
from tests.support.reports import both_forms, state_of

FINISHED = Ended(status="finished", adapter="adapter")


def test_both_forms_say_everything_in_words():
    asked = recipe(checkpointing=[0, 2])
    facts = healthy_facts(asked, host={"launcher_variables": {"LOCAL_RANK": "0"}})
    bundle = panel_view(state_of(facts, asked, ended=FINISHED)).bundle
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
    for form in both_forms(panel_view(state_of(facts, ended=Ended(status="failed"))).bundle):
        assert form.startswith("will not work")
        assert "off (differs)" in form


@pytest.mark.parametrize(
    ("goal", "observed", "is_open"),
    [("train", {}, False), ("check", {}, True), ("train", {"autocast": "bf16"}, True)],
)
def test_a_runs_settings_fold_away_unless_they_surprise(goal, observed, is_open):
    state = state_of(healthy_facts(observed=observed), ended=FINISHED)
    state.goal = goal
    page = panel_view(state).bundle["text/html"]
    assert ("<details open><summary>Settings" in page) == is_open
    assert "gradient checkpointing on" in page.partition("Settings and memory")[2].split("<")[0]


def test_a_plan_does_not_claim_to_have_observed():
    facts = healthy_facts().model_copy(update={"observed": None, "comparison": None})
    for form in both_forms(panel_view(state_of(facts, ended=FINISHED)).bundle):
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
    for form in both_forms(panel_view(state_of(Facts(host=HOST), stage=stage)).bundle):
        assert form.startswith("checking")
        assert words in form
