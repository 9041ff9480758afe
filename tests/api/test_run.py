import builtins
import gc
import io
import json
import os
import weakref
from pathlib import Path

import pandas as pd
import pytest
import torch

import ftmagic
from tests.support.runs import model_of
from tests.support.tiny import colour_rows, make_model, make_tokenizer

pytestmark = pytest.mark.usefixtures("in_process")

PROMPTS = [row["prompt"] for row in colour_rows()]
ANSWERS = [row["completion"] for row in colour_rows()]
LEARNS = {"max_steps": 80, "learning_rate": 5e-3}


def test_a_run_learns_and_plain_peft_gives_its_answers(recipe):
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    run = ftmagic.train(recipe(system="Be brief.", **LEARNS), name="colours")
    assert run.status == "finished"
    assert run.path.parent == Path.cwd() / "ftmagic-runs" / "colours"
    assert run.history.step.tolist() == list(range(1, 81))
    assert run.history.seconds.is_monotonic_increasing
    assert run.generate(pd.Series(PROMPTS)) == ANSWERS
    assert run.generate(PROMPTS[0]) == ANSWERS[0]
    assert run.generate([[{"role": "user", "content": PROMPTS[1]}]]) == [ANSWERS[1]]
    assert run.generate([PROMPTS[0]], max_new_tokens=1) == ["blue"]
    assert run.generate([]) == []
    with model_of(run).model.disable_adapter():
        assert not set(run.generate(PROMPTS)) & set(ANSWERS)

    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = AutoModelForCausalLM.from_pretrained(
        PeftConfig.from_pretrained(run.adapter).base_model_name_or_path,
        quantization_config=nf4,
        dtype=torch.float32,
        device_map={"": "cpu"},
    )
    model, tokenizer = (
        PeftModel.from_pretrained(base, run.adapter),
        AutoTokenizer.from_pretrained(run.adapter),
    )
    for prompt, answer in zip(PROMPTS, ANSWERS, strict=True):
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )["input_ids"]
        output = model.generate(input_ids=ids, max_new_tokens=10, do_sample=False)
        assert tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True) == answer


def test_a_base_model_without_a_template_learns_to_answer_and_stop(recipe, tmp_path):
    tokenizer = make_tokenizer(None, bos="<s>", eos="</s>", special=())
    run = ftmagic.train(recipe(model=make_model(tmp_path / "base", tokenizer=tokenizer), **LEARNS))
    assert run.generate(PROMPTS) == ANSWERS
    assert "Assistant:" in run.load()[1].chat_template


def test_plain_text_is_continued(recipe):
    texts = [{"text": "sky is blue"}, {"text": "grass is green as can be"}]
    run = ftmagic.train(recipe(data=texts, **LEARNS))
    assert run.generate(["sky is", "grass is"]) == [" blue", " green as can be"]


def test_prompts_that_cannot_be_used_say_why(recipe):
    run = ftmagic.train(recipe())
    for prompts, words in [
        ([{"role": "user", "content": "a"}], r"generate\(\[messages\]\)"),
        (pd.DataFrame({"prompt": ["a"]}), "one column"),
        (["a", [{"role": "captain", "content": "a"}]], "Prompt 1.*captain"),
        ([None], "Prompt 0"),
        (["z" * 300], "reads 256"),
    ]:
        with pytest.raises(ftmagic.FtmagicError, match=words):
            run.generate(prompts)


def test_the_held_model_is_released_before_the_next_run(recipe):
    run = ftmagic.train(recipe())
    run.generate(["a"], max_new_tokens=1)
    held = weakref.ref(model_of(run).model)
    gc.collect()
    assert held() is not None
    ftmagic.plan(recipe())
    assert held() is None


def test_a_loaded_model_is_the_users_own(recipe):
    run = ftmagic.train(recipe())
    model, _ = run.load()
    assert not model.training
    assert model.generation_config.use_cache
    assert model_of(run).model is not model


def test_a_relative_model_is_found_from_anywhere(recipe, tiny_model, tmp_path, monkeypatch):
    run = ftmagic.train(recipe(model=os.path.relpath(tiny_model), output="kept"))
    monkeypatch.chdir(run.adapter)
    assert run.path.is_relative_to(tmp_path / "kept")
    assert run.load()[0].config.num_hidden_layers == 4


def test_the_run_folder_needs_no_append_rename_or_overwrite(recipe, tmp_path, monkeypatch):
    volume, opened = tmp_path / "volume", []
    usual_open = io.open

    def volume_open(file, mode="r", *args, **kwargs):
        if str(file).startswith(str(volume)) and set(mode) & set("wax+"):
            opened.append(Path(file))
            assert mode == "xb"
        return usual_open(file, mode, *args, **kwargs)

    monkeypatch.setattr(io, "open", volume_open)
    monkeypatch.setattr(builtins, "open", volume_open)
    run = ftmagic.train(recipe(output=volume, eval_data=colour_rows()[:2], save_every=1))
    # Every file came through one exclusive `open`, so none was renamed into place either.
    kept = [path for path in opened if "checkpoints" not in path.parts]
    assert sorted(kept) == sorted(path for path in volume.rglob("*") if path.is_file())
    assert len(set(opened)) == len(opened) > len(kept)
    assert json.loads((run.path / "run.json").read_text())["format"] == 2
    assert json.loads((run.path / "attempts/001/report.json").read_text()) == run.report.to_dict()


def test_a_refused_run_raises_and_trains_nothing(recipe):
    with pytest.raises(ftmagic.RunError, match="no layer 9") as caught:
        ftmagic.train(recipe(checkpointing=[9]))
    run = caught.value.result
    assert (run.status, run.report.ok, len(run.history)) == ("failed", False, 0)
    with pytest.raises(ftmagic.FtmagicError, match="no adapter"):
        run.generate(["a"])


def test_plan_and_check_and_bad_data_leave_no_folder(recipe):
    assert ftmagic.plan(recipe()).to_dict()["observed"]["layers"] is None
    assert ftmagic.check(recipe()).to_dict()["observed"]["layers"] == 4
    with pytest.raises(ftmagic.DataError):
        ftmagic.train(recipe(data=[{"a": 1, "b": 2}]))
    assert list(Path().glob("ftmagic-runs/*/*")) == []


def test_bad_arguments_say_why(recipe):
    Path("a-file").touch()
    for call, words in [
        (lambda: ftmagic.train(recipe(output="a-file")), "Set `output`"),
        (lambda: ftmagic.train(recipe(), name="../up"), "cannot name a run"),
        (lambda: ftmagic.train("recipe.yaml"), "from_yaml"),
    ]:
        with pytest.raises(ftmagic.FtmagicError, match=words):
            call()


def test_the_report_holds_what_is_promised(recipe):
    report = ftmagic.check(recipe(eval_data=0.25)).to_dict()
    json.dumps(report, allow_nan=False)
    assert report["runtime"] == "local"
    for name in ("precision", "checkpointing", "quantization", "device_map", "distribution"):
        setting = report["settings"][name]
        assert setting["asked"]
        assert setting["reason"]
        assert setting["planned"] == setting["observed"] is not None
    assert report["observed"]["peak_bytes"] > 0
    assert report["memory"]["predicted_bytes"] == sum(report["memory"]["by_component"].values())
    data = report["data"]
    assert (data["rows"], data["eval_rows"], data["rows_dropped"], data["rows_truncated"]) == (
        12,
        4,
        0,
        0,
    )
    assert 0 < data["trained_tokens"] < data["tokens"]
    assert {"id", "level", "message", "evidence", "fix"} <= report["findings"][0].keys()
