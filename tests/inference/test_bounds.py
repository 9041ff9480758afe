"""The promise of a threshold, calibration, familiarity and drift, on simulated scores."""

import random

import numpy as np
import pytest
from scipy.special import expit, logit

from ftmagic.inference.bounds import Trials, fewest_rows
from ftmagic.inference.calibrating import calibrate, calibration_error
from ftmagic.inference.drift import are_far_fewer, moved_shares
from ftmagic.inference.proving import Evidence
from ftmagic.serving.familiarity import Familiarity
from ftmagic.serving.gate import Gate
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.prompts import PromptBuilder
from tests.support.encoders import tickets
from tests.support.seeing import PAINTS, painted
from tests.support.tasks import asked, task_of

GRID = np.linspace(0.0005, 0.9995, 1000)
ERRORS = {
    "falling": lambda sure: 0.3 * (1 - sure) ** 2,
    "just too many everywhere": lambda sure: np.full_like(sure, 0.052),
    "worst where it is surest": lambda sure: 0.01 + 0.5 * (sure > 0.95) + 0.3 * (sure < 0.2),
}


@pytest.mark.parametrize("shape", ERRORS)
@pytest.mark.parametrize("digits", [6, 1], ids=["distinct", "tied"])
def test_a_promise_is_broken_in_at_most_one_draw_in_twenty(shape, digits):
    draw, broken, coverages = np.random.RandomState(0), 0, []
    for _ in range(600):
        sure = draw.rand(800)
        trials = Trials.of(sure.round(digits), draw.rand(800) > ERRORS[shape](sure))
        if count := trials.most_proven(0.95):
            is_answered = GRID.round(digits) >= trials.threshold_for(count)
            broken += ERRORS[shape](GRID)[is_answered].mean() > 0.05
            coverages.append(is_answered.mean())
    assert broken <= 0.05 * 600
    if shape == "falling":  # where knowing the truth would allow 71%
        assert sum(coverages) / 600 > 0.45


@pytest.mark.parametrize("metric", ["accuracy", "precision", "recall"])
def test_each_metric_holds_on_the_rows_that_the_gate_answers(metric):
    draw = np.random.RandomState(1)
    chances = expit(draw.normal(-1.5, 3, 20_000))
    truths = np.where(draw.rand(len(chances)) < chances, "yes", "no")
    said, sure = np.where(chances > 0.5, "yes", "no"), np.maximum(chances, 1 - chances)
    examples, answers = asked(truths.tolist()), list(map(Prediction, said.tolist(), sure))
    task, scores, coverages = task_of(examples[:200], positive="yes"), [], []
    counts = {"accuracy": truths != "", "precision": said == "yes", "recall": truths == "yes"}
    for _ in range(200):
        rows = draw.randint(len(examples), size=500)
        drawn = ([each[n] for n in rows] for each in (examples, answers))
        trials = (evidence := Evidence(task, metric, *drawn, Gate())).trials
        if count := trials.most_proven(0.9):
            gate = evidence.gate_at(trials.threshold_for(count))
            is_answered = (sure >= gate.least_confidence) | (said == gate.sure_label)
            scores.append((said == truths)[is_answered & counts[metric]].mean())
            coverages.append(is_answered.mean())
    assert (said == truths)[counts[metric]].mean() < 0.87
    assert sum(score < 0.9 for score in scores) <= 0.05 * 200
    assert len(scores) > 60
    assert np.mean(coverages) > 0.6


@pytest.mark.parametrize(("target", "rows"), [(0.95, 59), (0.98, 149), (0.99, 299)])
def test_the_fewest_rows_that_prove_anything(target, rows):
    enough, fewer = (Trials.of(np.arange(n), np.ones(n)) for n in (rows, rows - 1))
    assert (fewest_rows(target), enough.most_proven(target)) == (rows, rows)
    assert (enough.threshold_for(rows), fewer.most_proven(target)) == (0, 0)
    assert rows <= fewer.rows_needed(target) <= 1.06 * rows
    assert fewer.highest_target(target) == pytest.approx(target - 0.01)


def test_one_confident_mistake_does_not_end_the_search():
    assert Trials.of(np.arange(2000), np.arange(2000) != 1999).most_proven(0.98) == 2000


def test_more_rows_are_no_cure_for_a_weak_model():
    trials = Trials.of(np.arange(400), np.arange(400) % 5 > 0)
    assert (trials.rows_needed(0.9), trials.most_proven(0.9)) == (None, 0)
    assert 400 < trials.rows_needed(0.79) < 100_000
    assert Trials.of([], []).highest_target(0.9) is None


@pytest.mark.parametrize("labels", [["a", "b"], ["a", "b", "c"]])
def test_an_overconfident_model_is_calibrated_and_keeps_its_order(labels):
    draw = np.random.RandomState(0)
    truly = draw.uniform(0.5, 1, 4000)
    are_right, raw = draw.rand(4000) < truly, expit(3 * logit(truly))
    examples = asked([labels[0] if it else draw.choice(labels[1:]).item() for it in are_right])
    others = [dict.fromkeys(labels, (1 - it) / (len(labels) - 1)) for it in raw]
    answers = [
        Prediction("a", it, None, own | {"a": it}) for it, own in zip(raw, others, strict=True)
    ]
    calibration = calibrate(task_of(examples), answers[:2000], examples[:2000])
    fitted = calibration.answer(raw[2000:])
    before, after = (calibration_error(it, are_right[2000:]) for it in (raw[2000:], fitted))
    assert after < 0.03 < 0.12 < before
    assert calibration.error == pytest.approx(after, abs=0.02)
    assert (np.diff(fitted[np.argsort(raw[2000:])]) >= 0).all()
    one = calibration.applied(answers[0])
    assert one.probabilities["a"] == pytest.approx(one.confidence)
    assert sum(one.probabilities.values()) == pytest.approx(1)


def test_the_calibration_error_is_the_gap_within_each_bin():
    error = calibration_error([0.95, 0.95, 0.55, 0.55], [True, False, True, True])
    assert error == pytest.approx(0.45)


def test_a_text_unlike_the_training_rows_is_not_known_and_no_single_row_is_kept():
    secret = Example("Zacharias Quimby-Woolf")
    familiarity = Familiarity.of([*map(Example, tickets(400).prompt), secret, secret])
    again = Familiarity.model_validate_json(familiarity.model_dump_json())
    assert np.mean([again.knows(Example(it.upper())) for it in tickets(300, 1).prompt]) > 0.97
    for text in ("Will it rain in Lisbon?", "漢字と仮名", "🙂🙂", "?", "half \ud83d"):
        assert not again.knows(Example(text))
    assert not again.knows(secret)


def test_an_image_unlike_the_training_images_is_not_known():
    from PIL import Image

    def examples(rows):
        return list(map(PromptBuilder({"image": "image"}, True).build, rows))

    familiarity = Familiarity.of(examples(painted(40 * len(PAINTS))))
    assert np.mean(list(map(familiarity.knows, examples(painted(60, 1))))) > 0.85
    noise = Image.frombytes("RGB", (8, 8), random.Random(0).randbytes(192))
    assert not familiarity.knows(examples([{"image": noise}])[0])


def test_drift_is_told_only_where_it_is_large_and_no_chance():
    draw, shares = np.random.RandomState(0), [0.5, 0.3, 0.15, 0.05]

    def counts(rows, chances):
        return dict(zip("abcd", draw.multinomial(rows, chances), strict=True))

    for rows in (1, 20, 1000, 10**6):
        assert not any(moved_shares(counts(rows, shares), counts(300, shares)) for _ in range(20))
        assert not any(are_far_fewer(draw.binomial(rows, 0.8), rows, 240, 300) for _ in range(20))
    assert [*moved_shares(counts(2000, [0.3, 0.3, 0.15, 0.25]), counts(600, shares))] in (
        ["a", "d"],
        ["d", "a"],
    )
    assert are_far_fewer(100, 200, 240, 300)
