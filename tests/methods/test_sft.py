from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTTrainer

import ftmagic
from ftmagic.engine.schedule import Schedule
from ftmagic.methods.sft.trainer import MethodTrainer
from ftmagic.models import libraries
from tests.support.reports import finding
from tests.support.tiny import MAY_LEAK, colour_rows

pytestmark = pytest.mark.usefixtures("in_process")

# Emulated bf16 is slow, but not on a model this small.
BF16 = {"precision": "bf16", "ignore": ["bf16-on-old-gpu"]}


def losses(recipe):
    return ftmagic.train(recipe, fresh=True).history.loss.tolist()


def test_the_first_loss_is_the_mean_over_the_steps_answer_tokens(recipe, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    each_token = []
    for index in next(Schedule(16, 8, 42).epoch(0)):
        row = colour_rows()[index]
        prompt = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        start = len(tokenizer(prompt).input_ids)
        ids = torch.tensor(tokenizer(f"{prompt}{row['completion']}<|im_end|>").input_ids)
        logits = model(ids[None]).logits[0, start - 1 : -1]
        each_token += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none")
    expected = torch.stack(each_token).mean().item()
    assert losses(recipe(quantization="none"))[0] == pytest.approx(expected, abs=1e-5)


def test_losses_agree_however_a_step_is_split(recipe, monkeypatch):
    def history(rows, **keys):
        split = {"per_device_train_batch_size": rows}
        keys |= {"batch_size": 7, "max_steps": 6, "learning_rate": 1e-3, "eval_data": 0.25}
        run = ftmagic.train(recipe(trainer=split, **keys), fresh=True)
        return run.history[["loss", "eval_loss"]].dropna()

    whole = history(7)
    assert len(whole) >= 3
    for other in (history(1), history(3), history(2, checkpointing="on")):
        assert (other - whole).abs().max().max() < 1e-4

    # The fault: each micro-batch's own mean gives a short answer the weight of a long one.
    def mean_of_means(self, model, inputs, num_items_in_batch=None):
        loss = SFTTrainer.compute_loss(self, model, inputs)
        return loss / self.current_gradient_accumulation_steps

    monkeypatch.setattr(MethodTrainer, "compute_loss", mean_of_means)
    assert (history(1, fast_path="off").loss - whole.loss).abs().max() > 1e-2


def test_the_seed_fixes_the_run(recipe):
    assert losses(recipe(seed=1)) == losses(recipe(seed=1)) != losses(recipe(seed=2))


def test_epochs_are_shuffled_afresh(recipe):
    history = ftmagic.train(recipe(max_steps=None, epochs=2.5, learning_rate=1e-6)).history
    assert history.epoch.tolist() == [0.5, 1, 1.5, 2, 2.5]
    assert history.loss[0] != pytest.approx(history.loss[2], abs=0.05)
    assert history.tokens[3] == 2 * history.tokens[1]


def test_adapters_stay_fp32_where_trl_would_narrow_them(recipe, monkeypatch):
    run = ftmagic.train(recipe(**BF16))
    observed = run.report.to_dict()["observed"]
    assert (observed["compute_dtypes"], observed["autocast"]) == (["bf16"], "bf16")
    assert set(observed["stored_bytes"]) == {"nf4", "bf16"}
    saved = load_file(run.adapter / "adapter_model.safetensors")
    assert {tensor.dtype for tensor in saved.values()} == {torch.float32}

    monkeypatch.setattr("ftmagic.engine.trainer._keeping_fp32", nullcontext)
    assert "bf16" in finding(ftmagic.check(recipe(**BF16)), "fp16-scaler-dtype").message


def test_evaluation_does_not_change_training(recipe, monkeypatch):
    keys = {"learning_rate": 1e-2, "lora": {"dropout": 0.2}}
    evaluated = recipe(eval_data=colour_rows()[:2], **keys, **MAY_LEAK)
    expected = losses(recipe(eval_data="none", **keys))
    assert losses(evaluated) == expected
    if libraries.import_bitsandbytes().functional.has_avx512bf16():
        # The fault, on CPUs that have it: the first evaluation repacks the frozen weights.
        monkeypatch.setattr("ftmagic.models.loading.keep_4bit_layout", lambda model: None)
        assert losses(evaluated)[-1] != pytest.approx(expected[-1], abs=1e-2)


def test_bitsandbytes_still_has_the_switch_for_repacking():
    assert hasattr(
        libraries.import_bitsandbytes().nn.Linear4bit(64, 64), "support_avx512bf16_for_cpu"
    )
