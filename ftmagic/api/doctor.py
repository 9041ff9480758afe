"""The panel for the user's own Trainer, and for the host alone."""

import sys
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from ftmagic.api.report import Report
from ftmagic.api.views.live import LiveView
from ftmagic.host.helper import Helper, HelperDied
from ftmagic.host.subprocesses import child_environment
from ftmagic.host.survey import survey_host
from ftmagic.messages import Finding
from ftmagic.preflight.checks import run_checks
from ftmagic.records.events import Ended, Event, Preflight, RunState, Stage
from ftmagic.records.facts import Device, Facts
from ftmagic.records.host import Installation

if TYPE_CHECKING:
    from transformers import Trainer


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
