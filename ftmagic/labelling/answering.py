"""Giving a new run's rows their answers: first the corrections, and then the teacher's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Literal, TypedDict

from ftmagic.data.examples import example_of
from ftmagic.data.snapshot import keep_images, read_snapshot, rewrite_snapshot
from ftmagic.host.storage import IN_ANOTHER_OUTPUT, writing
from ftmagic.labelling.corrections import Correction, CorrectionsFormat, content_key
from ftmagic.labelling.endpoint import DatabricksTeacher, EndpointTeacher
from ftmagic.labelling.forms import AnswerForm, Misfit, calls_in
from ftmagic.labelling.local import FunctionTeacher, ModelTeacher, RunTeacher
from ftmagic.labelling.store import digest
from ftmagic.labelling.teacher import OVER_THE_LIMIT, Lesson, Teacher, key_of
from ftmagic.messages import (
    DataError,
    FtmagicError,
    counted,
    did_you_mean,
    mistake,
    occurrences,
    shortened,
)
from ftmagic.recipe.derived import eval_sources
from ftmagic.recipe.recipe import Recipe, error_in
from ftmagic.recipe.sources import source_kind
from ftmagic.records.data import SourceSummary
from ftmagic.records.events import Goal
from ftmagic.records.folder import RunFolder
from ftmagic.records.labelling import CORRECTED_WEIGHT, Correcting, Teaching
from ftmagic.records.scores import FEWEST_ROWS
from ftmagic.runs.base import folder_of
from ftmagic.runs.user_code import find_function
from ftmagic.runs.watch import Watch
from ftmagic.serving.predictor import Example, without_reasoning
from ftmagic.serving.turns import Row, message
from ftmagic.tasks.inferring import with_columns

_MOST_EXAMPLES, _MOST_EXAMPLE_CHARACTERS, _ROWS_TRIED = 16, 6000, 5
_PARTS: tuple[Literal["train", "eval"], ...] = ("train", "eval")


class AnsweredRows(TypedDict):
    """The facts that answering the rows changes."""

    teaching: Teaching | None
    correcting: Correcting | None
    sources: list[SourceSummary]


@dataclass
class _Item:
    row: Row
    example: Example
    is_given: bool
    """Whether the row is of `eval_data`."""

    @property
    def is_open(self) -> bool:
        return not (self.row.get("left_out") or (self.example.reference or "").strip())

    def answer(self, text: str) -> None:
        turn = message("assistant", text)
        if calls := calls_in(text, self.example):
            turn["content"] = ""
            turn["tool_calls"] = [{"type": "function", "function": each} for each in calls]
        self.row["messages"] = [*self.example.turns, turn]
        self.example = replace(self.example, reference=text)

    def leave_out(self) -> None:
        self.answer("")
        self.row["left_out"] = True


def answer_rows(
    recipe: Recipe,
    goal: Goal,
    output: Path,
    staged: RunFolder,
    sources: Sequence[SourceSummary],
    tell: Callable[[Teaching, int, int], None],
) -> AnsweredRows:
    """Rewrite the staged rows, and return the facts that change.

    A plan asks the teacher nothing, and a check only a few rows.
    """
    parts = [part for part in _PARTS if staged.rows(part).exists()]
    items = [
        _item(row, part == "eval", recipe)
        for part in parts
        for row in read_snapshot(staged.rows(part))
    ]
    format = CorrectionsFormat.of(with_columns(recipe, sources, is_chat=True), recipe)
    read = (each for source in recipe.corrections for each in format.read(source, recipe))
    corrections = {each.key: each for each in read if each.key}
    answered = [
        replace(each.example, reference=without_reasoning(each.example.reference or ""))
        for each in items
        if not (each.is_open or each.is_given or content_key(each.example) in corrections)
    ]
    form = AnswerForm.of(recipe, sources, answered)
    items += (added := _new_rows(items, corrections, staged))
    correcting = _correct(recipe, items, corrections, form) if recipe.corrections else None
    teaching = _teach(recipe, goal, output, items, form, tell) if recipe.teacher else None
    for part in parts:
        rows = (each.row for each in items if each.is_given == (part == "eval"))
        rewrite_snapshot(staged.rows(part), rows)
    if added:
        about = sources[0].model_dump(include={"shape", "columns", "column_types"})
        own = SourceSummary(name="corrections", rows=len(added), **about)
        sources = sorted([*sources, own], key=lambda each: each.held_out)
    return AnsweredRows(teaching=teaching, correcting=correcting, sources=list(sources))


def _new_rows(
    items: list[_Item], corrections: dict[str, Correction], staged: RunFolder
) -> list[_Item]:
    """The rows that a threshold held back are the hard ones, so none of them may evaluate."""
    known, added = {content_key(each.example) for each in items}, []
    for each in (it for key, it in corrections.items() if key not in known):
        if each.decision == "add" and (example := each.example):
            row: Row = {"messages": example.turns, "at": each.place, "shown": True}
            if example.tools:
                row["tools"] = example.tools
            keep_images(example.images, staged)
            added.append(_Item(row, replace(example, id=each.place), is_given=False))
    return added


def _item(row: Row, is_given: bool, recipe: Recipe) -> _Item:
    if "messages" not in row:
        raise DataError(
            f"{row['at']} is plain text, which has no answer to give or to correct.",
            "Name the column that is asked about, as in `columns: {prompt: text}`.",
        )
    if recipe.teacher and row["messages"] and row["messages"][-1]["role"] != "assistant":
        row["messages"].append(message("assistant", ""))
    example = example_of(row) or Example("", problem="The row has no turns.")
    return _Item(row, replace(example, id=row["at"]), is_given)


def _correct(
    recipe: Recipe, items: list[_Item], corrections: dict[str, Correction], form: AnswerForm
) -> Correcting:
    keyed = [(it, corrections.get(content_key(it.example))) for it in items]
    pairs = [(item, correction) for item, correction in keyed if correction]
    may_evaluate = [
        (item, correction)
        for item, correction in pairs
        if correction.decision == "sample" and (item.is_given or not eval_sources(recipe))
    ]
    is_enough = len({each.key for _, each in may_evaluate}) >= FEWEST_ROWS
    for item, _ in may_evaluate if is_enough and recipe.eval_data != "none" else ():
        item.row["sample"] = True
    counts = Counter[str]()
    for item, correction in pairs:
        if correction.decision == "drop":
            item.leave_out()
            counts["dropped"] += 1
            continue
        answer = _fitted(correction, form)
        is_kept = answer == without_reasoning(item.example.reference or "")
        is_new = item.example.reference is None
        if is_new or not is_kept:
            item.answer(answer)
        item.row["by"] = "person"
        if recipe.teacher and not (item.is_given or "sample" in item.row):
            item.row["weight"] = item.row.get("weight", 1.0) * CORRECTED_WEIGHT
        is_kept = is_kept or correction.decision == "keep"
        outcome = "added" if is_new else "kept" if is_kept else "changed"
        counts["sampled" if "sample" in item.row else outcome] += 1
    matched = {correction.key for _, correction in pairs}
    # A row that was held back and then dropped has no answer, and was never in the data.
    strays = (each for key, each in corrections.items() if key not in matched)
    unmatched = [each.place for each in strays if each.answer or each.decision != "drop"]
    return Correcting(**counts, unmatched=occurrences(unmatched))


def _fitted(correction: Correction, form: AnswerForm) -> str:
    if not correction.answer and form.task.kind != "tags":
        fix = "Give it one, or write `drop` as its decision."
        raise DataError(f"{correction.place}: the answer is empty.", fix)
    try:
        return form.from_a_person(correction.answer)
    except Misfit as misfit:
        cause = f"{correction.place} holds `{shortened(correction.answer)}`, and {misfit}."
        fix = did_you_mean(correction.answer, form.task.label_counts) or "Mend it there."
        raise DataError(cause, fix) from None


def _teach(
    recipe: Recipe,
    goal: Goal,
    output: Path,
    items: list[_Item],
    form: AnswerForm,
    tell: Callable[[Teaching, int, int], None],
) -> Teaching:
    assert recipe.teacher
    teacher = teacher_of(recipe, Lesson(form, recipe.system), output)
    # The sample first, and then at random, since `max_calls` may end it and tables are sorted.
    asked = sorted(
        (it for it in items if "sample" in it.row or (it.is_open and "by" not in it.row)),
        key=lambda it: ("sample" not in it.row, key_of(it.example)),
    )
    examples = [replace(each.example, reference=None) for each in asked]
    if asked and teacher.sees_examples:
        if form.lacks_labels:
            message = "The teacher must be told the labels, and no row has one."
            fix = "List them, as in `labels: [spam, ham]`."
            raise error_in(recipe, mistake("answers", message, fix))
        teacher.lesson = replace(teacher.lesson, examples=_show_some(items))
    limit = recipe.teacher.call_limit
    before = _facts(teacher, examples, limit, is_done=False)
    if recipe.teacher.max_calls == "auto" and before.to_ask < len(teacher.pending(examples)):
        message = (
            f"{counted(before.rows, 'row')} need an answer, and `max_calls: auto` is {limit:,}."
        )
        fix = "Write `teacher: {model: ..., max_calls: N}`. Rows are then asked in a random order."
        raise error_in(recipe, mistake("teacher", message, fix))
    if goal == "plan" and before.to_ask:
        return before
    teacher.calls_left = limit - before.calls
    teacher.progress = lambda done, total: tell(before, done, total)
    tried = examples[:_ROWS_TRIED] if goal == "check" else []
    try:
        with writing("The teacher's answers", output, IN_ANOTHER_OUTPUT):
            if goal != "plan":
                teacher.predict(tried or examples)
    except KeyboardInterrupt:
        stored = counted(_facts(teacher, examples, limit, is_done=False).answered, "answer")
        fix = "Run the cell again to go on."
        raise FtmagicError(f"Interrupted, with {stored} stored.", fix, id="interrupted") from None
    facts = _facts(teacher, examples, limit, is_done=goal == "train")
    facts = facts.model_copy(update={"tried": [_as_tried(teacher, each) for each in tried]})
    answers = list(map(teacher.stored, examples))
    if goal == "train" and answers and not facts.answered:
        teacher.refuse(answers[0])
    for item, answer in zip(asked, answers, strict=True):
        if "sample" in item.row:
            item.row["teacher"] = answer.text or ""
        elif answer.text is None:
            item.leave_out()
        else:
            item.answer(answer.text)
            item.row["by"] = "teacher"
    return facts


def teacher_of(recipe: Recipe, lesson: Lesson, output: Path) -> Teacher:
    assert recipe.teacher
    named, name = recipe.teacher, recipe.teacher.model.label
    about: dict[str, Any] = {"name": name, "lesson": lesson, "output": output}
    if named.endpoint:
        return EndpointTeacher(**about, address=named.endpoint, key_variable=named.api_key_env)
    if named.kind == "databricks":
        return DatabricksTeacher(**about)
    if named.kind == "function":
        function: Any = named.model.function or find_function(named.model, "teacher")
        return FunctionTeacher(**about, function=function)
    if (folder := folder_of(name)) and (run := RunFolder(Path(folder))).exists:
        return RunTeacher(name=run.label, lesson=lesson, output=output, run=Watch(run))
    if not folder and source_kind(name) != "hub":
        message = (
            f"The teacher `{shortened(name)}` is no Hub id, and no folder of a model or a run."
        )
        fix = "For a served model, write `{model: NAME, endpoint: URL}` or `databricks:ENDPOINT`."
        raise error_in(recipe, mistake("teacher", message, fix))
    trusts = recipe.trust_remote_code
    return ModelTeacher(**about, hub_endpoint=recipe.hub_endpoint, is_trusted=trusts)


def examples_to_show(rows: Iterable[Row], recipe: Recipe) -> list[Example]:
    """Of a run's training rows, those that its teacher saw, or else those that one would."""
    items = [_item(row, False, recipe) for row in rows]
    return [each.example for each in items if "shown" in each.row] or _show_some(items)


def _show_some(items: list[_Item]) -> list[Example]:
    """Rows of the table with answers that differ. They are marked, so that none evaluates."""
    given = {each.example.key for each in items if each.is_given or "sample" in each.row}
    fit = [
        each
        for each in items
        if not (each.is_open or each.row.keys() & {"by", "left_out", "tools"})
        and len([turn for turn in each.example.turns if turn["role"] != "system"]) == 1
        and not (each.example.images or each.example.problem or each.example.key in given)
    ]
    if any(each.row.keys() & {"latest", "group"} for each in fit):
        # The early rows, and few groups, so that enough are left for the evaluation set.
        fit.sort(key=lambda each: (each.row.get("latest", 0), digest(each.row.get("group"))))
        fit = fit[: (len(fit) + 1) // 2]
    by_answer = defaultdict[str, list[_Item]](list)
    for each in sorted(fit, key=lambda each: key_of(each.example)):
        by_answer[each.example.reference or ""].append(each)
    in_turn: Iterator[_Item] = filter(None, chain(*zip_longest(*by_answer.values())))
    shown, room = list[Example](), _MOST_EXAMPLE_CHARACTERS
    # At most half of a table that is mostly answered, whose other rows may then evaluate.
    most = min(_MOST_EXAMPLES, max(len(items) // 2, 1))
    for each in in_turn:
        answer = without_reasoning(each.example.reference or "")
        if len(shown) < most and (size := len(each.example.shown) + len(answer)) <= room:
            each.row["shown"], room = True, room - size
            shown.append(replace(each.example, reference=answer))
    return shown


def _facts(teacher: Teacher, examples: list[Example], limit: int, *, is_done: bool) -> Teaching:
    """Unless the teacher `is_done`, rows that are not settled count as still to be asked."""
    different = {key_of(each): each for each in examples}
    replies = list(map(teacher.store.get, different))
    calls = sum(each.calls for each in replies)
    to_ask = [] if is_done else teacher.pending(examples)[: max(limit - calls, 0)]
    waiting, unanswered = set(map(key_of, to_ask)), defaultdict[str, list[str]](list)
    for each in (each for each in examples if key_of(each) not in waiting):
        if reason := teacher.stored(each).reason:
            unanswered[reason].append(each.id)
    return Teaching(
        teacher=teacher.name,
        destination=teacher.destination,
        form=teacher.lesson.form.description,
        rows=len(different),
        examples=len(teacher.lesson.examples),
        max_calls=limit,
        to_ask=len(to_ask),
        tokens_to_send=sum(map(teacher.lesson.tokens, to_ask)) if teacher.sees_examples else 0,
        answered=sum(teacher.stored(each).text is not None for each in different.values()),
        calls=calls,
        tokens=sum(each.tokens for each in replies),
        seconds=sum(each.seconds for each in replies),
        over_the_limit=len(unanswered.pop(OVER_THE_LIMIT, ())),
        unanswered=unanswered,
    )


def _as_tried(teacher: Teacher, example: Example) -> tuple[str, str]:
    answer, reply = teacher.stored(example), teacher.store.get(key_of(example)).text
    failure = f"None, because {answer.reason}" + f": {shortened(reply, 200)}" * bool(reply)
    return example.shown, failure if answer.text is None else answer.text
