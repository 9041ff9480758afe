"""Experts in 4 bits, adapters on them, and checkpoints that are published quantized."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ftmagic
from ftmagic.models.experts import pack_mxfp4
from ftmagic.models.hub import ModelFiles
from ftmagic.models.loading import attach_adapters, load_base
from ftmagic.records.model import LoraSpec
from tests.models.test_families import (
    IDS,
    KEYS,
    assert_merged_is_the_trained_model,
    assert_plain_peft_gives_the_trained_model,
    logits_of,
    tensors_in,
)
from tests.support.families import make_family
from tests.support.reports import complaints, errors, finding
from tests.support.runs import state_of
from tests.support.tiny import OF_METHOD, make_tokenizer

pytestmark = pytest.mark.usefixtures("in_process")
IN_4_BITS = {"device": "cpu", "precision": "fp32", "quantization": "4bit"}
fused = pytest.mark.skipif(
    transformers.__version__ < "5", reason="Only gpt-oss has fused experts in transformers 4."
)


def test_no_unpacked_expert_is_kept_for_the_backward_pass(tmp_path):
    base = load_base(ModelFiles("tiny", make_family("gpt_oss", tmp_path)), **IN_4_BITS)
    model = attach_adapters(base, LoraSpec(4, 8, 0, ("all-linear",)), seed=0).train()
    experts, kept = base.model.layers[0].mlp.experts, []
    assert experts.parametrizations.down_proj.original.dtype == torch.uint8
    with torch.autograd.graph.saved_tensors_hooks(lambda it: kept.append(it) or it, lambda it: it):
        model(input_ids=IDS[:, :5]).logits.sum().backward()
    frozen = {each.untyped_storage().data_ptr() for each in model.parameters()}
    made = (each.untyped_storage() for each in kept)
    assert max(each.nbytes() for each in made if each.data_ptr() not in frozen) < 20_000
    assert experts.down_proj.nbytes > 200_000


@pytest.mark.parametrize("kind", ["gpt_oss", pytest.param("qwen3_moe", marks=fused)])
def test_adapters_on_experts(recipe, tmp_path, kind):
    keys = KEYS | {"model": make_family(kind, tmp_path / "base"), "lora": {"experts": True, "r": 4}}
    run = ftmagic.train(recipe(**keys))
    assert complaints(run.report) == []
    on_experts = [each for key, each in tensors_in(run.adapter).items() if ".experts." in key]
    assert len(on_experts) >= 8
    assert all(each.any() for each in on_experts)
    facts = state_of(run).facts
    assert facts.model.adapter_parameters == facts.observed.trainable_parameters
    later = ftmagic.train(recipe(**OF_METHOD["dpo"], model=run, max_steps=1), "later")
    assert state_of(later).facts.observed.first_drift < 1e-5
    assert_merged_is_the_trained_model(run, kind, keys["model"])
    unquantized = ftmagic.train(recipe(**keys, quantization="none", max_steps=2), "unquantized")
    assert_plain_peft_gives_the_trained_model(unquantized, kind, keys["model"])


@fused
def test_an_adapter_beside_shared_experts_is_copied_and_loads_in_plain_peft(recipe, tmp_path):
    """PEFT would take `gate_proj` in its config for the routed experts' too."""
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    base = make_family("qwen2_moe", tmp_path / "base", **shape, num_hidden_layers=3)
    run = ftmagic.train(recipe(**OF_METHOD["dpo"], model=base, quantization="none", max_steps=2))
    assert_plain_peft_gives_the_trained_model(run, "qwen2_moe", base)


def test_what_8_bits_leave_unquantized_is_named_with_its_size(recipe, tmp_path):
    report = ftmagic.check(recipe(model=make_family("gpt_oss", tmp_path), quantization="8bit"))
    assert report.to_dict()["observed"]["quantized_share"] < 0.1
    assert "`mlp.experts.gate_up_proj` (1 MiB)" in finding(report, "quantized-share-low").message


def test_a_30b_mixture_is_planned_at_17_gb(recipe, tmp_path):
    shape = {"hidden_size": 2048, "num_hidden_layers": 48, "vocab_size": 151_936, "head_dim": 128}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4}
    transformers.Qwen3MoeConfig(**shape, **experts, **heads).save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    report = ftmagic.plan(recipe(model=tmp_path / "base", precision="auto"), gpu="L4")
    assert report.to_dict()["memory"]["by_component"]["weights"] == pytest.approx(17e9, rel=0.03)
    assert complaints(report) == ["model-unusable"], "it has no weights"
    assert report.ok


def in_mxfp4(folder):
    """Random codes and scales in the place of the experts, laid out as gpt-oss is published."""
    weights, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for key in [key for key, each in weights.items() if each.dim() == 3]:
        experts, inputs, outputs = weights.pop(key).shape
        shape, byte = (experts, outputs, inputs // 32), {"generator": random, "dtype": torch.uint8}
        weights[f"{key}_blocks"] = torch.randint(256, (*shape, 16), **byte)
        weights[f"{key}_scales"] = torch.randint(118, 122, shape, **byte)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_mxfp4_is_trained_as_it_is_published(recipe, tmp_path):
    base = in_mxfp4(make_family("gpt_oss", tmp_path / "base"))
    packed, unpacked = (
        load_base(ModelFiles("tiny", base), **IN_4_BITS | {"quantization": each})
        for each in ("4bit", "none")
    )
    for name in ("gate_up_proj", "down_proj"):
        ours, theirs = (
            getattr(each.model.layers[1].mlp.experts, name) for each in (packed, unpacked)
        )
        assert torch.equal(ours, theirs.float())
    run = ftmagic.train(recipe(**KEYS, model=base))
    report = run.report.to_dict()
    assert complaints(run.report) == []
    assert run.report.settings["quantization"].observed == "4bit"
    weights = report["memory"]["by_component"]["weights"]
    assert sum(report["observed"]["stored_bytes"].values()) == pytest.approx(weights, rel=0.05)
    exported = run.export("merged")
    assert "quantization_config" not in (exported.path / "config.json").read_text()
    assert exported.same_answers == exported.prompts


def test_mxfp4_keeps_every_value_whatever_a_blocks_largest():
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for largest in range(8):
        weight = sizes[torch.randint(largest + 1, (2, 64, 3))] * torch.tensor([2.0**-9, -1, 32])
        codes, unpack = pack_mxfp4(weight)
        assert torch.equal(unpack(codes), weight)


@pytest.mark.parametrize(
    ("options", "stored"),
    [({"load_in_8bit": True}, "8bit"), ({"load_in_4bit": True}, "4bit")],
    ids=["int8", "fp4"],
)
def test_what_bitsandbytes_stored_is_trained_as_it_is(recipe, tiny_model, options, stored):
    config = transformers.BitsAndBytesConfig(**options)
    loader = transformers.AutoModelForCausalLM.from_pretrained
    loader(tiny_model, quantization_config=config, device_map="cpu").save_pretrained("stored")
    make_tokenizer().save_pretrained("stored")
    run = ftmagic.train(recipe(model="./stored", max_steps=2))
    assert (complaints(run.report), run.report.settings["quantization"].observed) == ([], stored)
    assert errors(ftmagic.plan(recipe(model="./stored", quantization="none"))) == [
        "checkpoint-not-trainable"
    ]


@pytest.mark.parametrize(
    ("method", "ending"), [("fp8", "FP8"), ("awq", "AWQ"), ("gptq", "GPTQ-Int4")]
)
def test_other_formats_are_refused_from_the_config(
    recipe, tiny_model, hub, tmp_path, method, ending
):
    folder = shutil.copytree(tiny_model, tmp_path / "stored")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))
    report = ftmagic.check(recipe(model=hub.add(f"acme/Tiny-{ending}", folder)))
    assert "perhaps `acme/Tiny`" in finding(report, "checkpoint-not-trainable").fix
    assert report.to_dict()["observed"]["peak_bytes"] is None


def test_weights_that_transformers_does_not_load_stay_in_the_export(recipe, tmp_path):
    base = make_family("qwen3_5", tmp_path / "base")
    weights = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.ones(3, 3)}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    run = ftmagic.train(recipe(**KEYS, model=base))
    assert_merged_is_the_trained_model(run, "qwen3_5", base)


@pytest.mark.parametrize(
    "lora",
    [
        {"use_rslora": True, "use_dora": True},
        {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    ],
    ids=["dora", "saved"],
)
@pytest.mark.parametrize("kind", ["llama", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_loras_variants(recipe, tmp_path, kind, lora):
    keys = KEYS | {"model": make_family(kind, tmp_path / "base"), "lora": lora}
    run = ftmagic.train(recipe(**keys, precision="fp32"))
    assert complaints(run.report) == []
    config = json.loads((run.adapter / "adapter_config.json").read_text())
    assert all(config[name] for name in lora)
    facts = state_of(run).facts
    assert facts.model.adapter_parameters == facts.observed.trainable_parameters
    before = logits_of(run.load()[0])
    assert_merged_is_the_trained_model(run, kind, keys["model"])
    later = ftmagic.train(recipe(**OF_METHOD["dpo"], model=run, max_steps=1), "later")
    assert state_of(later).facts.observed.first_drift < 1e-5
    assert not torch.equal(logits_of(later.load()[0]), before)


@pytest.mark.parametrize(
    ("lora", "words"),
    [({"experts": True}, "is no mixture"), ({"modules_to_save": ["q_proj"]}, "cannot be trained")],
)
def test_what_the_model_lacks_is_refused(recipe, lora, words):
    assert words in finding(ftmagic.plan(recipe(lora=lora)), "lora-targets-unmatched").message
