"""A named encoder, from its table to each of its exports."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoTokenizer, pipeline

import ftmagic
from ftmagic.engine.encoder_training import EncoderTrainer, batches
from ftmagic.runs.worker.job import Job
from ftmagic.serving.encoder import like_lengths
from ftmagic.serving.predictor import Example
from tests.support.encoders import (
    FAMILIES,
    LEARNS,
    PAIR_COLUMNS,
    make_encoder,
    pairs,
    tickets,
    weights_of,
)
from tests.support.mock_hub import MAY_WRITE
from tests.support.reports import complaints, finding
from tests.support.runs import calibrated, failing, model_of
from tests.support.seeing import painted

pytestmark = pytest.mark.usefixtures("in_process")
needs_onnx = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs ONNX Runtime")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def asked(recipe, encoder):
    return lambda **keys: recipe(**{"model": encoder, "data": tickets()} | LEARNS | keys)


@pytest.fixture(scope="module")
def run(train_once, encoder):
    return train_once(model=encoder, data=tickets(), **LEARNS)


def test_it_learns_and_its_panel_is_observed(run):
    assert run.scores.to_dict()["tuned"]["accuracy"]["value"] > 0.9
    assert "LEARNT" in repr(run)
    assert run.history.loss[-5:].mean() < run.history.loss[:5].mean()
    seen = {name: each.observed for name, each in run.report.settings.items()}
    assert (seen["precision"], seen["checkpointing"], seen["device_map"]) == ("fp32", "off", "cpu")
    assert "quantization" not in seen
    assert complaints(run.report) == []
    assert run.evaluate(metrics=["accuracy", "macro_f1"]).rows.equals(run.scores.rows)


def test_all_but_the_embedding_table_is_trained(run, encoder):
    before, after = (AutoModel.from_pretrained(it).state_dict() for it in (encoder, run.adapter))
    unmoved = {name for name in before if before[name].equal(after[name])}
    assert {name for name in unmoved if "pooler" not in name and "key.bias" not in name} == {
        "embeddings.word_embeddings.weight"
    }


def test_predict_says_what_is_empty_or_cut_and_reads_special_tokens_as_text(run):
    result = run.predict(["my sky", None, "snow " * 100], probabilities=True)
    assert result.prediction.fillna("").tolist() == ["blue", "", "white"]
    assert result.reason.fillna("").tolist() == [
        *("", "The prompt is empty."),
        "The prompt was cut at 64 tokens.",
    ]
    assert result.filter(like="probability").iloc[0].sum() == pytest.approx(1)
    ((tokens,),) = model_of(run).classifier.features.tokens([Example("a [SEP] b")])
    assert tokens.ids.count(2) == 1


def test_long_training_rows_are_named(asked):
    table = tickets()
    table.loc[:2, "prompt"] += " old" * 80
    cut = finding(ftmagic.plan(asked(data=table, eval_data="none")), "truncation-removes-answer")
    assert (cut.level, "3 rows" in cut.message, "row 0" in cut.evidence) == ("warning", True, True)


def uncalibrated(run, texts):
    return [each.confidence for each in model_of(run).classifier.predict([*map(Example, texts)])]


@pytest.mark.parametrize("kind", FAMILIES)
def test_merged_answers_alike_in_a_plain_pipeline(asked, kind, tmp_path):
    run = ftmagic.train(asked(model=make_encoder(tmp_path / kind, kind), max_steps=3))
    export, texts = run.export("merged", tmp_path / "out"), tickets(12, 1).prompt.tolist()
    assert (export.ok, export.same_answers) == (True, export.prompts)
    theirs = pd.DataFrame(pipeline("text-classification", str(export))(texts, batch_size=4))
    ours = run.predict(texts)
    assert theirs.label.tolist() == ours.prediction.tolist()
    assert [*theirs.score] == pytest.approx(uncalibrated(run, texts), abs=0.01)
    assert "auto_map" not in json.loads((export.path / "config.json").read_text())


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_it_keeps_the_pooling_and_the_prompt_that_the_model_states(asked, hub, pooling, tmp_path):
    folder = make_encoder(tmp_path / "own", pooling=pooling, prompts={"Classification": "this: "})
    name = hub.add(f"us/{pooling}-embedder", folder)
    run = ftmagic.train(asked(model=f"frozen:{name}", learning_rate="auto", max_steps=None))
    inputs = AutoTokenizer.from_pretrained(folder)("this: my old sky", return_tensors="pt")
    states = AutoModel.from_pretrained(folder)(**inputs)[0][0].detach()
    due = states[0] if pooling == "cls" else states.mean(0)
    ours = model_of(run).classifier.features.of([Example("my old sky")])[0][0]
    assert ours == pytest.approx(((due - due.mean()) / (due - due.mean()).norm()).numpy(), abs=1e-5)
    assert run.export("merged").ok


def test_tags_and_numbers(asked):
    answers = [["card"], ["lost", "cash"], ["cash", "card", "pin"], ["pin"]]
    run = ftmagic.train(asked(data=tickets(answers=answers), max_steps=150))
    table = tickets(8, 1, answers)
    assert [*map(set, run.predict(table).prediction)] == [*map(set, table.completion)]
    model, _ = run.load()
    assert model.config.problem_type == "multi_label_classification"
    assert run.export("merged").same_answers == 30

    prices = [1000.5, 4364.25, 4800.0, 12000.0]
    run = ftmagic.train(asked(data=tickets(answers=prices), max_steps=150))
    table = tickets(8, 1, prices)
    scores = run.scores.scores.loc["mae"]
    assert scores.tuned < scores.constant / 2
    assert run.predict(table).prediction.between(min(prices), max(prices)).all()
    assert run.export("merged").ok


def test_two_columns_are_a_pair(asked):
    run = ftmagic.train(asked(data=pairs(), columns=PAIR_COLUMNS, max_steps=3))
    table, read = pairs(6, 1), pipeline("text-classification", str(run.export("merged")))
    rows = zip(table["first"], table.second, strict=True)
    theirs = pd.DataFrame(read([{"text": first, "text_pair": second} for first, second in rows]))
    ours = run.predict(table)
    assert ours.prediction.dtype == "boolean"
    assert calibrated(run, [*theirs.score]) == pytest.approx([*ours.confidence], abs=0.01)


@needs_onnx
@pytest.mark.parametrize(("kind", "quantization"), [("mpnet", None), ("bert", "int8")])
def test_onnx_runs_in_onnx_runtime(asked, kind, quantization, tmp_path):
    import onnxruntime

    run = ftmagic.train(asked(model=make_encoder(tmp_path / kind, kind)))
    export, texts = run.export("onnx", quantization=quantization), ["sky", "what is this snow 7"]
    assert (export.ok, export.program) == (True, "ONNX Runtime")
    inputs = AutoTokenizer.from_pretrained(export.path)(texts, padding=True, return_tensors="np")
    (logits,) = onnxruntime.InferenceSession(export.path / "model.onnx").run(None, dict(inputs))
    names = json.loads((export.path / "config.json").read_text())["id2label"]
    assert [names[str(n)] for n in logits.argmax(1)] == run.predict(texts).prediction.tolist()


@pytest.mark.full_stack
@pytest.mark.slow
def test_the_mlflow_model_needs_no_ftmagic(run):
    code = """import sys; sys.modules["ftmagic"] = None
import mlflow, pandas
table = pandas.DataFrame({"prompt": ["my sky", "old snow", " "]})
print(mlflow.pyfunc.load_model(sys.argv[1]).predict(table).to_json())"""
    said = subprocess.check_output([sys.executable, "-c", code, run.export("mlflow", Path("out"))])
    served, ours = json.loads(said.splitlines()[-1]), run.predict(["my sky", "old snow"])
    assert [*served["prediction"].values()] == ["blue", "white", None]
    assert [*served["confidence"].values()][:2] == pytest.approx(ours.confidence.tolist())


def test_a_push_holds_the_classifier_and_no_path(run, hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", MAY_WRITE)
    run.export("hub", "us/router")
    pushed = hub.repositories["us/router"].revisions["main"]
    assert pipeline("text-classification", str(pushed))("my sky")[0]["label"] == "blue"
    assert not any(bytes(tmp_path.parent) in each.read_bytes() for each in pushed.iterdir())


def test_it_resumes_bit_for_bit(asked, monkeypatch):
    monkeypatch.setattr("ftmagic.engine.encoder_training._without_dropout", lambda body: None)
    recipe = asked(keep="best", checkpointing="on")
    whole = ftmagic.train(recipe, "whole")
    assert whole.report.settings["checkpointing"].observed == "on"
    with monkeypatch.context() as patch:
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 14))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(recipe, "stopped")
    stopped = ftmagic.open_run("stopped")
    assert stopped.predict(["my sky"]).prediction.notna().all()
    resumed = stopped.resume()
    assert "after step 14" in repr(resumed)
    assert weights_of(resumed) == weights_of(whole)
    columns = ["loss", "eval_loss", "eval_accuracy", "tokens"]
    assert resumed.history[columns].equals(whole.history[columns])


def test_neither_the_trial_nor_a_sweep_changes_what_is_learnt(asked, run, monkeypatch):
    swept = ftmagic.train(asked(learning_rate="auto", sweep={"learning_rate": [0.5, 2e-3]}))
    assert swept.candidates.status.tolist() == ["dropped", "won"]
    assert weights_of(swept) == weights_of(run)
    observed = ftmagic.check(asked())._state.facts.observed
    monkeypatch.setattr(EncoderTrainer, "trial", lambda _: observed)
    assert weights_of(ftmagic.train(asked(), "untried")) == weights_of(run)


def test_memory_that_runs_out_in_the_trial_halves_the_micro_batches(asked, monkeypatch):
    trial = EncoderTrainer.trial

    def limited(trainer):
        if trainer.plan.micro_batch_tokens > 50:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return trial(trainer)

    monkeypatch.setattr(EncoderTrainer, "trial", limited)
    assert 25 <= ftmagic.check(asked()).to_dict()["plan"]["micro_batch_tokens"] <= 50


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"lora": {"r": 4}}, "`lora` is for a decoder"),
        ({"quantization": "4bit"}, "`quantization` is for a decoder"),
        ({"system": "Be brief."}, "`system` is for a decoder"),
        ({"trainer": {"neftune_noise_alpha": 5}}, "`trainer.neftune_noise_alpha` is for"),
        ({"data": tickets().assign(completion=lambda it: it.prompt)}, "answers are free text"),
        ({"data": painted(9), "eval_data": "none"}, "hold images"),
    ],
)
def test_what_only_a_decoder_can_train_is_refused_by_name(asked, keys, words):
    assert words in " ".join(each.message for each in failing(asked(**keys)).report.findings)


def test_what_only_a_decoder_can_do_is_refused_by_name(run, recipe):
    for words, call in {
        "`generate` is for a model that writes": lambda: run.generate("sky"),
        "`compare` is for": run.compare,
        "`schema` is for": lambda: run.predict(["sky"], schema={"type": "string"}),
        "`constrain=False` is for": lambda: run.predict(["sky"], constrain=False),
        "`gguf` is a format for a decoder": lambda: run.export("gguf"),
        "Only a decoder's run can be continued": lambda: ftmagic.train(recipe(model=run)),
    }.items():
        with pytest.raises(ftmagic.FtmagicError, match=words):
            call()


def test_a_run_needs_its_base_no_longer(asked, tmp_path):
    run = ftmagic.train(asked(model=make_encoder(tmp_path / "base"), max_steps=2))
    (tmp_path / "base").rename(tmp_path / "gone")
    assert ftmagic.open_run(run.path).predict(["sky"]).prediction.notna().all()


@pytest.mark.parametrize("seed", range(5))
def test_batches_take_each_row_once_and_stay_within_their_tokens(seed):
    draw = np.random.RandomState(seed)
    lengths, size = draw.randint(1, 90, draw.randint(1, 900)).tolist(), draw.randint(1, 40)
    epoch = [rows for rows, _ in zip(batches(lengths, size, seed), lengths[::size], strict=False)]
    assert sorted(row for rows in epoch for row in rows) == [*range(len(lengths))]
    split = list(like_lengths(lengths, 256))
    assert sorted(row for rows in split for row in rows) == [*range(len(lengths))]
    assert all(len(rows) * max(lengths[n] for n in rows) <= 256 for rows in split)


def test_memory_is_planned_for_the_longest_row_and_not_for_the_models_limit(asked):
    tight, roomy = (ftmagic.plan(asked(max_length=n)).to_dict()["memory"] for n in (32, "auto"))
    assert tight["predicted_bytes"] == roomy["predicted_bytes"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_on_a_gpu_it_trains_in_the_cards_precision(asked, kind, tmp_path):
    run = ftmagic.train(asked(model=make_encoder(tmp_path / kind, kind), precision="auto"))
    seen = run.report.settings
    due = "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
    assert (seen["precision"].observed, seen["device_map"].observed) == (due, "cuda:0")
    assert run.predict(["my sky"]).prediction.tolist() == ["blue"]
    assert run.export("merged").ok


@pytest.mark.slow
@pytest.mark.full_stack
def test_sparks_executors_predict_as_pandas_does(run, spark, monkeypatch):
    monkeypatch.setattr("ftmagic.inference.on_spark.is_one_machine", lambda session: False)
    table = tickets(6, 1)[["prompt"]]
    expected = run.predict(table)
    monkeypatch.delattr("ftmagic.api.predicting.held_model")
    actual = run.predict(
        spark.createDataFrame(table.to_numpy().tolist(), "prompt string")
    ).collect()
    assert [row.prediction for row in actual] == expected.prediction.tolist()
