"""DPO in a real worker, on a tiny model."""

import math
from contextlib import nullcontext

import pytest
from safetensors import safe_open

import ftmagic
from ftmagic.methods import trainers
from ftmagic.recipe.derived import lora_of
from tests.support.reports import complaints, errors, finding
from tests.support.tiny import OF_METHOD, colour_pairs

pytestmark = pytest.mark.usefixtures("in_process")

LN_2 = pytest.approx(math.log(2), abs=1e-4)


@pytest.fixture
def pairs(recipe):
    return lambda **keys: recipe(**OF_METHOD["dpo"] | {"learning_rate": 1e-3} | keys)


def test_it_starts_at_ln_2_raises_the_margin_and_evaluates_while_recomputing(pairs):
    run = ftmagic.train(pairs(max_steps=10, eval_data=0.25, checkpointing=[0, 2]))
    history, reference = run.history, run.report.settings["reference"]
    assert {*complaints(run.report)} <= {"held-out-loss-rising"}  # so few rows are learnt by heart
    assert history.loss[0] == LN_2
    assert (reference.observed, reference.detail) == ("the base", "first loss 0.693 = ln 2")
    assert history.margin.iloc[-1] > 0.1
    assert history.eval_margin.count() == 5
    assert run.report.to_dict()["observed"]["recomputed"] == [0, 2]
    assert "Margin" in repr(run)
    assert run.compare().reference[0] in {row["chosen"] for row in colour_pairs()}


def test_trl_alone_would_lose_the_choice_of_layers(pairs, monkeypatch):
    monkeypatch.setattr(trainers, "checkpointing_hidden", nullcontext)
    # With transformers 4 it also comes back as the reentrant kind.
    assert errors(ftmagic.check(pairs(checkpointing=[0, 2]))) in (
        ["gc-silently-off"],
        ["gc-no-grads"],
    )


def test_the_losses_are_those_of_plain_trl(pairs, tiny_model):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
    from trl import DPOConfig, DPOTrainer

    from ftmagic.models.loading import attach_adapters

    asked = pairs(batch_size=16, max_steps=3, quantization="none", system="Name the colour of it.")
    run = ftmagic.train(asked)
    assert "a shared prefix once" in run.report.settings["fast_path"].reason
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    def as_text(row):
        turns = [("system", asked.system), ("user", row["prompt"])]
        prompt = [{"role": role, "content": text} for role, text in turns]
        text = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        return row | {"prompt": text}

    set_seed(0)
    options = {"max_steps": 3, "learning_rate": 1e-3, "per_device_train_batch_size": 16}
    options |= {"bf16": False, "use_cpu": True, "report_to": "none", "logging_steps": 1}
    trainer = DPOTrainer(
        attach_adapters(
            AutoModelForCausalLM.from_pretrained(tiny_model), lora_of(asked), asked.seed
        ),
        args=DPOConfig("trl", **options),
        train_dataset=Dataset.from_list([as_text(row) for row in colour_pairs()]),
        processing_class=tokenizer,
    )
    trainer.train()
    expected = [entry["loss"] for entry in trainer.state.log_history[:3]]
    assert run.history.loss.tolist() == pytest.approx(expected, abs=1e-4)
    assert expected[-1] < 0.68


def test_every_way_of_computing_it_gives_one_run(pairs):
    ipo = {"loss_type": "ipo", "ld_alpha": 0.5}
    first, *others = (
        ftmagic.train(pairs(max_steps=3, **keys), fresh=True)
        for keys in (
            {"trainer": ipo},
            {"trainer": ipo | {"per_device_train_batch_size": 3}, "fast_path": "off"},
            {"trainer": ipo | {"precompute_ref_log_probs": True}},
        )
    )
    assert others[1].report.settings["reference"].observed == "precomputed"
    for run in others:
        assert run.history.loss.tolist() == pytest.approx(first.history.loss.tolist(), rel=1e-4)


def test_after_a_run_the_reference_is_that_run_and_stays_out_of_the_result(recipe, pairs):
    tuned = ftmagic.train(recipe(learning_rate=5e-3, precision="auto"), "tuned")
    run = ftmagic.train(pairs(model=tuned, precision="auto", max_steps=2))
    assert (run.report.settings["reference"].observed, run.history.loss[0]) == ("the start", LN_2)
    export = run.export("adapter")
    assert not (export.path / "ref").exists()
    with safe_open(export.path / "adapter_model.safetensors", "pt") as weights:
        assert len(weights.keys()) == run.report.to_dict()["observed"]["trainable_tensors"]


def test_a_reference_that_is_another_model_is_caught(recipe, pairs, monkeypatch):
    tuned = ftmagic.train(recipe(learning_rate=5e-3), "tuned")
    monkeypatch.setattr(
        "ftmagic.methods.reference.PreferenceMethod.reference", lambda *_, **__: "base"
    )
    assert errors(ftmagic.check(pairs(model=tuned))) == ["dpo-reference"]


def test_full_tuning_precomputes_its_reference(pairs):
    run = ftmagic.train(pairs(lora="none", eval_data=0.25, learning_rate=1e-4, epochs=6))
    assert (run.report.settings["reference"].observed, run.history.loss[0]) == ("precomputed", LN_2)
    assert run.history.margin.tail(4).mean() > 0


def test_pairs_that_are_equal_or_become_so_are_named_and_left_out(pairs):
    opening = "blue " * 30
    rows = [
        *colour_pairs(),
        {"prompt": "sky?", "chosen": "blue", "rejected": "blue"},
        {"prompt": "sea?", "chosen": f"{opening}green", "rejected": f"{opening}red"},
    ]
    report = ftmagic.plan(pairs(data=rows, max_length=40))
    equal, cut = (each for each in report.findings if each.id == "dpo-pairs-equal")
    assert (equal.evidence, cut.evidence) == ("list, row 16", "list, row 17")
    assert report.to_dict()["data"]["rows"] == 16
    assert finding(ftmagic.plan(pairs(data=rows[:-2])), "dpo-pairs-equal").level == "ok"


def test_rows_of_another_method_are_refused_with_the_line_to_write(recipe):
    with pytest.raises(ftmagic.DataError, match="chosen: NAME"):
        ftmagic.plan(recipe(method="dpo"))
    with pytest.raises(ftmagic.DataError, match="Add `method: dpo`"):
        ftmagic.plan(recipe(data=colour_pairs()))
