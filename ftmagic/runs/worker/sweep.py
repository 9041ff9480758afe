"""`sweep`: successive halving over short runs, each with a whole schedule of its own.

Only their scores are kept. So a sweep resumes at the candidate that it was stopped in, and its
winner is then trained exactly as it would be alone.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from transformers import TrainerCallback

from ftmagic.engine.trainer import BaseTrainer
from ftmagic.methods.method import FALL_WITH_STEPS
from ftmagic.preflight.planning.decide import decide, learning_rate, total_steps
from ftmagic.recipe.derived import lora_of, method_of
from ftmagic.recipe.recipe import Recipe, varied
from ftmagic.recipe.values import combinations
from ftmagic.records.data import NO_LOSS, TokenRow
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


def loss_of_a_guess(rows: Iterable[TokenRow]) -> float:
    """The least that a model can have without reading the prompts: the answers' entropy."""
    counts = Counter(tuple(each for each in row["labels"] if each != NO_LOSS) for row in rows)
    total, tokens = counts.total(), sum(len(answer) * n for answer, n in counts.items())
    return sum(n * math.log(total / n) for n in counts.values()) / max(tokens, 1)


class Sweep:
    def __init__(self, job: Job, model: Model, rows: int) -> None:
        self._job, self._asked, sweep = job, job.recipe, job.recipe.sweep
        rate = learning_rate(job.recipe, model, total_steps(job.recipe, rows))
        rates: list[Any] = [float(f"{rate * factor:.3g}") for factor in _FACTORS]
        listed = combinations(sweep if isinstance(sweep, dict) else {"learning_rate": rates})
        self._model, self._rows, self._rate = model, rows, rate
        self._candidates = [
            job.state.candidates.get(number) or Candidate(number=number, keys=keys)
            for number, keys in enumerate(listed, 1)
        ]

    def largest(self) -> Recipe:
        """The candidate that the trial step tries, since the others take less memory."""
        recipes = (varied(self._asked, each.keys) for each in self._candidates)
        return max(recipes, key=lambda each: lora.r if (lora := lora_of(each)) else 0)

    def winner(self, builder: Builder) -> Recipe:
        job, standing = self._job, self._candidates
        job.events.record(Began(step=0))
        for each in standing:
            job.events.record(each)
        finalists = max(math.ceil(len(standing) / _ONE_IN), _FEWEST_FINALISTS)
        rounds = [(_FIRST_SHARE, finalists), (_FINAL_SHARE, 1)]
        for index, (share, kept) in enumerate(each for each in rounds if each[1] < len(standing)):
            tried = [
                each if len(each.rounds) > index else self._try(builder, each, share)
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
        recipe = varied(self._asked, candidate.keys)
        rate = learning_rate(recipe, self._model, total_steps(recipe, self._rows))
        doublings = round(math.log2(rate / self._rate), 1)
        return -plateau, -abs(doublings), -doublings, score[1]

    def _try(self, builder: Builder, candidate: Candidate, share: float) -> Candidate:
        job, facts, began = self._job, self._job.facts, time.monotonic()
        candidate = self._record(candidate, status="training")
        job.recipe = varied(self._asked, candidate.keys)
        data = builder.heavy_steps()[1]

        def short_plan(left_out: LeftOut) -> Plan:
            refused = facts.comparison.refused if facts.comparison else {}
            refused = {**refused, **failed_techniques(job), **left_out}
            continues = job.manifest.start is not None
            whole = decide(
                job.recipe, facts.device, facts.model, data, refused, continues=continues
            )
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
        return self._record(
            candidate,
            status="waiting",
            rounds=[*candidate.rounds, point],
            curve=watcher.curve(),
            seconds=candidate.seconds + time.monotonic() - began,
        )

    def _record(self, candidate: Candidate, **changes: object) -> Candidate:
        self._job.events.record(changed := candidate.model_copy(update=changes), at_once=True)
        return changed


class _Watcher(TrainerCallback):
    def __init__(self, trainer: BaseTrainer, job: Job) -> None:
        self._trainer, self._score = trainer, method_of(job.recipe).score
        self._report = job.stoppable("sweeping")
        self._scores: list[float] = []

    def on_step_end(self, *args: object, **_: object) -> None:
        self._scores.append(self._trainer.last_metrics[self._score])
        self._report(len(self._scores), self._trainer.plan.updates)

    def curve(self) -> list[tuple[int, float]]:
        width = math.ceil(len(self._scores) / _POINTS)
        parts = ((n, self._scores[n : n + width]) for n in range(0, len(self._scores), width))
        means = ((n + len(part), sum(part) / len(part)) for n, part in parts)
        return [(step, mean) for step, mean in means if math.isfinite(mean)]
