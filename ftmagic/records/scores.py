"""How a run is scored, and what came of it."""

from typing import Literal

from ftmagic.messages import Occurrences, Record
from ftmagic.serving.calibration import Calibration
from ftmagic.serving.task import Scale

Outcome = Literal["better", "worse", "alike", "unclear"]

MODEL_SIDES = ("tuned", "against", "teacher", "base", "baseline")
"""The sides of a score that are models. The others are trivial answers, such as the constant."""
FEWEST_ROWS = 10
"""Fewer tell nothing, so they give no verdict and choose no weights unasked."""
ANSWERED_AT_ONCE = 32
METRIC_SCALES = {
    **dict.fromkeys(("accuracy", "agreement", "macro_f1", "micro_f1"), Scale()),
    **dict.fromkeys(("f1", "precision", "recall", "average_precision"), Scale()),
    **dict.fromkeys(("mae", "rmse"), Scale(is_share=False, higher_is_better=False)),
    "pearson": Scale(is_share=False, is_correlation=True),
    **dict.fromkeys(("field_f1", "field_accuracy", "json_valid", "exact_match"), Scale()),
    "chrf": Scale(is_share=False),
    **dict.fromkeys(("right_tool", "right_arguments"), Scale()),
}
"""ftmagic's own metrics. `tasks/metrics.py` computes them."""

# Writing a token takes a pass, in which many could be read.
_TOKEN_BUDGET, _COST_OF_WRITING = 300_000, 16
_FEWEST_AFFORDED, _MOST_AFFORDED = 200, 2000


def metric_name(name: str, is_model_labelled: bool) -> str:
    """Against a teacher's answers, accuracy is only agreement."""
    if name in ("accuracy", "agreement"):
        return "agreement" if is_model_labelled else "accuracy"
    return name


def scale_of(metric: str) -> Scale:
    """The scale of a loss, of one of ftmagic's metrics, or else of a function of the user's."""
    return METRIC_SCALES.get(metric) or Scale(is_share=False, higher_is_better=metric != "loss")


def affordable_rows(prompt_tokens: float, answer_tokens: float) -> int:
    """How many rows of these mean lengths a run predicts unasked."""
    cost = max(prompt_tokens + _COST_OF_WRITING * answer_tokens, 1)
    return min(max(int(_TOKEN_BUDGET / cost), _FEWEST_AFFORDED), _MOST_AFFORDED)


class Answers(Record):
    """What the training rows' answers are like."""

    kind: str
    reason: str
    metrics: list[str]
    """The main one first."""
    conflicting: Occurrences = Occurrences()
    near_duplicates: Occurrences = Occurrences()
    rare: Occurrences = Occurrences()
    fields: dict[str, str] = {}
    """What each key of the records is, in words."""
    strays: Occurrences = Occurrences()
    commonest_share: float = 0
    """Where the labels are imbalanced, the share of the rows that the commonest has."""
    rare_weight: float = 1
    """How often an epoch then takes a row of another label."""
    unfit: list[str] = []
    """Why metrics that were asked for cannot score these answers."""


class Scoring(Record):
    """What is measured as a run goes, and what chooses its weights."""

    metric: str = "loss"
    """The main metric's name among an evaluation's metrics."""
    is_share: bool = False
    rows: int = 0
    """The evaluation rows that the model answers as training goes."""
    test_rows: int = 0
    """The rows of the closing score."""
    every: int = 0
    """The rows are answered at each evaluation of this many.

    With 0, only once training has ended.
    """
    steps_worth: float = 0
    """The optimizer steps that would take as long as all evaluating and answering."""
    keeps_best: bool = False
    reason: str = ""


class Score(Record):
    """A score with its 95% interval."""

    value: float
    low: float
    high: float


class Summary(Record):
    answers: str
    rows: int
    scores: dict[str, dict[str, Score]]
    """By side, such as `tuned`, `base`, `baseline` and `constant`, and then by metric, of which the
    main one is first."""
    shares: list[str]
    """The metrics that read as percentages."""
    outcomes: dict[str, Outcome]
    """How the tuned model stands to each other side."""
    has_a_base: bool = True
    """A classifier has none, since an encoder gives no answer before its head is fitted."""
    baseline: str = ""
    guess: str = ""
    """The best constant answer."""
    against: str = ""
    difference: Score | None = None
    """The other run or column, if there is one, and the main metric less that one's."""
    positive: str | None = None
    separator: str = ", "
    """What parts the tags of an answer that is no list."""
    model_labelled: int = 0
    """The rows whose reference is a teacher's answer."""
    rows_per_second: float | None = None
    """The model's speed, where the scores have the side `teacher`."""
    remarks: list[tuple[str, str]] = []

    @property
    def metric(self) -> str:
        return next(iter(self.scores["tuned"]))


class ScoredRow(Record):
    id: str = ""
    """Where the row stands in its source."""
    input: str
    reference: str | None
    answers: dict[str, str]
    score: float
    right: bool | None
    gain: float = 0
    """How much better the row scores than under `against`."""


class Scores(Record):
    summary: Summary
    rows: list[ScoredRow] = []
    calibration: Calibration | None = None

    @property
    def is_as_served(self) -> bool:
        """Whether its answers are `predict`'s. Rows without an id were answered freely."""
        return all(row.id for row in self.rows)
