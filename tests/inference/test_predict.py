"""`predict`, from each kind of table to each kind of result."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pydantic
import pytest
import torch
from IPython.core.error import UsageError

import ftmagic
from ftmagic.data.writers import writer_for
from ftmagic.runs.held_model import release_held_model
from ftmagic.serving.decoder_predictor import DecoderPredictor
from ftmagic.serving.predictor import Example
from ftmagic.ui.cli import main
from ftmagic.ui.notebook.lines import read_chat_flags
from tests.support.runs import model_of
from tests.support.tiny import CHATML, COLOURS, make_model, make_tokenizer, things

pytestmark = pytest.mark.usefixtures("in_process")

SYSTEM = "tell me, please, what colour is the thing?"
LEARNS = {"precision": "fp32", "learning_rate": 3e-3, "max_steps": 90, "metrics": "none"}
LEARNS |= {"quantization": "none", "eval_data": "none"}


def tickets(count, seed):
    return pd.DataFrame(things(count, seed)).set_axis(["text", "team"], axis=1)


@pytest.fixture(scope="module")
def router(train_once):
    keys = {"columns": {"prompt": "text", "completion": "team"}, "system": SYSTEM, "eval_data": 20}
    keys |= {"quantization": "4bit", "trainer": {"eval_steps": 90}, "keep": "last"}
    return train_once(data=tickets(150, 0), **LEARNS | keys)


def test_the_base_is_scored_without_the_adapter_also_on_dequantized_weights(router):
    tuned, examples, answers = model_of(router), [Example("1 2 sky?"), Example("3 4 snow?")], []
    for unpacks in (True, False):
        with tuned.base_predictor(router.task, unpacks=unpacks) as base:
            answers.append([each.confidence for each in base.predict(examples)])
    assert answers[0] == pytest.approx(answers[1], abs=1e-4)


def test_rows_keep_their_order_and_index_and_a_bad_one_stops_no_other(router, capsys):
    table = tickets(12, 1).set_axis([*"zzyxwvutsrqp"]).assign(reason="theirs").astype(object)
    table.iloc[[1, 2, 3, 4, 5], 0] = [" ", None, "sky " * 300, ["a list"], "half \ud83d"]
    before = table.copy()
    result = router.predict(table)
    pd.testing.assert_frame_equal(table, before)
    pd.testing.assert_frame_equal(result[before.columns], before)
    assert [*result.columns[3:]] == ["prediction", "confidence", "prediction_reason"]
    bad, good = result.iloc[1:6], result.iloc[[0, *range(6, 12)]]
    assert bad[["prediction", "confidence"]].isna().all(axis=None)
    for reason, words in zip(
        bad.prediction_reason, ["empty", "empty", "reads 256", "a list", "half"], strict=True
    ):
        assert words in reason
    assert (good.prediction.tolist(), good.prediction_reason.count()) == (good.team.tolist(), 0)
    assert good.confidence.between(0.5, 1).all()
    calibration = result.attrs["calibration"]
    assert (calibration["rows"], calibration["accuracy"]) == (20, 1)
    said = " ".join(capsys.readouterr().err.split())
    assert "7 of 12 rows" in said
    assert "calibrated on 20 evaluation rows, of which 100% were right" in said


def test_unconstrained_it_answers_as_generate_and_leaves_the_model_as_it_was(router):
    prompts = pd.Series(["snow?", "xyz", "?" * 40, *tickets(9, 2).text], range(5, 17))
    logits = model_of(router).next_logits(Example("snow?"))
    free = router.predict(prompts, constrain=False, max_new_tokens=6)
    assert free.prediction.tolist() == router.generate(prompts, max_new_tokens=6)
    assert ([*free.columns], [*free.index]) == (["prompt", "prediction", "reason"], [*range(5, 17)])
    assert model_of(router).next_logits(Example("snow?")).equal(logits)
    assert not any("forward" in vars(each) for each in model_of(router).model.modules())
    assert "cut after 1 token" in router.predict(["sky?"], False, max_new_tokens=1).reason[0]


@pytest.mark.parametrize(
    ("template", "spaces_lead"),
    [
        (None, True),
        (
            CHATML.replace(
                "m.content", "'<think></think>\\n' * (m.role == 'assistant') + m.content"
            ),
            False,
        ),
    ],
    ids=["a space before the answer", "an opening"],
)
def test_labels_have_the_tokens_that_were_trained(recipe, tmp_path, template, spaces_lead):
    model = make_model(
        tmp_path / "base", tokenizer=make_tokenizer(template, spaces_lead=spaces_lead)
    )
    run, unseen = ftmagic.train(recipe(model=model, data=things(80, 0), **LEARNS)), things(9, 1)
    result = run.predict(unseen)
    assert result.prediction.tolist() == result.completion.tolist()
    assert result.confidence.min() > 0.8


def test_a_model_that_reasons_does_so_before_its_label(recipe):
    rows = [
        each | {"completion": f"<think>{each['prompt'].split()[-1]}</think>\n{each['completion']}"}
        for each in things(80, 0)
    ]
    run = ftmagic.train(recipe(data=rows, **LEARNS))
    result = run.predict(things(9, 1))
    assert result.prediction.tolist() == result.completion.tolist()
    assert "reasoning did not end" in run.predict(["sky?"], max_new_tokens=3).reason[0]


def test_json_comes_as_columns_in_the_answers_schema_or_in_ones_own(recipe):
    table = tickets(40, 0).assign(more="?", n=7, ok=True)
    columns = {"prompt": ["text", "more"], "completion": ["team", "n", "ok"]}
    run = ftmagic.train(recipe(data=table, columns=columns, metrics="none", max_steps=2))
    unseen = table[:4].drop(columns=["n", "ok"]).rename(columns=str.upper)
    unseen.iloc[3] = ["", "red", None]
    result = run.predict(unseen, max_new_tokens=25)
    assert [*result.columns[3:]] == [
        *("prediction", "prediction_team", "n", "ok"),
        *("confidence_team", "confidence_n", "confidence_ok", "reason"),
    ]
    assert (str(result.n.dtype), str(result.ok.dtype)) == ("Int64", "boolean")
    assert result.prediction.isna().tolist() == [False, False, False, True]
    for row in result[:3].itertuples():
        assert json.loads(row.prediction) == {"team": row.prediction_team, "n": row.n, "ok": row.ok}
    assert "closed after 25 tokens" in " ".join(result.reason.dropna())

    class Own(pydantic.BaseModel):
        size: int = pydantic.Field(ge=1, le=5)
        tags: list[bool]

    own = run.predict(unseen[:3], schema=Own, max_new_tokens=15)
    for row in own.itertuples():
        assert Own.model_validate_json(row.prediction) == Own(
            size=row.size, tags=json.loads(row.tags)
        )
    with pytest.raises(ftmagic.DataError, match="no column `more`"):
        run.predict(table[["text"]])


def test_mistakes_name_their_cure(router):
    table = tickets(2, 1)
    Path("taken.csv").write_text("theirs")
    for data, options, words in [
        (table.set_axis(["a", "b"], axis=1), {}, "no column `text` for the prompt.*`a` and `b`"),
        (table, {"columns": {"prompt": "body"}}, "no column `body`"),
        (table.set_axis(["text", "text"], axis=1), {}, "more than one column"),
        (table, {"constrain": {"type": "object"}}, "goes in `schema`"),
        (table, {"schema": {"type": "nothing"}}, "cannot be enforced"),
        (table, {"to": "out.txt"}, "End its name in"),
        (
            table.assign(long="x" * 40_000),
            {"to": "out.xlsx"},
            "Row 2 has 40,000 characters in `long`",
        ),
        (table, {"to": "taken.csv"}, "overwrites nothing"),
        (table, {"to": "taken.csv/below.csv"}, "cannot be written"),
    ]:
        with pytest.raises(ftmagic.FtmagicError, match=words):
            router.predict(data, **options)
    assert Path("taken.csv").read_text() == "theirs"
    assert not Path("out.xlsx.ftmagic-parts").exists()
    renamed = router.predict(table.set_axis(["a", "b"], axis=1), columns={"prompt": "a"})
    assert renamed.prediction.tolist() == table.team.tolist()
    assert [*router.predict(table[:0]).columns][2:] == ["prediction", "confidence", "reason"]


def test_a_file_goes_on_where_it_was_cut_off(router, monkeypatch, shell):
    table, asked, answer = tickets(10, 3), [], DecoderPredictor.predict
    Path("in.csv").write_text("Tickets\n\n" + table.to_csv(index=False, sep=";") + ";\n\n")
    monkeypatch.setattr("ftmagic.api.predicting.CHUNK_ROWS", 4)

    def cut_off(self, questions):
        asked.append(len(questions))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return answer(self, questions)

    monkeypatch.setattr(DecoderPredictor, "predict", cut_off)
    words = ["predict", str(router.path), "in.csv", "--to", "out/new.csv"]
    assert (main(words), Path("out/new.csv").exists()) == (130, False)
    torn = next(Path("out").glob("*/*.json"))
    torn.write_bytes(torn.read_bytes()[:-9])
    assert main(words) == 0
    assert asked[3:5] == [4, 2]
    assert [path.name for path in Path("out").iterdir()] == ["new.csv"]
    written = pd.read_csv("out/new.csv")
    assert written.text.tolist() == table.text.tolist()
    assert written.prediction.tolist() == table.team.tolist()
    shell.user_ns |= {"router": router, "table": table}
    path = shell.run_line_magic("finetune", "predict $router $table --to new.parquet")
    assert pd.read_parquet(path).confidence.tolist() == pytest.approx(written.confidence, abs=1e-5)


def test_a_sheet_has_a_limit_of_rows():
    with pytest.raises(ftmagic.FtmagicError, match="A sheet holds"):
        writer_for(Path("out.xlsx"), SimpleNamespace(rows=2**20))


def test_an_interrupt_or_no_prompt_gives_a_line_and_no_traceback(router, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(ftmagic.FtmagicError, match="was given None"):
        router.generate(None)
    monkeypatch.setattr(DecoderPredictor, "predict", interrupt)
    for call in (router.predict, router.evaluate):
        with pytest.raises(KeyboardInterrupt) as caught:
            call(tickets(3, 1))
        (line,) = caught.value._render_traceback_()
        assert "was interrupted" in line


def test_loading_is_told_only_while_the_model_loads(router, capsys):
    release_held_model()
    for loads in (True, False):
        router.predict(["1 2 sky?"])
        said = capsys.readouterr().err
        assert ("Answering 1 row" in said, "Loading the model" in said) == (True, loads)


@pytest.mark.parametrize(
    ("line", "read"),
    [
        ("--temp 0.5 Hello there", ({"temperature": 0.5}, "Hello there")),
        ('"Is it red?" --top 0.9 --seed=1', ({"top_p": 0.9, "seed": 1}, '"Is it red?"')),
        ("It's red --seed 1", ({"seed": 1}, "It's red")),
        ('"--force is what?"', ({}, '"--force is what?"')),
        ("explain git push --force", ({}, "explain git push --force")),
    ],
)
def test_no_flag_of_chat_goes_to_the_model(line, read):
    assert read_chat_flags(line) == read
    with pytest.raises(UsageError, match="--heat"):
        read_chat_flags(f"--heat 2 {line}")


def test_generate_samples_streams_and_offers_tools(router, shell, monkeypatch):
    hot, pieces = {"temperature": 5, "max_new_tokens": 12}, []
    answers = router.generate(["sky?"] * 3, seed=1, **hot)
    assert len(set(answers)) == 3
    assert answers == router.generate(["sky?"] * 3, seed=1, **hot)
    assert router.generate("sky?", seed=1, stream=pieces.append, **hot) == answers[0]
    assert ("".join(pieces), len(pieces) > 3) == (answers[0], True)
    assert router.generate("1 2 snow?", top_p=1e-6, **hot) == COLOURS["snow"]
    for options in ({"temperature": -1}, {"top_p": 0}, {"tools": [{}]}, {"stream": True}):
        with pytest.raises(ftmagic.FtmagicError):
            router.generate(["a", "b"], **options)

    tokenizer = model_of(router).tokenizer
    telling = "{{ raise_exception(tools[0].function.name) if tools }}" + CHATML
    monkeypatch.setattr(tokenizer, "chat_template", telling)
    shell.user_ns |= {"router": router, "tools": [{"name": "look_up"}]}
    with pytest.raises(ftmagic.DataError, match="look_up"):
        shell.run_line_magic("finetune", "chat $router --tools $tools it's blue")
    said = shell.run_line_magic("finetune", 'chat $router --temperature 5 --seed 1 "sky?"').table
    assert said.rows[1][1] == router.generate("sky?", temperature=5, seed=1)


@contextmanager
def not_a_number_after(predictor, word):
    """For the rows whose prompt has that word."""

    def spoil(module, ids, vectors):
        (token,) = predictor.tokenizer(word, add_special_tokens=False)["input_ids"]
        return vectors.masked_fill((ids[0] == token)[..., None], torch.nan)

    with predictor.model.get_input_embeddings().register_forward_hook(spoil):
        yield


@pytest.mark.parametrize("loop", ["ftmagic's", "transformers'"])
def test_logits_that_are_not_finite_give_no_answer(router, monkeypatch, loop):
    if loop == "transformers'":
        monkeypatch.setattr(model_of(router).limits, "longest_packed", 0)
    prompts, schema = ["1 2 snow?", "1 2 snow!", "3 4 grass?"], {"type": "boolean"}
    with not_a_number_after(model_of(router), "!"):
        for options in ({}, {"constrain": False}, {"schema": schema}):
            result = router.predict(prompts, **options)
            assert result.prediction.isna().tolist() == [False, True, False]
            assert "NaN" in result.reason[1]
        assert router.predict(prompts).prediction.dropna().tolist() == ["white", "green"]
        for options in ({}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}):
            with pytest.raises(ftmagic.FtmagicError, match="NaN or infinity"):
                router.generate(prompts, **options)


@pytest.mark.full_stack
def test_an_mlflow_model_refuses_logits_that_are_not_finite(router):
    import mlflow

    export = router.export("mlflow", Path("served"))
    assert "in Databricks Model Serving, take" in " ".join(repr(export).split())
    model = mlflow.pyfunc.load_model("served")
    with not_a_number_after(model.unwrap_python_model().model, "!"):
        result = model.predict(pd.DataFrame({"text": ["1 2 snow?", "1 2 snow!"]}))
    assert result.prediction.fillna("").tolist() == ["white", ""]
    assert "NaN or infinity" in result.reason[1]
