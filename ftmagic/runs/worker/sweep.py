"""`sweep`: successive halving over short runs, each with a whole schedule of its own.

Only their scores are kept. So a sweep resumes at the candidate that it was stopped in, and its
winner is then trained exactly as it would be alone.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from transformers import TrainerCallback

from ftmagic.engine.trainer import BaseTrainer
from ftmagic.methods.method import FALL_WITH_STEPS
from ftmagic.preflight.planning.decide import decide, learning_rate, total_steps
from ftmagic.recipe.derived import lora_of, method_of
from ftmagic.recipe.recipe import Recipe, varied
from ftmagic.recipe.values import combinations
from ftmagic.records.data import NO_LOSS, Data, TokenRow
from ftmagic.records.events import Began, Candidate, Evaluated, sort_key
from ftmagic.records.facts import Plan
from ftmagic.records.model import Model
from ftmagic.runs.worker.building import Builder
from ftmagic.runs.worker.job import Job
from ftmagic.runs.worker.planner import LeftOut, failed_techniques, with_fallback

_FACTORS = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)
_FIRST_SHARE, _FINAL_SHARE, _ONE_IN, _FEWEST_FINALISTS = 0.15, 0.35, 3, 2
_POINTS = 15
_PLATEAU = (0.9, 1.25)
"""The bounds of the plateau, as shares of the loss of a guess."""

ShortRun = tuple[Evaluated, list[tuple[int, float]]]
"""How a short run ended, and its curve."""


def loss_of_a_guess(rows: Iterable[TokenRow]) -> float:
    """The least that a model can have without reading the prompts: the answers' entropy."""
    counts = Counter(tuple(each for each in row["labels"] if each != NO_LOSS) for row in rows)
    total, tokens = counts.total(), sum(len(answer) * n for answer, n in counts.items())
    return sum(n * math.log(total / n) for n in counts.values()) / max(tokens, 1)


class Sweep:
    def __init__(self, job: Job, rate_of: Callable[[Recipe], float]) -> None:
        self._job, self._asked, sweep = job, job.recipe, job.recipe.sweep
        rate = rate_of(job.recipe)
        rates: list[Any] = [float(f"{rate * factor:.3g}") for factor in _FACTORS]
        listed = combinations(sweep if isinstance(sweep, dict) else {"learning_rate": rates})
        self._rate_of, self._rate = rate_of, rate
        self._candidates = [
            job.state.candidates.get(number) or Candidate(number=number, keys=keys)
            for number, keys in enumerate(listed, 1)
        ]

    def largest(self) -> Recipe:
        """The candidate that the trial step tries, since the others take less memory."""
        recipes = (varied(self._asked, each.keys) for each in self._candidates)
        return max(recipes, key=lambda each: lora.r if (lora := lora_of(each)) else 0)

    def winner(self, short_run: Callable[[float], ShortRun]) -> Recipe:
        """`short_run` trains the job's recipe for that share of its steps."""
        job, standing = self._job, self._candidates
        job.events.record(Began(step=0))
        for each in standing:
            job.events.record(each)
        finalists = max(math.ceil(len(standing) / _ONE_IN), _FEWEST_FINALISTS)
        rounds = [(_FIRST_SHARE, finalists), (_FINAL_SHARE, 1)]
        for index, (share, kept) in enumerate(each for each in rounds if each[1] < len(standing)):
            tried = [
                each if len(each.rounds) > index else self._try(short_run, each, share)
                for each in standing
            ]
            tried.sort(key=lambda each: self._merit(each, each.rounds[index]), reverse=True)
            standing = tried[:kept]
            for each in tried[kept:]:
                self._record(each, status="dropped")
        return varied(self._asked, self._record(standing[0], status="won").keys)

    def _merit(self, candidate: Candidate, point: Evaluated) -> tuple[float, ...]:
        """On the plateau losses differ by chance, and a rate that is too high may never leave it.
        So those there tie, and the one nearest the recipe's own rate leads."""
        score = sort_key(point, method_of(self._asked).judged_by)
        if (plateau := point.plateau) is None:
            return score[0], 0, score[1]
        rate = self._rate_of(varied(self._asked, candidate.keys))
        doublings = round(math.log2(rate / self._rate), 1)
        return -plateau, -abs(doublings), -doublings, score[1]

    def _try(
        self, short_run: Callable[[float], ShortRun], candidate: Candidate, share: float
    ) -> Candidate:
        candidate, began = self._record(candidate, status="training"), time.monotonic()
        self._job.recipe = varied(self._asked, candidate.keys)
        point, curve = short_run(share)
        return self._record(
            candidate,
            status="waiting",
            rounds=[*candidate.rounds, point],
            curve=curve,
            seconds=candidate.seconds + time.monotonic() - began,
        )

    def _record(self, candidate: Candidate, **changes: object) -> Candidate:
        self._job.events.record(changed := candidate.model_copy(update=changes), at_once=True)
        return changed


def decoder_rate(recipe: Recipe, model: Model, data: Data) -> float:
    return learning_rate(recipe, model, total_steps(recipe, data))


def decoder_short_run(builder: Builder, share: float) -> ShortRun:
    job, facts = builder.job, builder.job.facts
    data = builder.heavy_steps()[1]

    def short_plan(left_out: LeftOut) -> Plan:
        refused = facts.comparison.refused if facts.comparison else {}
        refused = {**refused, **failed_techniques(job), **left_out}
        continues = job.manifest.start is not None
        whole = decide(job.recipe, facts.device, facts.model, data, refused, continues=continues)
        # A shorter run does best at a higher rate. Unraised, too high a candidate would win.
        rate = whole.learning_rate / share**FALL_WITH_STEPS
        short = {"updates": math.ceil(share * whole.updates), "learning_rate": rate}
        return whole.model_copy(update=short)

    trainer = builder.trainer(plan := short_plan({}), is_tracked=False)
    trainer.follow(plan)
    if not trainer.is_sharded:
        trainer.with_fallback = partial(with_fallback, job, trainer, short_plan)
    args = trainer.args
    args.warmup_steps, args.warmup_ratio = int(share * plan.warmup_updates), 0
    args.eval_strategy, args.eval_on_start = "no", False
    trainer.before_training(job.stoppable("sweeping"))
    trainer.add_callback(watcher := _Watcher(trainer, job))
    trainer.train()
    scores = {name.removeprefix("eval_"): value for name, value in trainer.evaluate().items()}
    point = Evaluated(
        step=plan.updates, loss=scores.pop("loss", None), metrics=scores, at=time.time()
    )
    if facts.answers and facts.answers.kind == "label" and point.loss:
        guess = loss_of_a_guess(trainer.eval_dataset)
        if _PLATEAU[0] * guess <= point.loss <= _PLATEAU[1] * guess:
            point = point.model_copy(update={"plateau": guess})
    builder.take_back(trainer)
    return point, averaged(watcher.scores)


class _Watcher(TrainerCallback):
    def __init__(self, trainer: BaseTrainer, job: Job) -> None:
        self._trainer, self._score = trainer, method_of(job.recipe).score
        self._report = job.stoppable("sweeping")
        self.scores: list[float] = []

    def on_step_end(self, *args: object, **_: object) -> None:
        self.scores.append(self._trainer.last_metrics[self._score])
        self._report(len(self.scores), self._trainer.plan.updates)


def averaged(scores: list[float]) -> list[tuple[int, float]]:
    """A few points of a short run's curve."""
    width = math.ceil(len(scores) / _POINTS)
    parts = ((n, scores[n : n + width]) for n in range(0, len(scores), width))
    means = ((n + len(part), sum(part) / len(part)) for n, part in parts)
    return [(step, mean) for step, mean in means if math.isfinite(mean)]
