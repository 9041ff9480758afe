"""Deciding a run's `Task`, from its recipe and from every training row."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import SourceSummary
from ftmagic.records.scores import METRIC_SCALES
from ftmagic.serving.cells import ColumnType, folded
from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import PROMPT_ROLES, PromptColumns, Roles, column_names
from ftmagic.serving.task import Task, typed_label
from ftmagic.tasks.kinds import KINDS, Tally, TextKind

_ANSWER_ROLES = ("completion", "chosen")


def infer_task(
    recipe: Recipe,
    sources: Sequence[SourceSummary],
    examples: Iterable[Example],
    *,
    is_chat: bool,
    earlier: Task | None = None,
) -> Task:
    """`examples` are read once. `earlier` is the task of the run that this one continues."""
    is_asked = recipe.answers != "auto"
    tally = Tally.of(examples if is_chat or is_asked else (), are_labels=recipe.answers == "label")
    kind = _kind_of(recipe, tally, earlier if is_chat else None)
    earlier = earlier if earlier and earlier.kind == kind.name else None
    listed = [each.label for each in recipe.metrics] if isinstance(recipe.metrics, tuple) else []
    metrics = [name for name in listed if name in METRIC_SCALES] or kind.metrics
    # What DPO's better answers happen to look like is nothing that the model was taught to keep to.
    was_taught = bool(tally.rows and earlier and earlier.is_constrained)
    is_taught = method_of(recipe).is_supervised or is_asked or was_taught
    task = replace(
        _with_columns(recipe, sources, is_chat),
        kind=kind.name,
        metrics={name: METRIC_SCALES[name] for name in metrics},
        baseline=kind.baseline,
        allows_blank=bool(tally.blanks),
    )
    task = kind.completed(task, tally, earlier)
    return replace(
        task,
        label_type=_label_type(task, earlier),
        is_constrained=is_chat and is_taught and bool(task.label_counts or task.schema),
    )


def _kind_of(recipe: Recipe, tally: Tally, earlier: Task | None) -> TextKind:
    if recipe.answers != "auto":
        return KINDS[recipe.answers]
    if not tally.rows:
        return KINDS[earlier.kind if earlier else "text"]
    return next(kind for kind in KINDS.values() if kind.fits(tally, earlier))


def _with_columns(recipe: Recipe, sources: Sequence[SourceSummary], is_chat: bool) -> Task:
    choices: list[Roles] = []
    others: list[str] = []
    answers: list[str] = []
    types: dict[str, ColumnType] = {}
    for source, summary in zip(recipe.data, sources, strict=False):
        named = source.columns or recipe.columns
        roles: Roles = {**summary.columns, **(named.by_role() if named else {})}
        if (prompt := {role: roles[role] for role in roles if role in PROMPT_ROLES}) not in choices:
            choices.append(prompt)
        others += summary.unused_columns
        others += column_names(roles[role] for role in roles if role not in PROMPT_ROLES)
        answers += column_names(roles[role] for role in _ANSWER_ROLES if role in roles)
        for name, kind in summary.column_types.items():
            types[folded(name)] = kind if types.get(folded(name), kind) == kind else "other"
    columns = PromptColumns(choices, is_chat, others=list(map(folded, others)))
    return Task("text", columns, list(dict.fromkeys(answers)), types)


def _label_type(task: Task, earlier: Task | None) -> ColumnType:
    """That of the answers' column, where it keeps every label apart from the others."""
    kinds = {task.column_types.get(folded(name)) for name in task.answer_columns}
    kinds = kinds or {earlier.label_type if earlier else None}
    kind = "number" if kinds == {"integer", "number"} else kinds.pop() if len(kinds) == 1 else None
    labels = task.label_counts
    with suppress(ValueError):
        if kind in ("integer", "number", "boolean") and labels:
            values = {typed_label(text, kind) for text in labels}
            fits = all(abs(float(each)) < 2**63 for each in values)
            return kind if fits and len(values) == len(labels) else "string"
    return "string"
