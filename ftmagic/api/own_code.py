"""For the user's own training code: checking a Trainer or the host, and loading a model."""

import os
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from ftmagic.api.reports import Report
from ftmagic.api.views.live import LiveView
from ftmagic.host.distributed_state import real_launcher
from ftmagic.host.helper import Helper, HelperDied, child_environment
from ftmagic.host.survey import survey_host
from ftmagic.messages import Finding, recipe_error
from ftmagic.preflight.checks import run_checks
from ftmagic.recipe.derived import contradictions
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.records.events import Ended, Event, Preflight, RunState, Stage
from ftmagic.records.facts import Device, Facts
from ftmagic.records.host import Installation
from ftmagic.runs.held_model import release_held_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer


_SELFTEST_SECONDS = 300


def is_trainer(subject: object) -> bool:
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(subject, module.Trainer)


def check_trainer(
    trainer: "Trainer",
    view: LiveView,
    *,
    ignore: Collection[str] = (),
    cures: Sequence[Finding] = (),
    resumes: object = None,
) -> Report:
    from ftmagic.doctor.examine import examine

    host = survey_host()
    model = getattr(trainer.model, "name_or_path", "") or type(trainer.model).__name__
    state = _first_state(Facts(route="trainer", host=host), model, Stage(name="examining"))
    cured = {each.id for each in cures}

    def tell(event: Event) -> None:
        if isinstance(event, Preflight):
            kept = [f for f in event.findings if f.level != "ok" or f.id not in cured]
            event = event.model_copy(update={"findings": [*cures, *kept]})
        state.apply(event)
        view.show(state)

    try:
        view.show(state)
        examine(trainer, host, ignore, resumes, tell)
        state.apply(Ended(status="failed" if state.errors else "finished"))
    finally:
        view.close(state)
    return Report(state)


def check_host(view: LiveView, ignore: Collection[str] = ()) -> Report:
    facts = Facts(route="host", host=survey_host())
    state = _first_state(facts, "", Stage(name="trying"))
    try:
        view.show(state)
        installation, device = _try_installation()
        facts = facts.model_copy(update={"installation": installation, "device": device})
        state.apply(Preflight(facts=facts, settings={}, findings=run_checks(facts, ignore=ignore)))
        state.apply(Ended(status="failed" if state.errors else "finished"))
    finally:
        view.close(state)
    return Report(state)


def _first_state(facts: Facts, model: str, stage: Stage) -> RunState:
    return RunState("", "check", model, Preflight(facts=facts, settings={}, findings=[]), stage)


def _try_installation() -> tuple[Installation, Device | None]:
    with closing(Helper("ftmagic.doctor.selftest", child_environment(None))) as helper:
        started = time.monotonic()
        (deadline := threading.Timer(_SELFTEST_SECONDS, helper.process.kill)).start()
        try:
            installation, device = helper.ask()
        except HelperDied as death:
            is_late = time.monotonic() - started >= _SELFTEST_SECONDS
            failure = f"No result within {_SELFTEST_SECONDS} s." if is_late else str(death)
            return Installation(product_failure=failure), None
        finally:
            deadline.cancel()
    return Installation(**installation), device and Device(**device)


def load_model(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quantization: str = "auto",
    precision: str = "auto",
    lora: Mapping[str, object] | str | None = None,
    seed: int = 42,
    hub_endpoint: str | None = None,
    trust_remote_code: bool = False,
) -> "tuple[PreTrainedModel, PreTrainedTokenizerBase]":
    """A model in 4 bits with fresh fp32 LoRA adapters, whole on this process's device, and its
    tokenizer. The arguments are the recipe's keys of the same names.

    Checkpointing is left to the trainer's arguments.
    """
    recipe = PartialRecipe(
        model=name,
        revision=revision,
        quantization=quantization,
        precision=precision,
        lora=lora or {},
        seed=seed,
        hub_endpoint=hub_endpoint,
        trust_remote_code=trust_remote_code,
    )
    if mistakes := contradictions(recipe):
        raise recipe_error(mistakes)
    from ftmagic.doctor.model import load_for_training

    release_held_model()
    return load_for_training(recipe, int(os.environ.get("LOCAL_RANK", 0)) if real_launcher() else 0)
