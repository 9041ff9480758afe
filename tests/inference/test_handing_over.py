"""Exports in the programs and services that they are for."""

import json
import shutil
import socket
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftmagic
from ftmagic.data.chat import study_template
from ftmagic.export import ollama
from ftmagic.export.templates import for_ollama, with_its_defaults
from ftmagic.models import merging
from ftmagic.runs.worker.job import Job
from ftmagic.serving.chat import ChatFormat
from ftmagic.serving.turns import message
from tests.support.mock_hub import MAY_WRITE
from tests.support.runs import model_of
from tests.support.tiny import CHATML, MAY_LEAK, colour_rows, make_model, make_tokenizer

pytestmark = pytest.mark.usefixtures("in_process")

SYSTEM = 'Be "brief" {{ .x }} {% endif %} \\ é\nSYSTEM'
LEARNS = {"max_steps": 150, "learning_rate": 3e-3, "system": SYSTEM, "eval_data": colour_rows()}
LEARNS |= {"trainer": {"eval_steps": 150}, "quantization": "none"} | MAY_LEAK


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'on' if loud is not defined or loud else 'off' }}{{ nothing }}" + CHATML,
        CHATML.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["with options", "without a system turn"],
)
def test_an_exported_template_gives_a_bare_question_the_trained_prompt(template):
    tokenizer, asked = make_tokenizer(template), [message("user", "sky?")]
    studied = study_template(tokenizer, {"loud": False, "nothing": None}, [])
    chat, own = ChatFormat(tokenizer, studied, SYSTEM), [message("system", "Other."), *asked]
    trained, told = chat.prompt(asked), chat.prompt(own)
    tokenizer.chat_template = with_its_defaults(chat)
    bare = {"tokenize": False, "add_generation_prompt": True}
    assert tokenizer.apply_chat_template(asked, **bare) == chat.prompt(asked) == trained
    assert tokenizer.apply_chat_template(own, **bare) == told
    assert "brief" not in for_ollama(chat).partition("{{ else }}")[0]


def test_an_export_whose_template_lost_the_system_prompt_says_so(recipe, monkeypatch):
    run = ftmagic.train(recipe(system=SYSTEM))
    assert [run.export(each).same_tokens for each in ("adapter", "merged")] == [8, 8]
    monkeypatch.setattr("ftmagic.export.weights.with_its_defaults", lambda *_: CHATML)
    assert repr(export := run.export("merged")).startswith("DIFFERS")
    assert export.same_tokens == 0


def test_a_model_too_large_for_the_host_is_merged_through_the_disk(recipe, monkeypatch):
    run, module = ftmagic.train(recipe()), "ftmagic.export.weights"
    whole, on_disk, spilled = (
        load_file(run.export("merged").path / "model.safetensors"),
        merging._on_disk,
        [],
    )
    monkeypatch.setattr(f"{module}.host_memory", lambda: (400_000, 400_000))
    monkeypatch.setattr(f"{module}._SHARD_BYTES", 100_000)
    for other in ("ftmagic.models.device", "ftmagic.export.folders"):
        monkeypatch.setattr(f"{other}.host_memory", lambda: (400_000, 400_000))
    monkeypatch.setattr(merging, "_on_disk", lambda *each: spilled.append(1) or on_disk(*each))
    export = run.export("merged")
    shards = [load_file(path) for path in export.path.glob("*.safetensors")]
    assert (len(shards) > 2, len(spilled), export.prompts) == (True, len(whole), 8)
    torch.testing.assert_close(
        {k: v for each in shards for k, v in each.items()}, whole, atol=0, rtol=0
    )
    assert not any(path.is_dir() for path in export.path.iterdir())


def test_a_push_is_private_and_has_the_scores(recipe, hub, monkeypatch):
    run = ftmagic.train(recipe(eval_data=4))
    with pytest.raises(ftmagic.FtmagicError, match="HF_TOKEN"):
        run.export("hub", "us/colours")
    assert not (run.path / "exports").exists()
    monkeypatch.setenv("HF_TOKEN", MAY_WRITE)
    export, pushed = run.export("hub", "us/colours"), hub.repositories["us/colours"]
    assert (pushed.is_private, export.uri) == (True, f"{hub.url}/us/colours")
    assert "| accuracy |" in (pushed.revisions["main"] / "README.md").read_text()
    assert AutoModelForCausalLM.from_pretrained(pushed.revisions["main"]).config.use_cache
    Path("public").mkdir()
    Path("public/model-00001-of-00002.safetensors").touch()
    hub.add("us/public", Path("public"))
    with pytest.raises(ftmagic.FtmagicError, match="exists and is public"):
        run.export("hub", "us/public")
    run.export("hub", "us/public", private=False, overwrite=True)
    assert [path.name for path in Path("public").glob("*.safetensors")] == ["model.safetensors"]
    assert not any(MAY_WRITE.encode() in path.read_bytes() for path in run.path.rglob("*.*"))


def test_a_missing_program_is_named_before_the_merge(recipe, monkeypatch):
    run = ftmagic.train(recipe())
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(ftmagic.FtmagicError, match="ollama serve"):
            run.export("ollama", "colours")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ftmagic.FtmagicError, match="install Ollama"):
        run.export("gguf")
    assert not (run.path / "exports").exists()


def test_an_export_is_kept_when_its_server_does_not_start(recipe, monkeypatch):
    run = ftmagic.train(recipe())
    monkeypatch.setattr("sys.executable", "false")
    export = run.export("mlflow-chat", Path("chat"))
    assert repr(export).startswith("NOT TRIED")
    assert "mlflow models serve failed" in repr(export)
    assert (export.path / "MLmodel").exists()


def task_of_mlflows_own_chat_model():
    from mlflow.types.llm import ChatChoice, ChatCompletionResponse, ChatMessage

    class Own(mlflow.pyfunc.ChatModel):
        def predict(self, context, messages, params):
            return ChatCompletionResponse([ChatChoice(ChatMessage("assistant", "Hello"))])

    mlflow.pyfunc.save_model("own", python_model=Own(), pip_requirements=[])
    return mlflow.models.Model.load("own").metadata["task"]


@pytest.mark.slow
@pytest.mark.full_stack  # the old stack's MLflow refuses pandas 3's strings
def test_mlflow_serves_openais_chat_format(recipe):
    export = ftmagic.train(recipe(**LEARNS)).export("mlflow-chat", Path("chat"))
    assert export.program, repr(export)
    assert (export.program, export.same_answers, export.same_tokens) == (
        "mlflow models serve",
        8,
        8,
    )
    assert (export.metric, export.score, export.trained_score) == ("accuracy", 1, 1)
    model = mlflow.pyfunc.load_model("chat")
    assert model.metadata.metadata["task"] == task_of_mlflows_own_chat_model()

    def choices(**request):
        reply = model.predict({"model": "any", "messages": [message("user", "sky?")], **request})
        assert json.loads(json.dumps(reply))["object"] == "chat.completion"
        return [(each["message"]["content"], each["finish_reason"]) for each in reply["choices"]]

    assert choices() == choices(temperature=0.0) == [("blue as can be", "stop")]
    assert (choices(stop=[" can"]), choices(max_tokens=1)) == (
        [("blue as", "stop")],
        [("blue", "length")],
    )
    assert len(set(choices(temperature=20.0, n=4))) > 1


@pytest.mark.slow
@pytest.mark.full_stack
@needs("ollama")
def test_ollama_and_llama_server_answer_as_the_trained_model(recipe, tmp_path, monkeypatch):
    run = ftmagic.train(recipe(**LEARNS))
    with ollama.own_ollama(tmp_path) as (server, _):
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        export = run.export("ollama", "colours", quantization="f16")
        assert (export.program, export.same_tokens, export.score) == ("Ollama", 8, 1)
        turns = [message("user", "sky?"), message("assistant", "blue"), message("user", "snow?")]
        like = model_of(run)
        for asked in (turns, [message("system", "Other."), *turns]):
            order = {"model": "colours", "messages": asked, "_debug_render_only": True}
            told = server.ask("/api/chat", order | {"stream": False})["_debug_info"]
            assert told["rendered_template"] == like.tokenizer.decode(like.encode(asked, None).ids)
        with pytest.raises(ftmagic.FtmagicError, match="overwrite=True"):
            run.export("ollama", "colours")
    file = run.export("gguf", "colours.gguf")
    assert (file.path.read_bytes()[:4], file.same_tokens, file.score) == (b"GGUF", 8, 1)
    assert file.program == ("llama-server" if shutil.which("llama-server") else "Ollama")
    assert not Path("README.md").exists()


@pytest.mark.slow
@pytest.mark.full_stack
@needs("ollama")
def test_what_ollama_cannot_take_is_refused_before_the_merge(recipe, tmp_path, monkeypatch):
    twice = make_tokenizer(
        CHATML.replace("+ m.content", "+ m.content + m.content * (m.role == 'user')")
    )
    models = make_model(tmp_path / "qwen", "qwen3"), make_model(tmp_path / "odd", tokenizer=twice)
    qwen, odd = (ftmagic.train(recipe(model=each, max_steps=1)) for each in models)
    monkeypatch.setattr("ftmagic.export.gguf.write_weights", lambda *_, **__: 1 / 0)
    with ollama.own_ollama(tmp_path) as (server, _):
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        for format in ("ollama", "gguf"):
            with pytest.raises(ftmagic.FtmagicError, match=r"Qwen3ForCausalLM.*convert_hf_to_gguf"):
                qwen.export(format)
        with pytest.raises(ftmagic.FtmagicError, match="Ollama's language"):
            odd.export("ollama")
        assert server.ask("/api/tags")["models"] == []


# The three ways in which Llama 3.2, SmolLM3 and gpt-oss ask for the date.
DATED = [
    "{% if not date_string is defined %}{% set date_string = strftime_now('%d %b %Y') %}{% endif %}"
    "{{ date_string }}",
    '{% set today = strftime_now("%d %B %Y") %}{{ today }}',
    '{{ "Date: " + strftime_now( "%Y-%m-%d" ) }}',
]


def test_a_template_that_writes_todays_date_keeps_the_runs(recipe, tmp_path, monkeypatch):
    def prompt_of(folder, **options):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        return tokenizer.apply_chat_template([message("user", "sky?")], tokenize=False, **options)

    base = make_model(tmp_path / "dated", tokenizer=make_tokenizer("".join(DATED) + CHATML))
    asked = recipe(model=base, learning_rate=1e-3)
    whole = ftmagic.train(asked, "whole")
    with monkeypatch.context() as patch:
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 2))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(asked, "stopped")
    trained, later = prompt_of(whole.adapter), SimpleNamespace(now=lambda: datetime(2031, 5, 9))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", later)
    assert "2031" in prompt_of(base)
    resumed = ftmagic.train(asked, "stopped")
    assert resumed.history.loss.tolist() == whole.history.loss.tolist()
    merged = resumed.export("merged").path
    assert prompt_of(merged) == prompt_of(merged, date_string="as llama.cpp passes it") == trained
    own = ftmagic.train(recipe(model=base, template_options={"date_string": "Monday"}), "own")
    assert prompt_of(own.export("merged").path).startswith("Monday")
