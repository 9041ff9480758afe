"""Each family trains with `model` and `data` alone, and gives back what its publisher gave."""

import json
import runpy
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import Gemma2Config, Gemma2ForCausalLM

import ftmagic
from ftmagic.models import hub
from ftmagic.models.architecture import architecture_of
from ftmagic.models.description import traits_of
from ftmagic.records.model import Layout
from ftmagic.runs.worker.job import Job
from tests.inference.test_script import losses_in
from tests.support import forks
from tests.support.families import FAMILIES, make_family, published_class, table_row
from tests.support.reports import complaints
from tests.support.runs import failing, state_of
from tests.support.tiny import OF_METHOD, colour_rows

ROWS = [row | {"prompt": row["prompt"] * 3} for row in colour_rows()]  # longer than the windows
KEYS = {"data": ROWS, "system": "Name the colour of it.", "learning_rate": 3e-3, "batch_size": 16}
IDS = torch.arange(20, 60)[None]
MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
# One of each thing that sets a family apart. `make test-slow` has the others.
QUICK = ("gemma3", "gpt_oss", "qwen3_5_moe")


def families(*quick):
    slow = pytest.mark.slow
    return [pytest.param(each, marks=() if each in quick else slow) for each in FAMILIES]


@pytest.fixture
def published(kind, tmp_path):
    return make_family(kind, tmp_path / "published")


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=IDS).logits.float()


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def assert_merged_is_the_trained_model(run, kind, published):
    expected = logits_of(run.load()[0])
    folder = run.export("merged").path
    assert tensors_in(folder).keys() == tensors_in(published).keys()
    configs = (json.loads((each / "config.json").read_text()) for each in (folder, published))
    assert len({tuple(each["architectures"]) for each in configs}) == 1
    assert (folder / "preprocessor_config.json").exists() is bool(FAMILIES[kind].tower)
    merged = published_class(kind).from_pretrained(folder, dtype=torch.float32)
    untuned = logits_of(published_class(kind).from_pretrained(published))
    # It is saved in 16 bits, and at a near tie that may choose another expert.
    share = 0.05 if torch.bfloat16 in {each.dtype for each in tensors_in(folder).values()} else 0.03
    error, effect = ((each - expected).abs().median() for each in (logits_of(merged), untuned))
    assert error < share * effect


def assert_plain_peft_gives_the_trained_model(run, kind, published):
    folder = run.export("adapter").path
    base = published_class(kind).from_pretrained(published, dtype=torch.float32)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing.*")
        model = PeftModel.from_pretrained(base, folder)
    assert get_peft_model_state_dict(model).keys() == tensors_in(folder).keys()
    torch.testing.assert_close(logits_of(model), logits_of(run.load()[0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", families(*QUICK))
@pytest.mark.usefixtures("in_process")
def test_the_default_recipe(recipe, kind, published):
    run, family = ftmagic.train(recipe(**KEYS, model=published)), FAMILIES[kind]
    report, facts = run.report.to_dict(), state_of(run).facts
    assert complaints(run.report) == []
    assert run.history.loss.iloc[-1] < 0.97 * run.history.loss.iloc[0]
    assert facts.comparison.difference < 1e-4
    packed = set() if family.is_recurrent else {"packing", "shared_prefix"}
    assert set(report["observed"]["techniques"]) == {"fused_lora", "labelled_head"} | packed
    assert report["observed"]["quantized_share"] > 0.9
    adapted = tensors_in(run.adapter)
    assert not [key for key in adapted if "vis" in key or ".experts." in key or ".gate." in key]
    if facts.model.layer_costs:  # transformers 4 loops over experts by value, which none can trace
        peak = report["observed"]["peak_bytes"]
        assert report["memory"]["predicted_bytes"] == pytest.approx(peak, rel=0.1)
    assert table_row(kind, report) in MANUAL.read_text(), "run `docs/generate.py --families`"
    assert isinstance(run.generate("sky?", max_new_tokens=3), str)
    assert_merged_is_the_trained_model(run, kind, published)


@pytest.mark.parametrize("kind", families("qwen3_5"))
@pytest.mark.usefixtures("in_process")
def test_the_adapter_fits_the_published_class(recipe, kind, published):
    run = ftmagic.train(recipe(**KEYS, model=published, quantization="none", max_steps=2))
    assert_plain_peft_gives_the_trained_model(run, kind, published)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "kto", "grpo"])
@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.usefixtures("in_process")
def test_every_other_method(recipe, kind, published, method):
    keys = OF_METHOD[method] | {"model": published, "max_steps": 2, "learning_rate": 1e-3}
    if method == "grpo":  # a random model with tied embeddings would repeat its last token
        keys["trainer"] = keys["trainer"] | {"temperature": 4}
    run = ftmagic.train(recipe(**keys))
    assert set(complaints(run.report)) <= set(keys.get("ignore", ()))
    assert all(each.any() for each in tensors_in(run.adapter).values())


@pytest.mark.parametrize("kind", ["qwen3_moe"])
@pytest.mark.parametrize("method", ["sft", "dpo", "kto"])
@pytest.mark.usefixtures("in_process")
def test_a_routers_loss_is_trls(recipe, kind, tmp_path, method):
    keys = {"data": ROWS} | OF_METHOD[method] | {"max_steps": 2, "system": KEYS["system"]}
    keys["model"] = make_family(kind, tmp_path / "published", router_aux_loss_coef=0.5)
    keys["trainer"] = {"per_device_train_batch_size": 4}
    fast, stock = (ftmagic.train(recipe(**keys, fast_path=way), way) for way in ("auto", "off"))
    assert fast.report.settings["fast_path"].observed == "on"
    assert fast.history.loss.tolist() == pytest.approx(stock.history.loss.tolist(), abs=1e-4)
    assert fast.history.grad_norm.tolist() == pytest.approx(stock.history.grad_norm.tolist(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4", "gpt_oss", "qwen3_5_moe", "nemotron_h"])
def test_it_resumes_to_the_same_bits(recipe, kind, published, forked):
    asked = recipe(**KEYS, model=published, save_every=2, max_steps=6)
    expected = tensors_in(ftmagic.train(asked, "unbroken").adapter)
    forked.faults = [(forks.kill_at, "local save", 4)]
    failing(asked)
    resumed = ftmagic.train(asked)
    assert state_of(resumed).began_after == 2
    torch.testing.assert_close(tensors_in(resumed.adapter), expected, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral3", "qwen3_moe"])
@pytest.mark.usefixtures("in_process")
def test_the_script_repeats_it(recipe, kind, published):
    run = ftmagic.train(
        recipe(**KEYS, model=published, trainer={"per_device_train_batch_size": 16})
    )
    script = run.export("script")
    runpy.run_path(str(script))
    assert losses_in(script.path.parent) == pytest.approx(run.history.loss.tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", ["gemma3"])
@pytest.mark.usefixtures("in_process")
def test_full_fine_tuning_leaves_the_tower_alone(recipe, kind, published):
    run = ftmagic.train(recipe(**KEYS | {"learning_rate": 1e-3}, model=published, lora="none"))
    assert complaints(run.report) == []
    facts = state_of(run).facts
    assert facts.model.trained_parameters == facts.observed.trainable_parameters
    assert_merged_is_the_trained_model(run, kind, published)


@pytest.mark.parametrize("kind", ["qwen3_5_moe", pytest.param("gemma3", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("in_process")
def test_a_run_of_the_first_release_keeps_its_base_and_adapters(recipe, published, monkeypatch):
    """That release took the text-only class, quantized no expert, and adapted the tower."""
    asked = recipe(model=published, max_steps=4, learning_rate=1e-3)
    with monkeypatch.context() as patch:
        patch.setattr(hub, "ModelFiles", partial(hub.ModelFiles, layout=Layout(is_flat=True)))
        whole = ftmagic.train(asked, "whole")
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 2))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(asked, "stopped")
    resumed, expected = ftmagic.train(asked, "stopped"), tensors_in(whole.adapter)
    torch.testing.assert_close(tensors_in(resumed.adapter), expected, atol=0, rtol=0)
    later = ftmagic.train(recipe(model=resumed, max_steps=1), "later")
    anew = ftmagic.train(recipe(model=published, max_steps=1), "anew")
    assert tensors_in(later.adapter).keys() == expected.keys() != tensors_in(anew.adapter).keys()
    export = later.export("merged")
    assert export.logit_difference < export.adapter_effect / 2


@pytest.mark.usefixtures("in_process")
def test_a_window_that_only_the_mask_knows_is_left_to_the_model(recipe, tmp_path):
    """Llama 4 attends in chunks, and names a body that it does not have."""
    shape = {"num_local_experts": 2, "intermediate_size_mlp": 64, "attention_chunk_size": 48}
    model = make_family("llama4_text", tmp_path, **shape)
    rows = [row | {"prompt": row["prompt"] * 4} for row in ROWS]
    report = ftmagic.check(recipe(model=model, data=rows))
    assert report.ok
    assert "only this model's own mask" in report.to_dict()["plan"]["left_out"]["packing"]


@pytest.mark.parametrize("kind", ["lfm2"])
@pytest.mark.usefixtures("in_process")
def test_recurrent_layers_get_rows_of_similar_lengths(recipe, published):
    rows = [{"prompt": "sky? " * 40, "completion": "blue"}, *colour_rows()[:7]]
    fast, stock = (
        ftmagic.plan(recipe(model=published, data=rows, fast_path=way)).to_dict()["plan"]
        for way in ("auto", "off")
    )
    assert fast["tokens_per_update"] < 0.7 * stock["tokens_per_update"]


_MAMBA = {"mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
HYBRIDS = {
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64, "mamba_n_heads": 4},
    "granitemoehybrid": _MAMBA
    | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8}
    | {"num_local_experts": 0, "shared_intermediate_size": 128},
}


@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.usefixtures("in_process")
def test_mamba_is_told_by_its_parameters_and_not_by_its_name(recipe, kind, tmp_path):
    run = ftmagic.train(recipe(model=make_family(kind, tmp_path / kind, **HYBRIDS[kind])))
    adapted = " ".join(tensors_in(run.adapter))
    assert (complaints(run.report), "in_proj" in adapted, "out_proj" in adapted) == (
        [],
        True,
        False,
    )


@pytest.mark.usefixtures("in_process")
def test_a_run_of_0_2_keeps_its_adapters_on_granites_mamba(recipe, tmp_path, monkeypatch):
    kind = "granitemoehybrid"
    asked = recipe(model=make_family(kind, tmp_path / kind, **HYBRIDS[kind]))
    with monkeypatch.context() as patch:
        patch.setattr(
            hub,
            "ModelFiles",
            partial(hub.ModelFiles, layout=Layout(mamba_classes="[MZ]amba.*Mixer")),
        )
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 2))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(asked)
    resumed = ftmagic.train(asked)
    assert (state_of(resumed).began_after, "out_proj" in str(tensors_in(resumed.adapter))) == (
        3,
        True,
    )


@pytest.mark.parametrize(("cap", "planned"), [(None, "sdpa"), (50.0, "eager")])
def test_no_kernel_is_planned_for_capped_scores(cap, planned):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    model = Gemma2ForCausalLM(Gemma2Config(**sizes, attn_logit_softcapping=cap))
    model.config._attn_implementation_internal = "sdpa"  # as transformers 5.17 loads it
    assert traits_of(architecture_of(model))["attention"] == planned
