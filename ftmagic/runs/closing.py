"""The scores that a run closes with, also where its worker did not live to take them."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ftmagic.data.examples import evaluation_examples, some_of, training_sample
from ftmagic.inference.evaluator import Evaluator, summary_of
from ftmagic.messages import counted
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.events import RunState
from ftmagic.records.facts import Facts
from ftmagic.records.folder import RunFolder
from ftmagic.records.labelling import Teaching
from ftmagic.records.scores import Scores, scale_of
from ftmagic.runs.held_model import held_model
from ftmagic.runs.user_code import PackedCode
from ftmagic.runs.watch import Watch
from ftmagic.serving.predictor import Example, Predictor
from ftmagic.serving.task import Task
from ftmagic.tasks.metrics import METRICS, Metric, metric_of


def scores_of_the_method(state: RunState, recipe: Recipe) -> Scores | None:
    """Preference accuracy or reward, as the evaluations of the start and the kept step had it."""
    method, points = method_of(recipe), {each.step: each.test or each for each in state.held_out}
    steps, data = {"tuned": state.kept_step or 0, "base": 0}, state.trained and state.trained.data
    if method.is_supervised or recipe.metrics == "none" or not data:
        return None
    if not (state.kept_step and {*steps.values()} <= points.keys()):
        return None
    counts = {
        side: np.array([(n, 1) for n in method.row_scores(points[step], data.test_rows)], float)
        for side, step in steps.items()
    }
    metric = Metric(lambda *_: np.empty(0), scale=scale_of(method.judged_by))
    summary = summary_of(method.learns_from, {method.metric: metric}, {method.metric: counts})
    return Scores(summary=summary.model_copy(update={"remarks": [("Base", method.base_words)]}))


def closing_examples(folder: RunFolder, facts: Facts, recipe: Recipe) -> list[Example]:
    assert facts.scoring
    every = evaluation_examples(folder, facts, method_of(recipe).rows)
    return some_of(every, facts.scoring.test_rows or facts.scoring.rows)


def closing_evaluator(
    task: Task, examples: list[Example], judge: Predictor, metrics: dict[str, Metric]
) -> Evaluator:
    """Should each function of the user's fail, the task's own metrics still score the rows."""
    has_references = any(each.reference is not None for each in examples)
    usual = {name: METRICS[name] for name in task.metrics if has_references}
    return replace(Evaluator.of(task, examples, judge, metrics), fallback=usual)


def as_closing(scores: Scores, state: RunState) -> Scores:
    """The scores with remarks on which rows they are of, and on what the teacher cost."""
    facts = state.trained or state.facts
    if (speed := scores.summary.rows_per_second) and facts.teaching:
        scores = _with_remark(scores, "Speed", _speeds(speed, facts.teaching))
    had_rivals = state.candidates or sum(it.score is not None for it in state.rungs.values()) > 1
    if not (facts.data and facts.scoring and (had_rivals or facts.scoring.keeps_best)):
        return scores
    chosen = "the candidate" if had_rivals else "the step"
    if facts.is_classifier and not facts.data.validation_numbers:  # cross-validation chose
        return scores
    if others := len(facts.data.validation_numbers):
        remark = f"test rows; {chosen} was chosen on {counted(others, 'separate validation row')}"
    else:
        remark = f"{chosen} was chosen on these same rows, so unseen rows may score lower"
    return _with_remark(scores, "Rows", remark)


def _speeds(rows_per_second: float, teaching: Teaching) -> str:
    rows = max(teaching.answered, 1)
    own, its = (
        f"{1000 * n:,.3g}" if n < 0.1 else f"{1000 * n:,.0f}"
        for n in (1 / rows_per_second, teaching.seconds / rows)
    )
    tokens = f" and {teaching.tokens / rows:,.0f} tokens" if teaching.tokens else ""
    return f"a row takes this model {own} ms, and took the teacher {its} ms{tokens}"


def _with_remark(scores: Scores, label: str, remark: str) -> Scores:
    remarks = [(label, remark), *scores.summary.remarks]
    return scores.model_copy(
        update={"summary": scores.summary.model_copy(update={"remarks": remarks})}
    )


def complete_scores(run: Watch, code: PackedCode) -> Scores | None:
    """Take and store the scores of a finished run. Its folder keeps none of the user's `code`."""
    facts, scores = run.facts, scores_of_the_method(run.state, run.recipe)
    if facts.scoring and facts.scoring.rows:
        own = iter([(name, it) for key, name, it in code.functions if key == "metrics"])
        metrics: dict[str, Metric] = {}
        for each in () if isinstance(run.recipe.metrics, str) else run.recipe.metrics:
            if each.label in METRICS:
                metrics[each.label] = METRICS[each.label]
            elif named := next(own, None):
                metrics[named[0]] = metric_of(cast(Any, named[1]), named[0])
        task, tuned = run.task, held_model(run)
        examples = closing_examples(run.folder, facts, run.recipe)
        if metrics or any(each.reference is not None for each in examples):
            evaluator = closing_evaluator(task, examples, tuned.plain_predictor(), metrics)
            training = training_sample(run.folder, facts, method_of(run.recipe).rows)
            models = tuned.predictor(task), tuned.base_predictor(task)
            scores = evaluator.scores(*models, training, None, run.recipe.hub_endpoint)
    if scores:
        scores = as_closing(scores, run.state)
        with suppress(OSError):  # its folder may be read-only
            run.folder.write_scores(scores)
    return scores
