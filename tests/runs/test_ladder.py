"""`model: auto` and a list of models: what is tried, what wins, and the run that results."""

import os
import random
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

import ftmagic
from ftmagic.inference.choosing import Validation, takes_the_lead
from ftmagic.inference.evaluator import Evaluator
from ftmagic.preflight.planning.cards import card_named
from ftmagic.preflight.planning.ladder import decoders_for
from ftmagic.records.ladder import ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER, Rung
from ftmagic.runs.worker.job import Job
from ftmagic.serving.predictor import Example, Prediction, Recorded
from ftmagic.serving.prompts import PromptColumns
from ftmagic.serving.task import Scale, Task
from ftmagic.tasks.heads import HeadFitter, name_examples
from ftmagic.tasks.language import languages_of
from tests.support import forks
from tests.support.encoders import PAIR_COLUMNS, make_encoder, pairs, tickets, weights_of
from tests.support.reports import both_forms
from tests.support.runs import failing
from tests.support.tiny import OF_METHOD

pytestmark = pytest.mark.usefixtures("in_process")

SMALL_DECODER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TUNES = {"learning_rate": 3e-3, "max_steps": 60, "eval_data": 80}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def published(lent, encoder):
    return lambda name, folder=encoder: lent(name, folder)


@pytest.fixture
def auto(recipe):
    return lambda **keys: recipe(**{"model": "auto", "max_steps": None, "data": noisy()} | keys)


def noisy(count=240):
    """No model can be perfect on these, so none ends the search."""
    table = tickets(count)
    table.loc[::10, "completion"] = "blue"
    return table


def unordered(count=480):
    """The answer is whether two words are both there or both missing, which no linear model of
    words tells."""
    rng = random.Random(0)
    drawn = [(rng.choice(["sky", "snow"]), rng.choice(["grass", "blood"])) for _ in range(count)]
    return [
        {
            "prompt": f"{a} {rng.randrange(10)} {rng.randrange(10)} {rng.randrange(10)} {b}",
            "completion": "yes" if (a == "sky") == (b == "grass") else "no",
        }
        for a, b in drawn
    ]


def statuses(run):
    return dict(zip(run.candidates.model, run.candidates.status, strict=True))


def test_without_the_hub_tfidf_wins_and_is_a_whole_run(auto):
    run = ftmagic.train(auto(), "router")
    table = run.candidates.set_index("model")
    assert (run.recipe.model, table.status.tfidf) == ("tfidf", "won")
    assert set(table.status[1:]) == {"skipped"}
    assert "nor a model on" in table.reason[f"frozen:{ENGLISH_EMBEDDER}"]
    assert table.rows_per_second.tfidf > 0
    assert run.predict(["my sky", "old snow"]).prediction.tolist() == ["blue", "white"]
    assert run.scores.to_dict()["baseline"] == {}
    assert len(run.scores.rows) == run.report.to_dict()["data"]["eval_rows"] / 2
    stored = {path.name: path.read_bytes() for path in run.adapter.iterdir()}
    assert {Path(name).suffix for name in stored} == {".json", ".safetensors"}
    assert not any(b"grass" in content for content in stored.values())
    assert "Not new" in repr(ftmagic.train(auto(), "router"))
    with pytest.raises(ftmagic.FtmagicError, match="Export `mlflow`"):
        run.export("merged")
    run.delete()
    assert not run.path.exists()


@pytest.mark.full_stack
def test_a_winning_tfidf_is_served_without_torch(auto):
    export = ftmagic.train(auto()).export("mlflow", Path("served"))
    assert export.ok
    assert "torch" not in (export.path / "requirements.txt").read_text()


def test_the_cheapest_of_equals_wins_and_each_is_shown(auto, published):
    published(ENGLISH_EMBEDDER)
    run = ftmagic.train(auto())
    tried = run.candidates.dropna(subset="score").model.tolist()
    assert tried == ["tfidf", f"frozen:{ENGLISH_EMBEDDER}", ENGLISH_EMBEDDER]
    assert run.recipe.model == "tfidf"
    assert run.history.empty  # although the last candidate took steps
    assert "accuracy against rows a second" in run._repr_html_()
    for form in both_forms({"text/plain": repr(run), "text/html": run._repr_html_()}):
        assert "frozen:all-minilm-l6-v2" in form
    assert not (run.path / "rungs").exists()


def test_nothing_is_tuned_where_the_leader_gets_every_validation_row_right(auto, encoder):
    clean = tickets(40, 1)
    clean["prompt"] += " again"
    run = ftmagic.train(auto(model=["tfidf", encoder], eval_data=clean))
    linear, tuned = run.candidates.itertuples()
    assert (linear.score < 0.99, tuned.status) == (True, "skipped")
    assert "gets all 20 validation rows right" in tuned.reason


def test_a_tuned_winner_is_the_run_that_it_would_be_alone_also_after_a_stop(
    auto, encoder, monkeypatch
):
    keys = {"data": unordered(), **TUNES, "max_steps": 300}
    listed = auto(model=[encoder, "tfidf", f"frozen:{encoder}"], **keys)
    with monkeypatch.context() as patch:
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 40))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(listed, "listed")
    stopped = ftmagic.open_run("listed")
    before = stopped.candidates
    assert "Before a model was chosen" in repr(stopped)
    with pytest.raises(ftmagic.FtmagicError, match="Run the cell again"):
        stopped.predict(["sky"])
    run, alone = ftmagic.train(listed, "listed"), ftmagic.train(auto(model=encoder, **keys))
    assert (run.path, run.recipe.model) == (stopped.path, str(encoder))
    assert run.candidates.seconds[:2].tolist() == before.seconds[:2].tolist()
    assert weights_of(run) == weights_of(alone)
    assert run.history.loss.tolist() == alone.history.loss.tolist()
    assert run.report.settings["precision"].observed == "fp32"
    assert "TF-IDF with logistic regression is worse" in run.scores.to_dict()["summary"]
    chose = {keys["data"][n]["prompt"] for n in run._watch.facts.data.validation_numbers}
    assert chose
    assert not chose & set(run.scores.rows.input)


def test_a_kill_costs_only_the_candidate_in_training(auto, encoder, forked):
    asked = auto(model=["tfidf", encoder], **TUNES)
    forked.faults = [(forks.kill_at, "backward", 10)]
    before = failing(asked).candidates
    run = ftmagic.train(asked)
    assert run.candidates.seconds[0] == before.seconds[0]
    assert run.status == "finished"


@pytest.mark.slow
def test_a_decoder_is_a_candidate_like_any_other(auto, published, tiny_model):
    keys = {"data": unordered(), **TUNES, "max_steps": 250, "quantization": "none"}
    names = [f"frozen:{published('us/embedder')}", published("us/decoder", tiny_model)]
    run = ftmagic.train(auto(model=names, **keys))
    assert run.candidates.status.tolist() == ["tried", "won"]
    assert run.generate("sky 1 2 3 grass") == "yes"
    assert run.scores.to_dict()["summary"].startswith("Tuning helped")
    assert run.export("merged").ok


def test_one_that_is_clearly_behind_stops_early(auto, encoder):
    run = ftmagic.train(auto(model=["tfidf", encoder], **TUNES | {"learning_rate": 0.5}))
    assert statuses(run) == {"tfidf": "won", str(encoder): "dropped"}
    assert "clearly behind `tfidf` after 50%" in run.candidates.reason[1]


def test_a_decoder_that_is_clearly_behind_stops_early(auto, tiny_model, encoder):
    keys = TUNES | {"learning_rate": 1e-7, "max_steps": 10, "quantization": "none"}
    run = ftmagic.train(auto(model=["tfidf", tiny_model, encoder], **keys))
    assert "clearly behind `tfidf` after 40%" in run.candidates.reason[1]
    assert run.candidates.seconds[2] > 0


def test_one_that_cannot_fit_the_budget_is_skipped(auto, encoder):
    run = ftmagic.train(auto(model=["tfidf", encoder], budget="1s"))
    assert statuses(run) == {"tfidf": "won", str(encoder): "skipped"}
    assert "`budget` has" in run.candidates.reason[1]


def test_where_no_model_trains_the_run_fails_with_the_cause(auto):
    (error,) = failing(auto(model=["us/gone", "frozen:us/gone"]))._state.errors
    assert "`us/gone` is neither a folder here" in error.message


def test_pairs_also_get_similarity_and_a_bi_encoder(auto, published):
    published(ENGLISH_EMBEDDER)
    run = ftmagic.train(auto(data=pairs(300), columns=PAIR_COLUMNS))
    scores = run.candidates.set_index("model").score
    assert scores["similarity"] > scores["tfidf"]
    assert scores[f"frozen-pair:{ENGLISH_EMBEDDER}"] > scores[f"frozen:{ENGLISH_EMBEDDER}"]
    assert run.predict(pairs(4, 1)).prediction.notna().all()


def test_the_plan_lists_downloads_and_times_and_fetches_no_weights(auto, published, hub, tmp_path):
    name = published("us/planned", make_encoder(tmp_path / "planned"))
    report = ftmagic.plan(auto(model=["tfidf", name, f"frozen:{name}"]))
    rungs = report.to_dict()["candidates"]
    weights = (tmp_path / "planned/model.safetensors").stat().st_size
    assert [each["download_bytes"] for each in rungs] == [0, weights, 0]
    assert 0 < rungs[1]["expected_seconds"] < rungs[2]["expected_seconds"]
    assert "Frozen embeddings" in repr(report)
    assert not any("planned" in each and "safetensors" in each for each in hub.downloads)


def test_a_table_in_another_language_gets_a_multilingual_model(auto):
    table = noisy().assign(prompt=lambda it: "Моя карта не пришла " + it.prompt)
    models = [each["model"] for each in ftmagic.plan(auto(data=table)).to_dict()["candidates"]]
    assert MULTILINGUAL_EMBEDDER in models
    assert ENGLISH_EMBEDDER not in models


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I have not got my card, and it is a week late", (True, False)),
        ("Ich habe meine Karte noch nicht bekommen", (False, True)),
        ("Je n'ai pas encore eu ma carte", (False, True)),
        ("Kartu saya belum sampai", (False, True)),
        ("我的卡还没有到", (False, True)),
        ("Kadi yangu haijafika", (True, True)),
        ("sony bravia kdl46 lcd tv", (True, True)),
    ],
)
def test_languages(text, expected):
    assert languages_of([Example(text)]) == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"data": tickets().assign(completion=lambda it: it.prompt)},
        OF_METHOD["dpo"],
        {"lora": {"r": 4}},
    ],
    ids=["text", "dpo", "lora"],
)
def test_what_no_classifier_can_do_gets_a_decoder(auto, published, tiny_model, keys):
    published(SMALL_DECODER, tiny_model)
    asked = auto(**{"max_steps": 2, "metrics": "none"} | keys)
    run = ftmagic.train(asked)
    assert (run.recipe.model, len(run.history)) == (SMALL_DECODER, 2)
    assert isinstance(run.generate("sky?", max_new_tokens=2), str)
    assert ftmagic.train(asked).path == run.path


def test_a_larger_card_gets_a_larger_decoder(auto):
    def first(card, **keys):
        return decoders_for(auto(**keys), card_named(card), has_images=False)[0]

    assert (first("T4"), first("H100")) == ("Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen3-8B")
    assert first("T4", lora="none") == SMALL_DECODER


def test_a_named_decoder_stands_beside_the_better_of_tfidf_and_embeddings(
    recipe, published, monkeypatch
):
    keys = {"data": tickets(), "eval_data": 40, "max_steps": 1}
    monkeypatch.setattr("ftmagic.tasks.baselines.ENGLISH_EMBEDDER", "us/gone")
    offline = repr((run := ftmagic.train(recipe(**keys))).scores)
    assert "TF-IDF" in offline
    assert "could not be fetched" in " ".join(offline.split())
    monkeypatch.setattr("ftmagic.tasks.baselines.ENGLISH_EMBEDDER", published("us/embedder"))
    monkeypatch.setattr("ftmagic.serving.features._LONGEST_TEXT", 1)  # which blinds TF-IDF
    assert "embedded by `us/embedder`" in " ".join(repr(run.evaluate(tickets(20, 1))).split())


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": "us/one", "budget": "5min"}, "`budget` limits the choice"),
        ({"budget": 10}, "a time with its unit"),
        ({"model": []}, "must list from 1"),
        ({"model": ["auto", "tfidf"]}, "`auto` is none"),
        ({"model": ["tfidf", "us/one"], "sweep": "auto"}, "cannot be combined with a list"),
        ({"model": "tfidf", "epochs": 2}, "takes no steps"),
        ({"revision": "v2"}, "none is named"),
    ],
)
def test_mistakes(auto, keys, words):
    with pytest.raises(ftmagic.RecipeError, match=words):
        ftmagic.train(auto(**keys))


@pytest.mark.full_stack
def test_mlflow_gets_the_winners_curve_and_a_child_for_each_candidate(auto, encoder, tmp_path):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/mlflow.db"
    os.environ["MLFLOW_EXPERIMENT_ID"] = mlflow.create_experiment("tests", str(tmp_path / "kept"))
    ftmagic.train(auto(model=["tfidf", encoder], **TUNES), "router")
    runs = mlflow.search_runs([os.environ["MLFLOW_EXPERIMENT_ID"]]).set_index("tags.mlflow.runName")
    assert runs["tags.ftmagic.model"]["router"] == runs["params.model"]["router-1"] == "tfidf"
    assert runs["metrics.seconds"][["router-1", "router-2"]].notna().all()
    assert runs["metrics.accuracy"]["router-1"] > 0.8
    assert "metrics.loss" not in runs


def test_few_validation_rows_seldom_hand_the_win_to_a_weaker_model():
    """The cheap model is right on 85% of rows. The dear one changes a tenth of its answers."""
    task, rng = (
        Task("label", PromptColumns([], True), metrics={"accuracy": Scale()}),
        random.Random(0),
    )

    def wins(rows, mended, spoilt):
        examples = [Example(str(n), "a") for n in range(rows)]
        cheap = [rng.random() < 0.85 for _ in examples]
        dear = [
            rng.random() > spoilt / 0.85 if it else rng.random() < mended / 0.15 for it in cheap
        ]
        answers = [("ba"[it], None) for it in cheap]
        leader = Rung(number=1, model="tfidf", score=0.85, is_cross_validated=True, answers=answers)
        validation = Validation(Evaluator.of(task, examples, Recorded([])))
        score = validation.estimate([Prediction("ba"[it]) for it in dear], [leader])
        rung = Rung(number=2, model="dear", parameters=1, score=score)
        return takes_the_lead(Scale(), rung, leader, [leader, rung])

    shares = pd.Series({"weaker": (30, 0.025, 0.075), "stronger": (200, 0.075, 0.025)}).map(
        lambda case: sum(wins(*case) for _ in range(200)) / 200
    )
    assert shares.weaker < 0.1
    assert shares.stronger > 0.9


def test_a_labels_name_teaches_the_head_and_is_never_scored(auto):
    table = noisy().replace({"completion": {"white": "frozen_water"}})
    run = ftmagic.train(auto(model="tfidf", data=table))
    assert run.predict(["frozen water"]).prediction.tolist() == ["frozen_water"]
    rows = [Example(f"row {n}", "blue") for n in range(10)] + name_examples(run.task)
    scored = HeadFitter(run.task, np.eye(len(rows)), rows).cross_validate(lambda *_: 0)[2]
    assert sorted(each.prompt for each in scored) == [each.prompt for each in rows[:10]]


@pytest.mark.parametrize(("eval_data", "is_learnt"), [("auto", True), (60, False)])
def test_a_head_also_fits_the_validation_rows_unless_the_user_set_them_aside(
    auto, eval_data, is_learnt
):
    """Each answer can be learnt only by heart."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=12)) for _ in range(300)]
    table = pd.DataFrame({"prompt": words, "completion": rng.choices("xyz", k=300)})
    run = ftmagic.train(auto(model=["tfidf", "us/gone"], data=table, eval_data=eval_data))
    chose = table.iloc[run._watch.facts.data.validation_numbers]
    assert (run.predict(chose).prediction == chose.completion).all() == is_learnt
    assert run.scores.scores.tuned.accuracy < 0.7
    answers = [text for text, _ in run._state.chosen.answers]
    assert (chose.completion == answers).mean() < 0.7


def test_without_evaluation_rows_the_plan_skips_what_cannot_be_compared(auto, encoder):
    planned = ftmagic.plan(auto(model=["tfidf", encoder], eval_data="none")).to_dict()
    assert [each["status"] for each in planned["candidates"]] == ["waiting", "skipped"]
