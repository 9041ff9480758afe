"""Trying a plan before training: the fast path against the stock one, and then the trial step."""

from ftmagic.engine.exactness import compare_with_stock
from ftmagic.engine.group import SINGLE_PROCESS
from ftmagic.engine.tracing import with_layer_costs
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.engine.trial import STEPS, run_trial
from ftmagic.host.diagnosis.explain import is_out_of_memory
from ftmagic.models.description import empty_with_adapters
from ftmagic.models.hub import ModelFiles
from ftmagic.preflight.planning.fit import step_shapes
from ftmagic.recipe.derived import lora_of, method_of
from ftmagic.records.facts import Observed
from ftmagic.records.trainer import NoTrial
from ftmagic.records.wording import size
from ftmagic.runs.worker.job import Job
from ftmagic.runs.worker.planner import Planner


def verify_plan(
    job: Job, planner: Planner, trainer: BaseTrainer, files: ModelFiles, steps: list[list[int]]
) -> None:
    """`steps` are the rows of the heaviest optimizer steps. It goes on until a plan holds."""
    if trainer.is_sharded:
        reason = "The trial step was not run: what sharding does to a model cannot be undone."
        job.add_facts(no_trial=NoTrial(reason=reason))
        return
    if method_of(job.recipe).samples:
        job.begin("sampling")
        trainer.replan = lambda: planner.leaner("Memory ran out in sampling")
        job.add_facts(sampled=trainer.before_trial(job.events.progress("sampling")))
        trainer.replan = lambda: None
    job.begin("trial", STEPS)
    while True:
        try:
            if not job.state.facts.comparison:
                _compare(job, planner, trainer, files, steps[0])
            trainer.follow(planner.plan)
            observed = _observe(job, trainer, steps)
        except Exception as error:
            if not is_out_of_memory(error) or not planner.leaner("Memory ran out in the trial"):
                raise
        else:
            over = f"The trial took {size(observed.peak_bytes)}, which is over the limit"
            if observed.peak_bytes <= planner.plan.memory.limit_bytes or not planner.leaner(over):
                job.add_facts(observed=observed)
                break
        trainer.follow(planner.plan)
        trainer.release_memory()
    if observed.loss_scale:
        trainer.start_at_loss_scale(observed.loss_scale)
    if len(peaks := trainer.setup.group.all_gather(observed.peak_bytes)) > 1:
        job.add_facts(observed=observed.model_copy(update={"ranks": len(peaks)}))


def _compare(
    job: Job, planner: Planner, trainer: BaseTrainer, files: ModelFiles, rows: list[int]
) -> None:
    plan, model, lora = planner.plan, job.state.facts.model, lora_of(job.recipe)
    assert model
    longest = max(trainer.train_dataset[rows]["input_ids"], key=len)
    data = trainer.setup.data
    is_windowed = bool(model.window and min(data.longest, data.max_length) > model.window)
    comparison = compare_with_stock(trainer, plan, longest, is_windowed=is_windowed)
    if lora and comparison.refused.keys() & {"fused_lora", "fused_norms"}:
        kept = [each for each in plan.techniques if each not in comparison.refused]
        empty = empty_with_adapters(files, lora)
        model = with_layer_costs(model, empty, plan.precision, plan.quantization, kept)
    plan = planner.decide(model, comparison) if comparison.refused else plan
    job.add_facts(comparison=comparison, model=model, plan=plan)


def _observe(job: Job, trainer: BaseTrainer, steps: list[list[int]]) -> Observed:
    assert job.state.facts.data
    shapes = step_shapes(job.recipe, job.state.facts.data, trainer.plan.techniques)
    index, positions = trainer.batcher.heaviest(shapes)
    rows, shape = [trainer.train_dataset[row] for row in steps[index]], shapes[index]
    update = trainer.trial_batch(rows, positions, shape.prefix)
    evaluates = method_of(job.recipe).evaluates_in_trial
    observed = run_trial(
        trainer,
        update,
        job.events.progress("trial"),
        confirms_memory=True,
        evaluate=(lambda it: it.score([update], SINGLE_PROCESS)["loss"]) if evaluates else None,
    )
    of_pairs = sum(shape.pairs[each][0] for each in positions) if shape.pairs else 0
    shareable = of_pairs or shape.prefix * (len(positions) > 1)
    return observed.model_copy(update={"shareable_prefix": shareable})
