"""The decoder against transformers' own loop, and each way of choosing tokens."""

import json
import math
import random
from collections import Counter
from importlib.metadata import version

import jsonschema
import pytest
import torch
from packaging.version import Version
from transformers import AutoModelForCausalLM, GenerationConfig

from ftmagic import FtmagicError
from ftmagic.models.description import longest_packed_row
from ftmagic.serving.choices import Choices
from ftmagic.serving.decoding import BatchLimits, Decoder
from ftmagic.serving.packed_cache import takes_packed_cache
from ftmagic.serving.samplers import AmongLabels, ByGrammar, Generation, Greedy, Sampling
from ftmagic.serving.schemas import grammar_of
from ftmagic.tasks.schemas import schema_of
from tests.support.families import FAMILIES, make_family, published_class
from tests.support.tasks import asked as examples
from tests.support.tasks import task_of
from tests.support.tiny import make_model, make_tokenizer

STOPS = [0, *range(100, 130)]
QUICK = ("llama", "gemma2", "lfm2")
KINDS = [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in FAMILIES]


def among(labels):
    return AmongLabels(Choices({(str(each),): tuple(each) for each in labels}))


def loaded(folder, kind="llama"):
    model = published_class(kind).from_pretrained(folder).eval()
    model.generation_config = GenerationConfig(eos_token_id=STOPS, pad_token_id=0)
    return model


def prompts(count, shared=8, longest=5):
    rng = random.Random(0)
    own = (rng.choices(range(2, 100), k=rng.randint(1, longest)) for _ in range(count))
    return [[*range(20, 20 + shared), *each] for each in own]


def finished(model, sampler, asked, max_new_tokens=8, rows=4, context=None):
    generations = [
        Generation(each, min(max_new_tokens, (context or 999) - len(each))) for each in asked
    ]
    Decoder(
        model, 0, context, BatchLimits(longest_packed_row(model, context), rows), sampler
    ).finish(generations, lambda *_: None)
    return generations


def passes_of(model):
    """The tokens of each pass from now on."""
    assert takes_packed_cache(model, "cpu")
    passes, embeddings = [], model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel()))
    return passes


def alone(model, prompt, max_new_tokens=8):
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens)[
        0
    ].tolist()


@torch.no_grad()
def walked(model, prompt, labels):
    """A whole pass for each token, with no cache and no padding."""
    tokens, confidence = [], 1.0
    while tokens not in labels:
        allowed = sorted({each[len(tokens)] for each in labels if each[: len(tokens)] == tokens})
        shares = model(torch.tensor([prompt + tokens])).logits[0, -1, allowed].softmax(0)
        tokens.append(allowed[shares.argmax()])
        confidence *= float(shares.max())
    return tokens, pytest.approx(confidence, abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_every_family_answers_in_a_batch_as_it_does_alone(kind, tmp_path):
    """The windows of 12 tokens fill as the answers grow."""
    model, asked = loaded(make_family(kind, tmp_path), kind), prompts(7)
    generations = finished(model, Greedy(STOPS), asked)
    assert [each.ids for each in generations] == [alone(model, each) for each in asked]
    labels = [[5, 6, 7, 8, 0], [5, 6, 7, 9, 0], [10, 0], [10, 11, 12, 0], [13, 14, 0]]
    generations = finished(model, among(labels), asked)
    assert [(d.tokens, d.confidence) for d in generations] == [
        walked(model, p, labels) for p in asked
    ]


def test_the_prefix_is_read_once_and_neither_finished_rows_nor_forced_tokens_take_a_pass(
    tiny_model,
):
    model = loaded(tiny_model)
    passes = passes_of(model)
    finished(model, among([[5, 6, 7, 8, 0], [9, 10, 11, 0]]), prompts(8, 40, 1))
    assert passes == [40, 4, 4]
    passes.clear()
    generations = finished(model, Greedy(STOPS), prompts(8, 40), max_new_tokens=30, rows=8)
    lengths = [len(each.tokens) for each in generations]
    assert len(set(lengths)) > 1
    assert sum(passes[1:]) == sum(len(each.ids) - 41 for each in generations)


@pytest.mark.parametrize("kind", KINDS)
def test_every_family_that_attends_plainly_is_read_without_padding(kind, tmp_path):
    model = loaded(make_family(kind, tmp_path), kind)
    assert not longest_packed_row(model, None) or takes_packed_cache(model, "cpu")


def test_a_model_that_mixes_tokens_outside_attention_is_not_packed(tiny_model):
    model, asked = loaded(tiny_model), prompts(4, longest=1)
    model.model.norm.register_forward_hook(lambda _, __, states: states + states.roll(1, 1))
    generations = finished(model, Greedy(STOPS), asked)
    assert [each.ids for each in generations] == [alone(model, each) for each in asked]


@pytest.mark.parametrize("seed", range(4))
def test_drafts_and_the_size_of_a_pass_change_no_answer(tiny_model, monkeypatch, seed):
    rng, model, asked = random.Random(seed), loaded(tiny_model), prompts(9, longest=30)
    due = {tuple(each): alone(model, each, 40) for each in asked}

    class Guessing(Greedy):
        def draft(self, generation, most):
            rest = due[tuple(generation.prompt)][len(generation.ids) :][: rng.randint(0, most)]
            return [each if rng.random() < 0.8 else 7 for each in rest]

    monkeypatch.setattr("ftmagic.serving.decoding._CPU_TOKENS", rng.choice([5, 40]))
    generations = finished(model, Guessing(STOPS), asked, max_new_tokens=40, rows=9)
    assert [each.ids for each in generations] == [*due.values()]


def test_in_bf16_a_cpu_attends_by_products_to_the_same_effect(tiny_model, monkeypatch):
    monkeypatch.setattr("ftmagic.serving.packed_cache._SCORES_BY_PRODUCTS", range(2**24))
    assert takes_packed_cache(loaded(tiny_model).bfloat16(), "cpu")


def test_a_prompt_near_the_last_position_cuts_no_other_short(tmp_path):
    model = loaded(make_model(tmp_path, "gpt2", max_position_embeddings=32))
    asked = [list(range(2, 32)), *prompts(3)]
    generations = finished(model, Greedy(STOPS), asked, context=32)
    assert [each.ids for each in generations] == [
        alone(model, p, min(8, 32 - len(p))) for p in asked
    ]


def test_a_batch_that_runs_out_of_memory_goes_on_in_halves(tiny_model):
    model, asked, failures = loaded(tiny_model), prompts(8), []
    expected, passes = [alone(model, each) for each in asked], passes_of(model)

    def run_out(_, inputs):
        if inputs[0].shape[1] > 2 and len(passes) > 2:
            failures.append(len(passes))
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.lm_head.register_forward_pre_hook(run_out)
    assert [each.ids for each in finished(model, Greedy(STOPS), asked, rows=8)] == expected
    assert len(failures) == 2


def test_samples_follow_the_tempered_shares_within_top_p_whatever_the_batch(tiny_model):
    sampler, generations = Sampling([], 2.0, 0.85, seed=0), [Generation([], 1) for _ in range(4000)]
    for generation in generations:
        sampler.begin(generation)
    logits = torch.tensor([2 * math.log(each) for each in (0.1, 0.5, 0.25, 0.15)])
    sampler.extend(generations, logits.expand(len(generations), -1))
    shares = {token: n / 4000 for token, n in Counter(d.tokens[0] for d in generations).items()}
    assert shares == pytest.approx({1: 0.5 / 0.9, 2: 0.25 / 0.9, 3: 0.15 / 0.9}, abs=0.02)

    model = loaded(tiny_model)
    one, many, other = (
        [d.tokens for d in finished(model, Sampling(STOPS, 1, 1, seed), prompts(5), rows=rows)]
        for seed, rows in ((1, 1), (1, 5), (2, 5))
    )
    assert one == many != other


def value(rng, depth=0):
    kind = rng.choice("isfbn" + "oa" * 3 * (depth < 2)) if depth else "o"
    if kind == "o":
        return {k: value(rng, depth + 1) for k in ("a", 'b "', "c") if rng.random() < 0.7}
    if kind == "a":
        return [value(rng, depth + 1) for _ in range(rng.randint(0, 2))]
    return {"i": rng.randint(-9, 99), "s": "x\né", "f": 1.5, "b": True, "n": None}[kind]


@pytest.mark.parametrize("seed", range(6))
def test_an_untrained_model_writes_json_that_fits_the_answers_schema(tiny_model, seed):
    rng, tokenizer = random.Random(seed), make_tokenizer()
    style = [{}, {"separators": (",", ":"), "ensure_ascii": False}, {"indent": 1}][seed % 3]
    answers = [json.dumps(value(rng), **style) for _ in range(1 + seed)]
    task = task_of(examples(answers))
    schema = task.schema
    assert schema == schema_of([*map(json.loads, answers)])
    if "\\u" in "".join(answers) and Version(version("llguidance")) < Version("1.9"):
        with pytest.raises(FtmagicError, match="llguidance>=1"):
            grammar_of(schema, task.json_style)
        return
    sampler = ByGrammar(tokenizer, [0], grammar_of(schema, task.json_style), most=20)
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema)
        sampler.begin(generation := Generation([], 1))
        assert generation.state.consume_tokens(tokenizer(answer)["input_ids"]), answer
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(json.loads(answers[0]) | {"other": 1}, schema)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    for generation in finished(model, sampler, prompts(6), max_new_tokens=200):
        assert generation.is_complete
        jsonschema.validate(json.loads(tokenizer.decode(generation.tokens)), schema)
