"""The one evaluator: a task, a predictor and examples give scores with their 95% intervals.

It serves training, the closing score, `evaluate`, `compare` and the trial of an export.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

from ftmagic.inference.calibrating import calibrate
from ftmagic.inference.intervals import by_group, difference, outcome_of, score_of
from ftmagic.messages import Finding, FtmagicError, counted, shortened
from ftmagic.records.scores import MODEL_SIDES, ScoredRow, Scores, Summary, metric_name
from ftmagic.serving.predictor import Example, Prediction, Predictor, without_reasoning
from ftmagic.serving.task import Task
from ftmagic.tasks.baselines import BASELINES, Baseline
from ftmagic.tasks.kinds import KINDS
from ftmagic.tasks.metrics import METRICS, Counts, Metric

Remarks = list[tuple[str, str]]
Answers = Sequence[Prediction]

_FEWEST_TO_CHOOSE, _MOST_TO_CHOOSE = 40, 4000


@dataclass(frozen=True)
class Evaluator:
    task: Task
    examples: list[Example]
    metrics: Mapping[str, Metric]
    """The first is the main one."""
    remarks: Remarks
    fallback: Mapping[str, Metric] = field(default_factory=dict)
    """The metrics that are taken where all of `metrics` fail."""
    failures: list[Finding] = field(default_factory=list)
    """What went wrong with a metric, the base or the baseline, without costing the rest."""

    @classmethod
    def of(
        cls,
        task: Task,
        examples: Sequence[Example],
        predictor: Predictor,
        metrics: Mapping[str, Metric] | None = None,
    ) -> "Evaluator":
        """An evaluator with the examples that have an answer to compare with, and that `predictor`
        accepts."""
        metrics = metrics or {name: METRICS[name] for name in task.metrics}
        needs_references = any(each.needs_references for each in metrics.values())
        given = [as_scored(task, each) for each in examples]
        answered = [each for each in given if each.reference is not None or not needs_references]
        if not answered:
            raise FtmagicError(
                "These rows have no answers to hold the model's against.",
                "Give a table with the run's columns, or a function of your own in `metrics`.",
            )
        if not (taken := list(filter(predictor.accepts, answered))):
            message = "All of these rows are too long for the model, or its template refuses them."
            raise FtmagicError(message, "`generate` names the cause for a single one.")
        left_out = {
            "without an answer to compare with": len(given) - len(answered),
            "that the model or its template cannot take": len(answered) - len(taken),
        }
        remarks = [("Left out", f"{counted(n, 'row')} {why}") for why, n in left_out.items() if n]
        return cls(task, taken, metrics, remarks)

    @property
    def main(self) -> Metric:
        return next(iter(self.metrics.values()))

    def main_score(self, predictor: Predictor) -> float:
        return self.score(answers_of(predictor, self.examples))

    def score(self, answers: Answers) -> float:
        return self.main.of(self._count(self.main, answers))

    def merit(self, metric: Metric, answers: Answers, rows: Sequence[Example]) -> float:
        """A score of other rows that is higher where it is better."""
        return _merit(metric, metric.count(self.task, answers, rows))

    def scores(
        self,
        tuned: AbstractContextManager[Predictor],
        base: AbstractContextManager[Predictor] | None,
        training: Sequence[Example],
        against: Answers | None = None,
        hub_endpoint: str | None = None,
    ) -> Scores:
        """The models are opened in turn, since two may not fit. `training` fits the baseline."""
        task, kind, title = self.task, KINDS[self.task.kind], ""
        with tuned as predictor:
            began, answers = time.monotonic(), {"tuned": answers_of(predictor, self.examples)}
            speed = len(self.examples) / max(time.monotonic() - began, 1e-6)
            names = [name for name in task.baselines if name != predictor.baseline_name]
        if failed := [each.reason for each in answers["tuned"] if each.text is None]:
            self._remark(
                "Unanswered", f"{counted(len(failed), 'row')}, counted as wrong. {failed[0]}"
            )
        if against is not None:
            answers["against"] = list(against)
        if all(each.teachers_answer is not None for each in self.examples):
            answers["teacher"] = [Prediction(it.teachers_answer or None) for it in self.examples]
        if base:
            with self._optional("The base"), base as predictor:
                told = ((kind.for_the_base(task, each), each) for each in self.examples)
                asked = [each if predictor.accepts(each) else plain for each, plain in told]
                answers["base"] = answers_of(predictor, asked)
        if "base" in answers and kind.instruction(task):
            held = ", and constrained like the tuned model" if task.is_constrained else ""
            self._remark("Base", f"the untuned model, told the answer's format{held}")
        if training and names:
            with self._optional("The baseline"):
                baseline = self._best_baseline(names, training, hub_endpoint)
                answers["baseline"], title = answers_of(baseline, self.examples), baseline.title
                self._remark("Baseline", baseline.description)
        seen = {each.key for each in training}
        if repeats := sum(each.key in seen for each in self.examples):
            flatters = "which flatters the tuned model and the baseline"
            self._remark("Seen before", f"training had {repeats:,} of the prompts, {flatters}")
        scores = self.scores_of(answers, title)
        about = {
            "has_a_base": bool(base),
            "rows_per_second": speed if "teacher" in answers else None,
        }
        summary = scores.summary.model_copy(update=about)
        calibration = calibrate(task, answers["tuned"], self.examples)
        return scores.model_copy(update={"summary": summary, "calibration": calibration})

    def scores_of(self, given: Mapping[str, Answers], baseline: str = "") -> Scores:
        """The answers are under `tuned`, and perhaps `against`, `base` and `baseline`."""
        task, examples, kind = self.task, self.examples, KINDS[self.task.kind]
        constant = self._best_constant(given["tuned"])
        answers = {**given, "constant": [Prediction(constant)] * len(examples)}
        for side, texts in kind.other_trivial_answers(task, examples).items():
            if set(texts) != {constant}:
                answers[side] = list(map(Prediction, texts))
        taught = sum(each.is_model_labelled for each in examples)
        own, fallback = (
            {metric_name(name, bool(taught)): each for name, each in metrics.items()}
            for metrics in (self.metrics, self.fallback)
        )
        counts = self._counts(answers, own) or self._counts(answers, fallback)
        if not counts:
            cause = self.failures[-1]
            raise FtmagicError(cause.message, cause.fix, id=cause.id)
        groups = [each.group for each in examples]
        grouped = {
            name: {side: by_group(each, groups) for side, each in sides.items()}
            for name, sides in counts.items()
        }
        main, metrics = next(iter(counts)), {**METRICS, **own}
        summary, tuned = summary_of(kind.name, metrics, grouped), answers["tuned"]
        outcomes = dict(summary.outcomes)
        if main == "macro_f1":  # by which guessing at random beats any one answer
            shuffled = self._count(metrics[main], random.Random(0).sample(tuned, len(tuned)))
            ours, theirs = grouped[main]["tuned"], by_group(shuffled, groups)
            outcomes["chance"] = outcome_of(metrics[main], ours, theirs)
        if any(groups) and (units := grouped[main]["tuned"].shape[0]) < len(examples):
            self._remark("Groups", f"the intervals count {counted(units, 'group')}, and not rows")
        if taught:
            whose = f"{taught:,} of the {counted(len(examples), 'reference')} are a teacher's"
            self._remark("Agreement", f"{whose}, so its mistakes count as right")
        self._remark("Constant", kind.about_the_constant(task, constant))
        rows = (
            len(examples) if metrics[main].needs_references else counts[main]["tuned"][:, 1].sum()
        )
        about = {
            "rows": int(rows),
            "outcomes": outcomes,
            "guess": constant,
            "model_labelled": taught,
        }
        about |= {"baseline": baseline, "remarks": self.remarks, "positive": task.positive}
        summary = summary.model_copy(update=about | {"separator": task.tag_style.separator})
        return Scores(summary=summary, rows=self._rows(answers, metrics[main], counts[main]))

    def _count(self, metric: Metric, answers: Answers) -> Counts:
        return metric.count(self.task, answers, self.examples)

    def _remark(self, label: str, text: str) -> None:
        self.remarks.append((label, text))

    @contextmanager
    def _optional(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (FtmagicError, MemoryError, RuntimeError, ValueError) as error:
            cause = f"{subject} failed: {type(error).__name__}: {shortened(str(error), 200)}"
            own = Finding(id="scoring-failed", level="warning", message=cause)
            self.failures.append(error.findings[0] if isinstance(error, FtmagicError) else own)
            self._remark("Missing", self.failures[-1].message.rstrip("."))

    def _counts(
        self, answers: Mapping[str, Answers], metrics: Mapping[str, Metric]
    ) -> dict[str, dict[str, Counts]]:
        """By metric and side. A metric that fails is left out."""
        counts: dict[str, dict[str, Counts]] = {}
        for name, metric in metrics.items():
            with self._optional(f"The metric `{name}`"):
                counts[name] = {side: self._count(metric, each) for side, each in answers.items()}
                if not metric.needs_references:
                    self._remark_on_gaps(name, int(counts[name]["tuned"][:, 1].sum()))
        return counts

    def _remark_on_gaps(self, name: str, scored: int) -> None:
        if scored < len(self.examples):
            rows = f"{scored:,} of {counted(len(self.examples), 'row')}"
            self._remark("Passed over", f"`{name}` gave a number for only {rows}")

    def judge(self) -> Metric:
        """The main metric, unless that is the user's, which may be dear to call."""
        own = (each for each in self.metrics.values() if each.needs_references)
        return next(own, METRICS[KINDS[self.task.kind].metrics_for(self.task)[0]])

    def _best_constant(self, tuned: Answers) -> str:
        """Chosen on these very rows, so that no model which gives one answer can beat it."""
        commonest = Counter(each.text or "" for each in tuned).most_common(1)[0][0]
        if not self.main.needs_references:
            return commonest
        metric, references = self.judge(), [each.reference or "" for each in self.examples]
        own = KINDS[self.task.kind].constant_answers(self.task, references)
        return max(
            dict.fromkeys([*own, commonest]),
            key=lambda it: _merit(metric, self._count(metric, [Prediction(it)] * len(tuned))),
        )

    def _best_baseline(
        self, names: list[str], training: Sequence[Example], hub_endpoint: str | None
    ) -> Baseline:
        """Chosen on a quarter of the training rows. An embedder cannot see images."""
        has_images = any(each.images for each in training)
        merits = {name: -math.inf for name in names if name != "embeddings" or not has_images}
        if len(merits) > 1 and len(training) >= _FEWEST_TO_CHOOSE:
            rows = random.Random(0).sample(training, min(len(training), _MOST_TO_CHOOSE))
            tried, fitted, metric = rows[::4], [*rows[1::4], *rows[2::4], *rows[3::4]], self.judge()
            for name in merits:
                try:
                    answers = BASELINES[name](self.task, fitted, hub_endpoint).predict(tried)
                    merits[name] = self.merit(metric, answers, tried)
                except FtmagicError:
                    self._remark("Not tried", "frozen embeddings, whose model could not be fetched")
        return BASELINES[max(merits, key=merits.__getitem__)](self.task, training, hub_endpoint)

    def _rows(
        self, answers: Mapping[str, Answers], main: Metric, counts: Mapping[str, Counts]
    ) -> list[ScoredRow]:
        examples, kind = self.examples, KINDS[self.task.kind]
        sides = [side for side in ("tuned", "against") if side in answers]
        are_right: Sequence[bool | None] = [None] * len(examples)
        if kind.judges_rows and all(each.reference is not None for each in examples):
            are_right = [
                bool(n) for n, _ in self._count(METRICS[kind.judges_rows], answers["tuned"])
            ]
        if not main.scores_a_row:
            main = METRICS[kind.judges_rows or kind.metrics[0]]
            counts = {side: self._count(main, answers[side]) for side in sides}
        by_row = {side: list(map(main.score, counts[side])) for side in sides}
        if main is METRICS["field_f1"] or main is METRICS["micro_f1"]:  # nothing due, nothing given
            by_row = {side: [1 if math.isnan(n) else n for n in by_row[side]] for side in sides}
        return [
            ScoredRow(
                id=example.id,
                input=example.shown,
                reference=example.reference,
                answers={it: answers[it][index].text or "" for it in MODEL_SIDES if it in answers},
                score=by_row["tuned"][index],
                right=are_right[index],
                gain=main.scale.sign * (by_row["tuned"][index] - by_row[sides[-1]][index]),
            )
            for index, example in enumerate(examples)
        ]


def _merit(metric: Metric, counts: Counts) -> float:
    return -math.inf if math.isnan(score := metric.of(counts)) else metric.scale.sign * score


def answers_of(predictor: Predictor, examples: Sequence[Example]) -> list[Prediction]:
    """The predictions, each with the text by which it is scored."""
    predictions = predictor.predict(examples)
    if predictions and all(each.text is None for each in predictions):
        predictor.refuse(predictions[0])
    return [
        replace(each, text=each.text and predictor.final_answer(each.text)) for each in predictions
    ]


def as_scored(task: Task, example: Example) -> Example:
    """The example with its reference as the model would write it, and without any reasoning."""
    reference = example.reference and without_reasoning(example.reference)
    return replace(example, reference=task.as_trained(reference))


def summary_of(
    kind: str, metrics: Mapping[str, Metric], counts: Mapping[str, Mapping[str, Counts]]
) -> Summary:
    """`counts` are by metric, of which the first is the main one, and then by side."""
    name, sides = next(iter(counts.items()))
    main, ours = metrics[name], sides["tuned"]
    return Summary(
        answers=kind,
        rows=ours.shape[0],
        scores={
            side: {name: score_of(metrics[name], each[side]) for name, each in counts.items()}
            for side in sides
        },
        shares=[name for name in counts if metrics[name].scale.is_share],
        outcomes={it: outcome_of(main, ours, sides[it]) for it in sides if it != "tuned"},
        difference=difference(main, ours, sides["against"]) if "against" in sides else None,
    )
