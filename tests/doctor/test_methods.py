"""The doctor on the user's own DPO and GRPO trainers."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

import ftmagic
from tests.support.reports import complaints, errors, finding
from tests.support.tiny import colour_pairs, make_model, share_of_vowels

QUIET = {"bf16": False, "use_cpu": True, "report_to": "none", "max_steps": 2, "logging_steps": 1}


def parts(folder):
    return {
        "model": AutoModelForCausalLM.from_pretrained(folder),
        "processing_class": AutoTokenizer.from_pretrained(folder),
        "peft_config": LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    }


def dpo(folder, rows=(), fields=(), **others):
    dataset = Dataset.from_list([*colour_pairs(), *rows])
    args = DPOConfig("out", learning_rate=1e-4, **QUIET, **dict(fields))
    return DPOTrainer(args=args, train_dataset=dataset, **parts(folder) | others)


def grpo(folder, reward=share_of_vowels, **fields):
    dataset = Dataset.from_list([{"prompt": row["prompt"]} for row in colour_pairs()])
    sizes = {"num_generations": 4, "max_completion_length": 6, "per_device_train_batch_size": 4}
    args = GRPOConfig(
        "out", learning_rate=1e-3, gradient_accumulation_steps=2, **QUIET, **sizes, **fields
    )

    def score(completions, **others):
        return reward(completions)

    return GRPOTrainer(args=args, train_dataset=dataset, reward_funcs=score, **parts(folder))


def test_no_ref_model_is_normal_and_proved(tiny_model):
    report = ftmagic.check(trainer := dpo(tiny_model))
    assert (trainer.ref_model, complaints(report)) == (None, [])
    assert report.settings["reference"].detail == "first loss 0.693 = ln 2"
    assert "Evaluation works" in finding(report, "dpo-reference").message


def test_another_reference_and_equal_pairs_are_reported(tiny_model, tmp_path):
    other = AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "other", seed=1))
    equal = [{"prompt": "sky?", "chosen": "blue", "rejected": "blue"}]
    report = ftmagic.check(dpo(tiny_model, equal, ref_model=other))
    assert set(complaints(report)) == {"dpo-reference", "dpo-pairs-equal"}


@pytest.mark.full_stack
def test_a_choice_of_layers_is_refused_since_it_crashes_trls_dpo(tiny_model):
    trainer = dpo(tiny_model, fields={"gradient_checkpointing_kwargs": {"every_n_layers": 2}})
    assert errors(ftmagic.check(trainer)) == ["gc-partial-dpo"]
    with pytest.raises((TypeError, ValueError), match="every_n_layers"):
        trainer.train()


def test_grpo_is_sampled_and_tried_and_then_trains_as_if_unchecked(tiny_model):
    def trained(trainer):
        trainer.train()
        return torch.cat([p.flatten() for p in trainer.model.parameters() if p.requires_grad])

    report = ftmagic.check(trainer := grpo(tiny_model))
    assert complaints(report) == ["completions-cut-off"]
    assert (report.settings["rewards"].observed, report.to_dict()["observed"]["steps"]) == (
        "they differ",
        2,
    )
    assert torch.equal(trained(trainer), trained(grpo(tiny_model)))


def test_a_constant_reward_is_caught(tiny_model):
    trainer = grpo(tiny_model, lambda completions: [0.5] * len(completions))
    assert errors(ftmagic.check(trainer)) == ["reward-constant"]


@pytest.mark.parametrize("is_disabled", [False, True])
def test_sampling_under_dropout_is_caught(tmp_path, is_disabled):
    folder = make_model(tmp_path / "gpt2", "gpt2", resid_pdrop=0.6, tie_word_embeddings=False)
    report = ftmagic.check(grpo(folder, disable_dropout=is_disabled))
    assert ("gc-generation-broken" in complaints(report)) != is_disabled
