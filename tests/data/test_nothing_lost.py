"""What a row says is read, what the assistant says carries loss, or else a fault says so."""

import json
import random
from collections import Counter

import pytest

from ftmagic.records.data import NO_LOSS
from tests.support.labels import TEMPLATES, label, tokenizer_for, trained
from tests.support.rows import CALL, WITH_TOOLS, chat

# For each family, whether its template carries an answer's reasoning, and a tool call.
CARRIES = {
    **dict.fromkeys(["chatml", "qwen3", "qwen3_6", "gptoss", "nemotron_3_nano"], (True, True)),
    **dict.fromkeys(["llama3_2", "qwen2_5", "qwen3_vl", "olmo3_instruct"], (False, True)),
    **dict.fromkeys(["qwen3_5_nothink", "gemma4", "mistral_medium_3_5"], (False, True)),
    **dict.fromkeys(["gemma", "gemma3", "lfm2", "phi4_mini"], (False, False)),
}
WORDS = ["zebra", "yak", "okapi"]  # so few that texts repeat each other
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Looks it up.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]


def conversation(rng):
    """With the hardest things that it holds."""
    has = {each for each in ("reasoning", "calls", "remarks", "parallel") if rng.random() < 0.5}

    def text():
        return rng.choice([" ", "\n", '" ']).join(rng.choices(WORDS, k=rng.randint(1, 2)))

    def answer(**turn):
        turn |= {"reasoning_content": text()} if "reasoning" in has else {}
        return {"role": "assistant", **turn, **({"weight": 0} if rng.random() < 0.1 else {})}

    turns = chat(system=rng.choice([None, text()]))
    for _ in range(rng.randint(1, 3)):
        turns += chat(text())
        for _ in range(rng.randint(0, 2) * ("calls" in has)):
            ids = [f"call{rng.randrange(10**5):05}" for _ in range(1 + ("parallel" in has))]
            functions = [{"name": "weather", "arguments": {"city": text()}} for _ in ids]
            calls = [CALL | {"id": id, "function": f} for id, f in zip(ids, functions, strict=True)]
            turns.append(answer(content=text() * ("remarks" in has), tool_calls=calls))
            turns += [{"role": "tool", "content": text(), "tool_call_id": id} for id in ids]
        turns.append(answer(content=text()))
    return {"messages": turns} | ({"tools": TOOLS} if "calls" in has else {}), has


def words_in(value):
    return Counter({word: json.dumps(value).count(word) for word in WORDS})


@pytest.mark.parametrize("kind", CARRIES)
def test_all_that_is_said_is_read_and_trained_or_else_named(kind):
    if kind != "chatml" and not (TEMPLATES / f"{kind}.jinja").exists():
        pytest.skip("This TRL does not ship the template.")
    tokenizer, rng = tokenizer_for(kind), random.Random(kind)
    carried = {each for each, can in zip(("reasoning", "calls"), CARRIES[kind], strict=True) if can}
    for _ in range(40):
        row, has = conversation(rng)
        example, used = label(tokenizer, row, enable_thinking="reasoning" in has)
        if example.faults.keys() & {"turn_lost", "rejected"}:
            assert (has if "calls" in has else has & {"reasoning"}) - carried, (example.faults, row)
            continue
        turns = row["messages"]
        learnt = [i for i, t in enumerate(turns) if t["role"] == "assistant" and "weight" not in t]
        answers = trained(tokenizer, example)
        said = [[*words_in(turns[index]).values()] for index in learnt]
        assert sorted([*words_in(each).values()] for each in answers) == sorted(said), row
        stops = tuple(tokenizer.convert_ids_to_tokens(used.template.stop_ids))
        assert all(each.endswith(stops) and sum(map(each.count, stops)) == 1 for each in answers)
        befores = [
            tokenizer.decode(each.ids[:at], clean_up_tokenization_spaces=False)
            for each in example.sequences
            for at in range(1, len(each.ids))
            if each.labels[at - 1] == NO_LOSS != each.labels[at]
        ]
        for index in learnt:
            context = words_in([turn for turn in turns[:index] if turn["role"] != "assistant"])
            assert any(words_in(before) >= context for before in befores), row
            if "reasoning" in has and "prompt_differs" not in example.faults:
                assert used.prompt(turns[:index], row.get("tools")) in befores, row


def test_gpt_oss_goes_on_from_its_reasoning_to_its_answer():
    tokenizer, messages = tokenizer_for("gptoss"), chat("q", "6", "r", "7")
    messages[1]["reasoning_content"] = "3 + 3 = 6"
    example, used = label(tokenizer, {"messages": messages})
    assert trained(tokenizer, example) == [
        "<|channel|>analysis<|message|>3 + 3 = 6<|end|><|start|>assistant"
        "<|channel|>final<|message|>6<|return|>",
        "<|channel|>final<|message|>7<|return|>",
    ]
    assert tokenizer.convert_ids_to_tokens(used.template.stop_ids) == ["<|return|>", "<|call|>"]


def test_what_is_dropped_is_noticed_though_another_text_repeats_it():
    reasoned = chat("6", "6")
    reasoned[1]["reasoning_content"] = "6"
    twice = [*chat("q"), {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}]
    remark = [*chat("Oslo"), {"role": "assistant", "content": "Oslo", "tool_calls": [CALL]}]
    for kind, messages, lost in (
        ("qwen2_5", reasoned, "the reasoning"),
        ("gptoss", twice, "a tool call"),
        ("llama3_2", remark, "a turn of the role assistant"),
        ("qwen3", chat("q", "<think>a</think>gone</think>b"), "the reasoning"),
    ):
        assert label(tokenizer_for(kind), {"messages": messages})[0].faults == {"turn_lost": lost}


def test_a_prompt_for_sampling_is_held_to_the_same_rule():
    row = WITH_TOOLS | {"messages": WITH_TOOLS["messages"][:-1], "columns": {}}
    assert label(tokenizer_for("smollm2"), row)[0].faults == {"turn_lost": "a tool call"}


def test_a_side_of_a_pair_that_needs_two_sequences_is_refused():
    side = chat("q", "<think>\nx\n</think>\n\na", "r", "<think>\ny\n</think>\n\nb")[1:]
    row = {"messages": chat("q"), "chosen": side, "rejected": side[:1]}
    assert "turn_lost" in label(tokenizer_for("qwen3"), row, enable_thinking=True)[0].faults
