"""Scores under simulation: luck, a constant and a copy never pass for learning."""

import asyncio
import json
import random
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import ftmagic
from ftmagic.data.holding_out import Rows
from ftmagic.data.splitting import validation_among
from ftmagic.inference.evaluator import Evaluator
from ftmagic.serving.predictor import Example, Recorded
from ftmagic.serving.turns import message
from ftmagic.tasks import heads
from ftmagic.tasks.metrics import METRICS, metrics_named
from tests.support.tasks import asked, predicted, shown, task_of

# For each main metric: how an answer is drawn, and the score of drawing as the table does.
DRAWS = {
    "accuracy": (lambda rng: rng.choice("abcd"), 1 / 4),
    "f1": (lambda rng: rng.choices(["no", "yes"], [4, 1])[0], 1 / 5),
    "macro_f1": (lambda rng: rng.choices("abc", [8, 1, 1])[0], 1 / 3),
    "micro_f1": (lambda rng: json.dumps(rng.sample("abcde", rng.randint(1, 3))), 2 / 5),
    "mae": (lambda rng: f"{rng.random():.4f}", 1 / 3),
    "field_f1": (lambda rng: json.dumps({k: rng.choice([None, None, 1, 2]) for k in "ab"}), 1 / 4),
}


@pytest.mark.slow
def test_the_best_of_many_candidates_on_shuffled_labels_scores_chance(monkeypatch):
    monkeypatch.setattr("ftmagic.inference.intervals._RESAMPLES", 200)
    covered, helped, better = np.mean([simulated(name) for name in DRAWS], axis=0)
    assert covered == pytest.approx(0.95, abs=0.025)
    assert max(helped, better) <= 0.05


def simulated(name):
    """How often the interval holds the truth, tuning has "helped", and a run is "better"."""
    rng, (draw, chance), metric = random.Random(0), DRAWS[name], METRICS[name]
    task = task_of(asked(draw(rng) for _ in range(2000)))
    assert next(iter(task.metrics)) == name
    pool, rows = predicted(draw(rng) for _ in range(20_000)), np.arange(240)
    chosen_by, scores, helped, better = [], [], [], []
    for seed in range(80):
        examples = asked(each.text for each in rng.choices(pool, k=len(rows)))
        labels = np.unique([each.reference for each in examples], return_inverse=True)[1]
        validates = validation_among(Rows(rows, labels, rows), rows >= 0, seed)
        choosing, closing = ([examples[n] for n in rows[it]] for it in (validates, ~validates))
        tried = (metric.count(task, rng.choices(pool, k=120), choosing) for _ in range(8))
        chosen_by.append(max(metric.scale.sign * metric.of(each) for each in tried))
        sides = {side: rng.choices(pool, k=120) for side in ("tuned", "base", "against")}
        summary = Evaluator(task, closing, {name: metric}, []).scores_of(sides).summary
        scores.append(summary.scores["tuned"][name])
        better.append(summary.outcomes.pop("against") == "better")
        helped.append(set(summary.outcomes.values()) == {"better"})
    assert np.mean(chosen_by) > metric.scale.sign * chance + 0.02  # which is the flattery
    assert np.mean([each.value for each in scores]) == pytest.approx(chance, abs=0.02)
    covered = [each.low <= chance <= each.high for each in scores]
    return np.mean([covered, helped, better], axis=1)


def tool_row(number):
    calls = ({"name": "tide", "arguments": {"port": f"p{number % 3}"}},) if number % 4 else ()
    return Example([message("user", f"tide(port='q{number}')")], json.dumps(calls), None, calls)


def correction(number):
    return Example([message("user", f"teh cat {number} sat on it")], f"the cat {number} sat on it")


@pytest.mark.parametrize("name", [*DRAWS, "right_arguments", "chrf"])
def test_a_constant_an_empty_or_a_copied_answer_never_helps(name):
    rng = random.Random(0)
    make = {"right_arguments": tool_row, "chrf": correction}.get(name)
    rows = [*map(make, range(200))] if make else asked(DRAWS[name][0](rng) for _ in range(200))
    references, useless = [each.reference for each in rows], ["-99" if name == "mae" else "?"] * 200
    assert "Tuning helped" in repr(shown(rows, tuned=references, base=useless))
    constants = (
        [each] * 200 for each in {*references[:4], "", "0.5", "{}", '["a", "b", "c", "d"]'}
    )
    for answers in (*constants, [each.shown for each in rows]):
        result = shown(rows, tuned=answers, base=useless).to_dict()
        assert (result["metric"], "Tuning helped" in result["summary"]) == (name, False)
        assert name in result["constant"]


def test_rows_of_one_group_count_as_one():
    rows = asked(["a", "b"] * 100)
    answers = [each.reference if number < 140 else "x" for number, each in enumerate(rows)]
    grouped = [replace(each, group=str(number // 20)) for number, each in enumerate(rows)]
    alone, together = (shown(it, tuned=answers, base=answers).scores for it in (rows, grouped))
    assert alone.tuned.accuracy == together.tuned.accuracy == 0.7
    assert together.tuned_low.accuracy < 0.5 < 0.6 < alone.tuned_low.accuracy


class TestAMetricOfOnesOwn:
    def scored_by(self, rows, *metrics):
        answers = list("ab" * rows)[:rows]
        return shown(answers, metrics_named(metrics), tuned=answers, base=["x"] * rows)

    def test_rows_that_it_passes_over_are_not_counted(self):
        def judge(completions):
            return [float(each != "x") for each in completions[:2]] + [float("nan")] * 22

        evaluation = self.scored_by(24, judge)
        assert evaluation.to_dict()["rows"] == 2
        assert "`judge` gave a number for only 2 of 24 rows" in repr(evaluation)
        assert "too few rows" in evaluation.to_dict()["summary"]

    def test_seven_times_yes_is_no_certainty(self):
        scores = self.scored_by(7, lambda completions: [True] * 7).scores.iloc[0]
        assert (scores.tuned, scores.tuned_low) == (1, pytest.approx(0.646, abs=0.001))
        assert np.isnan(self.scored_by(7, lambda completions: [4] * 7).scores.iloc[0].tuned_low)

    def test_it_may_be_async_where_a_loop_is_running(self):
        async def judge(completions):
            return [len(each) for each in completions]

        async def cell():
            return self.scored_by(12, judge)

        assert asyncio.run(cell()).scores.tuned.judge == 1

    def test_its_failure_leaves_the_other_metrics(self):
        evaluation = self.scored_by(12, lambda completions: 1 / 0, "accuracy")
        assert [*evaluation.scores.index] == ["accuracy"]
        assert "ZeroDivisionError" in repr(evaluation)


def beside_the_baseline(rows):
    evaluator = Evaluator.of(task_of(rows), rows, model := Recorded(predicted("x" for _ in rows)))
    return ftmagic.Evaluation(evaluator.scores(nullcontext(model), nullcontext(model), rows))


def test_a_baseline_without_memory_leaves_the_other_scores(monkeypatch):
    def fit(*_):
        raise MemoryError

    monkeypatch.setattr(heads.LogisticRegression, "fit", fit)
    evaluation = beside_the_baseline(asked("ab" * 10))
    assert (evaluation.to_dict()["baseline"], evaluation.scores.tuned.accuracy) == ({}, 0)
    assert "The baseline failed: MemoryError" in repr(evaluation)


def test_many_labels_are_fitted_one_by_one(monkeypatch):
    monkeypatch.setattr(heads, "_MOST_JOINT_WEIGHTS", 100)
    monkeypatch.delattr(heads, "LogisticRegression")
    rows = [Example(f"about w{n % 30}x number {n}", f"label {n % 30}") for n in range(300)]
    assert beside_the_baseline(rows).scores.baseline.accuracy == 1


def test_tags_fitted_at_once_are_scikit_learns():
    draw = np.random.RandomState(0)
    features = draw.randn(300, 8).astype(np.float32)
    truths, weights = features[:, :3] + draw.randn(300, 3) > 1, draw.uniform(1, 4, 300)
    slopes, bias = heads._each_against_the_rest(features, truths, weights)
    for column, truth in enumerate(truths.T):
        theirs = heads.LogisticRegression(tol=1e-8).fit(features, truth, weights)
        assert slopes[:, column] == pytest.approx(theirs.coef_[0], abs=0.01)
        assert bias[column] == pytest.approx(theirs.intercept_[0], abs=0.01)
