"""How an export did when it was tried."""

import math
from dataclasses import dataclass

from ftmagic.records.scores import scale_of
from ftmagic.serving.task import Scale

_ALLOWED_LOSS, _ERROR_TO_SHARE = 0.02, 2.5
_NEAR_THE_THRESHOLD = 0.05
"""The share of rows that rounded weights may tip over a threshold."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Outcome:
    program: str | None = None
    """None where it could not be tried."""
    _why_untried: str = "Put `llama-server` on the `PATH` to have it tried."
    prompts: int = 0
    same_answers: int = 0
    same_tokens: int = 0
    """How many of the prompts reach the model with the tokens that training had."""
    logit_difference: float = math.nan
    """The largest, between the export as it loads and the trained model. A server gives none."""
    adapter_effect: float
    """The same measure between the trained model and its base, for scale."""
    metric: str | None = None
    rows: int = 0
    score: float | None = None
    trained_score: float | None = None
    """The score of `predict`, on the same rows."""
    other_decisions: int | None = None
    """Under a threshold, those of the rows that only one of the two holds back."""
    _free_score: float | None = None
    """The trained model's without the labels or the schema, where the export lacks them too."""

    @property
    def ok(self) -> bool:
        """Whether the export was tried, and answers as the trained model does."""
        due = self.trained_score if self._free_score is None else self._free_score
        # A lower score than this has no room to show a loss.
        is_an_error = not self._scale.higher_is_better
        has_room = due is not None and (is_an_error or due > 2 * self._allowed_loss)
        fewest_alike = 1 if has_room else self.prompts // 2 + 1
        is_alike = self.same_answers >= fewest_alike and self.same_tokens == self.prompts
        is_far = self.logit_difference > self.adapter_effect / 2
        has_moved = (self.other_decisions or 0) > max(_NEAR_THE_THRESHOLD * self.rows, 1)
        return is_alike and not (is_far or has_moved or self._falls_short_of(due))

    def _falls_short_of(self, due: float | None) -> bool:
        if due is None or self.score is None:
            return False
        return round(self._scale.sign * (due - self.score) - self._allowed_loss, 9) > 0

    @property
    def _allowed_loss(self) -> float:
        """The loss of score that passes. One row that tips is rounding, however few there are."""
        share = max(_ALLOWED_LOSS, 1 / max(self.rows, 1))
        if not self._scale.higher_is_better:  # an error is in the answers' own unit
            return _ERROR_TO_SHARE * share * (self.trained_score or 0)
        return share * (1 if self._scale.is_bounded else 100)

    @property
    def _scale(self) -> Scale:
        return scale_of(self.metric or "")
