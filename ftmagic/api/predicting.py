"""`run.predict()`: a table's rows, each with its prediction."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa
from pydantic import BaseModel

from ftmagic.api.asking import as_images, as_prompts
from ftmagic.api.evaluating import kind_of
from ftmagic.api.result import Result
from ftmagic.api.views.front_end import announce, working
from ftmagic.api.views.predictions import predictions_note
from ftmagic.data.prompts import PromptColumns, Record, records_of
from ftmagic.data.questions import evaluation_questions, has_reasoning, some_of
from ftmagic.data.readers.objects import as_spark_frame
from ftmagic.data.writers import Survey, writer_for
from ftmagic.host.writing import IN_ANOTHER_TEMPORARY, writing
from ftmagic.inference.prediction.calibration import Calibration
from ftmagic.inference.prediction.forms import Answer, Form, Structured
from ftmagic.inference.prediction.on_spark import SparkTask
from ftmagic.inference.prediction.parts import Parts, Questions
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.errors import FtmagicError
from ftmagic.records.wording import code
from ftmagic.runs.base import recipe_on_its_base

if TYPE_CHECKING:
    from ftmagic.inference.prediction.answering import Answering
    from ftmagic.inference.predictor import Predictor

CHUNK_ROWS = 1024
ENGINES = ("auto", "transformers", "vllm")
_CALIBRATION_ROWS = 200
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
    adapter, facts = run.adapter(), run.facts  # which says why, if nothing was trained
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
    asked = Recipe(model="unused", data=data, columns=columns, hub_endpoint=run.recipe.hub_endpoint)
    prompt_columns = PromptColumns.of_run(run.recipe, facts.sources, is_chat)
    if named := asked.data[0].columns or asked.columns:
        prompt_columns = PromptColumns([named.by_role()], is_chat, are_named=True)
    label, watch = asked.data[0].label, run.tracked.watch
    reasons = bool(form.labels or form.grammar) and has_reasoning(watch.folder, facts)
    first, *others = asked.data
    if not (others or first.sample) and (frame := as_spark_frame(first.source)) is not None:
        frame = frame.limit(first.limit) if first.limit else frame
        if to is not None:
            message = "Spark's executors write a Spark DataFrame's predictions."
            raise FtmagicError(message, "Leave `to` out, and use the result's `write`.")
        if engine == "vllm":
            message = "Spark's executors predict without vLLM."
            raise FtmagicError(message, "Leave `engine` out, or pass a pandas DataFrame.")
        about = adapter, watch.manifest.uid, recipe_on_its_base(watch), facts
        asker = prompt_columns.asker(frame.columns, label)
        return SparkTask(*about, asker, form, reasons, max_new_tokens).over(frame)
    with ExitStack() as stack:
        job = _Job(run, form, reasons, max_new_tokens, engine, stack)
        if to is None:
            return _as_frame(job, data, asked, prompt_columns)
        return _to_file(job, Path(to).expanduser().absolute(), asked, prompt_columns)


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


@dataclass
class _Job:
    """The model is loaded for the first row that needs it."""

    run: Result
    form: Form
    reasons: bool
    max_new_tokens: int | None
    engine: str
    stack: ExitStack
    total: int = 0
    notes: list[tuple[str, str]] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    done: int = 0
    troubles: Counter[tuple[bool, str]] = field(default_factory=Counter)
    _within_chunk: Callable[[int, int], None] = lambda done, total: None

    @cached_property
    def _answering(self) -> "Answering":
        from ftmagic.inference.prediction.answering import Answering

        tuned = self._in_vllm() or self.run.predictor()
        tuned = replace(tuned, progress=lambda *told: self._within_chunk(*told))
        answering = Answering(tuned, self.form, self.reasons, self.max_new_tokens)
        self.stack.enter_context(answering.at_speed())
        return answering

    def _in_vllm(self) -> "Predictor | None":
        """Unless it was asked for by name, a vLLM that does not start costs only time."""
        from ftmagic.inference.prediction.in_vllm import in_vllm, is_worth_it

        if not (
            is_worth_it(self.total - self.done) if self.engine == "auto" else self.engine == "vllm"
        ):
            return None
        run = self.run
        try:
            with writing("The merged model", Path(tempfile.gettempdir()), IN_ANOTHER_TEMPORARY):
                served = in_vllm(
                    run.give_up_predictor, recipe_on_its_base(run.tracked.watch), run.facts
                )
                tuned = self.stack.enter_context(served)
        except FtmagicError as error:
            if self.engine == "vllm":
                raise
            self.notes.append(("Engine", f"transformers. {error.findings[0].message}"))
            return None
        self.notes.append(("Engine", "vLLM, on the merged model"))
        return tuned

    def answer(
        self, questions: Iterable[Questions], total: int, parts: Parts | None = None
    ) -> Generator[list[Answer], None, None]:
        def afresh(chunk: Questions) -> list[Answer]:
            return self._answering.answer(chunk)

        self.total = total
        with working("Predicting", f"Loading the model for {total:,} rows…") as count:
            self._within_chunk = lambda done, _: count(self.done + done, total, "rows")
            for chunk in questions:
                answers = parts.answers(chunk, afresh) if parts else afresh(chunk)
                self.done += len(answers)
                self.troubles.update((a.text is None, a.reason) for a in answers if a.reason)
                count(self.done, total, "rows")
                yield answers
        self._within_chunk = lambda done, total: None

    def close(self, *rows: tuple[str, str]) -> Calibration | None:
        calibration = self._calibration() if self.form.labels and self.done else None
        seconds = time.monotonic() - self.began
        more = [*self.notes, *rows]
        announce(predictions_note(self.done, seconds, self.form, self.troubles, calibration, more))
        return calibration

    def _calibration(self) -> Calibration | None:
        run, key = self.run, (self.run.adapter(), self.max_new_tokens)
        if key not in run.calibrations:
            every = evaluation_questions(
                run.tracked.watch.folder, run.facts, method_of(run.recipe).rows
            )
            asked = some_of(
                [each for each in every if each.reference is not None], _CALIBRATION_ROWS
            )
            with working("Predicting", "Checking the confidence on the evaluation rows…"):
                pairs = zip(self._answering.answer(asked) if asked else [], asked, strict=True)
            rows = [(a.confidence, a.text == q.reference) for a, q in pairs if a.confidence]
            run.calibrations[key] = Calibration.of(*zip(*rows, strict=True)) if rows else None
        return run.calibrations[key]


def _as_frame(job: _Job, data: object, asked: Recipe, columns: PromptColumns) -> pd.DataFrame:
    records = list(records_of(asked, columns))
    frame = data if isinstance(data, pd.DataFrame) else pd.DataFrame(records, dtype=object)
    names = list(dict.fromkeys(name for record in records for name in record))
    ask = columns.asker(names, asked.data[0].label).ask if records else str
    chunks = ([*map(ask, chunk)] for chunk in _chunks(records))
    answers = [each for chunk in job.answer(chunks, len(records)) for each in chunk]
    added = job.form.table(answers, job.form.columns([*map(str, frame.columns)]))
    result = frame.copy() if frame is data else frame.infer_objects()
    for name, column in added.to_pandas(types_mapper=_WITH_NULLS.get).items():
        result[name] = column.array
    if calibration := job.close():
        result.attrs["calibration"] = asdict(calibration)
    return result


def _to_file(job: _Job, path: Path, asked: Recipe, columns: PromptColumns) -> Path:
    """The rows are read twice: for their columns and any fault, and then to be answered."""
    writer_for(path)
    form, manifest = job.form, job.run.tracked.watch.manifest
    settings = manifest.uid, job.run.adapter().name, form.labels, form.grammar, job.max_new_tokens
    parts, survey = Parts(path, settings), Survey(_chunks(records_of(asked, columns)))
    write, added = writer_for(path, survey.rows, survey.longest), form.columns(list(survey.types))
    ask = columns.asker(list(survey.types), asked.data[0].label).ask
    held: list[Record] = []

    def questions() -> Iterator[Questions]:
        for held[:] in _chunks(records_of(asked, columns)):
            yield list(map(ask, held))

    def rows() -> Iterator[Sequence[Record]]:
        for answers in answered:
            cells = form.table(answers, added).to_pylist()
            yield [{**own, **more} for own, more in zip(held, cells, strict=True)]

    with (
        closing(job.answer(questions(), survey.rows, parts)) as answered,  # and its progress
        writing("The predictions", path, "Give a place that you may write to."),
        tempfile.TemporaryDirectory(prefix="ftmagic-predictions-") as local,
    ):
        write(staged := Path(local, path.name), pa.schema([*survey.schema, *added]), rows())
        parts.deliver(staged)
    resumed = [("Resumed", f"{parts.reused:,} rows had been answered before")] * bool(parts.reused)
    job.close(("Path", f"`{path}`"), *resumed)
    return path


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    left = iter(records)
    return iter(lambda: list(islice(left, CHUNK_ROWS)), [])
