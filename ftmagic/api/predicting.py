"""`run.predict()`: a table's rows, each with its prediction, and the call's closing note."""

import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic import BaseModel

from ftmagic.api.asking import as_images, as_prompts
from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.front_end import announce, working
from ftmagic.api.views.rendering import Note
from ftmagic.data.examples import evaluation_examples, some_of
from ftmagic.data.originals import (
    Columns,
    InputRow,
    InputRows,
    as_columns,
    as_frame,
    columns_of,
    frame_of,
)
from ftmagic.data.readers.objects import as_spark_frame, is_one_machine
from ftmagic.data.writers import Survey, writer_for
from ftmagic.host.storage import IN_ANOTHER_TEMPORARY, writing
from ftmagic.host.survey import survey_host
from ftmagic.inference.on_spark import SparkJob
from ftmagic.inference.parts import Parts
from ftmagic.messages import FtmagicError, code, counted, duration
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.records.scores import Calibration
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.held_model import held_model, refuse_a_classifier, take_model
from ftmagic.runs.watch import Watch
from ftmagic.serving.outputs import JsonOutput, LabelOutput, Output, in_pandas, output_of
from ftmagic.serving.predictor import Example, Prediction, Predictor
from ftmagic.serving.prompts import PromptBuilder, PromptColumns
from ftmagic.serving.task import Task

if TYPE_CHECKING:
    from ftmagic.inference.tuned_model import TunedModel


_MOST_REASONS = 4

_CALIBRATION_ROWS = 200
_calibrations: dict[object, Calibration | None] = {}

CHUNK_ROWS = 1024
ENGINES = ("auto", "transformers", "vllm")


def predictions_note(
    count: int,
    seconds: float,
    output: Output,
    troubles: Mapping[tuple[bool, str], int],
    calibration: Calibration | None,
    more: Sequence[tuple[str, str]],
) -> Note:
    """`troubles` counts the rows by whether they are null, and why."""
    rows = [("Answers", output.description)]
    if isinstance(output, LabelOutput):
        unknown = "not checked, since the run has no evaluation set"
        rows.append(("Confidence", str(calibration or unknown)))
    alike, first = Counter[tuple[bool, str]](), dict[tuple[bool, str], str]()
    for (is_null, reason), times in troubles.items():
        alike[key := (is_null, re.sub(r"\d[\d,]*", "", reason))] += times
        first.setdefault(key, reason)
    for key, times in alike.most_common(_MOST_REASONS):
        label = "Null" if key[0] else "Cut short"
        rows.append(
            (label, f"{counted(times, 'row')}{', such as' if times > 1 else ''}: {first[key]}")
        )
    nulls = sum(times for (is_null, _), times in troubles.items() if is_null)
    share = (f"{count - nulls:,} of " if nulls else "") + counted(count, "row")
    verdict = Verdict(
        "warning" if troubles else "ok", "Predicted", f"{share} in {duration(seconds)}."
    )
    return Note(verdict, rows=[*rows, *more])


@dataclass
class PredictionJob:
    """The model is loaded for the first row that needs it."""

    run: Watch
    output: Output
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
    def _predictor(self) -> Predictor:
        tuned = self._in_vllm() or held_model(self.run)
        tuned = replace(tuned, progress=lambda *told: self._within_chunk(*told))
        opening = tuned.predictor(self.run.task, self.output, self.max_new_tokens)
        return self.stack.enter_context(opening)

    def _in_vllm(self) -> "TunedModel | None":
        """The model in vLLM, if that is due. Unless it was asked for, a failure costs only time."""
        from ftmagic.export.vllm import in_vllm, is_worth_it

        if not (
            is_worth_it(self.total - self.done) if self.engine == "auto" else self.engine == "vllm"
        ):
            return None
        run = self.run
        try:
            with writing("The merged model", Path(tempfile.gettempdir()), IN_ANOTHER_TEMPORARY):
                served = in_vllm(partial(take_model, run), recipe_on_its_base(run), run.facts)
                tuned = self.stack.enter_context(served)
        except FtmagicError as error:
            if self.engine == "vllm":
                raise
            self.notes.append(("Engine", f"transformers. {error.findings[0].message}"))
            return None
        self.notes.append(("Engine", "vLLM, on the merged model"))
        return tuned

    def answer(
        self, chunks: Iterable[Sequence[Example]], total: int, parts: Parts | None = None
    ) -> Generator[list[Prediction], None, None]:
        def afresh(chunk: Sequence[Example]) -> list[Prediction]:
            return self._predictor.predict(chunk)

        self.total = total
        with working("Predicting", f"Loading the model for {counted(total, 'row')}…") as count:
            self._within_chunk = lambda done, _: count(self.done + done, total, "rows")
            for chunk in chunks:
                answers = parts.answers(chunk, afresh) if parts else afresh(chunk)
                self.done += len(answers)
                self.troubles.update((a.text is None, a.reason) for a in answers if a.reason)
                count(self.done, total, "rows")
                yield answers
        self._within_chunk = lambda done, total: None

    def close(self, *rows: tuple[str, str]) -> Calibration | None:
        is_label = isinstance(self.output, LabelOutput)
        calibration = self._calibration() if is_label and self.done else None
        seconds = time.monotonic() - self.began
        more = [*self.notes, *rows]
        if calibration and self.run.state.scored and self.run.state.scored.summary.model_labelled:
            more.append(("Agreement", "the evaluation rows have a teacher's answers, right or not"))
        announce(
            predictions_note(self.done, seconds, self.output, self.troubles, calibration, more)
        )
        return calibration

    def _calibration(self) -> Calibration | None:
        """The calibration from the closing scores, or where they have no confidences, from a pass
        of its own."""
        run = self.run
        if (key := (run.manifest.uid, run.adapter(), self.max_new_tokens)) not in _calibrations:
            stored = run.folder.scores() if run.latest().status == "finished" else None
            rows = stored.rows if stored and self.max_new_tokens is None else []
            pairs = [(row.confidence, bool(row.right)) for row in rows if row.confidence]
            pairs = pairs or self._confidences()
            _calibrations[key] = Calibration.of(*zip(*pairs, strict=True)) if pairs else None
        return _calibrations[key]

    def _confidences(self) -> list[tuple[float, bool]]:
        run = self.run
        every = evaluation_examples(run.folder, run.facts, method_of(run.recipe).rows)
        known = [each for each in every if run.task.as_trained(each.reference) is not None]
        if not (asked := some_of(known, _CALIBRATION_ROWS)):
            return []
        with working("Predicting", "Checking the confidence on the evaluation rows…"):
            pairs = zip(self._predictor.predict(asked), asked, strict=True)
        return [
            (each.confidence, each.text == run.task.as_trained(example.reference))
            for each, example in pairs
            if each.confidence
        ]


def predict(
    run: Watch,
    data: object,
    *,
    constrain: object,
    schema: object,
    columns: Mapping[str, object] | None,
    max_new_tokens: int | None,
    to: str | os.PathLike[str] | None,
    engine: str,
    probabilities: bool,
    offsets: bool,
) -> Any:
    if engine not in ENGINES:
        raise FtmagicError(f"`{engine}` is no engine.", f"Choose {code(ENGINES, 'or')}.")
    run.adapter()  # which says why, if nothing was trained
    facts = run.facts
    if facts.data.images and engine == "vllm":
        raise FtmagicError("Images are predicted without vLLM.", "Leave `engine` out.")
    unfit = {"schema": schema, "max_new_tokens": max_new_tokens, 'engine="vllm"': engine == "vllm"}
    unfit["constrain=False"] = constrain is False
    for name in (name for name, given in unfit.items() if given):
        refuse_a_classifier(run, f"`{name}`")
    engine = "transformers" if facts.data.images or facts.is_classifier else engine
    task = run.task
    output = _output(task, constrain, schema, probabilities, offsets)
    index = data.index if isinstance(data, pd.Series) else None
    if facts.data.images and (images := as_images(data)) is not None:
        data = pd.DataFrame({"image": images}, index)
    elif (prompts := as_prompts(data)) is not None:
        data = pd.DataFrame({"prompt": pd.Series(prompts, index, object)})
    asked = PartialRecipe(data=data, columns=columns, hub_endpoint=run.recipe.hub_endpoint)
    prompt_columns, label = task.columns, asked.data[0].label
    if named := asked.data[0].columns or asked.columns:
        prompt_columns = PromptColumns([named.by_role()], task.columns.is_chat, are_named=True)
    first, *others = asked.data
    with ExitStack() as stack:
        job = PredictionJob(run, output, max_new_tokens, engine, stack)
        if not (others or first.sample) and (frame := as_spark_frame(first.source)) is not None:
            if to is not None:
                message = "Spark writes a Spark DataFrame's predictions."
                raise FtmagicError(message, "Leave `to` out, and use the result's `write`.")
            builder = prompt_columns.builder(frame.columns, label)
            return _on_spark(job, frame.limit(first.limit) if first.limit else frame, builder)
        source = InputRows(asked, prompt_columns.used)
        if to is None:
            return _as_frame(job, source, prompt_columns)
        return _to_file(job, Path(to).expanduser().absolute(), source, prompt_columns)


def _output(task: Task, constrain: Any, schema: Any, probabilities: bool, offsets: bool) -> Output:
    if constrain not in ("auto", True, False):
        fix = 'Pass `"auto"`, `True` or `False`. A schema of your own goes in `schema`.'
        raise FtmagicError(f"`constrain` cannot be a {type(constrain).__name__} like this.", fix)
    if schema is None:
        output = output_of(task, None if constrain == "auto" else constrain, probabilities, offsets)
    elif not constrain:
        raise FtmagicError("`constrain=False` turns the `schema` off.", "Pass one of the two.")
    elif isinstance(schema, type) and issubclass(schema, BaseModel):
        output = JsonOutput(task, schema.model_json_schema())
    elif isinstance(schema, dict):
        output = JsonOutput(task, schema)
    else:
        message = f"`schema` is a {type(schema).__name__}."
        raise FtmagicError(message, "Give a JSON schema as a dict, or a pydantic model.")
    if constrain is True and not output.is_constrained:
        message = "This run's answers are free text, so nothing constrains them."
        raise FtmagicError(message, "Leave `constrain` out, or give a `schema`.")
    if probabilities and not output.with_probabilities:
        message = (
            f"Only labels and tags have probabilities, and these answers are {output.description}."
        )
        raise FtmagicError(message, "Leave `probabilities` out.")
    if offsets and not (
        output.with_offsets and any(f.kind == "copied" for f in task.fields.values())
    ):
        message = "Only copied fields have offsets, and these answers are held to none."
        raise FtmagicError(message, "Leave `offsets` out.")
    return output


def _on_spark(job: PredictionJob, frame: Any, builder: PromptBuilder) -> Any:
    run, session = job.run, frame.sparkSession
    about = run.adapter(), run.manifest.created, recipe_on_its_base(run), run.facts, run.task
    task = SparkJob(*about, builder, job.output, job.max_new_tokens)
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
    builder = columns.builder(list(names), source.label)
    examples = (_examples(chunk, builder) for chunk in _chunks(rows))
    answers = [each for chunk in job.answer(examples, len(rows)) for each in chunk]
    taken = [*map(str, result.columns), *map(str, result.index.names)]
    for name, column in in_pandas(job.output.table(answers, job.output.columns(taken))).items():
        result[name] = column.array
    if calibration := job.close():
        result.attrs["calibration"] = asdict(calibration)
    return result


def _to_file(job: PredictionJob, path: Path, source: InputRows, columns: PromptColumns) -> Path:
    """The rows are read for their columns and any fault, and only then to be answered."""
    writer_for(path)
    output, weights = job.output, (job.run.manifest.uid, job.run.adapter().name)
    settings = (
        *weights,
        output.labels,
        output.grammar,
        output.with_probabilities,
        job.max_new_tokens,
    )
    parts, names = Parts(path, settings), dict[str, None]()
    held: list[InputRow] = []

    def originals() -> Iterator[Columns]:
        for chunk in _chunks(source):
            names.update((name, None) for row in chunk for name in row.record)
            yield from as_columns(chunk)
        if not names:
            yield columns_of(source.without_rows())

    def examples() -> Iterator[list[Example]]:
        for held[:] in _chunks(source):
            yield _examples(held, builder)

    def with_answers() -> Iterator[Columns]:
        for answers in answered:
            left = output.table(answers, added)
            for piece in as_columns(held):
                yield piece.with_columns(left[: len(piece)])
                left = left[len(piece) :]

    survey = Survey(originals)
    builder = columns.builder(list(names or survey.types), source.label)
    write = writer_for(path, survey)
    survey.add_columns(added := output.columns(list(survey.types)))
    with (
        closing(job.answer(examples(), survey.rows, parts)) as answered,  # and its progress
        writing("The predictions", path, "Give a place that you may write to."),
        tempfile.TemporaryDirectory(prefix="ftmagic-predictions-") as local,
    ):
        write(staged := Path(local, path.name), survey, with_answers())
        parts.deliver(staged)
    before = f"{counted(parts.reused, 'row')} had been answered before"
    job.close(("Path", f"`{path}`"), *([("Resumed", before)] if parts.reused else []))
    return path


def _examples(rows: Iterable[InputRow], builder: PromptBuilder) -> list[Example]:
    return [builder.build(row.record, row.table.folder) for row in rows]


def _chunks(rows: Iterable[InputRow]) -> Iterator[list[InputRow]]:
    left = iter(rows)
    return iter(lambda: list(islice(left, CHUNK_ROWS)), [])
