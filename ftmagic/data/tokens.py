"""Rendered rows as token ids and labels."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from ftmagic.data.spans import Rendered, Renderer
from ftmagic.records.data import NO_LOSS, Fault
from ftmagic.serving.chat import ChatFormat, opening_ids
from ftmagic.serving.turns import Message, Row, images_in


@dataclass
class Tokenized:
    ids: list[int]
    labels: list[int]
    full_length: int
    longest_answer: int
    is_chat: bool
    faults: dict[Fault, str]
    cut_tokens: int = 0
    rejected: "Tokenized | None" = None
    """In a pair, the same prompt with the worse answer."""
    more: "list[Tokenized]" = field(default_factory=list)
    """The row's other sequences, where one cannot hold it."""
    images: list[tuple[str, range]] = field(default_factory=list)
    """Each image with the positions of its tokens."""

    @property
    def sequences(self) -> list["Tokenized"]:
        return [self, *self.more]

    @property
    def sides(self) -> list["Tokenized"]:
        return [self, self.rejected] if self.rejected else [self]

    @property
    def trained(self) -> int:
        return len(self.labels) - self.labels.count(NO_LOSS)


class Labeller:
    def __init__(
        self,
        chat: ChatFormat,
        train_on: str,
        max_length: int | None,
        long_rows: str = "auto",
        cuts_answers: bool = True,
    ) -> None:
        """Without `cuts_answers`, a conversation is cut after its last answer that is whole."""
        self._cuts_answers = cuts_answers
        self._long_rows, self._vision = long_rows, chat.vision
        self._tokenizer = chat.tokenizer
        self._renderer = Renderer(chat, train_on)
        self._max_length = max_length
        self._stop_ids = set(chat.template.stop_ids)
        self._bos: int | None = chat.tokenizer.bos_token_id
        self._opening = opening_ids(chat.tokenizer)

    def label(self, rows: Sequence[Row]) -> list[Tokenized]:
        if rows and "chosen" in rows[0]:
            better = self._label([_with(row, row["chosen"]) for row in rows])
            worse = self._label([_with(row, row["rejected"]) for row in rows])
            return list(map(_paired, rows, better, worse))
        return self._label(rows)

    def _label(self, rows: Sequence[Row]) -> list[Tokenized]:
        rendered = [self._renderer.render(row) for row in rows]
        # A template writes its own BOS. Letting the tokenizer add one too gives two.
        encoded = self._tokenizer(
            [sequence.text for row in rendered for sequence in row.sequences],
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        tokens = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        labelled = []
        for row, each in zip(rows, rendered, strict=True):
            splits = {"split": "text" in row, "auto": "document" in row}.get(self._long_rows)
            label = self._pieces if splits else partial(self._examples, row=row)
            own = zip(each.sequences, islice(tokens, len(each.sequences)), strict=True)
            parts = [part for sequence, pair in own for part in label(sequence, *pair)]
            labelled.append(_as_one_row(parts, each.faults, self._cuts_answers))
        return labelled

    def _pieces(
        self, rendered: Rendered, ids: list[int], offsets: list[tuple[int, int]]
    ) -> list[Tokenized]:
        """A text in pieces that fit, in which each token is predicted exactly once."""
        if not ids or not self._max_length:
            return self._examples(rendered, ids, offsets)
        if ids[:1] != self._opening:
            ids, offsets = self._opening + ids, [(0, 0)] * len(self._opening) + offsets
        pieces, start = list[Tokenized](), 1
        while not pieces or start < len(ids):
            end = start + self._max_length - 1
            if end < len(ids):
                end = _best_break(rendered.text, offsets, range(end, start, -1))
            piece = (self._opening or [ids[start - 1]]) + ids[start:end]
            pieces.append(Tokenized(piece, [NO_LOSS, *piece[1:]], len(piece), 0, False, {}))
            start = end
        return pieces

    def _images(
        self, row: Row, text: str, offsets: list[tuple[int, int]]
    ) -> Iterator[tuple[str, range]]:
        """A sequence that ends at an earlier answer has only the first of them."""
        end = 0
        for image in images_in(row.get("messages", ())) if self._vision else ():
            assert self._vision
            written = self._vision.expansion(image).text
            if (start := text.find(written, end)) < 0:
                return
            end = start + len(written)
            first = bisect_right(offsets, start, key=lambda offset: offset[1])
            yield image, range(first, bisect_left(offsets, end, key=lambda offset: offset[0]))

    def _examples(
        self,
        rendered: Rendered,
        ids: list[int],
        offsets: list[tuple[int, int]],
        row: Row | None = None,
    ) -> list[Tokenized]:
        faults: dict[Fault, str] = {}
        if not rendered.is_chat and ids and ids[:1] != self._opening:
            ids = self._opening + ids
        if ids[:2] == [self._bos, self._bos]:
            faults["double_bos"] = ""
        for start, _ in rendered.spans:
            self._part_at(start, rendered.text, ids, offsets)
        labels = list(ids) if rendered.whole else [NO_LOSS] * len(ids)
        answers = []
        for start, end in rendered.spans:
            first = bisect_right(offsets, start, key=lambda offset: offset[1])
            last = bisect_left(offsets, end, key=lambda offset: offset[0])
            # Some tokenizers give a lone space no width; it still belongs to the answer.
            while first and offsets[first - 1][0] == start:
                first -= 1
            labels[first:last] = ids[first:last]
            answers.append(range(first, last))
        labels[:1] = [NO_LOSS] * len(labels[:1])  # nothing predicts the first token
        longest_answer = max(map(len, answers), default=0)
        example = Tokenized(ids, labels, len(ids), longest_answer, rendered.is_chat, faults)
        example.images = list(self._images(row or {}, rendered.text, offsets))
        for _, span in example.images:
            labels[span.start : span.stop] = [NO_LOSS] * len(span)
        if self._max_length and len(ids) > self._max_length:
            self._cut(example, self._max_length, answers)
        return [example]

    def _part_at(
        self, start: int, text: str, ids: list[int], offsets: list[tuple[int, int]]
    ) -> None:
        """Split a token that holds both the prompt's end and the answer's start.

        In use the prompt is tokenized alone, so the model would never meet such a token there.
        """
        index = bisect_right(offsets, start, key=lambda offset: offset[1])
        if index == len(ids) or offsets[index][0] >= start:
            return
        begin, end = offsets[index]
        spelling = self._tokenizer.convert_ids_to_tokens(ids[index])
        if text[begin:start].isascii():  # so that a character is one letter of the spelling
            # The model alone: the whole tokenizer might put a space before the second half.
            tokenize = self._tokenizer.backend_tokenizer.model.tokenize
            left, right = tokenize(spelling[: start - begin]), tokenize(spelling[start - begin :])
            ids[index : index + 1] = [token.id for token in left + right]
            offsets[index : index + 1] = [(begin, start)] * len(left) + [(start, end)] * len(right)

    def _cut(self, example: Tokenized, length: int, answers: list[range]) -> None:
        length = min([length, *(span.start for _, span in example.images if span.stop > length)])
        if not self._cuts_answers and any(each.start < length < each.stop for each in answers):
            length = max((each.stop for each in answers if each.stop <= length), default=length)
        example.images = [each for each in example.images if each[1].stop <= length]
        example.cut_tokens = len(example.ids) - length
        next_label = example.labels[length]
        example.ids, example.labels = example.ids[:length], example.labels[:length]
        if not example.trained:
            example.faults["cut_away"] = ""
        else:
            example.faults["cut"] = ""
            last_label = example.labels[-1]
            if NO_LOSS not in (last_label, next_label) and last_label not in self._stop_ids:
                example.faults["no_stop"] = ""


def _best_break(text: str, offsets: list[tuple[int, int]], candidates: range) -> int:
    """The first of these tokens that starts a paragraph, or else a line or a character."""
    for ending in ("\n\n", "\n", ""):
        for index in candidates:
            start = offsets[index][0]  # which the several tokens of one character share
            if offsets[index - 1][1] <= start and text.endswith(ending, 0, start):
                return index
    return candidates[0]


def _as_one_row(parts: list[Tokenized], faults: dict[Fault, str], cuts_answers: bool) -> Tokenized:
    lost = {"cut_away"} if cuts_answers else {"cut_away", "no_stop"}
    kept = [part for part in parts if not part.faults.keys() & lost]
    row, *row.more = kept or parts[:1]
    if not faults.keys() & {"no_answer", "turn_lost"}:
        faults |= {fault: detail for part in row.sequences for fault, detail in part.faults.items()}
    if 0 < len(kept) < len(parts):
        faults["cut"] = ""
    row.faults, row.full_length = faults, max(part.full_length for part in parts)
    row.longest_answer = max(part.longest_answer for part in parts)
    return row


def _with(pair: Row, answer: list[Message]) -> Row:
    """Earlier answers are part of the prompt, and the same on both sides."""
    prompt = [turn | {"weight": 0} for turn in pair["messages"]]
    return {**pair, "messages": prompt + answer}


def _paired(row: Row, chosen: Tokenized, rejected: Tokenized) -> Tokenized:
    # An answer that is empty or runs on is a fair one to reject.
    shared = {f: why for f, why in rejected.faults.items() if f not in ("empty_answer", "no_stop")}
    chosen.rejected, chosen.faults = rejected, shared | chosen.faults
    if chosen.more or rejected.more:
        chosen.faults = {"turn_lost": "the earlier of a side's answers, as the model writes it"}
    elif chosen.ids == rejected.ids and chosen.trained:
        is_cut = "cut" in chosen.faults and row["chosen"] != row["rejected"]
        chosen.faults = {"pair_equal_cut" if is_cut else "pair_equal": ""}
    chosen.full_length = max(chosen.full_length, rejected.full_length)
    return chosen
