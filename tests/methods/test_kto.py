"""KTO in a real worker, on a tiny model."""

import pandas as pd
import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import KTOConfig, KTOTrainer

import ftmagic
from ftmagic.engine.schedule import Schedule
from ftmagic.runs.worker.training import Progress
from tests.support import forks
from tests.support.reports import errors, finding
from tests.support.rows import read
from tests.support.runs import failing, outcome, state_of
from tests.support.tiny import OF_METHOD, colour_feedback, colour_pairs

ROWS = colour_feedback()


@pytest.fixture
def rated(recipe):
    return lambda **keys: recipe(**OF_METHOD["kto"] | {"learning_rate": 1e-3} | keys)


def gradient_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    "keys",
    [{}, {"fast_path": "off"}, {"trainer": {"per_device_train_batch_size": 3}}],
    ids=["fast", "stock", "accumulated"],
)
def test_losses_and_gradients_are_those_of_plain_trl(rated, tiny_model, monkeypatch, keys):
    ours, theirs, starts = [], [], []

    def noting(progress, *arguments, model, usual=Progress.on_pre_optimizer_step, **others):
        ours.append(gradient_of(model))
        if not starts:
            model.save_pretrained("start")
            starts.append("start")
        usual(progress)

    class Noting(TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, model, **others):
            theirs.append(gradient_of(model))

    monkeypatch.setattr(Progress, "on_pre_optimizer_step", noting)
    fields = {"undesirable_weight": 1.3, "beta": 0.3}
    keys = keys | {"trainer": fields | keys.get("trainer", {}), "system": "Name the colour of it."}
    # Mostly good answers, so that the model drifts towards all of them and the KL term counts.
    rows = [row | {"label": row["label"] or n % 4 == 1} for n, row in enumerate(ROWS)]
    run = ftmagic.train(rated(**keys, data=rows, quantization="none", max_length=64))
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    def as_text(row):
        turns = [("system", keys["system"]), ("user", row["prompt"])]
        prompt = [{"role": role, "content": text} for role, text in turns]
        text = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        return row | {"prompt": text}

    monkeypatch.setattr(Dataset, "shuffle", lambda rows, seed: rows)
    order = [row for step in Schedule(len(rows), 8, 42).epoch(0) for row in step]
    options = {"max_steps": 4, "learning_rate": 1e-3, "per_device_train_batch_size": 8}
    options |= {"bf16": False, "use_cpu": True, "report_to": "none", "logging_steps": 1}
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    trainer = KTOTrainer(
        PeftModel.from_pretrained(base, "start", is_trainable=True),
        args=KTOConfig("trl", **options, **fields),
        train_dataset=Dataset.from_list([as_text(rows[row]) for row in order]),
        processing_class=tokenizer,
        callbacks=[Noting()],
    )
    trainer.train()
    logged = pd.DataFrame(trainer.state.log_history[:4])
    assert logged.kl.iloc[-1] > 0.05
    assert run.history.loss.tolist() == pytest.approx(logged.loss.tolist(), abs=1e-4)
    assert run.history.kl.tolist() == pytest.approx(logged.kl.tolist(), abs=1e-3)
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.usefixtures("in_process")
def test_it_learns_and_compares_only_with_good_answers(rated):
    run = ftmagic.train(rated(max_steps=24, eval_data=0.25, checkpointing=[0, 2]))
    history = run.history
    assert (errors(run.report), history.loss[0]) == ([], pytest.approx(0.5, abs=1e-4))
    assert run.report.settings["reference"].observed == "the base"
    assert history.margin.tail(4).mean() > 0.1
    assert history.eval_margin.count() == 8
    assert "KL " in repr(run)
    assert "row 1, an answer to avoid" in repr(run.report)
    stored = str(run.path / "data" / "train.jsonl")
    assert read(stored, method="kto")[0] == read(ROWS, method="kto")[0]
    references = run.compare(ROWS[:2]).reference
    assert (references[0], references.isna()[1]) == (ROWS[0]["completion"], True)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("loss", ["kto", "apo_zero_unpaired"])
def test_a_precomputed_reference_gives_the_same_run(rated, loss):
    live, precomputed = (
        ftmagic.train(
            rated(max_steps=6, eval_data=5, trainer={"loss_type": loss} | more), fresh=True
        )
        for more in ({}, {"precompute_ref_log_probs": True})
    )
    assert precomputed.report.settings["reference"].observed == "precomputed"
    columns = ["loss", "kl", "eval_loss"]
    assert (live.history[columns] - precomputed.history[columns]).abs().max().max() < 1e-3


@pytest.mark.slow
def test_it_resumes_after_a_kill(rated, forked):
    asked = rated(max_steps=7, save_every=2, eval_data=0.25)
    forked.faults = [(forks.kill_at, "backward", 8)]
    killed = failing(asked)
    run = ftmagic.train(asked)
    assert (run.path, state_of(run).began_after) == (killed.path, 4)
    assert outcome(run) == outcome(ftmagic.train(asked, "unbroken"))


@pytest.mark.parametrize(
    "labels",
    [[True, False], [1, 0], [1.0, -1.0], ["Yes ", "no"], ["👍", "👎"], ["thumbs_up", "DOWN"]],
)
def test_labels_are_read_as_products_store_them(labels):
    table = pd.DataFrame({"Feedback": labels, "question": ["a", "b"], "answer": ["c", "d"]})
    table.to_csv("rows.csv", index=False)
    for source in (table, "rows.csv"):
        assert [row["extras"]["label"] for row in read(source, method="kto")[0]] == [1, 0]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([ROWS[0], ROWS[1] | {"label": 4}], "row 1: `label` holds `4`. Write `true` or 1"),
        ([ROWS[0] | {"label": None}], "`label` is empty"),
        ([ROWS[0], {"prompt": "a", "completion": "b"}], "the row has no `label`"),
        ([{"q": "a", "a": "b", "ok": 1}], "columns: {prompt: q, completion: a, label: ok}"),
        ([{"prompt": "a", "completion": "b"}], "label: NAME"),
        ([{"text": "a", "label": 1}], "label: label"),
        (colour_pairs(), "Add `method: dpo`"),
    ],
)
def test_rows_that_it_cannot_learn_from_are_refused_with_the_cure(rated, rows, words):
    with pytest.raises(ftmagic.DataError) as caught:
        ftmagic.train(rated(data=rows))
    assert words in str(caught.value)


@pytest.mark.usefixtures("in_process")
def test_only_the_last_answer_of_a_conversation_is_rated(rated):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(
            ["user", "assistant"] * 2, ["sky?", "red", "grass?", "green"], strict=True
        )
    ]
    report = ftmagic.plan(
        rated(data=[{"messages": turns, "ok": n < 1} for n in range(4)], columns={"label": "ok"})
    )
    pieces = report.to_dict()["data"]["previews"][0]["pieces"]
    assert "".join(each["text"] for each in pieces if each["trained"]) == "green<|im_end|>"
    assert (
        "desirable_weight: 3, undesirable_weight: 1}"
        in finding(report, "kto-labels-unbalanced").fix
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"batch_size": 1}, "2 or more"),
        ({"trainer": {"loss_type": "sigmoid"}}, "must be `kto` or"),
        ({"method": "sft", "columns": {"label": "label"}}, "is for `method: kto` alone"),
    ],
)
def test_keys_that_it_cannot_take_are_named(rated, keys, words):
    with pytest.raises(ftmagic.RecipeError, match=words):
        ftmagic.plan(rated(**keys))
