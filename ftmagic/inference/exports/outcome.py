"""How an export did when it was tried."""

import math
from dataclasses import dataclass

_ALLOWED_LOSS = 0.02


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

    @property
    def ok(self) -> bool:
        """Whether the export was tried, and answers as the trained model does."""
        is_far = self.logit_difference > self.adapter_effect / 2
        is_worse, fewest_alike = False, self.prompts // 2 + 1
        if self.metric and self.score is not None and self.trained_score is not None:
            # One row that tips is rounding, however few there are.
            allowed = max(_ALLOWED_LOSS, 1 / self.rows) * (1 if self._is_share else 100)
            is_worse = round(self.trained_score - self.score - allowed, 9) > 0
            if self.trained_score > 2 * allowed:  # a lower score has no room to show a loss
                fewest_alike = 1
        is_alike = self.same_answers >= fewest_alike and self.same_tokens == self.prompts
        return is_alike and not (is_far or is_worse)

    @property
    def _is_share(self) -> bool:
        return self.metric != "chrf"
