import json
import random
import re

import pytest

from ftmagic import DataError, Recipe
from tests.support.rows import CALL, TOOL, WITH_TOOLS, chat, read

ONE = {"messages": chat("q", "a")}
PREFERENCE = {"messages": chat("q"), "chosen": chat("", "a")[1:], "rejected": chat("", "b")[1:]}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize(
    ("record", "shape", "row"),
    [
        (ONE, "messages", ONE),
        ({"messages": json.dumps(ONE["messages"])}, "messages", ONE),
        (
            {
                "messages": [
                    {"role": "developer", "content": "s"},
                    {"role": "user", "content": [{"type": "text", "text": "q"}]},
                    {"role": "assistant", "content": [{"type": "text", "value": "a"}]},
                ]
            },
            "messages",
            {"messages": chat("q", "a", system="s")},
        ),
        (
            {
                "messages": [
                    *chat("q"),
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [
                            {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
                        ],
                    },
                    *WITH_TOOLS["messages"][2:],
                ],
                "tools": WITH_TOOLS["tools"],
            },
            "messages",
            WITH_TOOLS,
        ),
        (
            {
                "conversations": sharegpt(
                    ("human", "q"),
                    ("function_call", json.dumps(CALL["function"])),
                    ("observation", "rain"),
                    ("gpt", "a"),
                ),
                "tools": json.dumps([TOOL]),
            },
            "ShareGPT",
            WITH_TOOLS,
        ),
        ({"instruction": "q", "input": "", "output": "a", "text": "both"}, "Alpaca", ONE),
        (
            {
                "instruction": "q",
                "input": "i",
                "output": "a",
                "system": "s",
                "history": [["x", "y"]],
            },
            "Alpaca",
            {"messages": chat("x", "y", "q\ni", "a", system="s")},
        ),
        ({"prompt": "q", "completion": "a", "id": 1}, "prompt and completion", ONE),
        ({"input": "q", "output": "a"}, "prompt and completion", ONE),
        ({"prompt": chat("q"), "completion": chat("q", "a")[1:]}, "prompt and completion", ONE),
        ({"Question": "q", "Answer": "a"}, "question and answer", ONE),
        ({"text": "t", "id": 1, "url": "u"}, "plain text", {"text": "t"}),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "preference pairs", PREFERENCE),
        ({"chosen": chat("q", "a"), "rejected": chat("q", "b")}, "preference pairs", PREFERENCE),
        (
            {
                "conversations": sharegpt(("human", "q")),
                "chosen": sharegpt(("gpt", "a"))[0],
                "rejected": sharegpt(("gpt", "b"))[0],
            },
            "preference pairs",
            PREFERENCE,
        ),
    ],
)
def test_each_shape_is_recognised_and_becomes_the_one_shape(record, shape, row):
    rows, summary = read([record])
    assert (summary.shape, rows) == (shape, [row])


@pytest.mark.parametrize(
    ("record", "columns", "row"),
    [
        ({"Body Text": "q", "team": "a"}, {"prompt": "body_text", "completion": "team"}, ONE),
        ({"prompt": "q", "team": "a"}, {"completion": "team"}, ONE),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {"completion": "chosen"}, ONE),
        ({"log": ONE["messages"], "text": "t"}, {"messages": "log"}, ONE),
        ({"text": "t", "label": "l"}, {"text": "text"}, {"text": "t"}),
        (
            {"question": "q", "answer": "a", "persona": "s"},
            {"system": "persona"},
            {"messages": chat("q", "a", system="s")},
        ),
    ],
)
def test_columns_say_what_the_names_do_not(record, columns, row):
    assert read([record], columns=columns)[0] == [row]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": "q", "category": "a"}, "columns: {prompt: text, completion: category}"),
        ({"log": ONE["messages"], "score": 1}, "columns: {messages: log}"),
        ({"messages": [{"role": "captain", "content": "a"}]}, "role `captain`"),
        ({"messages": [{"role": "user", "text": "q"}]}, "turn 1 has no text"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "`input_audio`"),
        ({"messages": "[{'role': 'user'}]"}, "not valid JSON"),
        ({"messages": [], "id": 1}, "no list of turns"),
        ({"conversations": sharegpt(("function_call", "{}"))}, "has no name"),
        ({"instruction": "q", "output": "a", "history": ["x"]}, "list of pairs"),
    ],
)
def test_what_is_unclear_or_wrong_is_named(record, words):
    with pytest.raises(DataError) as caught:
        read([record])
    assert words in str(caught.value)


def test_a_misspelt_column_gets_the_nearest():
    with pytest.raises(DataError, match=r"no column `categry`.*Did you mean `category`"):
        read([{"text": "q", "category": "a"}], columns={"prompt": "text", "completion": "categry"})


def test_the_suggested_line_works_as_it_stands():
    rng = random.Random(0)
    for _ in range(200):
        names = [f"{end}" + "".join(rng.choices("a :,#{}$'\"é-?", k=3)) + "z" for end in "$x"]
        rows = [dict(zip(names, "qa", strict=True))]
        with pytest.raises(DataError) as caught:
            read(rows)
        line = re.search(r"`(columns: .*)`", str(caught.value))[1]
        recipe = Recipe.from_yaml(f"model: m\ndata: $rows\n{line}", {"rows": rows})
        assert read(rows, columns=recipe.columns)[0] == [ONE]


def test_any_record_is_a_row_or_a_clear_error():
    rng = random.Random(0)
    keys = [
        "role",
        "content",
        "from",
        "value",
        "tool_calls",
        "function",
        "name",
        "arguments",
        "type",
        "text",
        "weight",
    ]
    words = [
        "user",
        "gpt",
        "function_call",
        "text",
        "tool_call",
        "",
        "{}",
        "[1]",
        None,
        0,
        1.5,
        True,
    ]

    def anything(depth):
        kind = rng.randrange(3) if depth else 0
        if kind == 1:
            return [anything(depth - 1) for _ in range(rng.randint(0, 2))]
        if kind == 2:
            return {key: anything(depth - 1) for key in rng.sample(keys, 4)}
        return rng.choice(words)

    outcomes = set()
    for _ in range(3000):
        turn = {"role": rng.choice(["user", "gpt", "function_call"]), "content": anything(3)}
        turns = [turn | {rng.choice(keys): anything(3)}]
        main = rng.choice(
            [
                {"messages": turns},
                {"prompt": rng.choice([turns, anything(2)]), "completion": anything(2)},
                {"chosen": anything(2), "rejected": turns},
            ]
        )
        extra = {rng.choice(["tools", "history", "system", "input"]): anything(3)}
        try:
            (row,) = read([main | extra])[0]
        except DataError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert all(type(turn["content"]) is str for turn in row["messages"])
    assert outcomes == {"read", "refused"}
