import json
import random
from pathlib import Path

import pandas as pd
import pytest

from ftmagic import DataError
from ftmagic.data.readers import text
from ftmagic.data.table import MAX_ROW_CHARACTERS
from ftmagic.serving.cells import MAX_DEPTH
from tests.support.rows import pairs, read

ROWS = [("Où?\u2028", "007"), ("a\nb", "NA")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in ROWS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def saved(content, name="rows.jsonl"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.JSON"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.encode("utf-16"),
        LINES.replace("\n", ",\n"),
        LINES.replace("prompt", "Prompt", 1),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps({"version": 1, "data": RECORDS}),
    ],
    ids=range(9),
)
def test_any_everyday_form_gives_the_same_rows(content, name):
    assert pairs(saved(content, name)) == ROWS


def test_values_arrive_as_typed():
    answers = ["1.50", "7", "true", '{"total": 1.5, "é": null}', '["a"]']
    lines = "".join(f'{{"prompt": "q", "completion": {answer}}}\n' for answer in answers)
    assert [answer for _, answer in pairs(saved(lines))] == answers


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (LINES + '{"prompt": "a", "completion": "b"\n' + LINES, "line 3: this row is not valid"),
        (LINES + "{'prompt': 'a'}\n", "line 3: this row is not valid JSON"),
        (LINES + '\n{"prompt": "a"}\n', "line 4: the row has no `completion`"),
        (LINES + '{"text": "a"}\n', "line 3: the row has no `prompt`"),
        (LINES + '"a"\n', "line 3: this is a JSON value"),
        (LINES + '{"prompt": "\\ud83d", "completion": "b"}', "line 3: the text holds half"),
        (json.dumps(RECORDS)[:-1], "ends inside its array"),
        (pd.DataFrame(RECORDS).to_json(), 'orient="records"'),
        (LINES + '{"prompt": "a", "completion": ' + "9" * 5000 + "}", "too many digits"),
        ('{"text": "' + "x" * 3 * MAX_ROW_CHARACTERS + '"}', "longer than the limit"),
        ('{"text": [' + "1," * 2 * MAX_ROW_CHARACTERS + "1]}", "longer than the limit"),
        ('{"text": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested deeper"),
        ('{"text": ' + "[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1) + "}", "nested deeper"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused_by_line_and_cause(content, words):
    with pytest.raises(DataError) as caught:
        read(saved(content))
    assert words in str(caught.value)


def test_rows_and_their_lines_are_right_wherever_a_chunk_ends(monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW_CHARACTERS", 120)
    rng = random.Random(0)
    for chunk in range(1, 60):
        monkeypatch.setattr(text, "_CHUNK", chunk)
        texts = ["".join(rng.choices('a]},"\n\\[{', k=rng.randint(1, 30))) + "." for _ in range(40)]
        records = [{"text": text} for text in texts]
        for content in (json.dumps(records, indent=1), "\n".join(map(json.dumps, records))):
            assert read(saved(content))[0] == records
            with pytest.raises(DataError, match=f"line {content.count(chr(10)) + 2}:"):
                read(saved(content + "\n?"))
