"""An export is the same model to other readers, and one that cannot be written says why."""

import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

import ftmagic
from ftmagic.export.weights import keep_published_files
from ftmagic.models.saving import add_older_names
from tests.support.tiny import make_model, make_tokenizer

pytestmark = pytest.mark.usefixtures("in_process")

OLD_PYTHON = Path(__file__).parents[2] / ".venv-compat/bin/python"
READER = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
def read(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [{"role": "user", "content": "what colour is the sky? " * 9}]
    inputs = tokenizer.apply_chat_template(turns, return_tensors="pt", return_dict=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(**inputs).logits[0, -1].tolist()
"""
SCALED = {"rope_type": "linear", "factor": 4.0}


def fields(path):
    return json.loads(Path(path).read_text())


def sharpen(model):
    for name, parameter in model.named_parameters():  # so that positions matter
        parameter.mul_(8 if "q_proj" in name or "k_proj" in name else 1)


def as_published(folder):
    """In the form of transformers 4, as nearly all of the Hub is."""
    config = fields(folder / "config.json") | {"rope_theta": 5e5, "torch_dtype": "float32"}
    config = {k: v for k, v in config.items() if k not in ("rope_parameters", "dtype")}
    (folder / "config.json").write_text(json.dumps(config | {"publishers_own": 1}))
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    tokenizer |= {"pad_token": "<|im_end|>", "model_input_names": ["input_ids", "attention_mask"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return folder


def test_the_bases_files_are_kept_but_for_what_tuning_changed(recipe):
    base = as_published(make_model(Path("base")))
    run = ftmagic.train(recipe(model=base))
    merged, adapter = run.export("merged").path, run.export("adapter").path
    changes = {"torch_dtype": "float16"}
    assert fields(merged / "config.json") == fields(base / "config.json") | changes
    for export in (merged, adapter):
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            assert (export / name).read_bytes() == (base / name).read_bytes()
        generation = transformers.GenerationConfig.from_pretrained(export)
        assert (generation.do_sample, generation.to_diff_dict()["temperature"]) == (False, 0)
    assert ftmagic.train(recipe(model=merged, lora="none", max_steps=1)).status == "finished"


def test_a_template_and_a_pad_token_that_training_added_are_exported(recipe):
    tokenizer = make_tokenizer(None, bos="<s>", eos="</s>", special=())
    run = ftmagic.train(recipe(model=make_model(Path("base"), tokenizer=tokenizer)))
    exported = transformers.AutoTokenizer.from_pretrained(run.export("merged").path)
    assert (exported.pad_token, "Assistant:" in exported.chat_template) == ("</s>", True)


@pytest.mark.full_stack
@pytest.mark.skipif(
    not OLD_PYTHON.exists(), reason="needs the old stack, which `make compat` makes"
)
@pytest.mark.slow
def test_an_export_gives_the_same_logits_on_the_old_stack(recipe):
    local = {"rope_theta": 300.0, "rope_type": "default"}
    by_layer = {"full_attention": SCALED | {"rope_theta": 5e5}, "sliding_attention": local}
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 32}
    bases = [
        as_published(make_model(Path("published"), change=sharpen)),
        make_model(Path("new"), change=sharpen, rope_parameters=SCALED | {"rope_theta": 5e5}),
        make_model(Path("gemma"), "gemma3_text", rope_parameters=by_layer, **layers),
    ]
    folders = [
        ftmagic.train(recipe(model=each, max_steps=1)).export("merged").path for each in bases
    ]
    folders.append(ftmagic.train(recipe(model=bases[1], max_steps=1, lora="none")).adapter)
    script = READER + "print(json.dumps([read(each) for each in sys.argv[1:]]))"
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    old = subprocess.check_output([OLD_PYTHON, "-c", script, *folders], env=environ)
    exec(READER, here := {})
    new = [here["read"](each) for each in folders]
    torch.testing.assert_close(torch.tensor(json.loads(old)), torch.tensor(new), atol=1e-3, rtol=0)


@pytest.mark.full_stack
def test_older_names_are_left_out_where_they_would_change_a_newer_family(tmp_path):
    transformers.AutoConfig.for_model("gemma4_text").save_pretrained(tmp_path)
    before = fields(tmp_path / "config.json")
    add_older_names(tmp_path)
    assert fields(tmp_path / "config.json") == before


def test_published_files_that_would_tokenize_otherwise_are_not_taken(tmp_path):
    trained, other = make_tokenizer(), make_tokenizer()
    other.backend_tokenizer.pre_tokenizer.use_regex = False
    trained.save_pretrained(export := tmp_path / "export")
    other.save_pretrained(base := tmp_path / "base")
    keep_published_files(base, export, trained, trusted=False)
    assert fields(export / "tokenizer.json")["pre_tokenizer"]["use_regex"]


def test_an_adapter_names_the_commit_that_it_was_trained_on(recipe, hub, tiny_model):
    run = ftmagic.train(recipe(model=hub.add("tests/pinned", tiny_model, commit="c" * 40)))
    assert fields(run.adapter / "adapter_config.json")["revision"] == "c" * 40


def test_an_mlflow_model_leaves_to_mlflow_what_that_limits(recipe):
    served = ftmagic.train(recipe(max_steps=1)).export("mlflow", Path("served"))
    required = (served.path / "requirements.txt").read_text().split()
    pinned = {line.partition("==")[0] for line in required if "==" in line}
    assert "pandas" in required
    assert {"torch", "transformers"} <= pinned <= {"llguidance", "mlflow", "torch", "transformers"}


def test_a_place_that_cannot_take_it_is_refused_before_the_merge(recipe, monkeypatch):
    run = ftmagic.train(recipe(max_steps=1))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    for format, most_bytes in (("merged", 50_000), ("adapter", 50_000), ("script", 3_000)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, usual[1]))
        try:
            with pytest.raises(ftmagic.FtmagicError, match=r"File too large.*ulimit -f"):
                run.export(format, "out")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert not Path("out").exists()

    monkeypatch.setattr(
        "ftmagic.api.exporting._write_and_try", lambda *_: pytest.fail("it was merged")
    )
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 2048}))
        with pytest.raises(ftmagic.FtmagicError, match="only 2 KiB is free"):
            run.export("merged", "my-model")
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "17.3")
    monkeypatch.setattr("ftmagic.host.storage._WORKSPACE_FILE_BYTES", 10**5)
    with pytest.raises(ftmagic.FtmagicError, match=r"a file there may have at most.*Volume"):
        run.export("merged", "/Workspace/Users/me/my-model")
