"""`guard()`: the user's own code, with the host kept away and the panel before `train()`."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Self

from ftmagic.api.own_code import check_trainer
from ftmagic.api.reports import Report
from ftmagic.api.run import RunError
from ftmagic.api.views.front_end import view_for_here
from ftmagic.api.views.live import SilentView
from ftmagic.host import autologging, distributed_state
from ftmagic.host.autologging import bypassed, once_imported
from ftmagic.host.variables import rank_variables, restored_environment
from ftmagic.messages import Finding, code, fixed
from ftmagic.preflight.checks.devices import spelt_out
from ftmagic.preflight.checks.host import autologged

if TYPE_CHECKING:
    from transformers import Trainer


class Guard:
    """`report` is the panel of the last `train()` inside it."""

    report: Report | None = None

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self._ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)

    def __enter__(self) -> Self:
        global _shield
        _shield = _shield or _Shield()
        _shield.guards.append(self)
        try:
            _shield.clean()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        global _shield
        if _shield and self in _shield.guards:
            _shield.guards.remove(self)
            if not _shield.guards:
                lowered, _shield = _shield, None
                lowered.close()


def guard(*, ignore: Iterable[str] = ()) -> Guard:
    """Use as `with ftmagic.guard():` around code that builds a Trainer, trains it, or both.

    Stray launcher variables, MLflow autologging and the host's wrappers are kept away from it.
    `train()` first shows the panel, and raises `RunError` on an error that `ignore` does not list.
    """
    return Guard(ignore)


def hide_new_variables() -> None:
    """Hide the launcher's variables, for a guard that spans cells, one of which may have set them
    again."""
    if _shield:
        _shield.hide()


class _Shield:
    """What all open guards share. The first raises it, and the last lowers it."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self._cures: list[Finding] = []
        self._is_training = False
        with ExitStack() as stack:
            self._hidden = stack.enter_context(restored_environment())
            stack.enter_context(once_imported(autologging.MODULE, autologging.suspended))
            stack.enter_context(once_imported("transformers.trainer", self._intercepting))
            self.close = stack.pop_all().close

    def hide(self) -> None:
        if not distributed_state.real_launcher():
            self._hidden.hide(rank_variables(os.environ))

    def clean(self) -> None:
        if distributed_state.real_launcher() or self._is_training:
            return
        self.hide()
        if wrappers := distributed_state.hooked_wrappers():
            distributed_state.unhook(wrappers)
            self._note("leftover-ddp-hooks", "Removed the DDP hooks of an earlier attempt.")
        if distributed_state.end_process_group():
            self._note("leftover-process-group", "Closed the process group of an earlier attempt.")
        if distributed_state.make_accelerate_single():
            self._note("accelerator-state-reset", "Reset accelerate from DDP to one process.")

    def _note(self, id: str, message: str) -> None:
        self._cures.append(fixed(id, message))

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Intercept `train()`, but not by replacing `Trainer.train`: MLflow saves what it finds
        there, and puts it back."""
        kind = sys.modules["transformers.trainer"].Trainer

        def attribute(trainer: "Trainer", name: str) -> object:
            found = object.__getattribute__(trainer, name)
            return self._guarded(trainer, found) if name == "train" else found

        kind.__getattribute__ = attribute
        try:
            yield
        finally:
            del kind.__getattribute__

    def _guarded(
        self, trainer: "Trainer", unguarded: Callable[..., object]
    ) -> Callable[..., object]:
        @functools.wraps(unguarded)
        def train(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            if self._is_training or not self.guards:
                return unguarded(*args, **kwargs)
            resumes = args[0] if args else kwargs.get("resume_from_checkpoint")
            self._preflight(trainer, resumes)
            self._is_training = True
            try:
                with autologging.suspended(), bypassed(type(trainer)):
                    return object.__getattribute__(trainer, "train")(*args, **kwargs)
            finally:
                self._is_training = False

        return train

    def _preflight(self, trainer: "Trainer", resumes: object) -> None:
        from ftmagic.doctor.cures import cure

        if not trainer.is_deepspeed_enabled:  # on one GPU, it is given a rank on purpose
            self.clean()
        cures = [*self._standing_cures(), *self._cures, *cure(trainer)]
        self._cures = []
        is_first_rank = not distributed_state.real_launcher() or trainer.args.process_index == 0
        report = check_trainer(
            trainer,
            view_for_here(keeps_panel=True) if is_first_rank else SilentView(False),
            ignore={id for each in self.guards for id in each._ignore},
            cures=cures,
            resumes=resumes,
        )
        for each in self.guards:
            each.report = report
        if not report.ok:
            raise RunError(report)

    def _standing_cures(self) -> Iterator[Finding]:
        if hidden := self._hidden.variables:
            message = f"Hid {code(hidden)}: no launcher is running. They return after the guard."
            yield fixed("stray-distributed-env", message, spelt_out(hidden))
        if integrations := autologging.configured_integrations():
            message = "Suspended MLflow autologging until the guard ends."
            yield fixed("mlflow-autologging", message, autologged(integrations))


_shield: _Shield | None = None
