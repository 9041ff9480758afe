import json
import subprocess
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftmagic
from ftmagic.api.exporting import ModelExport
from tests.support.runs import state_of
from tests.support.tiny import MAY_LEAK, colour_rows, make_model

pytestmark = pytest.mark.usefixtures("in_process")

PROMPTS = [row["prompt"] for row in colour_rows()]
ANSWERS = [row["completion"] for row in colour_rows()]
LEARNS = {"max_steps": 80, "learning_rate": 5e-3, "system": "Be brief."}
IDS = torch.arange(5, 25)[None]


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def test_each_export_gives_the_runs_answers_without_ftmagic(recipe, shell):
    run = ftmagic.train(recipe(**LEARNS), name="colours")
    merged = run.export("merged", "merged")
    assert (merged.same_answers, merged.prompts) == (8, 8)
    assert 0 < merged.logit_difference < merged.adapter_effect / 100
    assert {each.dtype for each in load_file("merged/model.safetensors").values()} == {
        torch.float16
    }
    config = json.loads(Path("merged/config.json").read_text())
    assert (config["use_cache"], "quantization_config" in config) == (True, False)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(merged),
        AutoTokenizer.from_pretrained(merged),
    )
    for prompt, answer in zip(PROMPTS, ANSWERS, strict=True):
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )["input_ids"]
        output = model.generate(ids, max_new_tokens=10)
        assert tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True) == answer

    adapter = shell.run_cell("%finetune export colours adapter").result
    assert (adapter.path, adapter.logit_difference) == (run.path / "exports" / "adapter", 0)

    served = run.export("mlflow", Path("served"))
    assert (served.same_answers, served.uri) == (8, None)
    assert vars(mlflow.models.model)["__mlflow_model__"].model is None
    assert not [*served.path.rglob("*.pyc")]
    signature = mlflow.models.get_model_info("served").signature
    assert signature.inputs
    assert signature.outputs
    script = (
        "import sys, json; sys.modules['ftmagic'] = sys.modules['peft'] = None\n"
        "import mlflow, pandas\nmodel = mlflow.pyfunc.load_model('served')\n"
        f"inputs = {{'prompt': {PROMPTS}}}, pandas.DataFrame({{'id': 1, 'prompt': {PROMPTS}}})\n"
        "print(json.dumps([model.predict(each).prediction.tolist() for each in inputs]))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert json.loads(result.stdout or "0") == [ANSWERS, ANSWERS], result.stderr[-2000:]

    for export in (merged, adapter, served):
        card = (export.path / "README.md").read_text()
        assert all(words in card for words in ("max_steps: 80", "Be brief.", "transformers "))
    assert run.generate(PROMPTS) == ANSWERS


def test_merging_into_the_4_bit_or_the_original_weights_would_lose_the_tuning(recipe, tiny_model):
    run = ftmagic.train(recipe(max_steps=6))
    trained = logits(run.load()[0])
    ours = AutoModelForCausalLM.from_pretrained(run.export("merged"), dtype=torch.float32)
    into_4_bits = run.load()[0].merge_and_unload()
    original = AutoModelForCausalLM.from_pretrained(tiny_model)
    into_the_original = PeftModel.from_pretrained(original, run.adapter).merge_and_unload()
    off = [
        (logits(model) - trained).abs().max() for model in (ours, into_4_bits, into_the_original)
    ]
    assert 20 * off[0] < min(off[1:])


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("gpt2", {}),
        ("gpt2", {"quantization": "none"}),
        ("gemma2", {"lora": {"targets": ["q_proj"]}}),
        ("gemma2", {"lora": {"targets": ["q_proj", "embed_tokens"]}}),
        ("phi3", {"data": [{"text": "sky is blue"}, {"text": "z" * 600}]}),
    ],
)
def test_other_architectures_and_recipes_merge(recipe, tmp_path, kind, keys):
    run = ftmagic.train(recipe(model=make_model(tmp_path / kind, kind), learning_rate=5e-3, **keys))
    export = run.export("merged")
    assert export.logit_difference < export.adapter_effect / 10
    assert repr(export).startswith("EXPORTED")


def test_an_export_that_lost_the_tuning_says_so(recipe, monkeypatch):
    run = ftmagic.train(recipe(**LEARNS))
    monkeypatch.setattr("peft.tuners.lora.bnb.Linear4bit.get_delta_weight", lambda *args: 0)
    assert repr(run.export("merged")).startswith("DIFFERS")


def test_what_cannot_be_exported_says_why_and_overwrites_nothing(recipe, monkeypatch):
    run = ftmagic.train(recipe())
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text("theirs")
    monkeypatch.setattr("ftmagic.export.weights.host_memory", lambda: (1000, 1000))
    for call, words in [
        (lambda: run.export("merge"), "Did you mean `merged`"),
        (lambda: run.export("adapter", "theirs"), "exists, and"),
        (lambda: run.export("adapter", "theirs/config.json/below"), "cannot be written"),
        (lambda: run.export("merged", name="router"), "has a name"),
        (lambda: run.export("merged", quantization="q8_0"), "are quantized"),
        (lambda: run.export("hub", "router"), "OWNER/NAME"),
        (lambda: run.export("gguf", quantization="q1"), "Choose `f16`"),
        (lambda: run.export("gguf", "theirs/config.json"), "exists, and"),
        (lambda: run.export("ollama", "two words"), "cannot name a model"),
        (lambda: ftmagic.train(recipe(lora="none")).export("merged"), "larger machine"),
    ]:
        with pytest.raises(ftmagic.FtmagicError, match=words):
            call()
    assert [path.read_text() for path in Path("theirs").iterdir()] == ["theirs"]


def test_compare_and_chat(recipe, shell):
    held_out = [*colour_rows()[:3], {"prompt": "<script>{{ x }}", "completion": "never"}]
    run = ftmagic.train(recipe(**LEARNS, eval_data=held_out, **MAY_LEAK))
    table = run.compare()
    assert table.reference.tolist() == [row["completion"] for row in held_out]
    assert table.attrs["exact_match"] == {"base": 0, "tuned": 0.75}
    assert table.attrs["held_out_loss"]["before"] == state_of(run).held_out[0].loss
    assert "0 of 4 before, 3 of 4 after" in repr(table)
    assert "&lt;script&gt;{{ x }}" in table._repr_html_()
    assert type(table[~table.tuned_exact]) is pd.DataFrame
    table["mine"] = 1
    assert "mine" in table._repr_html_()
    for one in (PROMPTS[4], [[{"role": "user", "content": PROMPTS[4]}]], pd.Series(PROMPTS[4:5])):
        assert run.compare(one, limit=None).tuned.tolist() == [ANSWERS[4]]
    assert run.compare(PROMPTS, limit=2).tuned.tolist() == ANSWERS[:2]
    assert run.compare(pd.DataFrame(colour_rows())).tuned_exact.all()

    shell.push({"run": run})
    shell.run_cell('%finetune chat run "sky?"')
    said = shell.run_cell("%%finetune chat run\nand what's the snow's?").result.table.rows
    assert (len(said), said[1]) == (4, ("run", "blue as can be"))

    from ftmagic.ui.notebook.chat import Chat, chat_box

    transcript, controls = chat_box(Chat(run)).box.children[-2:]
    text, send, clear = controls.children
    clear.click()
    for message, expected in (("grass?", "green"), ("z" * 300, "reads 256")):
        text.value = message
        send.click()
        assert expected in transcript.value
    assert text.value == "z" * 300


def test_without_evaluation_rows_compare_says_that_it_flatters(recipe):
    assert "flatter" in repr(ftmagic.train(recipe()).compare(limit=2))


@pytest.mark.parametrize(
    ("changes", "verdict", "words"),
    [
        ({}, "Exported", "88% there and 90% as trained"),
        ({"same_answers": 4}, "Exported", "the weights are rounded"),
        ({"logit_difference": 9.0}, "Differs", "at most 9"),
        ({"same_tokens": 5}, "Differs", "1 of 6 prompts are tokenized differently"),
        ({"score": 0.87}, "Differs", "87% there"),
        ({"score": 0.5, "_free_score": 0.5}, "Scores less", "50% there and 90% as trained"),
        ({"score": 0.4, "_free_score": 0.5}, "Differs", "not held to the labels"),
        ({"program": None}, "Not tried", "llama-server"),
    ],
)
def test_an_export_that_differs_says_how(tmp_path, changes, verdict, words):
    tried = {"program": "transformers", "prompts": 6, "same_answers": 6, "same_tokens": 6}
    tried |= {"logit_difference": 1.9, "adapter_effect": 16}
    tried |= {"metric": "accuracy", "rows": 100, "score": 0.88, "trained_score": 0.9}
    shown = repr(ModelExport("clock", "merged", tmp_path, **tried | changes))
    assert shown.startswith(verdict.upper())
    assert words in " ".join(shown.split())
