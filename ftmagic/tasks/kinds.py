"""The kinds of task: how each is told from the training answers, and what it is scored by."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import ClassVar

from ftmagic.messages import code, counted, occurrences, shortened
from ftmagic.records.scores import Answers
from ftmagic.serving.predictor import Example
from ftmagic.serving.schemas import choices_of, parsed
from ftmagic.serving.task import Field, JsonStyle, Kind, Numbers, Task, number_in, tags_in
from ftmagic.serving.turns import message
from ftmagic.tasks.fields import strays
from ftmagic.tasks.parts import EMPTY_VALUES
from ftmagic.tasks.schemas import SEPARATORS, union
from ftmagic.tasks.tally import LISTS, TagTally, Tally, could_be_labels

_LEAST_JSON = 0.9
# Labels repeat: an answer that training saw only once hints at free text.
_LEAST_REPEATED = 0.75
_FEWEST_OF_A_LABEL = 3
_LEAST_WITH_SEVERAL, _MOST_WITH_REPEATS = 0.03, 0.02
# Labels are imbalanced where one has this share of the rows.
_DOMINANT = 0.75
_CONSTANTS_TRIED = 5


def _repeat(counts: Counter[str], known: Collection[str] = ()) -> bool:
    repeated = sum(n for label, n in counts.items() if n > 1 or label in known)
    return repeated >= _LEAST_REPEATED * counts.total()


def _commonest(texts: Sequence[str]) -> list[str]:
    return [text for text, _ in Counter(texts).most_common(_CONSTANTS_TRIED)]


def is_imbalanced(counts: dict[str, int]) -> bool:
    return len(counts) > 1 and max(counts.values()) >= _DOMINANT * sum(counts.values())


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

    def metrics_for(self, task: Task, *, has_positive: bool = False) -> tuple[str, ...]:
        """`has_positive` says that the recipe names the label that matters."""
        return self.metrics

    def description(self, task: Task) -> str:
        return "free text"

    def faults(self, task: Task, sample: Sequence[Example], metrics: list[str]) -> Answers:
        """Where a row is right or wrong, two answers to one prompt cannot both be right."""
        given: dict[str, dict[str, Example]] = defaultdict(dict)
        for each in sample if self.judges_rows else ():
            given[each.key][self.canonical(task, each.reference or "")] = each
        conflicts = [
            f"{shortened(next(iter(answers.values())).shown)} → {code(answers, most=3)}"
            for answers in given.values()
            if len(answers) > 1
        ]
        about = {"kind": self.name, "reason": self.description(task), "metrics": metrics}
        return Answers(**about, conflicting=occurrences(conflicts))

    def canonical(self, task: Task, answer: str) -> str:
        return answer

    def constant_answers(self, task: Task, references: Sequence[str]) -> list[str]:
        """Answers that may score well without reading the prompt."""
        return [*_commonest(references), max(references, key=len), ""]

    def about_the_constant(self, task: Task, answer: str) -> str:
        return f"always `{shortened(answer)}`" if answer else "always an empty answer"

    def other_trivial_answers(self, task: Task, rows: Sequence[Example]) -> dict[str, list[str]]:
        """What else must be beaten, by its name among the scores."""
        return {"copy": [each.shown for each in rows]} if self.name == "text" else {}

    def instruction(self, task: Task) -> str:
        """What the tuned model has learnt from its rows, and the base must be told."""
        return ""

    def for_the_base(self, task: Task, example: Example) -> Example:
        """The instruction comes first, where all prompts share it and it is read once."""
        if not (instruction := self.instruction(task)) or isinstance(example.prompt, str):
            return example
        *earlier, last = example.prompt
        if last["role"] != "user":
            return replace(example, prompt=[*example.prompt, message("user", instruction)])
        told = last | {"content": f"{instruction}\n\n{last['content']}"}
        return replace(example, prompt=[*earlier, told])


class ToolCallKind(TextKind):
    name, metrics, judges_rows = "tool calls", ("right_arguments", "right_tool"), "right_arguments"

    def fits(self, tally: Tally, earlier: Task | None) -> bool:
        return 2 * tally.calls > tally.rows

    def description(self, task: Task) -> str:
        return "most rows end in a call"


class JsonKind(TextKind):
    name, judges_rows = "json", "exact_match"
    metrics = ("field_f1", "exact_match", "field_accuracy", "json_valid")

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

    def faults(self, task: Task, sample: Sequence[Example], metrics: list[str]) -> Answers:
        kinds = {name: _field_words(field) for name, field in task.fields.items()}
        more = {"fields": kinds, "strays": occurrences(list(strays(task, sample)))}
        return super().faults(task, sample, metrics).model_copy(update=more)

    def canonical(self, task: Task, answer: str) -> str:
        found = parsed(answer)
        return answer if found is None else json.dumps(found, sort_keys=True, ensure_ascii=False)

    def constant_answers(self, task: Task, references: Sequence[str]) -> list[str]:
        """Also records with each field's commonest value, in the fields where that is commonest."""
        records = [each for each in map(parsed, references) if isinstance(each, dict)]
        cells = Counter((k, json.dumps(v)) for each in records for k, v in each.items())
        usual = {key: json.loads(value) for (key, value), _ in cells.most_common()[::-1]}
        filled = [(k, json.loads(v)) for (k, v), _ in cells.most_common() if v not in EMPTY_VALUES]
        best = dict(filled[::-1])
        ranked = [(key, best[key]) for key in dict(filled)]
        made = [usual | dict(ranked[:count]) for count in range(min(len(ranked), 20) + 1)]
        return [*_commonest(references), *(json.dumps(it, ensure_ascii=False) for it in made)]

    def instruction(self, task: Task) -> str:
        if not (keys := _keys(task)):
            return "Answer with JSON, and nothing else."
        listed = json.dumps(keys, ensure_ascii=False)
        return f"Answer with one JSON object, and nothing else. Its keys are {listed}."


def _field_words(field: Field) -> str:
    one, many = {
        "copied": ("copied", "copied values"),
        "choice": (f"one of {counted(len(field.choices), 'choice')}", "choices"),
        "number": ("a number", "numbers"),
        "free": ("free", "free values"),
    }[field.kind]
    if field.kind == "choice" and not field.choices:
        return "always empty"
    return f"a list of {many}" if field.is_list else one


def _keys(task: Task) -> list[str]:
    return [key for each in choices_of(task.schema) for key in each.get("properties", ())]


class LabelKind(TextKind):
    name: ClassVar[Kind] = "label"
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1")
    judges_rows, baseline = "accuracy", "tfidf"

    def fits(self, tally: Tally, earlier: Task | None) -> bool:
        known = earlier.label_counts if earlier else ()
        return tally.labels is not None and _repeat(tally.labels, known)

    def metrics_for(self, task: Task, *, has_positive: bool = False) -> tuple[str, ...]:
        """Where one label has most rows, accuracy would be high for always giving it."""
        is_skewed = has_positive or is_imbalanced(task.label_counts)
        if task.positive is None:
            return self.metrics[::-1] if is_skewed else self.metrics
        own = ("f1", "precision", "recall", "average_precision")
        return (*own, *self.metrics) if is_skewed else (*self.metrics, *own)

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
        labels, values = counted(len(task.label_counts), "label"), list(task.label_counts)
        if len(values) > 2 and None not in map(number_in, values):
            return (
                f"{labels}, since numbers that repeat may be the ids of classes. If they are "
                "ratings, `answers: number` scores how far off each is"
            )
        return labels

    def constant_answers(self, task: Task, references: Sequence[str]) -> list[str]:
        return [*_commonest(references), *filter(None, [task.positive])]

    def instruction(self, task: Task) -> str:
        labels = ", ".join(task.label_counts)
        return f"Answer with exactly one of these, and nothing else: {labels}"


class TagsKind(LabelKind):
    name, metrics, judges_rows = "tags", ("micro_f1", "macro_f1", "exact_match"), "exact_match"

    def fits(self, tally: Tally, earlier: Task | None) -> bool:
        return any(self._is_plain(each, tally, earlier) for each in tally.tags.values())

    def _is_plain(self, tags: TagTally, tally: Tally, earlier: Task | None) -> bool:
        """A list of one length is a record, and one with repeats a sequence. In text, the parts
        of `Paris, France` each keep their place, where tags move."""
        known = earlier.label_counts if earlier and earlier.kind == self.name else {}
        is_sound = tags.counts and could_be_labels(tags.counts) and _repeat(tags.counts, known)
        if not is_sound or tags.with_repeats > _MOST_WITH_REPEATS * tags.rows:
            return False
        if tags.delimiter == LISTS:
            is_a_record = len(tags.sizes) == 1 and 1 not in tags.sizes and not known
            return tags.rows == tally.rows - tally.blanks and not is_a_record
        if known:
            return tags.counts.keys() <= known.keys() or max(tags.sizes) > 1
        several = sum(rows for size, rows in tags.sizes.items() if size > 1)
        moving = sum(n for tag, n in tags.counts.items() if len(tags.places[tag]) > 1)
        is_fewer = tally.labels is None or len(tags.counts) < len(tally.labels)
        is_mixed = several >= _LEAST_WITH_SEVERAL * tags.rows and not tally.json_rows
        return is_mixed and is_fewer and moving >= _LEAST_REPEATED * tags.counts.total()

    def completed(self, task: Task, tally: Tally, earlier: Task | None) -> Task:
        if not tally.rows:
            fields = ("label_counts", "tag_style", "tags_a_row")
            return replace(task, **{it: getattr(earlier or task, it) for it in fields})
        plain = [each for each in tally.tags.values() if self._is_plain(each, tally, earlier)]
        tags = max(
            plain or tally.tags.values(),
            key=lambda it: (it.delimiter == LISTS and 2 * it.rows > tally.rows, it.counts.total()),
        )
        counts = tags.counts + Counter(earlier.label_counts if earlier else {})
        sizes = [*tags.sizes, *(earlier.tags_a_row if earlier else ())]
        return replace(
            task,
            label_counts=dict(sorted(counts.items())),
            tag_style=earlier.tag_style if earlier and max(tags.sizes) < 2 else tags.style,
            tags_a_row=(min(sizes), max(sizes)),
        )

    def metrics_for(self, task: Task, *, has_positive: bool = False) -> tuple[str, ...]:
        return self.metrics

    def canonical(self, task: Task, answer: str) -> str:
        return task.tag_style.write(sorted(tags_in(answer, task.tag_style.separator)))

    def description(self, task: Task) -> str:
        return f"{counted(len(task.label_counts), 'tag')}, up to {task.tags_a_row[1]} a row"

    def constant_answers(self, task: Task, references: Sequence[str]) -> list[str]:
        counts = Counter(tag for it in references for tag in tags_in(it, task.tag_style.separator))
        tags = [tag for tag, _ in counts.most_common(20)]
        lists = (task.tag_style.write(tags[:count]) for count in range(1, len(tags) + 1))
        return [*lists, *_commonest(references)]

    def instruction(self, task: Task) -> str:
        tags = task.tag_style.write(task.label_counts)
        return f"Answer with those of these that apply, written alike, and nothing else: {tags}"


class NumberKind(TextKind):
    name, metrics, baseline = "number", ("mae", "rmse", "pearson"), "tfidf"

    def fits(self, tally: Tally, earlier: Task | None) -> bool:
        """Whole numbers that repeat, and any two numbers, are more likely the ids of classes."""
        if tally.no_number is not None or not tally.numbers:
            return False
        if earlier and earlier.kind in (self.name, LabelKind.name):
            return earlier.kind == self.name
        are_measures = len(set(tally.numbers)) > 2 and not all(map(float.is_integer, tally.numbers))
        return are_measures or not LabelKind().fits(tally, None)

    def completed(self, task: Task, tally: Tally, earlier: Task | None) -> Task:
        if not tally.numbers:
            return replace(task, numbers=(earlier or task).numbers)
        points = tally.labels if tally.labels and _repeat(tally.labels) else Counter[str]()
        if earlier:
            are_scales = points and earlier.label_counts
            points = points + Counter(earlier.label_counts) if are_scales else Counter()
        scale = {text: n for text, n in points.items() if number_in(text) is not None}
        numbers = Numbers(fmean(tally.numbers), median(tally.numbers))
        return replace(task, numbers=numbers, label_counts=dict(sorted(scale.items())))

    def description(self, task: Task) -> str:
        if not (points := list(map(float, task.label_counts))):
            return f"numbers around {task.numbers.median:g}"
        return f"numbers from {min(points):g} to {max(points):g}, scored by how far off each is"

    def constant_answers(self, task: Task, references: Sequence[str]) -> list[str]:
        return [_written(task.numbers.mean), _written(task.numbers.median)]

    def about_the_constant(self, task: Task, answer: str) -> str:
        names = dict(zip(self.constant_answers(task, ()), ("mean", "median"), strict=True))
        return f"always `{answer}`" + (f", the training {names[answer]}" if answer in names else "")

    def other_trivial_answers(self, task: Task, rows: Sequence[Example]) -> dict[str, list[str]]:
        return {"mean": [_written(task.numbers.mean)] * len(rows)}

    def instruction(self, task: Task) -> str:
        points = list(map(float, task.label_counts))
        within = f" from {min(points):g} to {max(points):g}" if points else ""
        return f"Answer with one number{within}, and nothing else."


def _written(number: float) -> str:
    return f"{number:.10g}"


KINDS = {
    each.name: each
    for each in (ToolCallKind(), TagsKind(), JsonKind(), NumberKind(), LabelKind(), TextKind())
}
"""The kinds in the order in which they are tried on the training answers."""
