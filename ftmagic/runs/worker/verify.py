"""Trying a plan before training: the fast path's exactness, the trial step, and timing."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL.ImageOps import invert, mirror

from ftmagic.engine.distributed import SINGLE_PROCESS
from ftmagic.engine.exactness import compare_with_stock
from ftmagic.engine.trainer import BaseTrainer, StepBatch
from ftmagic.engine.trial import STEPS, run_trial
from ftmagic.host.diagnosis.explain import is_out_of_memory
from ftmagic.messages import size
from ftmagic.models.device import forget_peak
from ftmagic.preflight.planning.fit import step_shapes
from ftmagic.recipe.derived import method_of
from ftmagic.records.costs import Technique, Timing
from ftmagic.records.data import NO_LOSS, TokenRow
from ftmagic.records.events import expected_seconds
from ftmagic.records.facts import Facts, Observed
from ftmagic.records.trainer import NoTrial
from ftmagic.runs.worker.job import Job
from ftmagic.runs.worker.planner import LeftOut, Planner
from ftmagic.serving.images import read_image
from ftmagic.serving.samplers import LogitsNotFinite

_SHORTEST_RUN_SECONDS, _SHARE_OF_THE_RUN = 60, 0.1
# A candidate's trial is taken to last this many of the fast path's.
_SLOWER = 2
# Less than this is within the noise of one step.
_LEAST_GAIN = 0.05
# Each has a rival on a GPU, such as TRL's Triton head. The others only spare work.
_CONTESTED: tuple[Technique, ...] = (
    "labelled_head",
    "varlen_attention",
    "fused_swiglu",
    "fused_lora",
    "fused_norms",
)


def find_fastest(facts: Facts, seconds_without: Callable[[LeftOut], float]) -> Timing | None:
    """None where the run is too short to repay it. What fails takes infinite seconds."""
    plan, seen, device, run = facts.plan, facts.observed, facts.device, expected_seconds(facts)
    assert plan and seen and device  # noqa: PT018
    if not plan.techniques or plan.timing or not run or run < _SHORTEST_RUN_SECONDS:
        return None
    last_start = time.monotonic() + _SHARE_OF_THE_RUN * run - _SLOWER * seen.seconds
    if time.monotonic() > last_start:
        return None
    everything = dict.fromkeys(plan.techniques, "stock TRL is faster on this device")
    stock, best, slower = seconds_without(everything), seen.step_seconds, dict[Technique, str]()

    def beats_the_best(seconds: float) -> bool:
        nonlocal best
        if seconds < best * (1 - _LEAST_GAIN):  # which may have met a busy moment
            best = min(best, seconds_without(slower))
        return seconds < best * (1 - _LEAST_GAIN)

    for each in _CONTESTED if device.kind != "cpu" else ():
        if each in plan.techniques and time.monotonic() < last_start:
            seconds = seconds_without(slower | {each: ""})
            if beats_the_best(seconds):
                slower[each] = f"it is {best / seconds - 1:.0%} slower on this device"
                best = seconds
    if beats_the_best(stock):
        slower, best = everything, stock
    gain = stock / best if math.isfinite(stock) else None
    return Timing(device=device.name, gain=gain, slower=slower)


class Fp16Overflow(Exception):
    """`auto` has taken fp16 and the model overflows it, so it must be loaded again."""


def verify_plan(job: Job, planner: Planner, trainer: BaseTrainer, steps: list[list[int]]) -> None:
    """`steps` are the rows of the heaviest optimizer steps."""
    if trainer.is_sharded:
        reason = "The trial step was not run: what sharding does to a model cannot be undone."
        job.add_facts(no_trial=NoTrial(reason=reason))
        return
    trial, group = _Trial(job, planner, trainer, steps), trainer.setup.group
    overflows = False
    try:
        trial.until_a_plan_holds(may_widen=_may_widen(job))
    except Fp16Overflow:
        overflows = True
    if any(group.all_gather(overflows)):
        raise Fp16Overflow
    assert job.facts.observed
    if scale := job.facts.observed.loss_scale:
        trainer.start_at_loss_scale(scale)
    if not (job.facts.resume and job.facts.resume.step):
        trial.keep_the_fastest()
    observed = job.facts.observed
    if len(peaks := group.all_gather(observed.peak_bytes)) > 1:
        job.add_facts(observed=observed.model_copy(update={"ranks": len(peaks)}))


def _may_widen(job: Job) -> bool:
    """Whether fp16 is only a guess: the recipe did not ask for it, and no step has used it."""
    plan, resume = job.facts.plan, job.facts.resume
    has_begun_in_it = resume and resume.precision == "fp16"
    return job.recipe.precision == "auto" and plan.precision == "fp16" and not has_begun_in_it


@dataclass
class _Trial:
    job: Job
    planner: Planner
    trainer: BaseTrainer
    steps: list[list[int]]

    def until_a_plan_holds(self, *, may_widen: bool = False) -> None:
        job, planner, trainer = self.job, self.planner, self.trainer
        job.begin("trial", STEPS)
        while True:
            try:
                if not job.facts.comparison:
                    planner.with_fallback(trainer, self._compare)
                trainer.follow(planner.plan)
                if method_of(job.recipe).samples and not job.facts.sampled:
                    planner.with_fallback(trainer, self._sample)
                observed = planner.with_fallback(trainer, self._observe)
            except Exception as error:
                if may_widen and isinstance(error, LogitsNotFinite):
                    raise Fp16Overflow from None
                if not is_out_of_memory(error) or not planner.leaner("Memory ran out in the trial"):
                    raise
            else:
                if may_widen and not observed.is_finite:
                    raise Fp16Overflow
                over = f"The trial took {size(observed.peak_bytes)}, which is over the limit"
                if observed.peak_bytes <= planner.plan.memory.limit_bytes or not planner.leaner(
                    over
                ):
                    job.add_facts(observed=observed)
                    return
            trainer.follow(planner.plan)
            trainer.release_memory()

    def keep_the_fastest(self) -> None:
        """The first rank times for all, so that they compute alike."""
        job, trainer, timing = self.job, self.trainer, None
        if trainer.setup.group.rank == 0:
            batch = self._heaviest()[0]
            timing = find_fastest(job.facts, lambda these: self._seconds(batch, these))
        if not (timing := trainer.setup.group.broadcast(timing)):
            return
        trainer.release_memory()
        forget_peak(trainer.args.device)
        if timing.slower:
            model, plan = self.planner.without(timing.slower)
            job.add_facts(
                model=model, plan=plan.model_copy(update={"timing": timing}), observed=None
            )
            self.until_a_plan_holds()
        else:
            job.add_facts(plan=self.planner.plan.model_copy(update={"timing": timing}))
            trainer.follow(self.planner.plan)

    def _seconds(self, batch: StepBatch, left_out: LeftOut) -> float:
        """A step's time under the plan without these techniques, which may split the rows or
        checkpoint more."""
        plan = self.planner.without(left_out)[1]
        if plan.memory.predicted_bytes > plan.memory.limit_bytes:
            return math.inf
        self.job.begin("timing")
        try:
            self.trainer.follow(plan)
            self.trainer.release_memory()
            return run_trial(self.trainer, batch).step_seconds
        except Exception:  # the plan that has passed the trial stays
            return math.inf

    def _compare(self) -> None:
        model, trainer = self.job.facts.model, self.trainer
        longest = max(trainer.train_dataset[self.steps[0]]["input_ids"], key=len)
        data = trainer.setup.data
        is_windowed = bool(model.window and min(data.longest, data.max_length) > model.window)
        image = None
        if row := self._row_with_an_image():
            image = trainer.setup.image_of(row["pictures"][0])
            longest = row["input_ids"][: row["text_before"]] + [
                label for label in row["labels"] if label != NO_LOSS
            ]
        comparison = compare_with_stock(
            trainer, trainer.plan, longest, is_windowed=is_windowed, image=image
        )
        model, plan = self.planner.without(comparison.refused)
        self.job.add_facts(comparison=comparison, model=model, plan=plan)

    def _row_with_an_image(self) -> TokenRow | None:
        rows = self.trainer.train_dataset if self.trainer.setup.image_features else ()
        return next((row for row in rows if row["pictures"]), None)

    def _losses_by_image(self) -> tuple[float, float] | None:
        """The other is its mirrored negative, which has its size and so its tokens."""
        if not (row := self._row_with_an_image()):
            return None
        images = map(self.trainer.setup.image_of, row["pictures"])
        others = [read_image(invert(mirror(each.open())), Path()) for each in images]
        own, other = (
            self.trainer.score([{"rows": [each]}], SINGLE_PROCESS)["loss"]
            for each in (row, row | {"pictures": others})
        )
        return own, other

    def _sample(self) -> None:
        job, trainer = self.job, self.trainer
        job.begin("sampling")
        trainer.replan = lambda: self.planner.leaner("Memory ran out in sampling")
        try:
            job.add_facts(sampled=trainer.before_trial(job.events.progress("sampling")))
        finally:
            trainer.replan = lambda: None
        job.begin("trial", STEPS)

    def _heaviest(self) -> tuple[StepBatch, int]:
        """The heaviest micro-batch, and the tokens that its rows could share."""
        job, trainer = self.job, self.trainer
        shapes = step_shapes(job.recipe, job.facts.data, trainer.plan.techniques)
        index, positions = trainer.batcher.heaviest(shapes)
        rows, shape = [trainer.train_dataset[row] for row in self.steps[index]], shapes[index]
        of_pairs = sum(shape.pairs[each][0] for each in positions) if shape.pairs else 0
        shareable = of_pairs or shape.saved_in(positions) // max(len(positions) - 1, 1)
        return trainer.trial_batch(rows, positions, shape.prefix), shareable

    def _observe(self) -> Observed:
        job, (batch, shareable) = self.job, self._heaviest()
        evaluates = method_of(job.recipe).evaluates_in_trial
        observed = run_trial(
            self.trainer,
            batch,
            job.events.progress("trial"),
            confirms_memory=True,
            evaluate=(lambda it: it.score([batch], SINGLE_PROCESS)["loss"]) if evaluates else None,
        )
        more = {"shareable_prefix": shareable, "losses_by_image": self._losses_by_image()}
        return observed.model_copy(update=more)
