"""How often a run is evaluated, on how many rows the model answers, and what picks its weights.

Costs are counted in tokens and not timed, so that a busy machine keeps the same weights.
"""

import math

from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Data
from ftmagic.records.facts import Plan
from ftmagic.records.scores import (
    ANSWERED_AT_ONCE,
    Answers,
    Scoring,
    affordable_rows,
    scale_of,
)

_FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 5, 20
_SHARE_OF_TIME, _MOST_BATCHES, _MOST_ROWS = 0.1, 7, 200
# A pass takes about as long for one token as for this many.
_LEAST_PASS_ON_CPU, _LEAST_PASS = 128, 1024
_SHORT_ANSWER = 32
# Each likely branch of a row's tags or number reads its prompt again.
_BRANCHES = 3
# Of a step's time. Frozen weights take no gradient, so the backward pass is hardly longer.
_FORWARD_SHARE = 0.45


def steps_between_evaluations(plan: Plan) -> int:
    epochs = plan.updates // max(plan.updates_per_epoch, 1)
    return math.ceil(plan.updates / min(max(epochs, _FEWEST_EVALUATIONS), _MOST_EVALUATIONS))


def decide_scoring(recipe: Recipe, plan: Plan, data: Data, answers: Answers | None) -> Scoring:
    method, is_sharded = method_of(recipe), plan.strategy != "ddp"
    if not data.eval_rows or recipe.trainer.get("eval_strategy") in ("no", False):
        return Scoring(reason="there is no evaluation set to choose by")
    why_not = {
        "as asked": recipe.keep == "last",
        "sharded weights cannot be set aside": is_sharded,
        "too few evaluation rows to choose by": recipe.keep == "auto"
        and not data.validation_numbers,
    }
    reason = next((why for why, holds in why_not.items() if holds), "")
    evaluations = _evaluations(recipe, plan)
    scoring = Scoring(
        metric=method.judged_by,
        is_share=method.judged_by == "accuracy",
        keeps_best=not reason,
        test_rows=0 if method.is_supervised or recipe.metrics == "none" else data.test_rows,
        steps_worth=(evaluations + 1) * _FORWARD_SHARE * data.watched_rows / plan.batch_size,
    )
    if answers and answers.metrics and not is_sharded:
        rows, every = _within_its_share(plan, data, answers)
        is_asked = recipe.patience or recipe.keep == "best" or "eval_steps" in recipe.trainer
        every, main = 1 if is_asked else every, answers.metrics[0]
        watched = {"metric": main, "is_share": scale_of(main).is_share} if every else {}
        read, written = (data.tokens - data.trained_tokens), data.trained_tokens
        test_rows = min(data.test_rows, affordable_rows(read / data.rows, written / data.rows))
        times = math.ceil(evaluations / every) if every and answers.kind != "label" else 0
        # The test rows are answered by the tuned model and by the base.
        batches = math.ceil((times * rows + 2 * test_rows) / ANSWERED_AT_ONCE)
        worth = scoring.steps_worth + _FORWARD_SHARE * batches * _batch_in_steps(
            plan, data, rows, answers
        )
        answered = {"rows": rows, "test_rows": test_rows, "every": every, "steps_worth": worth}
        scoring = scoring.model_copy(update=answered | watched)
    by = f"by the evaluation {scoring.metric}"
    if scoring.rows and not scoring.every:
        by += ", since answering would take over a tenth of the time"
    return scoring.model_copy(update={"reason": reason or by})


def _evaluations(recipe: Recipe, plan: Plan) -> int:
    asked = recipe.trainer.get("eval_steps")
    if recipe.trainer.get("eval_strategy") == "epoch":
        asked = plan.updates_per_epoch
    steps = asked if isinstance(asked, int | float) else steps_between_evaluations(plan)
    return math.ceil((1 if steps < 1 else plan.updates) / (steps or 1))


def _batch_in_steps(plan: Plan, data: Data, rows: int, answers: Answers) -> float:
    """Answering one batch, as a multiple of a step's forward pass."""
    least = _LEAST_PASS_ON_CPU if plan.device == "cpu" else _LEAST_PASS
    step = max(data.tokens / plan.updates_per_epoch / plan.processes, least)
    prompt = (data.tokens - data.trained_tokens) / data.rows
    times = _BRANCHES if answers.kind in ("tags", "number") else 1
    return times * (min(rows, ANSWERED_AT_ONCE) * prompt + data.longest_answer * least) / step


def _within_its_share(plan: Plan, data: Data, answers: Answers) -> tuple[int, int]:
    """The rows to answer, and at each evaluation of how many."""
    rows = min(data.watched_rows, _MOST_ROWS)
    if answers.kind == "label" and data.longest_answer <= _SHORT_ANSWER:
        return rows, 1  # the pass that gives the loss settles most of them
    allowed, batch = _SHARE_OF_TIME * 3 * plan.updates, _batch_in_steps(plan, data, rows, answers)
    batches = min(max(int(allowed / batch / _FEWEST_EVALUATIONS), 1), _MOST_BATCHES)
    rows = min(rows, batches * ANSWERED_AT_ONCE)
    times = 1 + int(allowed / batch / math.ceil(rows / ANSWERED_AT_ONCE))
    evaluations = math.ceil(plan.updates / steps_between_evaluations(plan))
    return rows, math.ceil(evaluations / times) if times > 1 else 0
