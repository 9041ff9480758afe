import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import OfflineModeIsEnabled

import ftmagic
from ftmagic.models.hub import ModelFiles, fetch_description, fetch_weights
from ftmagic.models.libraries import import_bitsandbytes
from ftmagic.models.loading import load_base
from tests.support import forks
from tests.support.kernels import wait_until
from tests.support.mock_hub import FINE_GRAINED, WITHOUT_TERMS, MockHub
from tests.support.reports import errors, finding
from tests.support.runs import state_of
from tests.support.tiny import make_model

pytestmark = pytest.mark.usefixtures("in_process")


def weights_of(hub, name):
    return [path for path in hub.downloads if path.startswith(name) and "safetensors" in path]


def test_plan_downloads_no_weights_and_check_only_those_it_needs(recipe, hub, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "repository")
    (folder / "consolidated.safetensors").write_text("the same weights again")
    name = hub.add("tests/frugal", folder)
    assert ftmagic.plan(recipe(model=name)).ok
    assert weights_of(hub, name) == []
    assert ftmagic.check(recipe(model=name)).ok
    assert weights_of(hub, name) == [f"{name}/model.safetensors"]


def test_shards_are_downloaded_with_progress(hub, tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.save_pretrained(tmp_path / "shards", max_shard_size="300KB")
    shards = list((tmp_path / "shards").glob("*.safetensors"))
    files, reports = (
        fetch_description(hub.add("tests/shards", tmp_path / "shards"), None, None, False),
        [],
    )
    fetch_weights(files, lambda done, total: reports.append(total))
    assert len(list(files.folder.glob("*.safetensors"))) == len(shards) > 1
    assert reports[0] == sum(shard.stat().st_size for shard in shards)


def test_a_commit_that_transformers_cached_needs_no_network(tiny_model, lent, monkeypatch):
    def as_in_version_1_33(*arguments, local_files_only=False, **options):
        if not local_files_only:
            raise OfflineModeIsEnabled("Cannot reach huggingface.co: offline mode is enabled.")
        return snapshot_download(*arguments, local_files_only=True, **options)

    name = lent("tests/cached", tiny_model)
    for each in Path(tiny_model).iterdir():  # one by one, which stores no listing
        cached = Path(hf_hub_download(name, each.name)).parent
    monkeypatch.setattr("huggingface_hub.snapshot_download", as_in_version_1_33)
    assert fetch_description(name, cached.name, None, False).folder == cached
    with pytest.raises(ftmagic.FtmagicError, match="not whole in the cache"):
        fetch_description(name, "0" * 40, None, False)


def test_a_revision_and_a_mirror_hold_in_training_and_in_use(recipe, hub, tiny_model, tmp_path):
    mirror = MockHub()
    older = make_model(tmp_path / "older", num_hidden_layers=2)
    name = mirror.add("tests/mirrored", tiny_model, v1=older)
    try:
        run = ftmagic.train(recipe(model=name, revision="v1", hub_endpoint=mirror.url))
    finally:
        mirror.close()
    config = json.loads((run.adapter / "adapter_config.json").read_text())
    commit = mirror.repositories[name].resolve("v1")[0]
    assert (config["base_model_name_or_path"], config["revision"]) == (name, commit)
    assert run.report.to_dict()["observed"]["layers"] == 2
    assert run.load()[0].config.num_hidden_layers == 2
    assert weights_of(hub, name) == []


@pytest.mark.parametrize(
    ("keys", "id", "words"),
    [
        ({"model": "tests/absent"}, "model-unavailable", "spelling"),
        ({"model": "not a/valid/id"}, "model-unavailable", "neither a folder"),
        ({"model": "tests/open", "revision": "v9"}, "model-unavailable", "no revision `v9`"),
        ({"model": "tests/gated"}, "gated-model", "HF_TOKEN"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(recipe, hub, tiny_model, keys, id, words):
    hub.add("tests/open", tiny_model)
    hub.add("tests/gated", tiny_model, token="a-token-not-given")
    report = ftmagic.plan(recipe(**keys))
    assert errors(report) == [id]
    assert words in str(finding(report, id))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", None, "no `config.json`"),
        ("config.json", '{"model_type": "t5"}', "not a causal language model"),
        ("config.json", '{"model_type": "unheard-of"}', "newer transformers"),
        ("config.json", '{"model_type": "x", "auto_map": {"AutoConfig": "a.B"}}', "trust_remote"),
        ("tokenizer*", None, "tokenizer"),
        ("model.safetensors", None, "no weights"),
        ("model.safetensors", "cut short", "missing or damaged"),
    ],
)
def test_a_folder_that_is_no_usable_model_says_why(recipe, tiny_model, name, content, words):
    folder = shutil.copytree(tiny_model, Path("broken"))
    for path in list(folder.glob(name)):
        path.write_text(content) if content else path.unlink()
    report = ftmagic.check(recipe(model=folder))
    (id,) = errors(report)
    assert id == ("version-mismatch" if "newer" in words else "model-unusable")
    assert words in str(finding(report, id))


@pytest.mark.parametrize(
    ("token", "words"),
    [
        (None, "the token is at fault: none is set"),
        ("expired", "the token is at fault: it was sent, and refused"),
        (WITHOUT_TERMS, "the terms are at fault"),
        (FINE_GRAINED, "the token is at fault: it is a fine-grained one"),
    ],
)
def test_a_gated_model_says_what_is_at_fault(recipe, hub, tiny_model, monkeypatch, token, words):
    name = hub.add(f"tests/gated-{token}", tiny_model, token="the-right-one")
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    assert words in finding(ftmagic.plan(recipe(model=name)), "gated-model").message


def test_a_hub_that_does_not_answer_is_the_networks_fault(recipe):
    gone = MockHub()
    gone.close()
    report = ftmagic.plan(recipe(model="tests/far-away", hub_endpoint=gone.url))
    assert "the network is at fault" in finding(report, "hub-unreachable").message


@pytest.mark.parametrize("kind", ["awq", "gguf", "gguf-with-config"])
def test_what_cannot_be_trained_is_refused_before_the_download(recipe, hub, tiny_model, kind):
    folder = shutil.copytree(tiny_model, Path(kind).absolute())
    config = json.loads((folder / "config.json").read_text())
    if kind == "awq":
        config["quantization_config"] = {"quant_method": "awq", "bits": 4}
        (folder / "config.json").write_text(json.dumps(config))
    else:
        (folder / "model.safetensors").rename(folder / "model-Q4_K_M.gguf")
    if kind == "gguf":
        (folder / "config.json").unlink()
    name = hub.add(f"tests/{kind}", folder)
    assert errors(ftmagic.check(recipe(model=name))) == ["checkpoint-not-trainable"]
    assert not [path for path in hub.downloads if path.startswith(f"{name}/model")]


def test_a_checkpoint_that_is_already_nf4_trains_in_this_devices_precision(recipe, tiny_model):
    model, tokenizer = ftmagic.load_model(tiny_model, precision="fp32")
    base = model.unload()
    base.config.quantization_config.bnb_4bit_compute_dtype = torch.bfloat16
    for part in (base, tokenizer):
        part.save_pretrained("nf4")
    report = ftmagic.check(recipe(model="nf4"))
    assert (report.ok, report.settings["precision"].observed) == (True, "fp32")
    refused = ftmagic.plan(recipe(model="nf4", quantization="none"))
    assert errors(refused) == ["checkpoint-not-trainable"]


def test_a_checkpoint_quantized_for_bf16_is_not_rounded_to_bf16_first(tiny_model):
    def unpacked(folder, precision):
        options = {"device": "cpu", "quantization": "4bit"}
        model = load_base(ModelFiles("tiny", folder), precision=precision, **options)
        weight = model.model.layers[0].mlp.up_proj.weight
        return model, import_bitsandbytes().functional.dequantize_4bit(weight, weight.quant_state)

    unpacked(tiny_model, "bf16")[0].save_pretrained("nf4")
    weight = unpacked(Path("nf4"), "fp16")[1]
    assert not torch.equal(weight.half(), weight.bfloat16().half())


def test_pickled_weights_draw_a_warning(recipe, tiny_model):
    folder = shutil.copytree(tiny_model, Path("pickled"))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert finding(ftmagic.plan(recipe(model=folder)), "pickle-weights").level == "warning"


def test_remote_code_runs_only_when_trusted(recipe, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "custom")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": auto_map})
    )
    assert errors(ftmagic.plan(recipe(model=folder))) == ["model-unusable"]
    report = ftmagic.check(recipe(model=folder, trust_remote_code=True))
    assert report.ok
    assert report.to_dict()["model"]["architecture"] == "OwnModel"


def test_targets_are_matched_before_loading(recipe):
    report = ftmagic.plan(recipe(lora={"targets": ["q_proj", "kproj", "lm_head"]}))
    assert errors(report) == ["lora-targets-unmatched"] * 2
    assert "`k_proj`?" in finding(report, "lora-targets-unmatched").fix
    report = ftmagic.check(recipe(lora={"r": 2, "targets": ["self_attn.q_proj"]})).to_dict()
    assert report["model"]["adapter_parameters"] == 4 * 2 * (64 + 64)
    assert report["observed"]["trainable_parameters"] == 4 * 2 * (64 + 64)


def test_a_download_that_is_stopped_strands_nothing(recipe, hub, tiny_model, forked):
    def partial():
        return list(Path(constants.HF_HUB_CACHE).glob("models--tests--large/blobs/*.incomplete"))

    forked.faults = [(forks.hang_in_a_download,)]
    run = ftmagic.train(recipe(model=hub.add("tests/large", tiny_model)), background=True)
    wait_until(lambda: state_of(run).stage.name == "downloading" and partial())
    assert run.stop().status == "stopped"
    assert [each for each in partial() if len(each.suffixes) > 1] == []  # the others are resumed
