"""`Evaluation`: what `run.evaluate()` and `run.scores` give."""

import math
from typing import TYPE_CHECKING, Any

from ftmagic.api.views.evaluation import evaluation_note
from ftmagic.api.views.rendering import Displayed, View
from ftmagic.records.scores import Scores

if TYPE_CHECKING:
    import pandas as pd


class Evaluation(Displayed):
    """Scores with their 95% intervals. Displayed, it says whether the tuning helped."""

    def __init__(self, scores: Scores) -> None:
        self._rows, self._summary = scores.rows, scores.summary
        self._note = evaluation_note(scores)

    @property
    def rows(self) -> "pd.DataFrame":
        """Each `input` and `reference`, the three answers, and `right`, or for text `score`."""
        import pandas as pd

        return pd.DataFrame(
            {"input": row.input, "reference": row.reference, **row.answers}
            | ({"score": row.score} if row.right is None else {"right": row.right})
            for row in self._rows
        )

    @property
    def scores(self) -> "pd.DataFrame":
        """A row for each metric. `tuned_low` and `tuned_high` bound `tuned`, and so on."""
        import pandas as pd

        columns = {
            side + ending: {name: getattr(score, part) for name, score in scores.items()}
            for part, ending in (("value", ""), ("low", "_low"), ("high", "_high"))
            for side, scores in self._summary.scores.items()
        }
        return pd.DataFrame(columns).rename_axis("metric")

    def to_dict(self) -> dict[str, Any]:
        """`answers`, `rows`, `metric`, `summary`, and under `tuned`, `base` and `baseline` each
        metric's `value`, `low` and `high`."""
        summary = self._summary
        sides = {
            side: {
                name: {key: None if math.isnan(n) else n for key, n in score}
                for name, score in summary.scores.get(side, {}).items()
            }
            for side in ("tuned", "base", "baseline")
        }
        about = {"answers": summary.answers, "rows": summary.rows, "metric": summary.metric}
        return about | {"summary": self._note.verdict.sentence} | sides

    def _view(self) -> View:
        return self._note
