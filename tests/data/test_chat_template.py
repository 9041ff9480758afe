"""`chat_template`: ChatML, another model's, or a file's."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftmagic
from ftmagic.ui.form.row_preview import Previewer
from tests.models.test_added_tokens import answer, findings
from tests.support.labels import TEMPLATES, changed, label, tokenizer_for, trained
from tests.support.rows import WITH_TOOLS, chat
from tests.support.tiny import CHATML, colour_rows, make_model, make_tokenizer

pytestmark = pytest.mark.usefixtures("in_process")

IN_BRACKETS = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def without_a_template(**options):
    return make_tokenizer(**{"template": None, "eos": "</s>", "special": ()} | options)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"), tokenizer=without_a_template())


def test_the_refusal_gives_the_line_that_carries_tools(tmp_path):
    model = make_model(tmp_path / "model", max_position_embeddings=1024)
    Path("rows.json").write_text(json.dumps([WITH_TOOLS] * 4))
    cell = f"model: {model}\ndata: rows.json\nprecision: fp32\nmax_steps: 1\n"
    (refusal,) = findings(ftmagic.plan(ftmagic.Recipe.from_yaml(cell)), "template-drops-turns")
    cell += refusal.fix.split("`")[1]
    run = ftmagic.train(ftmagic.Recipe.from_yaml(cell))
    assert not findings(run, "tokens-added"), "this model has ChatML's tokens already"
    for format in ("adapter", "merged"):
        text = AutoTokenizer.from_pretrained(run.export(format).path).apply_chat_template(
            WITH_TOOLS["messages"], tools=WITH_TOOLS["tools"], tokenize=False
        )
        call = text.rpartition("<tool_call>")[2].partition("</tool_call>")[0]
        assert json.loads(call) == {"name": "weather", "arguments": {"city": "Oslo"}}


@pytest.mark.slow
def test_a_base_learns_chatml_after_plain_text_and_stops_by_itself(recipe, base):
    texts = ftmagic.train(recipe(model=base, data=[{"text": "the sky is blue"}] * 8), name="texts")
    keys = {"max_steps": 80, "learning_rate": 5e-3}
    run = ftmagic.train(recipe(model=texts, chat_template="chatml", **keys), name="chat")
    assert "`<|im_start|>` and `<|im_end|>`" in findings(run, "tokens-added")[0].message
    folder = run.export("merged").path
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    assert answer(model.float(), tokenizer, "grass?") == "green"

    later = ftmagic.train(recipe(model=run, max_steps=1, learning_rate=1e-6), name="later")
    assert AutoTokenizer.from_pretrained(later.adapter).chat_template == tokenizer.chat_template
    assert later.generate("grass?") == "green"
    previewer = Previewer()
    try:
        pieces = previewer.previews(recipe(model=run, data=colour_rows()[:1])).previews[0].pieces
    finally:
        previewer.close()
    assert [each.text for each in pieces if each.trained][-1] == "<|im_end|>"


@pytest.mark.parametrize(
    ("kind", "stop", "among_them"),
    [
        ("llama3", "<|eot_id|>", "<|start_header_id|>"),
        ("gemma3", "<end_of_turn>", "<start_of_turn>"),
        ("phi4_mini", "<|end|>", "<|user|>"),
        ("mistral_v3", "</s>", "[INST]"),
    ],
)
@pytest.mark.parametrize("bos", [None, "<s>"])
def test_another_models_template_brings_its_tokens(tmp_path, kind, stop, among_them, bos):
    if not (TEMPLATES / f"{kind}.jinja").exists():
        pytest.skip("This TRL does not ship the template.")
    tokenizer_for(kind).save_pretrained(tmp_path / "other")
    tokenizer = without_a_template(bos=bos)
    tokens = {
        each.text: each for each in changed(tokenizer, chat_template=tmp_path / "other").tokens
    }
    example, _ = label(tokenizer, {"messages": chat("sky?", "blue")})
    assert (trained(tokenizer, example), example.faults) == ([f"blue{stop}"], {})
    assert tokens[among_them].id in example.ids
    assert stop == "</s>" or tokens[stop].starts_from == [tokenizer.eos_token_id]
    assert (example.ids[0] == tokenizer.bos_token_id) is bool(bos)


def test_a_template_comes_from_the_hub_without_its_weights(recipe, base, hub, tmp_path):
    make_tokenizer().save_pretrained(tmp_path / "other")
    hub.add("acme/only-a-tokenizer", tmp_path / "other")
    report = ftmagic.plan(recipe(model=base, chat_template="acme/only-a-tokenizer"))
    assert report.ok
    assert "<|im_start|>user" in repr(report)


def test_a_file_counts_by_its_text_and_the_run_keeps_it(recipe, base):
    Path("mine.jinja").write_text(IN_BRACKETS)
    run = ftmagic.train(recipe(model=base, chat_template="mine.jinja", max_steps=1))
    assert "`<|done|>`" in findings(run, "tokens-added")[0].message

    Path("notepad.jinja").write_text(IN_BRACKETS, encoding="utf-8-sig", newline="\r\n")
    same = ftmagic.train(recipe(model=base, chat_template="notepad.jinja", max_steps=1))
    Path("mine.jinja").write_text(IN_BRACKETS.replace("]", "]:"))
    other = ftmagic.train(recipe(model=base, chat_template="mine.jinja", max_steps=1))
    assert run.path == same.path != other.path

    Path("mine.jinja").unlink()
    script = ftmagic.open_run(run.path).export("script")
    assert (
        AutoTokenizer.from_pretrained(script.path.parent / "tokenizer").chat_template == IN_BRACKETS
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"{% for m in messages %}", "Unexpected end of template"),
        (b"{{ prompt }}", "does not write the `content`"),
        (b"{{ messages.__class__.__mro__ }}", "unsafe"),
        (CHATML.encode("utf-16"), "not in UTF-8"),
        (b"x" * 200_001, "over 200,000 characters"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_template_is_refused_with_the_cause(recipe, content, words):
    Path("mine.jinja").write_bytes(content)
    with pytest.raises(ftmagic.FtmagicError, match=words):
        ftmagic.train(recipe(chat_template="mine.jinja"))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("llama3", "no template's name"),
        ("absent.jinja", "There is no file"),
        ("'{{ messages }}'", "Save it as a `.jinja` file"),
    ],
)
def test_a_value_that_names_no_template_is_a_mistake_on_its_line(value, words):
    with pytest.raises(ftmagic.RecipeError, match=words) as raised:
        ftmagic.Recipe.from_yaml(f"model: a/b\ndata: a/b\nchat_template: {value}\n")
    assert [each.line for each in raised.value.findings] == [3]


def test_a_model_without_a_template_cannot_lend_one(recipe, base):
    shutil.copytree(base, "other")
    with pytest.raises(ftmagic.FtmagicError, match="is a model that has none"):
        ftmagic.train(recipe(chat_template="other"))


@pytest.mark.slow
def test_gpt_oss_answers_without_the_name_of_its_channel_and_past_its_reasoning(recipe, tmp_path):
    model = make_model(tmp_path, tokenizer=tokenizer_for("gptoss"), max_position_embeddings=1024)
    plain, reasoned = chat("sky?", "blue"), chat("snow?", "white")
    reasoned[1]["reasoning_content"] = "cold"
    rows = [{"messages": each} for each in (plain, reasoned)]
    keys = {"max_steps": 120, "learning_rate": 3e-3, "quantization": "none"}
    first, second = ftmagic.train(recipe(model=model, data=rows, **keys)).generate(
        ["sky?", "snow?"]
    )
    assert first == "blue"
    assert second.endswith("cold<|end|><|start|>assistant<|channel|>final<|message|>white")


@pytest.mark.usefixtures("in_process")
def test_a_broken_installation_is_not_blamed_on_the_rows(recipe, monkeypatch):
    def too_old(*_, **__):
        raise ImportError("apply_chat_template requires jinja2>=3.1.6 to be installed.")

    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.apply_chat_template", too_old)
    with pytest.raises(ftmagic.RunError, match=r"requires jinja2>=3\.1\.6"):
        ftmagic.train(recipe())
