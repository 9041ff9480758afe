"""Full fine-tuning, and 8-bit weights."""

import pytest
from transformers import AutoModelForCausalLM

import ftmagic
from tests.support.reports import complaints
from tests.support.tiny import colour_rows

pytestmark = pytest.mark.usefixtures("in_process")

PROMPTS, ANSWERS = ([row[key] for row in colour_rows()] for key in ("prompt", "completion"))


def test_full_tuning_learns_compares_exports_and_is_continued(recipe):
    run = ftmagic.train(recipe(lora="none", max_steps=40, learning_rate=3e-3))
    facts = run.report.to_dict()
    assert (complaints(run.report), run.report.settings["quantization"].observed) == ([], "none")
    assert facts["observed"]["trainable_parameters"] == facts["model"]["parameters"]
    assert run.compare().attrs["exact_match"] == {"base": 0, "tuned": 1}
    assert run.generate(PROMPTS) == ANSWERS
    AutoModelForCausalLM.from_pretrained(run.adapter)
    export = run.export("merged")
    assert export.same_answers == export.prompts
    with pytest.raises(ftmagic.FtmagicError, match="no adapter"):
        run.export("adapter")
    further = ftmagic.train(recipe(model=run, max_steps=1), "further")
    assert further.history.loss[0] < run.history.loss[0] / 20


def test_in_16_bits_the_trained_weights_stay_fp32(recipe):
    report = ftmagic.check(recipe(lora="none", precision="bf16", ignore=["bf16-on-old-gpu"]))
    seen = report.to_dict()["observed"]
    assert (report.ok, seen["adapter_dtypes"], seen["compute_dtypes"]) == (True, ["fp32"], ["bf16"])


def test_8_bit_weights_learn_and_merge(recipe):
    run = ftmagic.train(recipe(quantization="8bit", max_steps=30, learning_rate=5e-3))
    assert (complaints(run.report), run.report.settings["quantization"].observed) == ([], "8bit")
    assert run.history.loss.iloc[-1] < run.history.loss[0] / 5
    export = run.export("merged")
    assert export.logit_difference < export.adapter_effect / 10


def test_quantized_weights_cannot_be_tuned_in_full(recipe):
    with pytest.raises(ftmagic.RecipeError, match="quantized ones cannot"):
        ftmagic.plan(recipe(lora="none", quantization="4bit"))
