"""`run.predict()`: a table's rows, each with its prediction."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pydantic import BaseModel

from ftmagic.api.asking import as_images, as_prompts
from ftmagic.api.evaluating import kind_of
from ftmagic.api.prediction_job import PredictionJob
from ftmagic.api.result import Result
from ftmagic.api.views.front_end import working
from ftmagic.data.originals import (
    Columns,
    InputRow,
    InputRows,
    as_columns,
    as_frame,
    columns_of,
    frame_of,
)
from ftmagic.data.prompts import Asker, PromptColumns
from ftmagic.data.questions import has_reasoning
from ftmagic.data.readers.objects import as_spark_frame
from ftmagic.data.readers.spark import is_one_machine
from ftmagic.data.survey import Survey
from ftmagic.data.writers import writer_for
from ftmagic.host.survey import survey_host
from ftmagic.host.writing import writing
from ftmagic.inference.prediction.forms import Form, Structured
from ftmagic.inference.prediction.on_spark import SparkTask
from ftmagic.inference.prediction.parts import Parts, Questions
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import without_a_model
from ftmagic.records.errors import FtmagicError
from ftmagic.records.wording import code, counted
from ftmagic.runs.base import recipe_on_its_base

CHUNK_ROWS = 1024
ENGINES = ("auto", "transformers", "vllm")
_WITH_NULLS = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


def predict(
    run: Result,
    data: object,
    *,
    constrain: object,
    schema: object,
    columns: Mapping[str, object] | None,
    max_new_tokens: int | None,
    to: str | os.PathLike[str] | None,
    engine: str,
) -> Any:
    if engine not in ENGINES:
        raise FtmagicError(f"`{engine}` is no engine.", f"Choose {code(ENGINES, 'or')}.")
    run.adapter()  # which says why, if nothing was trained
    facts = run.facts
    assert facts.data
    if facts.data.images and engine == "vllm":
        raise FtmagicError("Images are predicted without vLLM.", "Leave `engine` out.")
    engine = "transformers" if facts.data.images else engine
    form, is_chat = _form(run, constrain, schema), bool(facts.data.conversations)
    index = data.index if isinstance(data, pd.Series) else None
    if facts.data.images and (images := as_images(data)) is not None:
        data = pd.DataFrame({"image": images}, index)
    elif (prompts := as_prompts(data)) is not None:
        data = pd.DataFrame({"prompt": pd.Series(prompts, index, object)})
    asked = without_a_model(data, columns=columns, hub_endpoint=run.recipe.hub_endpoint)
    prompt_columns = PromptColumns.of_run(run.recipe, facts.sources, is_chat)
    if named := asked.data[0].columns or asked.columns:
        prompt_columns = PromptColumns([named.by_role()], is_chat, are_named=True)
    label, watch = asked.data[0].label, run.tracked.watch
    reasons = bool(form.labels or form.grammar) and has_reasoning(watch.folder, facts)
    first, *others = asked.data
    with ExitStack() as stack:
        job = PredictionJob(run, form, reasons, max_new_tokens, engine, stack)
        if not (others or first.sample) and (frame := as_spark_frame(first.source)) is not None:
            if to is not None:
                message = "Spark writes a Spark DataFrame's predictions."
                raise FtmagicError(message, "Leave `to` out, and use the result's `write`.")
            asker = prompt_columns.asker(frame.columns, label)
            return _on_spark(job, frame.limit(first.limit) if first.limit else frame, asker)
        source = InputRows(asked, prompt_columns.used)
        if to is None:
            return _as_frame(job, source, prompt_columns)
        return _to_file(job, Path(to).expanduser().absolute(), source, prompt_columns)


def _form(run: Result, constrain: object, schema: Any) -> Form:
    if constrain not in ("auto", True, False):
        fix = 'Pass `"auto"`, `True` or `False`. A schema of your own goes in `schema`.'
        raise FtmagicError(f"`constrain` cannot be a {type(constrain).__name__} like this.", fix)
    if not constrain:
        if schema is not None:
            raise FtmagicError("`constrain=False` turns the `schema` off.", "Pass one of the two.")
        return Form()
    recipe, facts = run.recipe, run.facts
    method, is_chat = method_of(recipe), bool(facts.data and facts.data.conversations)
    kind = kind_of(run)
    if schema is not None:
        is_model = isinstance(schema, type) and issubclass(schema, BaseModel)
        if not (is_model or isinstance(schema, dict)):
            message = f"`schema` is a {type(schema).__name__}."
            raise FtmagicError(message, "Give a JSON schema as a dict, or a pydantic model.")
        stated = schema.model_json_schema() if is_model else schema
        return Structured(stated, kind.references)
    # What DPO's better answers happen to look like is nothing that the model was taught to keep to.
    is_taught = method.is_supervised or recipe.answers != "auto" or constrain is True
    form = kind.form() if is_taught and is_chat and kind.training else Form()
    if constrain is True and not (form.labels or form.grammar):
        message = "This run's answers are neither labels nor JSON, so nothing constrains them."
        raise FtmagicError(message, "Leave `constrain` out, or give a `schema`.")
    return form


def _on_spark(job: PredictionJob, frame: Any, asker: Asker) -> Any:
    run, watch, session = job.run, job.run.tracked.watch, frame.sparkSession
    about = run.adapter(), watch.manifest.created, recipe_on_its_base(watch), run.facts
    task = SparkTask(*about, asker, job.form, job.reasons, job.max_new_tokens)
    if job.engine == "vllm":
        obstacle: str | None = "vLLM runs on the driver"
    elif frame.isStreaming and is_one_machine(session):
        return task.on_executors(frame.coalesce(1))  # so that one worker loads the model
    else:
        with working("Predicting", "Asking Spark's executors whether they can load the model…"):
            obstacle = task.obstacle(session, driver_has_a_gpu=bool(survey_host().gpus))
    if not obstacle:
        return task.on_executors(frame)
    if frame.isStreaming:
        message = f"Only the executors can predict for a stream, but {obstacle}."
        raise FtmagicError(message, "Call `predict` on each batch, in `foreachBatch`.")
    result = task.on_the_driver(frame, obstacle, job.answer)
    job.close(("Spark", f"the driver answered each different prompt, because {obstacle}"))
    return result


def _as_frame(job: PredictionJob, source: InputRows, columns: PromptColumns) -> pd.DataFrame:
    rows = list(source)
    result = as_frame(rows) if rows else frame_of(source.without_rows())
    names = dict.fromkeys(name for row in rows for name in row.record) or map(str, result.columns)
    asker = columns.asker(list(names), source.label)
    questions = (_questions(chunk, asker) for chunk in _chunks(rows))
    answers = [each for chunk in job.answer(questions, len(rows)) for each in chunk]
    taken = [*map(str, result.columns), *map(str, result.index.names)]
    added = job.form.table(answers, job.form.columns(taken))
    for name, column in added.to_pandas(types_mapper=_WITH_NULLS.get).items():
        result[name] = column.array
    if calibration := job.close():
        result.attrs["calibration"] = asdict(calibration)
    return result


def _to_file(job: PredictionJob, path: Path, source: InputRows, columns: PromptColumns) -> Path:
    """The rows are read for their columns and any fault, and only then to be answered."""
    writer_for(path)
    form, manifest = job.form, job.run.tracked.watch.manifest
    settings = manifest.uid, job.run.adapter().name, form.labels, form.grammar, job.max_new_tokens
    parts, names = Parts(path, settings), dict[str, None]()
    held: list[InputRow] = []

    def originals() -> Iterator[Columns]:
        for chunk in _chunks(source):
            names.update((name, None) for row in chunk for name in row.record)
            yield from as_columns(chunk)
        if not names:
            yield columns_of(source.without_rows())

    def questions() -> Iterator[Questions]:
        for held[:] in _chunks(source):
            yield _questions(held, asker)

    def with_answers() -> Iterator[Columns]:
        for answers in answered:
            left = form.table(answers, added)
            for piece in as_columns(held):
                yield piece.with_columns(left[: len(piece)])
                left = left[len(piece) :]

    survey = Survey(originals)
    asker = columns.asker(list(names or survey.types), source.label)
    write = writer_for(path, survey)
    survey.add_columns(added := form.columns(list(survey.types)))
    with (
        closing(job.answer(questions(), survey.rows, parts)) as answered,  # and its progress
        writing("The predictions", path, "Give a place that you may write to."),
        tempfile.TemporaryDirectory(prefix="ftmagic-predictions-") as local,
    ):
        write(staged := Path(local, path.name), survey, with_answers())
        parts.deliver(staged)
    before = f"{counted(parts.reused, 'row')} had been answered before"
    resumed = [("Resumed", before)] * bool(parts.reused)
    job.close(("Path", f"`{path}`"), *resumed)
    return path


def _questions(rows: Iterable[InputRow], asker: Asker) -> Questions:
    return [asker.ask(row.record, row.table.folder) for row in rows]


def _chunks(rows: Iterable[InputRow]) -> Iterator[list[InputRow]]:
    left = iter(rows)
    return iter(lambda: list(islice(left, CHUNK_ROWS)), [])
