"""`Run`: a training run, and using what it made."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from ftmagic.api.report import Report
from ftmagic.checks.registry import crashes
from ftmagic.recipe.schema import join_keys
from ftmagic.records.errors import FtmagicError
from ftmagic.records.events import RunState, Status, Step
from ftmagic.records.folder import Attempt
from ftmagic.records.wording import counted
from ftmagic.views.html import progress_html
from ftmagic.views.progress import Progress, build_progress
from ftmagic.views.text import progress_text

if TYPE_CHECKING:
    import pandas as pd

    from ftmagic.training.inference import Prompt, Tuned

# The one model that ftmagic keeps in this process between calls of `generate`, by its adapter.
_held: "dict[Path, Tuned]" = {}


def release_held_model() -> None:
    _held.clear()
    if inference := sys.modules.get("ftmagic.training.inference"):
        inference.return_freed_memory()


class Run:
    def __init__(self, attempt: Attempt, state: RunState) -> None:
        self._attempt, self._state = attempt, state

    @property
    def status(self) -> Status:
        return self._state.status

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._attempt.run.path

    @property
    def report(self) -> Report:
        return Report(self._state)

    @property
    def adapter(self) -> Path:
        """A folder that PEFT loads. For a stopped run, the adapter as far as it got."""
        ended = self._state.ended
        if not ended or not ended.adapter:
            raise FtmagicError(
                f"The run `{self._state.name}` has no adapter, because it {self.status}.",
                "Its `report` says why. Run the cell again.",
            )
        return self.path / ended.adapter

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each update. `eval_loss` is filled where the held-out rows were scored."""
        import pandas as pd

        columns = [name for name in Step.model_fields if name != "kind"]
        history = pd.DataFrame([step.model_dump() for step in self._state.steps], columns=columns)
        held_out = {point.step: point.loss for point in self._state.held_out}
        return history.assign(eval_loss=history["step"].map(held_out).astype(float))

    @overload
    def generate(self, prompts: str, *, max_new_tokens: int | None = None) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def generate(
        self, prompts: "Iterable[Prompt]", *, max_new_tokens: int | None = None
    ) -> list[str]: ...

    def generate(
        self, prompts: "str | Iterable[Prompt]", *, max_new_tokens: int | None = None
    ) -> str | list[str]:
        """Greedy answers to a list of strings or conversations, behind the recipe's `system`.

        `max_new_tokens` defaults to twice the longest answer that was trained on, and 64 at least.
        """
        listed = [prompts] if isinstance(prompts, str) else _prompt_list(prompts)
        if max_new_tokens is not None and max_new_tokens < 1:
            raise FtmagicError(
                "`max_new_tokens` must be 1 or more.", "Leave it out for the default."
            )
        answers = tuned_model(self).generate(listed, max_new_tokens)
        return answers[0] if isinstance(prompts, str) else answers

    def load(self) -> tuple[Any, Any]:
        """The tuned model, in eval mode, and its tokenizer. They are yours to change and free."""
        tuned = tuned_model(self)
        _held.clear()
        return tuned.model, tuned.tokenizer

    def _progress(self) -> Progress:
        return build_progress(self._state, self.path, variable_for(self._state.name))

    def __repr__(self) -> str:
        return progress_text(self._progress())

    def _repr_html_(self) -> str:
        return progress_html(self._progress())


def tuned_model(run: Run) -> "Tuned":
    if run.adapter not in _held:
        from ftmagic.training.inference import load_tuned

        release_held_model()
        attempt = run._attempt
        recipe = join_keys(attempt.run.manifest().experiment, attempt.request().execution)
        _held[run.adapter] = load_tuned(run.adapter, recipe, run._state.facts)
    return _held[run.adapter]


class RunError(FtmagicError):
    """A check refused the run, or it failed. `result` is the `Run`, or the `Report` of a check."""

    def __init__(self, result: Run | Report) -> None:
        report = result.report if isinstance(result, Run) else result
        errors = [finding for finding in report.findings if finding.level == "error"]
        listed = "".join(f"\n  {error} [{error.id}]" for error in errors)
        if report.to_dict()["trainer"] and not crashes(errors, "trainer"):
            ids = ",".join(dict.fromkeys(error.id for error in errors))
            listed += f"\nTo train all the same: `--ignore {ids}`, or `guard(ignore=[...])`."
        super().__init__(f"Stopped by {counted(len(errors), 'error')}:{listed}")
        self.result, self.findings = result, errors


class Interrupted(KeyboardInterrupt):
    """Still an interrupt, so that `except Exception` around a sweep does not swallow it."""

    def __init__(self, result: Run | Report) -> None:
        super().__init__("The run was stopped.")
        self.result = result

    def _render_traceback_(self) -> list[str]:
        return [f"KeyboardInterrupt: {self}"]


def variable_for(name: str) -> str:
    return name if name.isidentifier() else "run"


def _prompt_list(prompts: Any) -> "list[Prompt]":
    is_one_record = isinstance(prompts, Mapping) or hasattr(prompts, "columns")
    listed = [] if is_one_record else list(prompts)
    if is_one_record or any(isinstance(prompt, Mapping) for prompt in listed):
        raise FtmagicError(
            "`generate` takes a list, with a string or a whole conversation for each prompt.",
            "For one conversation write `generate([messages])`; for a table, give one column.",
        )
    return listed
