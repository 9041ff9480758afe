"""`Run`: a training run, and using what it made."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from ftmagic.api.deleting import delete
from ftmagic.api.exporting import Export, ModelExport, ScriptExport, export
from ftmagic.api.generating import Generating, generate, refuse_no_tokens
from ftmagic.api.reports import Evaluation, Report, Threshold
from ftmagic.api.resuming import resumed
from ftmagic.api.tracked import Tracked
from ftmagic.api.views.blocks import (
    Verdict,
)
from ftmagic.api.views.front_end import announce, interruptible, view_for_here
from ftmagic.api.views.progress import progress_view
from ftmagic.api.views.rendering import Displayed, View
from ftmagic.api.views.runs import several_runs
from ftmagic.export.format import Arguments
from ftmagic.messages import Finding, FtmagicError, counted
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import crashes
from ftmagic.records.events import Evaluated, RunState, Status, Step, score_of
from ftmagic.runs.base import point_at_base
from ftmagic.runs.held_model import take_model
from ftmagic.runs.index import find_runs
from ftmagic.runs.watch import Watch, ask_to_stop

if TYPE_CHECKING:
    import pandas as pd
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from ftmagic.api.views.review import ReviewWidget
    from ftmagic.serving.language_model import Prompt
    from ftmagic.serving.task import Task


class Run(Displayed):
    """A run. It reads its folder anew at each use, so it keeps up with one in the background."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked, self._watch = tracked, tracked.watch

    @property
    def name(self) -> str:
        """The one that its cell or `train` gave it."""
        return self._watch.manifest.name

    @property
    def status(self) -> Status | Literal["deleted"]:
        """`running`, `finished`, `stopped` or `failed`; and `deleted` once its folder is gone."""
        return "deleted" if self._is_deleted else self._state.status

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._watch.folder.path

    @property
    def report(self) -> Report:
        """The run's preflight panel."""
        return Report(self._state)

    @property
    def recipe(self) -> Recipe:
        """The one that made it, with the chosen model and a sweep's winner in place. Variables
        stand by their names."""
        return self._watch.recipe

    @property
    def task(self) -> "Task":
        """What the run predicts: its `kind`, its `prompt_columns` and `answer_columns`, and its
        `labels` or its `schema`."""
        return self._watch.task

    @property
    def adapter(self) -> Path:
        """A folder that PEFT loads, or after full fine-tuning transformers. For a run that did not
        finish, its last checkpoint."""
        return self._watch.adapter()

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each optimizer step: `step`, `loss`, `seconds`, `epoch`, `learning_rate`,
        `grad_norm`, `tokens`, `memory_bytes`, the method's own, and under fp16 `skipped` and
        `loss_scale`. `eval_loss` and `eval_METRIC` are filled where it was evaluated."""
        import pandas as pd

        state = self._state
        columns = [name for name in Step.model_fields if name not in ("kind", "at", "metrics")]
        columns += dict.fromkeys(name for step in state.steps for name in step.metrics)
        rows = [step.model_dump() | step.metrics for step in state.steps]
        history = pd.DataFrame(rows, columns=columns)
        for name in dict.fromkeys(
            ["loss", *(n for point in state.held_out for n in point.metrics)]
        ):
            scores = {point.step: score_of(point, name) for point in state.held_out}
            history[f"eval_{name}"] = history["step"].map(scores).astype(float)
        return history

    @property
    def scores(self) -> Evaluation | None:
        """The scores that the run ended with.

        None where it has no evaluation set, or has not ended. If a stop or a kill cut them off,
        they are taken now.
        """
        if self._watch.latest().lacks_scores:
            from ftmagic.api.evaluating import closing_scores  # which imports scikit-learn

            scores = closing_scores(self._watch)
        else:
            scores = self._watch.folder.scores()
        return Evaluation(scores) if scores else None

    @property
    def candidates(self) -> "pd.DataFrame":
        """A row for each of a sweep's: its keys, and how its longest short run ended.

        After `model: auto` or a list, a row for each `model`, with its `status`, its `score` by the
        main `metric`, its `seconds` and `rows_per_second`, and the `reason` if it was left out.
        """
        import pandas as pd

        if not (state := self._state).candidates and state.rungs:
            names = ["model", "status", "metric", "score", "seconds", "rows_per_second", "reason"]
            return pd.DataFrame([each.model_dump() for each in state.rungs.values()])[names]
        rows = []
        for each in self._state.candidates.values():
            last = each.rounds[-1] if each.rounds else Evaluated(step=0)
            scores = {f"eval_{name}": n for name, n in {"loss": last.loss, **last.metrics}.items()}
            about = {"status": each.status, "steps": last.step, "seconds": each.seconds}
            rows.append(each.keys | about | scores)
        return pd.DataFrame(rows)

    def wait(self) -> Self:
        """Show the run until it ends, and complete its MLflow record. Raises `RunError` if it has
        failed. An interrupt leaves it running."""
        follow_run(self, keeps_panel=False)
        return self

    def stop(self) -> Self:
        """Finish the present step, save a checkpoint and stop. An interrupt ends it at once."""
        if self.status == "running":
            ask_to_stop(self._watch)
            view = view_for_here(keeps_panel=False)
            self._tracked.follow(view, interrupt_stops=True)
        return self

    def resume(
        self, model: str | os.PathLike[str] | None = None, *, background: bool = False
    ) -> Self:
        """Go on from the last checkpoint, with the rows and the recipe in the run's folder.

        `model` is the folder to which its base has moved.
        """
        self._watch.refuse_deleted()
        if model is not None:
            point_at_base(self._watch, os.fspath(model))
        self._watch.refresh()
        watch = resumed(self._watch, background=background)
        self._tracked, self._watch = Tracked(watch, watch.request.execution["tracking"]), watch
        follow_run(self, keeps_panel=True, background=background, interrupt_stops=True)
        return self

    def delete(self) -> None:
        """Remove the run's own files. Its exports, any other file and its MLflow record stay."""
        self._watch.refuse_deleted()
        announce(delete(self._watch))

    @overload
    def generate(self, prompts: str, **options: Unpack[Generating]) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def generate(self, prompts: "Iterable[Prompt]", **options: Unpack[Generating]) -> list[str]: ...

    @interruptible()
    def generate(
        self,
        prompts: "str | Iterable[Prompt]",
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        tools: object = None,
        stream: bool | Callable[[str], object] = False,
    ) -> str | list[str]:
        """Answers to a list of strings or conversations, behind the run's system prompt.

        They are greedy unless `temperature` is above 0. `max_new_tokens` defaults to twice the
        longest answer that was trained on and 64 at least, or 256 after plain text. `tools` are
        offered through the template, by default those that every training row had. With `stream`,
        one prompt's answer is printed as it comes, or given to that function piece by piece.
        """
        sampling = temperature, top_p, seed
        return generate(self._watch, prompts, max_new_tokens, sampling, tools, stream)

    @interruptible("With `to`, the same call goes on where it stopped.")
    def predict(
        self,
        data: object,
        constrain: bool | Literal["auto"] = "auto",
        *,
        schema: object = None,
        columns: Mapping[str, object] | None = None,
        max_new_tokens: int | None = None,
        to: str | os.PathLike[str] | None = None,
        engine: Literal["auto", "transformers", "vllm"] = "auto",
        probabilities: bool = False,
        offsets: bool = False,
        threshold: Threshold | str | None = None,
        fallback: object = None,
    ) -> Any:
        """The rows in their order, with `prediction`, and a `reason` where that is null.

        `data` is a source as in a recipe, or prompts. A Spark DataFrame gives one, and all else a
        pandas DataFrame. A label comes with its `confidence`, and JSON with a column for each field
        of the training answers, or of `schema`. With `to`, the rows are streamed to that file,
        whose path is returned, and a call that was cut off goes on where it stopped. `engine`
        is vLLM for a large table, where that is installed and there is a GPU. `probabilities` adds
        a column for each label, and `offsets` where each copied value starts and ends.

        Under a `threshold`, a row that is held back gets a null, a `reason` and a `best_guess`.
        `fallback` is a teacher or another run, which answers those rows, as `answered_by` tells.
        """
        from ftmagic.api.predicting import predict  # which imports pandas

        refuse_no_tokens(max_new_tokens)
        return predict(
            self._watch,
            data,
            constrain=constrain,
            schema=schema,
            columns=columns,
            max_new_tokens=max_new_tokens,
            to=to,
            engine=engine,
            probabilities=probabilities,
            offsets=offsets,
            threshold=threshold,
            fallback=fallback,
        )

    @interruptible()
    def threshold(
        self,
        accuracy: float | None = None,
        *,
        precision: float | None = None,
        recall: float | None = None,
        data: object = None,
        columns: Mapping[str, object] | None = None,
    ) -> Threshold:
        """The threshold that answers the most rows while one promise holds, with 95% confidence.

        `precision` and `recall` are those of the positive one of two labels. `data` holds labelled
        rows, and is by default the evaluation rows that chose nothing. Where these cannot prove
        the promise, the error says how many rows would, and what they do prove.
        """
        from ftmagic.api.thresholds import prove  # which imports scikit-learn

        targets = {"accuracy": accuracy, "precision": precision, "recall": recall}
        return prove(self._watch, targets, data, columns)

    @interruptible()
    def compare(self, data: object = None, *, limit: int | None = 20) -> "pd.DataFrame":
        """`prompt`, `base`, `tuned` and `reference` side by side. `tuned` is as it is scored.

        `data` is a source as in a recipe, or a list of prompts. The default is the evaluation rows,
        or else training rows. A conversation is asked up to its last answer, and a plain text is
        continued from its middle. Short answers also get `base_exact` and `tuned_exact`. `attrs`
        holds `exact_match` and `held_out_loss`.
        """
        from ftmagic.api.comparing import compare  # which imports pandas

        return compare(self._watch, data, limit)

    @interruptible()
    def evaluate(
        self,
        data: object = None,
        metrics: object = None,
        *,
        columns: Mapping[str, object] | None = None,
        against: "Run | str | None" = None,
    ) -> Evaluation:
        """Scores with their intervals, beside the base's, a baseline's and a constant answer's.

        `data` is a source as in a recipe, and by default the evaluation rows that chose nothing.
        `columns` names those of its columns that differ from the run's. `metrics` lists names and
        functions, the main one first. Left out, they follow from the kind of answers. `against` is
        another run, or a column with another system's answers, which takes the base's place.
        """
        from ftmagic.api.evaluating import evaluate  # which imports scikit-learn

        if not isinstance(against, Run | str | None):
            message = f"`against` is a {type(against).__name__}."
            raise FtmagicError(message, "Give a run, or the name of a column of `data`.")
        other = against._watch if isinstance(against, Run) else against
        return evaluate(self._watch, data, metrics, columns, other)

    @interruptible()
    def suspects(self, limit: int | None = 100) -> "pd.DataFrame":
        """Training rows, the likeliest to have a wrong answer first, as judged by models that did
        not see them. Each has its prompt's and its answer's columns, a `suggestion` and a `doubt`
        from 0 to 1. Rows that `corrections` has decided are left out."""
        from ftmagic.api.reviewing import suspects  # which imports scikit-learn

        return suspects(self._watch, limit)

    @interruptible()
    def review(self, to: object = None, *, data: object = None) -> "ReviewWidget":
        """A widget that walks through the suspects, and through a random sample to score on.

        Given a table of `predict`'s, first or as `data`, it walks through the rows that a
        threshold held back, which then become rows of the next run.

        Each decision is saved at once to the CSV file `to`, which a cell names as `corrections`.
        The default is the recipe's own, or else `NAME-corrections.csv`.
        """
        from ftmagic.api.reviewing import review  # which imports scikit-learn

        return review(self._watch, to, data)

    def load(self) -> "tuple[PreTrainedModel, PreTrainedTokenizerBase]":
        """The tuned model, in eval mode, and its tokenizer. They are yours to change and free."""
        if (adapter := self.adapter) and self._watch.facts.is_classifier:
            from ftmagic.inference.tuned_model import stock_classifier  # which imports torch

            return stock_classifier(adapter, self.recipe)
        tuned = take_model(self._watch)
        return tuned.model, tuned.tokenizer

    @overload
    def export(  # type: ignore[overload-overlap]
        self,
        format: Literal["script"],
        to: str | os.PathLike[str] | None = None,
        *,
        overwrite: bool = False,
    ) -> ScriptExport: ...

    @overload
    def export(
        self,
        format: str,
        to: str | os.PathLike[str] | None = None,
        *,
        name: str | None = None,
        quantization: str | None = None,
        private: bool = True,
        overwrite: bool = False,
        force: bool = False,
        threshold: Threshold | str | None = None,
    ) -> ModelExport: ...

    @interruptible()
    def export(
        self,
        format: str,
        to: str | os.PathLike[str] | None = None,
        *,
        name: str | None = None,
        quantization: str | None = None,
        private: bool = True,
        overwrite: bool = False,
        force: bool = False,
        threshold: Threshold | str | None = None,
    ) -> Export:
        """Write the model as `adapter`, `merged`, `gguf`, `mlflow` or `mlflow-chat`, or put it into
        `ollama` or on the `hub`, and try the result. `script` repeats the run in plain TRL.
        An encoder exports `merged`, `mlflow`, `hub` and `onnx`, and TF-IDF `mlflow`.

        `to` is a new or empty folder, by default in the run's. The `name` in MLflow's registry, in
        Ollama or on the Hub may stand in its place. A GGUF's `quantization` is `q8_0` by default,
        and `onnx` takes `int8`.
        `overwrite` replaces a model that is there. An export that fails its trial raises, and is
        not pushed, registered or left in Ollama, unless `force` is set. With a `threshold`, an
        `mlflow` model holds rows back as `predict` does.
        """
        from ftmagic.api.thresholds import proof_for  # which imports scikit-learn

        proof = None if threshold is None else proof_for(self._watch, threshold)
        tracker = self._tracked.tracker
        given = Arguments(to, name, quantization, private, overwrite, force, tracker, proof)
        return export(self._watch, format, given)

    @property
    def _state(self) -> RunState:
        return self._tracked.state

    @property
    def _is_deleted(self) -> bool:
        return self._watch.is_deleted

    def __fspath__(self) -> str:
        """The run's folder, which lets a recipe take `model: $run`."""
        self._watch.refuse_deleted()
        return str(self.path)

    def _view(self) -> View:
        if self._is_deleted:
            return View(Verdict("quiet", "Deleted", f"This run is no longer in `{self.path}`."))
        return progress_view(self._state, self.path)


def open_run(
    name_or_path: str | os.PathLike[str], *, model: str | os.PathLike[str] | None = None
) -> Run:
    """The run in that folder, or of that name. Opening starts nothing.

    Of several with the name, it takes one that is running or else the latest, and lists them.
    `model` is the folder to which its base has moved.
    """
    unreadable: list[Finding] = []
    watches = find_runs(name_or_path, unreadable)
    watch = next((each for each in watches if each.state.status == "running"), watches[0])
    if len(watches) > 1 or unreadable:
        announce(several_runs(watches, watch, unreadable))
    if model is not None:
        point_at_base(watch, os.fspath(model))
    return run_of(watch)


def run_of(watch: Watch) -> Run:
    return Run(Tracked(watch, watch.request.execution["tracking"]))


def follow_run(
    run: Run, *, keeps_panel: bool, background: bool = False, interrupt_stops: bool = False
) -> None:
    run._watch.refuse_deleted()
    view = view_for_here(keeps_panel)
    if background and run.status == "running":
        run._tracked.leave(view)
    elif run._tracked.follow(view, interrupt_stops=interrupt_stops):
        raise Interrupted(run)
    if run.status == "failed":
        raise RunError(run)


class RunError(FtmagicError):
    """A check refused the run, or it failed. `result` is the `Run`, or the `Report` of a check."""

    result: Run | Report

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
        status = result.status if isinstance(result, Run) else "stopped"
        super().__init__(f"The run is {'still ' if status == 'running' else ''}{status}.")
        self.result = result

    def _render_traceback_(self) -> list[str]:
        return [f"KeyboardInterrupt: {self}"]


def variable_for(name: str) -> str:
    return name if name.isidentifier() else "run"
