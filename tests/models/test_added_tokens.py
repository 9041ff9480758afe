"""`special_tokens`: their embeddings are trained, and reach every later stage and export."""

import runpy

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftmagic
from tests.inference.test_script import losses_in
from tests.support.runs import state_of
from tests.support.tiny import OF_METHOD, colour_rows, make_model, make_tokenizer

pytestmark = pytest.mark.usefixtures("in_process")

TAGS = ["<c>", "</c>"]
TAGGED = [row | {"completion": f"<c>{row['completion']}</c>"} for row in colour_rows()]
QUICKLY = {"learning_rate": 5e-3, "data": TAGGED, "special_tokens": TAGS}


def rows_in(adapter):
    weights = load_file(adapter / "adapter_model.safetensors")
    return {name: rows for name, rows in weights.items() if ".lora_" not in name}


def findings(result, id):
    return [each for each in getattr(result, "report", result).findings if each.id == id]


def answer(model, tokenizer, question):
    turns = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(input_ids=inputs["input_ids"], max_new_tokens=8, do_sample=False)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_added_tokens_are_learnt_and_survive_the_exports(recipe, tmp_path, tied):
    base = make_model(tmp_path / "base", tie_word_embeddings=tied)
    run = ftmagic.train(recipe(**QUICKLY, model=base, max_steps=120, quantization="none"))
    assert [tuple(each.shape) for each in rows_in(run.adapter).values()] == [(2, 64)] * (2 - tied)
    assert "`<c>` and `</c>`" in findings(run, "tokens-added")[0].message
    assert not [each for each in run.report.findings if each.level == "warning"]
    assert run.generate("grass?") == "<c>green</c>"

    for format, loader in (("merged", AutoModelForCausalLM), ("adapter", AutoPeftModelForCausalLM)):
        folder = run.export(format).path
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert len(tokenizer("<c></c>")["input_ids"]) == 2
        model = loader.from_pretrained(folder, dtype=torch.float32)
        assert answer(model, tokenizer, "grass?").startswith("<c>green</c>")


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {}),
        ("gemma2", {"sliding_window": 256}),  # its embeddings are scaled, and its logits capped
        ("phi", {}),  # its head has a bias
        ("qwen3", {"vocab_size": 384}),  # it has spare rows
    ],
)
def test_the_fast_path_trains_them_as_peft_does(recipe, tmp_path, kind, config):
    base = make_model(tmp_path / "base", kind, **config)
    fast, stock = (
        ftmagic.train(recipe(**QUICKLY, model=base, fast_path=way, max_steps=3), name=way)
        for way in ("auto", "off")
    )
    assert "labelled_head" in state_of(fast).facts.observed.techniques
    assert fast.history.loss.tolist() == pytest.approx(stock.history.loss.tolist(), rel=1e-4)
    torch.testing.assert_close(rows_in(fast.adapter), rows_in(stock.adapter), atol=2e-4, rtol=0)
    facts = state_of(fast).facts
    assert facts.model.adapter_parameters == facts.observed.trainable_parameters
    assert facts.model.vocabulary == config.get("vocab_size", 336)  # 329 and two, in eights


@pytest.mark.parametrize("lora", ["none", {"r": 4}], ids=["full", "lora"])
def test_each_stage_keeps_the_tokens_before_it_and_may_add_some(recipe, lora):
    keys = {"lora": lora, "quantization": "none", "learning_rate": 1e-3, "max_steps": 2}
    plain = ftmagic.train(recipe(**keys), name="plain")
    first = ftmagic.train(recipe(**keys, model=plain, data=TAGGED, special_tokens=TAGS), name="a")
    many = [f"<{number}>" for number in range(9)]
    rows = [row | {"prompt": row["prompt"] + "".join(many)} for row in TAGGED]
    keys |= {"data": rows, "special_tokens": many, "learning_rate": 1e-6}
    second = ftmagic.train(recipe(**keys, model=first), name="b")

    tokenizers = [AutoTokenizer.from_pretrained(each.adapter) for each in (first, second)]
    (ids, same_ids) = (each.convert_tokens_to_ids(TAGS) for each in tokenizers)
    assert ids == same_ids
    assert len(tokenizers[1]("".join(TAGS + many))["input_ids"]) == 11
    before, after = (
        AutoModelForCausalLM.from_pretrained(each.export("merged").path).lm_head.weight[ids]
        for each in (first, second)
    )
    torch.testing.assert_close(after, before, atol=3e-4, rtol=0)

    script = second.export("script")
    runpy.run_path(str(script))
    assert losses_in(script.path.parent) == pytest.approx(second.history.loss.tolist(), abs=1e-4)


@pytest.mark.parametrize("method", ["dpo", "kto", "grpo"])
def test_the_reference_of_a_later_stage_has_the_trained_embeddings(recipe, method):
    first = ftmagic.train(recipe(**QUICKLY, max_steps=8), name="first")
    keys = {"data": TAGGED} | OF_METHOD[method]
    keys["data"] = [row | {"prompt": f"<c>{row['prompt']}"} for row in keys["data"]]
    keys["trainer"] = keys.get("trainer", {}) | {"beta": 0.1}
    second = ftmagic.train(recipe(**keys, model=first, max_steps=2, learning_rate=1e-3))
    assert state_of(second).facts.plan.reference == "start"
    assert (state_of(second).facts.observed.first_drift or 0) < 1e-5
    before, after = rows_in(first.adapter), rows_in(second.adapter)
    assert all(0 < (after[name] - before[name]).abs().max() < 0.05 for name in before)


def test_they_learn_at_a_rate_that_follows_the_size_of_their_table(recipe):
    def head_after(rate):
        run = ftmagic.train(recipe(**QUICKLY | {"learning_rate": rate}, max_steps=1))
        return next(rows for name, rows in rows_in(run.adapter).items() if "lm_head" in name)

    # AdamW's first step is its rate, and the head's entries are about 0.2.
    moved = (head_after(2e-4) - head_after(1e-7)).abs().median()
    assert moved == pytest.approx(350 * 0.2 * 2e-4, rel=0.05)


def test_the_line_that_the_refusal_gives_trains_tokens_that_a_base_never_learnt(recipe, tmp_path):
    def forget(model):
        model.get_input_embeddings().weight[:2] = 0

    base = make_model(tmp_path / "base", change=forget)
    (refusal,) = findings(ftmagic.check(recipe(model=base)), "untrained-special-tokens")
    line = refusal.fix.split("`")[1]
    tokens = ftmagic.Recipe.from_yaml(f"model: a/b\ndata: a/b\n{line}").special_tokens
    run = ftmagic.train(recipe(model=base, special_tokens=tokens, max_steps=1))
    assert state_of(run).facts.model.vocabulary == len(make_tokenizer())
    assert all(rows.norm(dim=1).min() > 0.02 for rows in rows_in(run.adapter).values())


def test_a_token_that_no_row_holds_is_named_and_a_word_cuts_no_other(recipe):
    report = ftmagic.check(recipe(special_tokens=["<never>", "col"]))
    (warning,) = [each for each in report.findings if each.level in ("warning", "error")]
    assert warning.id == "special-tokens-unused"
    assert "`<never>` or `col`" in warning.message


@pytest.mark.parametrize(
    ("keys", "cure"),
    [
        ({"lora": {"targets": ["q_proj", "embed_tokens"]}}, "Remove it from `lora.targets`."),
        ({"devices": 2, "strategy": "fsdp", "quantization": "none"}, "Set `strategy` to `ddp`."),
    ],
)
def test_what_peft_cannot_train_them_beside_is_refused(recipe, keys, cure):
    assert findings(ftmagic.plan(recipe(**QUICKLY | keys)), "tokens-added")[0].fix == cure
