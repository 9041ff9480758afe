import csv
import gzip
import io
import random
from pathlib import Path

import pytest

from ftmagic import DataError
from ftmagic.data.table import MAX_ROW_CHARACTERS
from tests.support.rows import pairs, read

ROWS = [
    ("Agent, which one?", "007"),
    ('Say "nothing"; twice', "NA"),
    ("Two\nlines", "None"),
    ("Où est le café près de l'hôtel?", "1.50"),
]


def written(rows=ROWS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def saved(content, name="rows.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


CLEAN = written()
EVERYDAY = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": written(delimiter=";"),
    "tabs": written(delimiter="\t"),
    "pipes": written(delimiter="|"),
    "sep-line": "sep=;\n" + written(delimiter=";"),
    "all-quoted": written(quoting=csv.QUOTE_ALL),
    "header-spelling": written(header=(" Prompt ", "COMPLETION")),
    "title": "Tickets, March\nText\n,\n" + CLEAN,
    "empty-rows": "\n" + CLEAN.replace("007\n", "007\n,\n\n") + " , \n",
    "repeated-header": CLEAN.replace("007\n", "007\nprompt,completion\n"),
    "empty-columns": written([(*row, "", "") for row in ROWS], ("prompt", "completion", "", "")),
    "index-column": written(
        [(i, *row) for i, row in enumerate(ROWS)], ("", "prompt", "completion")
    ),
    "no-last-newline": CLEAN.rstrip(),
    "cp1252": CLEAN.encode("cp1252"),
    "utf-16": written(delimiter="\t").encode("utf-16"),
}


@pytest.mark.parametrize("variant", EVERYDAY)
def test_a_file_as_people_save_it_gives_the_clean_rows(variant):
    assert pairs(saved(EVERYDAY[variant])) == ROWS


def test_compressed_and_spaced_files():
    assert pairs(saved(gzip.compress(CLEAN.encode()), "rows.csv.gz")) == ROWS
    assert pairs(saved('prompt, completion\na, "b, c"\n')) == [("a", "b, c")]
    assert pairs(saved("prompt,completion\na, b\n")) == [("a", " b")]


def test_what_is_not_a_row_is_counted():
    summary = read(saved("Title\n" + CLEAN + "\n,\nprompt,completion\n"))[1]
    assert summary.skipped == {"title line": 1, "empty row": 2, "repeated header": 1}


def test_an_encoding_other_than_utf8_is_named_and_can_be_overridden():
    assert read(saved("\ufeff" + CLEAN))[1].encodings == []
    assert read(saved(CLEAN.encode("cp1252")))[1].encodings == ["cp1252"]
    greek = [("Καλημέρα", "Γεια")]
    assert pairs(saved(written(greek).encode("cp1253")), encoding="cp1253") == greek


@pytest.mark.parametrize(
    ("encoding", "row"),
    [
        ("cp1252", ("Señor, ¿dónde está? I paid £5", "São João")),
        ("cp1250", ("Zażółć gęślą jaźń, proszę o pomoc", "karta")),
        ("cp1251", ("Где моя карта? Я жду её уже две недели.", "доставка карты")),
        ("cp932", ("カードはいつ届きますか。二週間も待っています。", "カードの配送")),
        ("gbk", ("我的银行卡什么时候到我已经等了两个星期了。", "银行卡配送")),
    ],
)
def test_the_encodings_that_excel_writes_elsewhere(encoding, row):
    assert pairs(saved(written([row] * 3).encode(encoding))) == [row] * 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "one, two,three\n", "line 7: there are 3 cells"),
        (CLEAN + "only one\n", "line 7: the row has no `completion`"),
        (CLEAN + '"never closed,a\nb,c\n', "line 7: a cell opens with a double quote"),
        (CLEAN + '"Hi" he said,a\n', "line 7: a cell opens with a double quote"),
        ("prompt,completion,Prompt\na,b,c\n", "more than one column named `prompt`"),
        ("prompt,completion\n", "has no rows"),
        ("", "has no rows"),
        ("a,b\nc,d\n", "columns: {prompt: a, completion: b}"),
        (
            b"prompt,completion\n" + (b"a" * 400 + b",b\n") * 3000 + b"caf\xe9,b\n",
            "line 3002: a byte",
        ),
        ('prompt,completion\n"' + "x\n" * MAX_ROW_CHARACTERS, "line 2: the row is longer"),
        ("prompt,completion\na," + "x" * MAX_ROW_CHARACTERS, "line 2: the row is longer"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_by_line_and_cause(content, words):
    limit = csv.field_size_limit()
    with pytest.raises(DataError) as caught:
        read(saved(content))
    assert words in str(caught.value)
    assert csv.field_size_limit() == limit


def test_any_cells_survive_any_dialect():
    rng = random.Random(0)
    bits = [
        "a",
        "007",
        " ",
        ",",
        ";",
        "\t",
        "|",
        '"',
        "'",
        "\n",
        "é",
        "漢",
        "🙂",
        "NA",
        "\\",
        "#",
        "→",
    ]
    for _ in range(300):
        rows = [
            tuple("x" + "".join(rng.choices(bits, k=rng.randint(0, 8))) for _ in range(2))
            for _ in range(rng.randint(1, 30))
        ]
        text = written(rows, delimiter=rng.choice(",;\t|"), lineterminator="\r\n")
        assert pairs(saved(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))) == rows
