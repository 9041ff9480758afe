"""Records: what each field is, a decoder that is held to its row, and an encoder that tags it."""

import json
import random
from functools import cache
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import ftmagic
from ftmagic.records.ladder import ENGLISH_EMBEDDER
from ftmagic.runs.worker.job import Job
from ftmagic.runs.worker.objectives import EachField, untrained_head
from ftmagic.serving.encoder import Encoder
from ftmagic.serving.extractor import Extractor, Reader
from ftmagic.serving.outputs import RecordOutput
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.reading import Reading
from ftmagic.serving.records import RecordGrammar, confidences, with_offsets
from ftmagic.serving.samplers import ByGrammar, Generation
from ftmagic.serving.spans import Source, Span
from ftmagic.serving.task import items_of
from ftmagic.tasks.fields import find_values, strays
from tests.support.encoders import make_encoder, weights_of
from tests.support.reports import finding
from tests.support.tasks import task_of
from tests.support.tiny import COLOURS, make_tokenizer

pytestmark = pytest.mark.usefixtures("in_process")

ODD = ["a", "Zoë", " ", " ", '"', "\\", "\n", "\t", "🙂", "漢", "字", "12", "null", "{", ",", "é"]
ANSWERS = ["thing", "others", "count", "size"]
COLUMNS = {"prompt": "text", "completion": ANSWERS}
TUNES = {"learning_rate": 3e-3, "max_steps": 150, "eval_data": 40, "columns": COLUMNS}


def validate(record, schema):
    import jsonschema  # which an offline GPU host lacks

    jsonschema.validate(record, schema)


def examples(rows, **style):
    return [
        Example(text, json.dumps(it, **style), id=f"row {n}") for n, (text, it) in enumerate(rows)
    ]


def orders(count=240, seed=0):
    """The thing follows `my`, and each of the others `of`."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        thing, *others = rng.sample([*COLOURS], rng.randint(1, 3))
        thing, count, is_big = (
            rng.choice([thing, f"old {thing}", None]),
            rng.randrange(30),
            rng.random() < 0.5,
        )
        parts = [f"of {each}" for each in others]
        parts.insert(rng.randint(0, len(parts)), f"my {thing}" if thing else "this")
        text = f"{count} {' '.join(parts)} is {'big' if is_big else 'small'}"
        rows.append([text, thing, others, count, "L" if is_big else "S"])
    return pd.DataFrame(rows, columns=["text", *ANSWERS])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"), width=64)


@pytest.fixture(scope="module")
def tagger(train_once, encoder):
    return train_once(model=encoder, data=orders(), **TUNES)


def test_each_field_is_told_from_the_rows_and_strays_are_named():
    def row(n):
        city = f"Brook{'neal' * (1 + n % 3)} {chr(65 + n % 26)}"
        record = {"city": city, "mood": ["calm", "cross"][n % 2], "guests": n % 7, "ok": n % 2 == 0}
        record |= {"price": f"{n}.5", "zip": f"{90000 + n}", "tags": [city], "note": f"about {n}x"}
        return f"To {city} {90000 + n} for {n % 7}", record | {"at": {"x": n}, "never": None}

    rows = [row(n) for n in range(60)]
    rows[3][1]["city"] = rows[3][1]["city"].lower()
    rows[4][1]["city"] = rows[4][1]["city"].replace("Brook", "Brock")
    rows[5][1]["mood"], rows[7][1]["mood"] = "Cross", "crosss"
    task = task_of(examples(rows))
    assert {name: each.kind for name, each in task.fields.items()} == {
        **dict.fromkeys(["city", "zip", "tags"], "copied"),
        **dict.fromkeys(["mood", "ok", "never"], "choice"),
        **dict.fromkeys(["guests", "price"], "number"),
        **dict.fromkeys(["note", "at"], "free"),
    }
    fields = task.fields
    assert (fields["mood"].choices, fields["tags"].is_list) == (('"calm"', '"cross"'), True)
    assert (fields["guests"].is_in_text, fields["price"].is_quoted) == (True, True)
    assert fields["city"].layer != fields["tags"].layer
    assert [each[:5] for each in strays(task, examples(rows))] == [
        "row 3",
        "row 4",
        "row 5",
        "row 7",
    ]


def test_the_panel_shows_the_fields_and_the_recipe_overrides_them(recipe):
    table = orders(60)
    table.loc[0, ["text", "thing"]] = "1 my sky", "Sky"
    report = ftmagic.plan(recipe(data=table, columns=COLUMNS))
    assert "Copied: `thing`" in repr(report)
    assert "`thing` is `Sky`" in finding(report, "field-values-stray").evidence
    freed = ftmagic.plan(recipe(data=table, columns=COLUMNS, fields={"thing": "free"}))
    assert "Free: `thing`" in repr(freed)
    for fields, words in [({"thin": "free"}, "mean `thing`"), ({"size": "number"}, "another type")]:
        assert words in repr(ftmagic.plan(recipe(data=table, columns=COLUMNS, fields=fields)))


def test_a_value_takes_the_occurrence_that_no_longer_one_has():
    text = "New York or York, York"
    found = find_values(Source(text, {"": Span(0, len(text))}), {"a": "York", "b": "New York"}, ())
    assert {each.name: each.spans for each in found} == {"b": [(0, 8)], "a": [(12, 16), (18, 22)]}


@cache
def tokenizer_of(kind):
    if kind == "sentencepiece":  # as Llama 2's is, with a token for each byte that it lacks
        words = ["</s>", *(f"<0x{n:02X}>" for n in range(256)), *'▁"{}[],:anul漢', '▁"', '",']
        pieces = {word: n for n, word in enumerate(words)}
        inner = Tokenizer(models.BPE(pieces, [("▁", '"'), ('"', ",")], byte_fallback=True))
        inner.normalizer = normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence(steps)
        return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    tokenizer = make_tokenizer()
    if kind == "merging":  # whose tokens reach across quotes and words
        corpus = [json.dumps({"name": "".join(ODD[n:])}, ensure_ascii=False) for n in range(16)]
        return tokenizer.train_new_from_iterator(corpus * 3, 400, show_progress=False)
    return tokenizer


@pytest.mark.parametrize("kind", ["bytes", "merging", "sentencepiece"])
@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_logits_each_copied_value_is_a_span_of_its_row(kind, seed):
    rng, tokenizer = random.Random(seed), tokenizer_of(kind)
    style = [{}, {"separators": (",", ":")}, {"indent": 1}, {"ensure_ascii": True}][seed]
    tail = "0" * (seed % 2)  # with which a name ends within a word
    rows = [
        (f"x{n}{tail} é{n}", {"name": f"x{n}" if n % 9 else None, "all": [f"é{n}"]})
        for n in range(10, 60)
    ]
    rows = [(text, it | {"mood": "ok"} if n % 2 else it) for n, (text, it) in enumerate(rows)]
    task = task_of(examples(rows, **{"ensure_ascii": False} | style))
    if seed == 3 and Version(version("llguidance")) < Version("1.9"):
        pytest.skip("this llguidance cannot enforce escapes")
    sampler = ByGrammar(tokenizer, [0], RecordGrammar(task).of(Source("a", {"": Span(0, 1)})), 60)
    draw, copied = torch.Generator().manual_seed(seed), 0
    for _ in range(25):
        text = "a" + "".join(rng.choices(ODD, k=rng.randint(0, 30)))
        grammar = RecordGrammar(task).of(Source.of(Example(text), task))
        sampler.begin(generation := Generation([], 2000, grammar=grammar))
        while generation.is_open:
            sampler.extend([generation], torch.randn(1, len(tokenizer), generator=draw))
        record = json.loads(tokenizer.decode(generation.tokens, clean_up_tokenization_spaces=False))
        validate(record, task.schema)
        values = [*items_of(record["name"]), *record["all"]]
        assert all(each and each in text for each in values), (text, record)
        assert record.get("mood", "ok") == "ok"
        copied += len(values)
    assert copied > 25


def test_a_decoders_values_are_typed_and_placed_in_their_order():
    rows = [
        (f"a{n} bb{n} {n}", {"all": [f"a{n}", f"bb{n}"], "n": f"{n}", "m": n or ""})
        for n in range(30)
    ]
    task, text = task_of(examples(rows)), "xa1 a1 bb22 7"
    said = Prediction(json.dumps({"all": ["a1", "bb22"], "n": "7", "m": ""}))
    placed, output = (
        with_offsets(said, task, Source.of(Example(text), task)),
        RecordOutput(task, True),
    )
    (row,) = output.table([placed], output.columns([])).to_pylist()
    assert (row["start_all"], row["n"], row["m"]) == ([4, 7], 7, None)


def test_a_long_text_has_a_grammar_too():
    task = task_of(examples([(f"x{n}0", {"name": f"x{n}"}) for n in range(10, 60)]))
    text, tokenizer = " ".join(f"w{n}é" for n in range(15_000)), tokenizer_of("bytes")
    grammar = RecordGrammar(task).of(Source.of(Example(text), task))
    assert ByGrammar(tokenizer, [0], grammar, 60).allows(tokenizer.encode('{"name": "w14998é w1"}'))


def test_a_fields_confidence_is_that_of_its_own_tokens():
    tokens = [b'{"', b"a", b'":', b' "', "é".encode(), b'",', b' "b":', b" null", b"}"]
    chances = [1, 1, 1, 0.5, 0.5, 0.8, 1, 0.9, 1]
    assert confidences(["a", "b"], tokens, chances) == pytest.approx({"a": 0.2, "b": 0.9})


def test_a_decoder_copies_from_its_cells_with_or_without_drafts(recipe, monkeypatch):
    columns = COLUMNS | {"prompt": ["note", "text"]}
    keys = TUNES | {"columns": columns, "max_steps": 60, "quantization": "none", "metrics": "none"}
    run = ftmagic.train(recipe(data=orders().assign(note="hello"), **keys))
    table = orders(24, 1)[["text"]].assign(note='Zoë said "🙂"')
    table.loc[0, "text"] = "nothing known"
    passes, draft = [], ByGrammar.draft
    monkeypatch.setattr(ByGrammar, "draft", lambda *it: passes.append(draft(*it)) or passes[-1])
    result = run.predict(table, offsets=True)
    assert any(passes)
    assert result.thing.notna().any()
    for row in result.dropna(subset="thing").itertuples():
        assert getattr(row, row.column_thing)[row.start_thing : row.end_thing] == row.thing
    assert result["count"].dtype == "Int64"
    assert {type(each) for each in result.others} == {list}
    assert set(result["size"]) <= {"L", "S"}
    assert ((result.confidence_thing > 0) & (result.confidence_thing < 1)).all()
    monkeypatch.setattr(ByGrammar, "draft", lambda *_: [])
    plain = run.predict(table)
    assert plain.prediction.tolist() == result.prediction.tolist()
    assert plain.confidence_thing.tolist() == pytest.approx(
        result.confidence_thing.tolist(), abs=1e-3
    )


def test_an_encoder_fills_typed_fields(tagger):
    scores = tagger.scores.scores.loc["field_f1"]
    assert scores.tuned > max(0.85, scores.baseline)
    table = pd.DataFrame(
        {"text": [" 17 of snow my old sky of blood is big", "3 this is small", ""]}
    )
    result = tagger.predict(table, offsets=True)
    assert result.loc[0, ANSWERS].tolist() == ["old sky", ["snow", "blood"], 17, "L"]
    assert (result.start_thing[0], result.end_thing[0], result.start_others[0]) == (15, 22, [7, 26])
    assert json.loads(result.prediction[1]) == {
        "thing": None,
        "others": [],
        "count": 3,
        "size": "S",
    }
    assert result.filter(like="confidence")[:2].gt(0.5).all(axis=None)
    assert result.reason[2] == "The prompt is empty."
    written = pd.read_parquet(tagger.predict(table, to="out.parquet", offsets=True))
    assert written.end_others[0].tolist() == result.end_others[0]


def test_wrong_rows_show_the_due_and_the_found_span(tagger):
    wrong = pd.DataFrame([["4 my old sky is big", "sky", [], 4, "L"]], columns=["text", *ANSWERS])
    assert "4 my ⟪old ⟦sky⟧⟫ is big" in repr(tagger.evaluate(wrong))


@pytest.mark.full_stack
def test_the_encoders_mlflow_model_answers_alike(tagger):
    import mlflow

    export, table = tagger.export("mlflow", Path("served")), orders(6, 1)[["text"]]
    served = mlflow.pyfunc.load_model(str(export)).predict(table)
    pd.testing.assert_frame_equal(served, tagger.predict(table).drop(columns="text"), atol=1e-4)
    with pytest.raises(ftmagic.FtmagicError, match="fills records"):
        tagger.export("merged")


def test_an_extractor_resumes_bit_for_bit(recipe, encoder, monkeypatch):
    asked = recipe(model=encoder, data=orders(), **TUNES | {"max_steps": 12})
    whole = ftmagic.train(asked, "whole")
    with monkeypatch.context() as patch:
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 5))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(asked)
    assert weights_of(ftmagic.train(asked)) == weights_of(whole)


@pytest.mark.parametrize("eval_data", [40, "none"])
def test_auto_tries_an_encoder_unless_a_field_is_free(recipe, lent, encoder, eval_data):
    lent(ENGLISH_EMBEDDER, encoder)
    keys = {"model": "auto", "data": orders(), **TUNES, "max_steps": 3, "eval_data": eval_data}
    assert ftmagic.train(recipe(**keys)).recipe.model == ENGLISH_EMBEDDER
    assert "SmolLM2-360M" in repr(ftmagic.plan(recipe(**keys, fields={"thing": "free"})))
    linear = recipe(model="tfidf", data=orders(), columns=COLUMNS, max_steps=None)
    assert "gives one answer a row" in repr(ftmagic.plan(linear))


@pytest.mark.parametrize("seed", range(6))
def test_tags_that_are_right_give_the_record_back_from_any_window(encoder, seed):
    """Rows with neighbouring spans, repeats and no spaces, and many windows long."""
    rng = random.Random(seed)

    def row():
        parts = [rng.choice(["漢字", "東京都", "sky", "old snow", "a1"]) for _ in range(3)]
        glue = ["" if not (a + b).isascii() else " " for a, b in pairwise(parts)]
        before = "the " * rng.randrange(60) + rng.choice(["", "は"])
        text = (
            f"{before}{parts[0]}{glue[0]}{parts[1]}{glue[1]}{parts[2]}. "
            + "is " * rng.randrange(40)
        )
        return text, {"all": parts}

    rows = examples([row() for _ in range(30)], ensure_ascii=False)
    task, tokenizer = task_of(rows), AutoTokenizer.from_pretrained(encoder)
    body = type("Body", (), {"config": type("Config", (), {"hidden_size": 1})})
    features = Encoder(body, tokenizer, Reading(max_length=12 + 3 * seed))
    model = Extractor(task, features, untrained_head(task, features, 0))
    objective = EachField(model, rows)
    for example, marked in zip(rows, objective._rows, strict=True):
        for own in (marked, objective._swapped(marked, rng)):
            read = model.reader.read(own.source)
            kept = [
                t for it, part in zip(read.windows, read.kept, strict=True) for t in it.ids[part]
            ]
            whole = Reader(tokenizer, 999, "").read(own.source)
            assert kept == whole.windows[0].ids[1:-1]
            assert max(len(each.ids) for each in read.windows) <= 12 + 3 * seed
            logits = torch.zeros(len(kept), model.layout.width, requires_grad=True)
            objective._loss(own, read, logits).backward()
            found = json.loads(model.record(read, -50 * logits.grad.numpy()).text)
            due = [own.source.text[start:end] for _, (start, end) in sorted(own.spans)]
            assert found == {"all": due}
            assert own is not marked or found == json.loads(example.reference)


def test_whatever_the_logits_an_encoder_gives_spans_and_cuts_no_word(encoder):
    rng, draw = random.Random(0), np.random.RandomState(0)
    task = task_of(examples([(f"to x{n}y z", {"name": f"x{n}y", "all": ["z"]}) for n in range(30)]))
    body = type("Body", (), {"config": type("Config", (), {"hidden_size": 1})})
    features = Encoder(body, AutoTokenizer.from_pretrained(encoder), Reading(max_length=16))
    model = Extractor(task, features, untrained_head(task, features, 0))
    for _ in range(200):
        source = Source.of(Example("a" + "".join(rng.choices(ODD, k=rng.randint(0, 30)))), task)
        read = model.reader.read(source)
        found = model.record(read, 3 * draw.randn(len(read.spans), model.layout.width))
        validate(record := json.loads(found.text), task.schema)
        for name, places in found.offsets.items():
            assert [source.text[start:end] for _, start, end in places] == items_of(record[name])
            assert all(source.is_whole(Span(start, end)) for _, start, end in places)


@pytest.mark.gpu
def test_on_a_gpu_an_encoder_fills_records(recipe, encoder):
    run = ftmagic.train(
        recipe(model=encoder, data=orders(), precision="auto", **TUNES | {"max_steps": 8})
    )
    assert run.report.settings["device_map"].observed == "cuda:0"
    assert run.predict(["4 my sky is big"])["size"][0] in ("L", "S")
