"""Intervals against their promise, the verdicts, and the scores of real runs."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

import ftmagic
from ftmagic.inference.intervals import difference
from ftmagic.serving.predictor import without_reasoning
from ftmagic.serving.task import Scale
from ftmagic.tasks.kinds import KINDS
from ftmagic.tasks.metrics import METRICS, by_row
from ftmagic.ui.cli import main
from tests.support.reports import both_forms, finding
from tests.support.tasks import asked, scored, shown, task_of
from tests.support.tiny import MAY_LEAK, OF_METHOD, colour_rows, things


def test_a_few_rows_that_are_all_right_are_no_certainty():
    score = scored("macro_f1", [*"aabbcc"], [*"aabbcc"])
    assert (score.value, score.high, score.low) == (1, 1, pytest.approx(0.61, abs=0.01))


@pytest.mark.parametrize("rows", [12, 60])
def test_the_interval_of_a_difference_holds_the_truth_19_times_in_20(rows):
    draw, held = np.random.RandomState(0), []
    for _ in range(400):
        ease = draw.rand(rows)  # a hard row is hard for both
        sides = [np.stack([ease < share, np.ones(rows)], axis=1) for share in (0.8, 0.6)]
        gap = difference(METRICS["accuracy"], *sides)
        held.append(gap.low <= 0.2 <= gap.high)
    assert 0.92 < np.mean(held) < 1


def test_the_base_is_told_the_form():
    labels = task_of(examples := asked(["card", "card_arrival", "top_up"] * 2))
    assert "card, card_arrival, top_up" in KINDS["label"].for_the_base(labels, examples[0]).shown
    assert '["a", "b"]' in KINDS["json"].instruction(task_of(asked(['{"a": 1, "b": 2}'])))
    assert without_reasoning("<think>top_up?</think>\n\ncard") == "card"


@pytest.mark.parametrize(
    ("rows", "shares", "words"),
    [
        (200, (0.95, 0.3, 0.6), ["Tuning helped", "regression is worse"]),
        (200, (0.95, 0.3, 0.95), ["Tuning helped", "does about as well"]),
        (200, (0.7, 0.3, 0.95), ["Tuning helped", "regression is better"]),
        (200, (0.25, 0.25, 0.25), ["Tuning did not help"]),
        (200, (0.27, 0, 0.25), ["Tuning did not help", "always answering `a`"]),
        (20, (0.7, 0.6, 0.9), ["too few rows to tell"]),
        (24, (0.33, 0.25, 1), ["too few rows to tell", "regression is better, at 100.0%"]),
        (8, (1, 0, 0), ["too few rows to tell"]),
    ],
)
def test_the_verdict(rows, shares, words):
    rng, references = random.Random(0), list("abcd") * (rows // 4)

    def answers(share):
        right = set(rng.sample(range(rows), round(share * rows)))
        return [each if number in right else "x" for number, each in enumerate(references)]

    sides = dict(zip(("tuned", "base", "baseline"), map(answers, shares), strict=True))
    assert all(each in shown(references, **sides).to_dict()["summary"] for each in words)


def test_where_lower_is_better_the_lower_score_wins():
    references = list("abcd") * 50
    errors = {"errors": replace(by_row(lambda _, a, q: a != q.reference), scale=Scale(True, False))}
    errors["errors"] = replace(errors["errors"], needs_references=False)
    good, poor = references, ["a"] * 200
    assert "Tuning helped" in repr(shown(references, errors, tuned=good, base=poor))
    assert "did not help" in repr(shown(references, errors, tuned=poor, base=good))


def test_a_text_that_is_its_reference_is_not_among_the_worst():
    texts = [f"This is sentence number {number}." for number in range(12)]
    assert "worst" not in repr(shown(texts, tuned=texts, base=texts))
    worst = repr(shown(texts, tuned=["Wrong.", *texts[1:]], base=texts)).partition("worst")[2]
    assert ("question 0" in worst, "question 1" in worst) == (True, False)


@pytest.mark.parametrize("labels", [3, 40])
def test_the_rows_own_text_stays_text(labels):
    references = [f"<b>{number % labels}" for number in range(80)]
    answers = ["<script>x</script>", *references[1:]]
    evaluation = shown(references, tuned=answers, base=answers)
    html = evaluation._repr_html_()
    assert "<script>" not in html
    assert "<b>1" not in html
    for form in both_forms({"text/plain": repr(evaluation), "text/html": html}):
        assert ("confusion matrix" if labels == 3 else "weakest of 40 labels") in form


@pytest.mark.usefixtures("in_process")
class TestARun:
    def test_it_is_scored_on_its_evaluation_set_or_any_table(self, recipe, shell, capsys):
        keys = {"eval_data": 60, "learning_rate": 4e-3, "max_steps": 90}
        run = ftmagic.train(recipe(data=things(180, 0), **keys))
        result = (evaluation := run.evaluate()).to_dict()
        assert (result["answers"], result["rows"], result["metric"]) == ("label", 30, "accuracy")
        assert result["tuned"]["accuracy"]["value"] == evaluation.rows.right.mean() > 0.9
        assert evaluation.scores.loc["accuracy", "baseline"] == 1
        assert result["base"]["macro_f1"]["high"] < 0.5
        assert "Tuning helped" in repr(evaluation)
        assert "from 120 training rows" in repr(evaluation)
        # The worker's answers, most of which it never generated, are those of the saved adapter.
        assert run.evaluate(metrics=["accuracy", "macro_f1"]).rows.equals(run.scores.rows)
        assert run.history.eval_accuracy.count() == 6
        assert "the step was chosen on 30 separate validation rows" in repr(evaluation)
        for form in both_forms({"text/plain": repr(run), "text/html": run._repr_html_()}):
            assert "tuning helped" in form
            assert "the best by the evaluation accuracy" in form

        def length(completions):
            return [len(each) for each in completions]

        other = [*things(7, 1), *things(180, 0)[:5], {"prompt": "sky " * 300, "completion": "blue"}]
        own = run.evaluate(other, metrics=[length, "accuracy"])
        assert own.to_dict()["tuned"]["length"]["value"] == own.rows.tuned.str.len().mean()
        assert "1 row that the model or its template cannot take" in repr(own)
        assert "Seen before" in repr(own)

        shell.user_ns |= {"run": run, "table": things(10, 2)}
        assert len(shell.run_line_magic("finetune", "evaluate run $table").rows) == 10
        capsys.readouterr()
        assert main(["evaluate", str(run.path), "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == result

    def test_with_shuffled_labels_tuning_did_not_help(self, recipe):
        rows = things(400, 0)
        labels = random.Random(0).sample([row["completion"] for row in rows], len(rows))
        rows = [row | {"completion": label} for row, label in zip(rows, labels, strict=True)]
        run = ftmagic.train(
            recipe(data=rows, eval_data=200, keep="last", learning_rate=5e-3, max_steps=25)
        )
        assert "Tuning did not help" in repr(run)

    @pytest.mark.parametrize(
        ("method", "metric"),
        [("dpo", "preference_accuracy"), ("kto", "preference_accuracy"), ("grpo", "reward")],
    )
    def test_other_methods_end_with_their_own_score(self, recipe, method, metric):
        keys = {"data": colour_rows(), "learning_rate": 3e-3} | OF_METHOD[method]
        keys["ignore"] = [*keys.get("ignore", ()), *MAY_LEAK["ignore"]]
        steps = 2 if method == "grpo" else 20
        run = ftmagic.train(recipe(**keys, eval_data=keys["data"], keep="last", max_steps=steps))
        result = run.scores.to_dict()
        assert (result["metric"], result["rows"]) == (metric, len(keys["data"]))
        seen = run.history[f"eval_{metric.removeprefix('preference_')}"]
        assert result["tuned"][metric]["value"] == pytest.approx(seen.iloc[-1])
        assert method == "grpo" or "Tuning helped" in result["summary"]
        assert run.evaluate().to_dict() == result

    def test_a_metric_of_ones_own_is_tried_first_and_never_costs_the_run(self, recipe):
        def brevity(completions, references):
            return [-abs(len(a) - len(b)) for a, b in zip(completions, references, strict=True)]

        def fussy(completions, references):
            assert completions == references
            return [1] * len(completions)

        keys = {"data": things(40, 0), "eval_data": 12, "max_steps": 2}
        run = ftmagic.train(recipe(**keys, metrics=[brevity, "accuracy"]))
        assert [*run.scores.scores.index] == ["brevity", "accuracy"]
        assert run.history.eval_brevity.count() == 2
        refused = ftmagic.check(recipe(**keys, metrics=[lambda completions: 1 / 0]))
        assert "ZeroDivisionError" in finding(refused, "metric-failed").message
        run = ftmagic.train(recipe(**keys, metrics=[fussy]))
        assert (run.status, [*run.scores.scores.index]) == ("finished", ["accuracy", "macro_f1"])
        assert "The metric `fussy` failed" in repr(run)
        assert ftmagic.train(recipe(**keys, metrics="none")).scores is None

    def test_json_from_several_columns_is_scored_by_field_after_full_tuning(self, recipe):
        rows = [
            {"a": row["prompt"], "b": "?", "c": row["completion"], "n": 1} for row in things(60, 0)
        ]
        columns = {"prompt": ["a", "b"], "completion": ["c", "n"]}
        keys = {"lora": "none", "learning_rate": 3e-3, "max_steps": 40, "eval_data": 12}
        run = ftmagic.train(recipe(data=rows, columns=columns, **keys))
        scores = run.scores.scores
        assert (scores.tuned.json_valid, scores.base.exact_match) == (1, 0)
        assert "By field" in repr(run.scores)
        assert run.evaluate(rows[:3]).rows.reference[0] == f'{{"c": "{rows[0]["c"]}", "n": 1}}'

    def test_what_cannot_be_scored_is_refused_with_the_cure(self, recipe):
        run = ftmagic.train(recipe(**OF_METHOD["grpo"], max_steps=1))
        for arguments, words in (
            ((), "no evaluation set"),
            ((["sky?"],), "no answers to hold"),
            ((["sky?"], "acuracy"), "Did you mean `accuracy`"),
            ((["sky?"], lambda answer: [1]), "asks for `answer`"),
            ((["sky?"], lambda completions: 1), "did not return 1 number"),
        ):
            with pytest.raises(ftmagic.FtmagicError, match=words):
                run.evaluate(*arguments)
        by_reward = run.evaluate(["sky?", "snow?"], OF_METHOD["grpo"]["rewards"])
        assert [*by_reward.scores.index] == ["share_of_vowels"]
        assert "too few rows" in repr(by_reward)
