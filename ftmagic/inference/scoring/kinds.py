"""The kinds of answers. Each has its metrics, its baseline, and what the base must be told."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from ftmagic.data.questions import Question
from ftmagic.inference.prediction.forms import Form, OneOf, Structured
from ftmagic.inference.prediction.schemas import schema_of
from ftmagic.inference.scoring.baselines import classify, nearest_answers
from ftmagic.inference.scoring.structure import parsed, structures_in
from ftmagic.records.examples import message
from ftmagic.records.findings import occurrences
from ftmagic.records.scores import Answers
from ftmagic.records.wording import code, counted, shortened

_MOST = 0.9
_LONGEST_LABEL, _MOST_LABELS, _MOST_FIELDS = 80, 500, 100
# Labels repeat: an answer that training saw only once hints at free text.
_LEAST_REPEATED = 0.75
_FEWEST_OF_A_LABEL = 3


class Text:
    name: ClassVar[str] = "text"
    metrics: ClassVar[tuple[str, ...]] = ("chrf",)
    """The first is the main one."""
    judges_rows: ClassVar[str | None] = None
    """The metric by which a row is right or wrong."""
    baseline_title: ClassVar[str] = "the nearest training row's answer"

    def __init__(self, training: Sequence[Question]) -> None:
        self.training = training
        self.references = [each.reference or "" for each in training]

    def fits(self) -> bool:
        return True

    def study(self, metrics: list[str]) -> Answers:
        """Where a row is right or wrong, two answers to one prompt cannot both be right."""
        given: dict[str, dict[str, Question]] = defaultdict(dict)
        for each in self.training if self.judges_rows else ():
            given[each.key][self.canonical(each.reference or "")] = each
        conflicts = [
            f"{shortened(next(iter(answers.values())).shown)} → {code(answers, most=3)}"
            for answers in given.values()
            if len(answers) > 1
        ]
        about = {"kind": self.name, "reason": self.description(), "metrics": metrics}
        return Answers(**about, conflicting=occurrences(conflicts))

    def description(self) -> str:
        return "free text"

    def canonical(self, answer: str) -> str:
        return answer

    def baseline(self, questions: Sequence[Question]) -> list[str]:
        return nearest_answers(self.training, questions)

    def form(self) -> Form:
        """What `predict` holds an answer to."""
        return Form()

    def blind_guess(self) -> str:
        """An answer that scores without reading the prompt, if there is one."""
        return ""

    def instruction(self) -> str:
        """What the tuned model has learnt from its rows, and the base must be told."""
        return ""

    def read_leniently(self, answer: str) -> str:
        """For the base, which was not taught the form."""
        return answer

    def for_the_base(self, question: Question) -> Question:
        if not (instruction := self.instruction()) or isinstance(question.prompt, str):
            return question
        *earlier, last = question.prompt
        if last["role"] != "user":
            return replace(question, prompt=[*question.prompt, message("user", instruction)])
        told = last | {"content": f"{last['content']}\n\n{instruction}"}
        return replace(question, prompt=[*earlier, told])


class ToolCalls(Text):
    name, metrics, judges_rows = "tool calls", ("right_arguments", "right_tool"), "right_arguments"

    def fits(self) -> bool:
        return 2 * sum(bool(each.calls) for each in self.training) > len(self.training)

    def description(self) -> str:
        return "most rows end in a call"


class Json(Text):
    name, judges_rows = "json", "exact_match"
    metrics = ("field_accuracy", "json_valid", "exact_match")

    def fits(self) -> bool:
        valid = sum(parsed(each) is not None for each in self.references)
        return valid >= _MOST * len(self.references)

    def description(self) -> str:
        valid = sum(parsed(each) is not None for each in self.references)
        return f"{valid:,} of {len(self.references):,} are JSON"

    def canonical(self, answer: str) -> str:
        found = parsed(answer)
        return answer if found is None else json.dumps(found, sort_keys=True, ensure_ascii=False)

    def form(self) -> Form:
        return Structured(schema_of(self.references), self.references)

    def instruction(self) -> str:
        records = (parsed(each) for each in self.references)
        keys = Counter(key for each in records if isinstance(each, dict) for key in each)
        if not keys:
            return "Answer with one JSON array, and nothing else."
        listed = json.dumps([key for key, _ in keys.most_common(_MOST_FIELDS)], ensure_ascii=False)
        return f"Answer with one JSON object, and nothing else. Its keys are {listed}."

    def read_leniently(self, answer: str) -> str:
        found = next(structures_in(answer), None)
        return answer if found is None else json.dumps(found, ensure_ascii=False)


class Labels(Text):
    name, metrics, judges_rows = "label", ("accuracy", "macro_f1"), "accuracy"
    baseline_title = "TF-IDF with logistic regression"

    def __init__(self, training: Sequence[Question]) -> None:
        super().__init__(training)
        self._counts = Counter(self.references)
        self.labels = sorted(self._counts)

    def fits(self) -> bool:
        repeated = sum(count for count in self._counts.values() if count > 1)
        return (
            len(self.labels) <= _MOST_LABELS
            and max(map(len, self.labels)) <= _LONGEST_LABEL
            and repeated >= _LEAST_REPEATED * len(self.references)
        )

    def study(self, metrics: list[str]) -> Answers:
        spellings = defaultdict(list)
        for label in self.labels:
            spellings[re.sub(r"(?<=\w)[\s_-]+(?=\w)|\.$", "", label.casefold())].append(label)
        twins = [code(each) for each in spellings.values() if len(each) > 1]
        rare = [
            f"`{shortened(label)}` ({count})"
            for label, count in self._counts.most_common()[::-1]
            if count < _FEWEST_OF_A_LABEL
        ]
        faults = {"near_duplicates": occurrences(twins), "rare": occurrences(rare)}
        return super().study(metrics).model_copy(update=faults)

    def description(self) -> str:
        return counted(len(self.labels), "label")

    def baseline(self, questions: Sequence[Question]) -> list[str]:
        return classify(self.training, questions)

    def form(self) -> Form:
        return OneOf(tuple(self.labels))

    def blind_guess(self) -> str:
        return max(self.labels, key=self._counts.__getitem__, default="")

    def instruction(self) -> str:
        return f"Answer with exactly one of these, and nothing else: {', '.join(self.labels)}"

    def read_leniently(self, answer: str) -> str:
        """The label that it names first, in any case and with any punctuation."""
        said = _words(answer)
        places = {label: said.find(_words(label)) for label in self.labels if _words(label).strip()}
        named = [(place, -len(label), label) for label, place in places.items() if place >= 0]
        return min(named)[2] if named and answer not in self._counts else answer


def kind_of_answers(training: Sequence[Question], asked: str = "auto") -> Text:
    if asked != "auto":
        return next(each for each in (Json, Labels, Text) if each.name == asked)(training)
    kinds = (each(training) for each in (ToolCalls, Json, Labels) if training)
    return next((kind for kind in kinds if kind.fits()), Text(training))


def _words(text: str) -> str:
    return " ".join(["", *re.findall(r"[^\W_]+", text.casefold()), ""])
