"""A collated row as its loss reads it: which token each label trains, and what is padding."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

from ftmagic.doctor.batches import Row
from ftmagic.records.examples import NO_LOSS
from ftmagic.records.trainer import ObservedLoss, Targets

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


# Where no mask tells, a token pads if it stands this often at an end of this share of the rows.
_SHORTEST_RUN, _PADDED_SHARE = 3, 0.1
_OFFSETS = sorted(range(-8, 9), key=abs)


class TargetReader:
    def __init__(
        self, rows: Sequence[Row], model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
    ) -> None:
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        listed = configured if isinstance(configured, list) else [configured]
        pad, self._bos, eos = (
            getattr(tokenizer, name, None)
            for name in ("pad_token_id", "bos_token_id", "eos_token_id")
        )
        self.stops = [each for each in dict.fromkeys([eos, *listed]) if each is not None]
        usual = {0, pad, getattr(model.config, "pad_token_id", None), *self.stops}
        runs = Counter(token for row in rows for token in _repeated_ends(row) & usual)
        self._pads = {token for token, count in runs.items() if count > _PADDED_SHARE * len(rows)}
        if pad is not None and pad not in (self._bos, *self.stops):
            self._pads.add(pad)

    def read(self, row: Row, loss: ObservedLoss) -> tuple[Row, list[bool]]:
        """The row with each label beside the token that it should be, and which tokens pad it."""
        shift, given = 1 if loss.shift is None else loss.shift, row.labels or []
        labels = [NO_LOSS] + [
            given[at] if 0 <= at < len(given) and given[at] != loss.ignored_label else NO_LOSS
            for at in range(shift, shift + len(row.ids))
        ]
        # The last position may be trained to predict a token that is not among the inputs.
        beyond = labels[-1] != NO_LOSS
        ids, mask = row.ids + labels[-1:] * beyond, row.mask + row.mask[-1:] * beyond
        labels = labels[: len(ids)]
        padding = self._padding(ids, mask)
        for at in [at for at in range(1, len(ids)) if padding[at] and not padding[at - 1]]:
            if shift == 0 and labels[at] not in (NO_LOSS, ids[at]):  # shifted, and then padded
                ids[at], padding[at] = labels[at], False
            elif ids[at] in self.stops and not set(self.stops) & set(ids[max(at - 2, 0) : at]):
                # The stop token is also the pad token. Masked, it is real if it alone has a label.
                has_labels = [each != NO_LOSS for each in labels[at : at + 2]]
                padding[at] = not (mask[at] or has_labels in ([True], [True, False]))
        if loss.skips_padding:
            labels = [NO_LOSS if pads else each for each, pads in zip(labels, padding, strict=True)]
        return replace(row, ids=ids, labels=labels, mask=mask), padding

    def unpadded(self, row: Row, loss: ObservedLoss) -> Row:
        row, padding = self.read(row, loss)
        real = [at for at, pads in enumerate(padding) if not pads]
        ids, labels = ([each[at] for at in real] for each in (row.ids, row.labels or []))
        return replace(row, ids=ids, labels=labels, mask=[True] * len(real))

    def summarize(self, rows: Sequence[Row], loss: ObservedLoss) -> Targets:
        real = trained = trained_padding = 0
        offsets: list[int | None] = []
        for row, padding in (self.read(each, loss) for each in rows):
            labelled = {at: label for at, label in enumerate(row.labels or []) if label != NO_LOSS}
            own = {at: label for at, label in labelled.items() if not padding[at]}
            real, trained = real + padding.count(False), trained + len(labelled)
            trained_padding += len(labelled) - len(own)
            offsets.append(_offset(own, row.ids))
        wrong = Counter(each for each in offsets if each != 0)
        offset, count = wrong.most_common(1)[0] if wrong else (None, 0)
        return Targets(
            rows=len(rows),
            real_tokens=real,
            trained=trained,
            trained_padding=trained_padding,
            misaligned_rows=wrong.total(),
            offset=offset if 2 * count > wrong.total() else None,
        )

    def _padding(self, ids: list[int], mask: list[bool]) -> list[bool]:
        """What is masked, and pad tokens at either end that are not."""
        seen = [at for at, is_seen in enumerate(mask) if is_seen]
        leading, trailing = (_run(ids, order, self._pads) for order in (seen, seen[::-1]))
        if leading and ids[leading[-1]] == self._bos:
            leading.pop()
        real = set(seen).difference(leading, trailing)
        return [at not in real for at in range(len(ids))]


def _run(ids: list[int], order: list[int], tokens: Collection[int]) -> list[int]:
    return list(takewhile(lambda at: ids[at] in tokens, order))


def _repeated_ends(row: Row) -> set[int]:
    seen = [token for token, is_seen in zip(row.ids, row.mask, strict=True) if is_seen]
    ends = seen[:_SHORTEST_RUN], seen[-_SHORTEST_RUN:]
    return {end[0] for end in ends if end and end.count(end[0]) == _SHORTEST_RUN}


def _offset(labels: dict[int, int], ids: list[int]) -> int | None:
    """How many places after its own token each label's token stands. None if there is no rule."""
    for offset in _OFFSETS:
        matches = [ids[at + offset] == t for at, t in labels.items() if 0 <= at + offset < len(ids)]
        if 2 * sum(matches) >= len(matches) and (matches or not offset):
            return offset
    return None
