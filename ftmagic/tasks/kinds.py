"""The kinds of task, and deciding a run's `Task` from its recipe and every training row."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import ClassVar

from ftmagic.messages import code, counted, occurrences, shortened
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import SourceSummary
from ftmagic.records.scores import METRIC_SCALES, Answers
from ftmagic.serving.cells import ColumnType, folded
from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import PROMPT_ROLES, PromptColumns, Roles, column_names
from ftmagic.serving.schemas import choices_of, parsed
from ftmagic.serving.task import JsonStyle, Kind, Schema, Task, typed_label
from ftmagic.serving.turns import message
from ftmagic.tasks.schemas import SEPARATORS, schema_of, separators_of, union

_CHUNK_ROWS = 10_000
_LEAST_JSON = 0.9
_LONGEST_LABEL, _MOST_LABELS = 80, 500
# Labels repeat: an answer that training saw only once hints at free text.
_LEAST_REPEATED = 0.75
_FEWEST_OF_A_LABEL = 3

_ANSWER_ROLES = ("completion", "chosen")


@dataclass
class Tally:
    """What all the training answers have in common. It holds no more than their labels."""

    rows: int = 0
    calls: int = 0
    blanks: int = 0
    json_rows: int = 0
    labels: Counter[str] | None = field(default_factory=Counter)
    """None once the answers are too many or too long to be labels."""
    schema: Schema = field(default_factory=dict)
    spellings: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The JSON answers that each pair of separators writes."""
    escapes_unicode: bool = False

    @classmethod
    def of(cls, examples: Iterable[Example], *, are_labels: bool) -> "Tally":
        tally, answered = cls(), (each for each in examples if each.reference is not None)
        while chunk := list(islice(answered, _CHUNK_ROWS)):
            tally._add(chunk)
            if tally.labels and not (are_labels or _could_be_labels(tally.labels)):
                tally.labels = None
        return tally

    def _add(self, examples: Sequence[Example]) -> None:
        texts = [each.reference or "" for each in examples]
        self.rows += len(texts)
        self.calls += sum(bool(each.calls) for each in examples)
        self.blanks += texts.count("")
        if self.labels is not None:
            self.labels.update(texts)
        values = [(text, value) for text in texts if (value := parsed(text)) is not None]
        self.json_rows += len(values)
        self.schema = union(self.schema, schema_of([value for _, value in values]))
        self.spellings.update(each for pair in values for each in separators_of(*pair))
        self.escapes_unicode |= any("\\u" in text for text, _ in values)


def _could_be_labels(answers: Counter[str]) -> bool:
    return len(answers) <= _MOST_LABELS and max(map(len, answers), default=0) <= _LONGEST_LABEL


class TextKind:
    name: ClassVar[Kind] = "text"
    metrics: ClassVar[tuple[str, ...]] = ("chrf",)
    """The first is the main one."""
    judges_rows: ClassVar[str | None] = None
    """The metric by which a row is right or wrong."""
    baseline: ClassVar[str] = "nearest"

    def fits(self, tally: Tally, earlier: Task | None) -> bool:
        """Whether the answers are of this kind. `earlier` is the task of the stage before."""
        return True

    def completed(self, task: Task, tally: Tally, earlier: Task | None) -> Task:
        """The task with its labels or schema, and those of an `earlier` one of this kind."""
        return task

    def description(self, task: Task) -> str:
        return "free text"

    def faults(self, task: Task, sample: Sequence[Example], metrics: list[str]) -> Answers:
        """Where a row is right or wrong, two answers to one prompt cannot both be right."""
        given: dict[str, dict[str, Example]] = defaultdict(dict)
        for each in sample if self.judges_rows else ():
            given[each.key][self.canonical(each.reference or "")] = each
        conflicts = [
            f"{shortened(next(iter(answers.values())).shown)} → {code(answers, most=3)}"
            for answers in given.values()
            if len(answers) > 1
        ]
        about = {"kind": self.name, "reason": self.description(task), "metrics": metrics}
        return Answers(**about, conflicting=occurrences(conflicts))

    def canonical(self, answer: str) -> str:
        return answer

    def blind_guess(self, task: Task) -> str:
        """An answer that scores without reading the prompt, if there is one."""
        return ""

    def instruction(self, task: Task) -> str:
        """What the tuned model has learnt from its rows, and the base must be told."""
        return ""

    def for_the_base(self, task: Task, example: Example) -> Example:
        if not (instruction := self.instruction(task)) or isinstance(example.prompt, str):
            return example
        *earlier, last = example.prompt
        if last["role"] != "user":
            return replace(example, prompt=[*example.prompt, message("user", instruction)])
        told = last | {"content": f"{last['content']}\n\n{instruction}"}
        return replace(example, prompt=[*earlier, told])


class ToolCallKind(TextKind):
    name, metrics, judges_rows = "tool calls", ("right_arguments", "right_tool"), "right_arguments"

    def fits(self, tally: Tally, earlier: Task | None) -> bool:
        return 2 * tally.calls > tally.rows

    def description(self, task: Task) -> str:
        return "most rows end in a call"


class JsonKind(TextKind):
    name, judges_rows = "json", "exact_match"
    metrics = ("field_accuracy", "json_valid", "exact_match")

    def fits(self, tally: Tally, earlier: Task | None) -> bool:
        return tally.json_rows >= _LEAST_JSON * tally.rows

    def completed(self, task: Task, tally: Tally, earlier: Task | None) -> Task:
        spellings = [each for each in SEPARATORS if tally.spellings[each] == tally.json_rows]
        schema, escapes = tally.schema, tally.escapes_unicode
        if earlier and earlier.schema is not None:
            schema = union(schema, earlier.schema)
            spellings = [each for each in spellings if each == earlier.json_style.separators]
            escapes |= earlier.json_style.escapes_unicode
        style = JsonStyle(next(iter(spellings), None), escapes)
        return replace(task, schema=schema, json_style=style)

    def description(self, task: Task) -> str:
        return f"records with {counted(len(keys), 'key')}" if (keys := _keys(task)) else "JSON"

    def canonical(self, answer: str) -> str:
        found = parsed(answer)
        return answer if found is None else json.dumps(found, sort_keys=True, ensure_ascii=False)

    def instruction(self, task: Task) -> str:
        if not (keys := _keys(task)):
            return "Answer with JSON, and nothing else."
        listed = json.dumps(keys, ensure_ascii=False)
        return f"Answer with one JSON object, and nothing else. Its keys are {listed}."


def _keys(task: Task) -> list[str]:
    return [key for each in choices_of(task.schema) for key in each.get("properties", ())]


class LabelKind(TextKind):
    name, metrics, judges_rows, baseline = "label", ("accuracy", "macro_f1"), "accuracy", "tfidf"

    def fits(self, tally: Tally, earlier: Task | None) -> bool:
        if tally.labels is None:
            return False
        known = earlier.label_counts if earlier else {}
        repeated = sum(n for label, n in tally.labels.items() if n > 1 or label in known)
        return repeated >= _LEAST_REPEATED * tally.rows

    def completed(self, task: Task, tally: Tally, earlier: Task | None) -> Task:
        counts = Counter(tally.labels)
        own = replace(task, label_counts=dict(counts))
        # A label that this stage spells otherwise, such as `1.0` for `1`, takes that spelling.
        for label, count in earlier.label_counts.items() if earlier else ():
            counts[own.as_trained(label) or label] += count
        return replace(task, label_counts=dict(sorted(counts.items())))

    def faults(self, task: Task, sample: Sequence[Example], metrics: list[str]) -> Answers:
        spellings, counts = defaultdict(list), Counter(task.label_counts)
        for label in counts:
            spellings[re.sub(r"(?<=\w)[\s_-]+(?=\w)|\.$", "", label.casefold())].append(label)
        twins = [code(each) for each in spellings.values() if len(each) > 1]
        rare = [
            f"`{shortened(label)}` ({count})"
            for label, count in counts.most_common()[::-1]
            if count < _FEWEST_OF_A_LABEL
        ]
        faults = {"near_duplicates": occurrences(twins), "rare": occurrences(rare)}
        return super().faults(task, sample, metrics).model_copy(update=faults)

    def description(self, task: Task) -> str:
        return counted(len(task.label_counts), "label")

    def blind_guess(self, task: Task) -> str:
        return max(task.label_counts, key=task.label_counts.__getitem__, default="")

    def instruction(self, task: Task) -> str:
        labels = ", ".join(task.label_counts)
        return f"Answer with exactly one of these, and nothing else: {labels}"


KINDS = {each.name: each for each in (ToolCallKind(), JsonKind(), LabelKind(), TextKind())}
"""The kinds in the order in which they are tried on the training answers."""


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
    """The type of the answers' column, where it keeps every label apart from the others."""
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
