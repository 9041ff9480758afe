"""Labels under the real chat templates that TRL ships, on tokenizers built for each."""

import random
from itertools import pairwise

import pytest

from ftmagic.records.data import NO_LOSS
from tests.support.labels import KINDS, label, tokenizer_for, trained
from tests.support.rows import WITH_TOOLS, chat
from tests.support.tiny import make_tokenizer

WORDS = ["the", "sky", "assistant", "user", "007", "é", "漢字", "🙂", "{{ x }}", "<b>", "a\nb", "?"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_trained_tokens_are_the_answers_and_their_stop_tokens(kind):
    tokenizer, rng = tokenizer_for(kind), random.Random(kind)
    bos, _, stop, _ = KINDS[kind]

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))

    for _ in range(60):
        # Few words, so that an answer often repeats a question or a role's name.
        contents = [text() for _ in range(2 * rng.randint(1, 4))]
        messages = chat(*contents, system=rng.choice([None, text()]))
        example, used = label(tokenizer, {"messages": messages}, enable_thinking=False)
        assert trained(tokenizer, example) == [answer + stop for answer in contents[1::2]]
        assert example.faults.keys() <= {"system_folded"}
        if bos:
            assert example.ids.count(tokenizer.bos_token_id) == 1
        # What `generate` would send is exactly what precedes the last answer.
        prompt = tokenizer(used.prompt(messages[:-1]), add_special_tokens=False).input_ids
        steps = enumerate(pairwise(example.labels), 1)
        start = max(index for index, (before, at) in steps if before == NO_LOSS != at)
        assert tokenizer.decode(example.ids[:start]) == tokenizer.decode(prompt)
        # To the token, unless an earlier answer had to be parted from its own prompt.
        assert example.ids[:start] == prompt or len(contents) > 2
        if messages[0]["role"] == "system":
            assert messages[0]["content"] in tokenizer.decode(example.ids)


@pytest.mark.parametrize("kind", ["qwen2_5", "qwen3", "llama3_1"])
def test_tool_calls_are_trained_and_their_results_are_not(kind):
    tokenizer = tokenizer_for(kind)
    example, _ = label(tokenizer, WITH_TOOLS, enable_thinking=False)
    call, answer = trained(tokenizer, example)
    assert '{"city": "Oslo"}' in call
    assert call.endswith(KINDS[kind][2])
    assert "rain" not in call
    assert (answer, example.faults) == ("a" + KINDS[kind][2], {})


def test_a_result_that_the_template_puts_inside_the_answer_is_not_trained():
    tokenizer = tokenizer_for("gemma4")
    example, _ = label(tokenizer, WITH_TOOLS)
    assert "rain" not in "".join(trained(tokenizer, example))
    assert trained(tokenizer, example)[0].endswith("<tool_call|><|tool_response>")
    assert example.faults == {}


def test_a_token_across_the_join_of_prompt_and_answer_is_parted():
    tokenizer = tokenizer_for("gemma")
    example, used = label(tokenizer, {"messages": chat("q", "assistant")})
    prompt = tokenizer(used.prompt(chat("q")), add_special_tokens=False).input_ids
    assert example.ids[: len(prompt)] == prompt
    in_one_go = tokenizer(used.render(chat("q", "assistant")), add_special_tokens=False).input_ids
    assert in_one_go[: len(prompt)] != prompt


def test_a_template_that_drops_or_rejects_a_turn_is_caught():
    dropped, _ = label(tokenizer_for("smollm2"), WITH_TOOLS)
    assert (dropped.faults, dropped.trained) == ({"turn_lost": "a tool call"}, 0)
    rejected, _ = label(tokenizer_for("gemma3"), {"messages": chat("q") + chat("q", "a")})
    assert "must alternate" in rejected.faults["rejected"]


def test_reasoning_is_trained_where_the_template_keeps_it():
    tokenizer = tokenizer_for("qwen3")
    row = {
        "messages": chat("q", "<think>\nearly\n</think>\n\na", "r", "<think>\nso\n</think>\n\nb")
    }
    example, _ = label(tokenizer, row, enable_thinking=True)
    assert trained(tokenizer, example) == [
        "<think>\nearly\n</think>\n\na<|im_end|>",
        "<think>\nso\n</think>\n\nb<|im_end|>",
    ]
    assert "early" not in tokenizer.decode(example.more[0].ids)  # as in use
    assert example.faults == {}
    assert "prompt_differs" in label(tokenizer, row, enable_thinking=False)[0].faults
    assert label(tokenizer_for("smollm2"), row)[0].faults == {}


def test_train_on_and_weights_choose_the_answers():
    tokenizer, messages = tokenizer_for("qwen2_5"), chat("q", "a", "r", "b")
    last = label(tokenizer, {"messages": messages}, "last_answer")[0]
    everything = label(tokenizer, {"messages": messages}, "everything")[0]
    assert trained(tokenizer, last) == ["b<|im_end|>"]
    assert everything.labels[1:] == everything.ids[1:]
    messages[3]["weight"] = 0
    assert trained(tokenizer, label(tokenizer, {"messages": messages})[0]) == ["a<|im_end|>"]


def test_the_recipes_system_prompt_is_for_rows_without_one():
    tokenizer = tokenizer_for("qwen2_5")
    for own, seen in ((None, "the recipe's"), ("its own", "its own")):
        example, _ = label(
            tokenizer, {"messages": chat("q", "a", system=own)}, system="the recipe's"
        )
        assert tokenizer.decode(example.ids).startswith(f"<|im_start|>system\n{seen}<|im_end|>")


def test_a_template_that_never_closes_a_turn_still_teaches_stopping():
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
    tokenizer = make_tokenizer(template + "{% if add_generation_prompt %}assistant:\n{% endif %}")
    example, _ = label(tokenizer, {"messages": chat("q", "a", "r", "b")})
    assert trained(tokenizer, example) == ["a<|im_end|>", "b<|im_end|>"]
    assert example.faults == {}


@pytest.mark.parametrize("text", ["sky", "<s>sky", "sky</s>", "<s>sky</s>"])
def test_plain_text_has_one_bos_and_one_eos(text):
    tokenizer = make_tokenizer(None, bos="<s>", eos="</s>")
    assert tokenizer.decode(tokenizer("<s>sky").input_ids) == "<s><s>sky"  # the stock way
    assert tokenizer.decode(label(tokenizer, {"text": text})[0].ids) == "<s>sky</s>"


def test_each_way_of_cutting_a_row_is_told_apart():
    tokenizer, row = tokenizer_for("smollm2"), {"messages": chat("q", "x y z")}
    whole, _ = label(tokenizer, row)
    start, length = whole.labels.count(NO_LOSS) - 1, len(whole.ids)
    cuts = (length, length - 1, length - 2, start)
    assert [set(label(tokenizer, row, max_length=cut)[0].faults) for cut in cuts] == [
        set(),
        {"cut"},
        {"cut", "no_stop"},
        {"cut_away"},
    ]
