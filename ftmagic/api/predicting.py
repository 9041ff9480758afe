"""`run.predict()`: a table's rows, each with its prediction, and the call's closing note."""

import os
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic import BaseModel

from ftmagic.api.asking import as_images, as_prompts
from ftmagic.api.thresholds import proof_for
from ftmagic.api.views.front_end import announce, working
from ftmagic.api.views.predictions import Tally, predictions_note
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
from ftmagic.messages import FtmagicError, code, counted
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.records.thresholds import Proof
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.calibration import calibration_of
from ftmagic.runs.held_model import held_model, is_held, refuse_a_classifier, take_model
from ftmagic.runs.watch import Watch
from ftmagic.serving.calibration import Calibration
from ftmagic.serving.gate import Gate
from ftmagic.serving.outputs import (
    JsonOutput,
    LabelOutput,
    Output,
    RecordOutput,
    TagsOutput,
    in_pandas,
    output_of,
)
from ftmagic.serving.predictor import Example, Prediction, Predictor
from ftmagic.serving.prompts import PromptBuilder, PromptColumns
from ftmagic.serving.task import Task

if TYPE_CHECKING:
    from ftmagic.inference.tuned_model import TunedModel
    from ftmagic.labelling.fallback import Fallback


CHUNK_ROWS = 1024
ENGINES = ("auto", "transformers", "vllm")

_CALIBRATION_FIGURES = {"rows", "confidence", "accuracy", "error"}


@dataclass
class PredictionJob:
    """The model is loaded for the first row that needs it."""

    run: Watch
    output: Output
    max_new_tokens: int | None
    engine: str
    stack: ExitStack
    proof: Proof | None
    fallback: "Fallback | None"
    tally: Tally
    total: int = 0
    notes: list[tuple[str, str]] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    _within_chunk: Callable[[int, int], None] = lambda done, total: None

    @cached_property
    def gate(self) -> Gate:
        if self.proof:
            return self.proof.gate
        return Gate(
            calibration=calibration_of(self.run, working) if self._has_confidences else None
        )

    @property
    def _has_confidences(self) -> bool:
        return isinstance(self.output, LabelOutput | TagsOutput | RecordOutput)

    @cached_property
    def _predictor(self) -> Predictor:
        with nullcontext() if is_held(self.run) else working("Loading", "Loading the model…"):
            tuned = self._in_vllm() or held_model(self.run)
        tuned = replace(tuned, progress=lambda *told: self._within_chunk(*told))
        opening = tuned.predictor(self.run.task, self.output, self.max_new_tokens)
        return self.stack.enter_context(opening)

    def _in_vllm(self) -> "TunedModel | None":
        """The model in vLLM, if that is due. Unless it was asked for, a failure costs only time."""
        from ftmagic.export.vllm import in_vllm, is_worth_it

        left = self.total - self.tally.rows
        if not (is_worth_it(left) if self.engine == "auto" else self.engine == "vllm"):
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

        self.total, tally = total, self.tally
        gate = self.gate if total else Gate()
        with working("Predicting", f"Answering {counted(total, 'row')}…") as count:
            self._within_chunk = lambda done, _: count(tally.rows + done, total, "rows")
            for chunk in chunks:
                answers = parts.answers(chunk, afresh) if parts else afresh(chunk)
                tally.add(answers := gate.applied(chunk, answers))
                count(tally.rows, total, "rows")
                yield self.fallback.complete(chunk, answers) if self.fallback else answers
        self._within_chunk = lambda done, total: None

    def close(self, *rows: tuple[str, str]) -> Calibration | None:
        calibration = self.gate.calibration if self.tally.rows else None
        scored, first = self.run.state.scored, [("Answers", self.output.description)]
        if self._has_confidences:
            unknown = "not calibrated, since the run has no evaluation set"
            first.append(("Confidence", str(calibration or unknown)))
        if calibration and scored and scored.summary.model_labelled:
            first.append(
                ("Agreement", "the evaluation rows have a teacher's answers, right or not")
            )
        if self.proof:
            first.append(("Promise", self.proof.promise))
        if fallback := self.fallback:
            of = f"{fallback.answered:,} of {counted(fallback.asked, 'row')}"
            self.notes.append(("Fallback", f"`{fallback.teacher.name}` answered {of}, unproven"))
        usual, seconds = self.proof or calibration, time.monotonic() - self.began
        note = predictions_note(
            self.tally,
            seconds,
            usual,
            by_a_fallback=fallback.answered if fallback else 0,
            opening=first,
            closing=[*self.notes, *rows],
        )
        announce(note)
        return calibration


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
    threshold: object,
    fallback: object,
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
    proof = None if threshold is None else proof_for(run, threshold)
    if proof:
        if task.kind != "json":  # vLLM gives a label its confidence, and a record none
            del unfit['engine="vllm"']
        elif engine == "auto":
            engine = "transformers"
        for name in (name for name, given in unfit.items() if given):
            message = f"The threshold was proven without `{name}`, which changes the answers."
            raise FtmagicError(message, "Leave one of the two out.")
        output = output.under_a_threshold(fallback is not None)
    elif fallback is not None:
        message = "A `fallback` answers the rows that a threshold holds back, and there is none."
        raise FtmagicError(message, "Pass `threshold` too.")
    other = None if fallback is None else _fallback_of(run, fallback)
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
        job = PredictionJob(run, output, max_new_tokens, engine, stack, proof, other, Tally(task))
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


def _fallback_of(run: Watch, named: object) -> "Fallback":
    from ftmagic.labelling.fallback import Fallback  # whose libraries plain predictions do not need

    return Fallback.of(run, named)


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
    task = SparkJob(*about, builder, job.output, job.max_new_tokens, job.gate)
    if job.engine == "vllm":
        obstacle: str | None = "vLLM runs on the driver"
    elif job.fallback:
        obstacle = "a fallback is asked from the driver"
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
        result.attrs["calibration"] = calibration.model_dump(include=_CALIBRATION_FIGURES)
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
