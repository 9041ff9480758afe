"""What a worker was asked to do, whether it should go on, and the facts that it has so far."""

import os
import platform
from collections.abc import Callable
from pathlib import Path

from ftmagic.host.processes import is_orphaned
from ftmagic.host.scratch import rank_scratch
from ftmagic.host.variables import allocator_variables
from ftmagic.preflight.panel import preflight_of
from ftmagic.recipe.recipe import join_keys
from ftmagic.records.events import Stage, StageName
from ftmagic.records.facts import Planned
from ftmagic.records.folder import Attempt
from ftmagic.runs.history import History
from ftmagic.runs.worker.event_log import EventLog
from ftmagic.runs.worker.storage import RunStorage


class Refused(Exception):
    """A check has found an error. The findings are already among the events."""


class StopRequested(Exception):
    pass


class Job:
    def __init__(self, attempt: Attempt, rank: int | None = None) -> None:
        """Of several ranks each has one, and only the first's events are written."""
        self.history = history = History(attempt.run)
        self.manifest, self.state, self.request = history.manifest, history.state, history.request
        base = {"model": self.request.model} if self.request.model else {}
        self.recipe = history.as_trained(
            join_keys(history.experiment | base, self.request.execution)
        )
        scratch = Path(self.request.scratch)
        self.scratch = scratch if rank is None else rank_scratch(scratch, rank)
        self.storage = RunStorage(attempt, history)
        self.events = EventLog(self.storage, self.state, is_written=not rank)
        self.terminated = False
        """Set by the signal that a host sends before it shuts down."""

    @property
    def facts(self) -> Planned:
        """Once this attempt has been planned."""
        return self.state.facts.planned

    def set_allocator(self) -> None:
        """Before torch is imported. vLLM has a pool of its own, which refuses this setting."""
        if not self.recipe.trainer.get("use_vllm"):
            os.environ.update(allocator_variables(os.environ))

    @property
    def should_stop(self) -> bool:
        storage = self.storage
        storage.assert_still_in_charge()
        is_left = self.request.machine == platform.node() and is_orphaned(self.request)
        return self.terminated or is_left or storage.is_cut_off or storage.attempt.stop_requested

    def begin(self, stage: StageName, total: int | None = None) -> None:
        if not self.state.training_began and self.should_stop:
            raise StopRequested
        self.events.record(Stage(name=stage, total=total), at_once=True)

    def stoppable(self, stage: StageName) -> Callable[[int, int], None]:
        """Reports progress in work that a stop may simply drop."""
        report = self.events.progress(stage)

        def progress(done: int, total: int) -> None:
            if self.should_stop:
                raise StopRequested
            report(done, total)

        return progress

    def add_facts(self, **facts: object) -> None:
        """Run the checks on all that is then known. Raises `Refused` on an error."""
        known = self.state.facts.model_copy(update=facts)
        self.events.record(preflight_of(self.recipe, known, self.request.lines), at_once=True)
        if self.state.errors:
            raise Refused
