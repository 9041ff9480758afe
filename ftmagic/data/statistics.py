"""Lengths, digests and faults of the rows, gathered as they are tokenized."""

import hashlib
import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ftmagic.data.chat import added_tokens
from ftmagic.data.examples import example_of
from ftmagic.data.preview import preview
from ftmagic.data.tokens import Tokenized
from ftmagic.messages import EXAMPLES_KEPT, Occurrences, shortened
from ftmagic.methods.method import Rows
from ftmagic.records.data import Fault, Preview
from ftmagic.serving.predictor import Example, without_reasoning
from ftmagic.serving.turns import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


Indices = NDArray[np.intp]

_UNUSABLE: set[Fault] = {
    "rejected", "turn_lost", "no_answer", "cut_away", "pair_equal", "pair_equal_cut",
}  # fmt: skip
_FIRST_PREVIEWS = 2


class RowStatistics:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase | None", rows: Rows, left_out: set[Fault]
    ) -> None:
        self._tokenizer, self._rows, self._left_out = tokenizer, rows, left_out
        self.controls = added_tokens(tokenizer) if tokenizer else {}
        self.token_ids: set[int] = set()
        self.conversations = 0
        self.longest_answer = 0
        # One entry for every row.
        self.full_lengths = array("i")
        # One entry for every row that is kept.
        self.weights = array("d")
        self.digests = array("Q")
        self._prompts_and_answers = array("Q")
        self.from_eval = array("B")
        self.sampled = array("B")
        self.shown = array("B")
        self.row_numbers = array("i")
        # One entry for every sequence of those.
        self.owners = array("i")
        self.lengths = array("i")
        self.trained = array("i")
        self.extras: dict[str, array[float]] = defaultdict(lambda: array("d"))

        self._counts: Counter[Fault] = Counter()
        self._examples: dict[Fault, list[str]] = defaultdict(list)
        self._shown: list[tuple[Tokenized, str]] = []
        self._longest: tuple[Tokenized, str] | None = None

    def add(self, row: Row, example: Tokenized) -> bool:
        """Count the row, and say whether it can be trained on."""
        if row.get("left_out"):  # which the teacher's or the corrections' facts tell of
            self.full_lengths.append(example.full_length)
            self.conversations += example.is_chat
            return False
        is_silent = "columns" not in row and not all(side.trained for side in example.sides)
        if is_silent and not example.faults.keys() & _UNUSABLE:
            example.faults["no_answer"] = ""
        if not example.is_chat and self._left_out:  # running text may end anywhere
            example.faults.pop("no_stop", None)
        if not self._rows.has_good_answer(row):  # an answer to avoid may be empty or run on
            example.faults.pop("empty_answer", None)
            example.faults.pop("no_stop", None)
        if is_left_out := bool(example.faults.keys() & (_UNUSABLE | self._left_out)):
            example.faults.pop("cut", None)
        for fault, detail in example.faults.items():
            self._counts[fault] += 1
            if len(self._examples[fault]) < EXAMPLES_KEPT:
                self._examples[fault].append(
                    f"{row['at']} ({shortened(detail, 160)})" if detail else row["at"]
                )
        self.full_lengths.append(example.full_length)
        self.conversations += example.is_chat
        if is_left_out:
            return False
        self.row_numbers.append(len(self.full_lengths) - 1)
        for sequence in example.sequences:
            self.owners.append(len(self.digests))
            self.lengths.append(sum(len(side.ids) for side in sequence.sides))
            self.trained.append(sum(side.trained for side in sequence.sides))
            self.token_ids.update(*(side.ids for side in sequence.sides))
            for role, value in row.get("extras", {}).items():
                self.extras[role].append(value)
        self.weights.append(row.get("weight", 1))
        self.digests.append(row_digest(row))
        self._prompts_and_answers.extend(prompt_and_answer(row))
        self.from_eval.append("eval" in row)
        self.sampled.append("sample" in row)
        self.shown.append("shown" in row)
        self.longest_answer = max(self.longest_answer, example.longest_answer)
        origin = row["at"] + (", an answer to avoid" if not self._rows.has_good_answer(row) else "")
        if len(self._shown) < _FIRST_PREVIEWS:
            self._shown.append((example, origin))
        elif not self._longest or example.full_length > self._longest[0].full_length:
            self._longest = example, origin
        return True

    @property
    def prompts_and_answers(self) -> NDArray[np.uint64]:
        """For each usable row, the digest of its prompt and that of its answer."""
        return np.frombuffer(self._prompts_and_answers, np.uint64).reshape(-1, 2)

    def repeats(self, among: Indices) -> Indices:
        """The rows that equal an earlier one of them."""
        digests = np.frombuffer(self.digests, np.uint64)
        order = among[np.argsort(digests[among], kind="stable")]
        return np.sort(order[1:][digests[order[1:]] == digests[order[:-1]]])

    def note(self, found: dict[Fault, Indices], rows: Iterable[Row]) -> None:
        """Count faults that only show among rows, and read `rows` again for the first places."""
        wanted: dict[int, list[Fault]] = defaultdict(list)
        for fault, indices in found.items():
            self._counts[fault] = len(indices)
            for index in indices[:EXAMPLES_KEPT]:
                wanted[self.row_numbers[index]].append(fault)
        for number, row in zip(range(max(wanted, default=-1) + 1), rows, strict=False):
            for fault in wanted.get(number, ()):
                self._examples[fault].append(row["at"])

    def faults(self) -> dict[Fault, Occurrences]:
        return {
            fault: Occurrences(count=count, examples=self._examples[fault])
            for fault, count in self._counts.items()
            if count
        }

    def previews(self) -> list[Preview]:
        """The first rows, and the longest of the others."""
        shown = [*self._shown, *filter(None, [self._longest])]
        return [
            preview(part, at + name, self._tokenizer, self.controls)
            for example, at in shown
            for part, name in _named_parts(example)
        ]


def _named_parts(example: Tokenized) -> list[tuple[Tokenized, str]]:
    if example.rejected:
        return [(example, ", chosen"), (example.rejected, ", rejected")]
    count = len(example.sequences)
    return [
        (sequence, (f", sequence {number} of {count:,}" if count > 1 else ""))
        for number, sequence in enumerate(example.sequences[:_FIRST_PREVIEWS], 1)
    ]


def row_digest(row: Row) -> int:
    others = [row.get(key) for key in ("chosen", "rejected", "extras") if key in row]
    return digest_of([*map(row.get, ("text", "messages", "tools")), *others])


def prompt_and_answer(row: Row) -> tuple[int, int]:
    """The digests of the row's prompt and of its answer. A plain text is its own prompt."""
    if "text" in row or not (example := example_of(row)):
        return digest_of(Example(row.get("text", "")).key), 0
    return digest_of(example.key), digest_of(
        example.reference and without_reasoning(example.reference)
    )


def digest_of(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(value).encode(), digest_size=8).digest())
