"""`run.suspects()` and `run.review()`: which of a run's rows a person should look at."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ftmagic.api.views.front_end import working
from ftmagic.api.views.review import ReviewWidget
from ftmagic.data.examples import evaluation_examples, examples_in, used_rows
from ftmagic.data.originals import InputRows
from ftmagic.data.snapshot import refuse_missing_rows
from ftmagic.inference.evaluator import as_scored
from ftmagic.labelling.corrections import CorrectionsFile, CorrectionsFormat, content_key
from ftmagic.labelling.forms import AnswerForm, descriptions_of
from ftmagic.labelling.review import SUSPECTS_AT_A_TIME, Review, Title
from ftmagic.labelling.suspects import Suspect, likeliest, ranked_suspects
from ftmagic.messages import FtmagicError, counted
from ftmagic.recipe.derived import eval_sources, method_of
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.recipe.sources import ByColumn, matching_paths
from ftmagic.runs.calibration import calibration_of
from ftmagic.runs.held_model import held_model
from ftmagic.runs.watch import Watch
from ftmagic.serving.cells import is_blank
from ftmagic.serving.gate import Gate
from ftmagic.serving.outputs import output_of
from ftmagic.serving.predictor import Example
from ftmagic.serving.task import Task, number_in, tags_in, typed_label
from ftmagic.serving.turns import Row

_PREDICTION = re.compile("(prediction_)*prediction")
"""`predict` puts `prediction_` before a name that the table has already."""


def suspects(run: Watch, limit: int | None) -> pd.DataFrame:
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise FtmagicError(
            f"`limit` is {limit!r}.", "Give a whole number above 0, or None for all."
        )
    found, task = _suspects(run)[:limit], run.task
    format = CorrectionsFormat.of(task, run.recipe)
    (answer, *_), rows = format.task.answer_columns, []
    for each in found:
        cells = format.cells_of(each.example, own := each.example.reference or "")
        cells |= {} if format.is_record else {answer: _typed(task, own)}
        rows.append(cells | {"suggestion": _typed(task, each.suggestion), "doubt": each.doubt})
    names = [*task.prompt_columns, *format.task.answer_columns, "suggestion", "doubt"]
    places = pd.Index([each.example.id for each in found], name="place")
    return pd.DataFrame(rows, places, None if rows else names)


def review(run: Watch, to: object, data: object) -> ReviewWidget:
    _refuse_other_runs(run)
    if not isinstance(to, str | os.PathLike | None):
        if data is not None:
            raise FtmagicError("`to` is a table, and so is `data`.", "Give `to` a file's name.")
        to, data = None, to
    file = _file_for(run, to)
    rows = _suspects(run) if data is None else _held_back(run, data, file)
    sample = list(map(Suspect, _in_random_order(run)))
    file.create()
    form = AnswerForm(run.task, descriptions_of(run.recipe))
    title: Title = "Suspects" if data is None else "Held back"
    return ReviewWidget(Review(form, file, rows, sample, title))


def _held_back(run: Watch, data: object, file: CorrectionsFile) -> list[Suspect]:
    """The next rows without a prediction or a decision, each with the model's likeliest answers."""
    task, seen, examples = run.task, set(file.corrections()), list[Example]()

    def used(names: Sequence[str]) -> list[str]:
        return [*task.columns.used(names), *filter(_PREDICTION.fullmatch, names)]

    source = InputRows(PartialRecipe(data=data, hub_endpoint=run.recipe.hub_endpoint), used)
    for row in source:
        if not (answers := list(filter(_PREDICTION.fullmatch, names := list(row.record)))):
            message = f"{source.label} has no column `prediction`."
            raise FtmagicError(message, "Give what `predict(..., threshold=...)` returned.")
        if is_blank(row.record[max(answers, key=len)]):
            example = task.columns.builder(names, source.label).build(row.record, row.table.folder)
            if not (example.problem or (key := content_key(example)) in seen):
                seen.add(key)
                examples.append(example)
        if len(examples) == SUSPECTS_AT_A_TIME:
            break
    calibration = calibration_of(run, working)
    with (
        working("Guessing", f"Asking the model about {counted(len(examples), 'row')}…"),
        held_model(run).predictor(task, output_of(task, probabilities=True)) as predictor,
    ):
        guesses = Gate(calibration=calibration).applied(examples, predictor.predict(examples))
    return [
        Suspect(
            replace(example, reference=guess.text),
            chances=likeliest(guess.probabilities or {}) if task.label_counts else {},
        )
        for example, guess in zip(examples, guesses, strict=True)
    ]


def _refuse_other_runs(run: Watch) -> None:
    run.adapter()  # which says why, if nothing was trained
    if not (method_of(run.recipe).is_supervised and run.task.columns.is_chat):
        raise FtmagicError(
            "A review is of rows that have a prompt and one answer, and this run's do not.",
            "Train on such rows, with `columns: {prompt: ..., completion: ...}` and no `method`.",
        )


def _rows(run: Watch) -> list[tuple[int, Row, Example]]:
    """Each prompt once, with its number in the snapshot."""
    refuse_missing_rows(run.folder, (facts := run.facts).sources)
    task, found = run.task, dict[str, tuple[int, Row, Example]]()
    for number, row in used_rows(run.folder, facts.data):
        for example in (as_scored(task, each) for each in examples_in([row])):
            if example.reference is not None:
                found.setdefault(content_key(example), (number, row, example))
    return list(found.values())


def _suspects(run: Watch) -> list[Suspect]:
    """Rows of the closing score are left out: mending only those that a model doubts would flatter
    it. Rows that a person has checked help to judge the others."""
    _refuse_other_runs(run)
    data, stored = run.facts.data, run.folder.eval_rows()
    scored = {*(stored.all if stored else data.held_out_numbers)} - {*data.validation_numbers}
    rows = [(row, it) for n, row, it in _rows(run) if n not in scored and "eval" not in row]
    checked = {id(example) for row, example in rows if row.get("by") == "person"}
    with working("Judging", f"Judging {counted(len(rows), 'row')} by the other rows…"):
        ranked = ranked_suspects(run.task, [it for _, it in rows], run.recipe.hub_endpoint)
    return [each for each in ranked if id(each.example) not in checked]


def _in_random_order(run: Watch) -> list[Example]:
    """By the prompts' digests, so that the sample stays the same through sorting and new runs.

    Where the recipe says which rows evaluate, the sample is of those.
    """
    recipe = run.recipe
    if eval_sources(recipe) or isinstance(recipe.eval_data, ByColumn):
        every = evaluation_examples(run.folder, run.facts, method_of(recipe).rows)
        examples = list({content_key(it): as_scored(run.task, it) for it in every}.values())
    else:
        examples = [example for _, row, example in _rows(run) if "shown" not in row]
    return sorted(examples, key=content_key)


def _file_for(run: Watch, to: str | os.PathLike[str] | None) -> CorrectionsFile:
    recipe = run.recipe
    named = [Path(each.label).expanduser() for each in recipe.corrections]
    own = [path for path in named if path.suffix.lower() == ".csv"]
    path = Path(to).expanduser() if to else own[-1] if own else None
    path = path or Path(f"{run.manifest.name}-corrections.csv")
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise FtmagicError(f"`{path}` is no CSV file.", "Give a name that ends in `.csv`.")
    format = CorrectionsFormat.of(run.task, recipe)
    file = CorrectionsFile(path, format, recipe)
    if path.exists():
        sources = (each.label for each in (*recipe.data, *eval_sources(recipe)))
        is_data = any(path.samefile(it) for name in sources for it in matching_paths(name))
        is_named = any(each.exists() and path.samefile(each) for each in own)
        if is_data or not (is_named or file.has_decisions()):
            raise FtmagicError(
                f"`{path}` is a table of yours, and a review never changes one.",
                "Give the name of a new file, or of one that a review has written.",
            )
    return file


def _typed(task: Task, answer: str) -> object:
    """The answer in the type that `predict` gives."""
    if task.kind == "tags":
        tags = tags_in(answer, task.tag_style.separator)
        return [typed_label(tag, task.label_type) for tag in tags]
    if task.kind == "label" and answer in task.label_counts:
        return typed_label(answer, task.label_type)
    return number_in(answer) if task.kind == "number" else answer
