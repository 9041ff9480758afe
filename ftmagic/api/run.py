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
    """A training run. It reads its folder at each use, so it keeps up with background training."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked, self._watch = tracked, tracked.watch

    @property
    def name(self) -> str:
        """The name that the run's cell or `train` gave it."""
        return self._watch.manifest.name

    @property
    def status(self) -> Status | Literal["deleted"]:
        """`running`, `finished`, `stopped` or `failed`, or `deleted` once the run's folder is
        gone."""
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
        """The run's recipe, with the chosen model and a sweep's best settings filled in.

        A notebook variable appears by its name, and not by its value.
        """
        return self._watch.recipe

    @property
    def task(self) -> "Task":
        """What the run predicts: its `kind`, its `prompt_columns` and `answer_columns`, and its
        `labels` or its `schema`."""
        return self._watch.task

    @property
    def adapter(self) -> Path:
        """The folder with the trained weights.

        PEFT loads it, or after full fine-tuning transformers does. For a run that did not finish,
        it is the last checkpoint.
        """
        return self._watch.adapter()

    @property
    def history(self) -> "pd.DataFrame":
        """A DataFrame with a row for each optimizer step.

        The columns are `step`, `loss`, `seconds`, `epoch`, `learning_rate`, `grad_norm`, `tokens`,
        `memory_bytes` and the method's own figures. fp16 adds `skipped` and `loss_scale`.
        `eval_loss` and `eval_METRIC` are filled at the steps that were evaluated.
        """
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
        """The run's final scores.

        This is None if the run has no evaluation set, or has not ended. If a stop or a kill
        interrupted the scoring, the scores are computed now.
        """
        if self._watch.latest().lacks_scores:
            from ftmagic.api.evaluating import closing_scores  # which imports scikit-learn

            scores = closing_scores(self._watch)
        else:
            scores = self._watch.folder.scores()
        return Evaluation(scores) if scores else None

    @property
    def candidates(self) -> "pd.DataFrame":
        """A DataFrame with a row for each candidate that was compared.

        After a sweep, a row has the candidate's settings and the result of its longest short run.
        After `model: auto` or a list, a row has the `model`, its `status`, its `score` by the main
        `metric`, its `seconds` and `rows_per_second`, and the `reason` if it was left out.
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
        """Finish the present step, save a checkpoint and stop.

        If you interrupt this call, the run ends at once.
        """
        if self.status == "running":
            ask_to_stop(self._watch)
            view = view_for_here(keeps_panel=False)
            self._tracked.follow(view, interrupt_stops=True)
        return self

    def resume(
        self, model: str | os.PathLike[str] | None = None, *, background: bool = False
    ) -> Self:
        """Continue from the last checkpoint, with the rows and the recipe in the run's folder.

        If the base model has moved, give its new folder as `model`.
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
        """Answer a list of strings or conversations, with the run's system prompt.

        Decoding is greedy unless `temperature` is above 0. `max_new_tokens` defaults to twice the
        longest training answer, and at least 64. After training on plain text it defaults to 256.
        `tools` are offered through the chat template, and default to those that every training row
        had. With `stream=True`, a single prompt's answer is printed as it comes. `stream` can also
        be a function, which gets the answer piece by piece.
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
        """Return the rows of `data` in their order, each with its `prediction`.

        `data` is a source as in a recipe, or a list of prompts. A Spark DataFrame gives a Spark
        DataFrame, and anything else a pandas DataFrame. A null prediction has a `reason`. A label
        comes with its `confidence`, and JSON with a column for each field of the training answers
        or of `schema`. `probabilities` adds a column for each label, and `offsets` adds where each
        copied value starts and ends.

        With `to`, the rows are streamed to that file, and its path is returned. If the call is
        interrupted, the same call continues where it stopped. `engine="auto"` uses vLLM for a large
        table, if vLLM is installed and there is a GPU.

        With a `threshold`, a row that is held back gets a null, a `reason` and a `best_guess`.
        `fallback` is a teacher or another run that answers those rows. The column `answered_by`
        then says which of the two answered.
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
        """Find the threshold that answers the most rows and keeps one promise, with 95% confidence.

        `precision` and `recall` are for binary classification, and refer to the positive label.
        `data` holds labelled rows, and defaults to the run's test rows. If the rows cannot prove
        the promise, the error says how many rows would, and what these rows do prove.
        """
        from ftmagic.api.thresholds import prove  # which imports scikit-learn

        targets = {"accuracy": accuracy, "precision": precision, "recall": recall}
        return prove(self._watch, targets, data, columns)

    @interruptible()
    def compare(self, data: object = None, *, limit: int | None = 20) -> "pd.DataFrame":
        """Show each `prompt` with its `base`, `tuned` and `reference` answers side by side.

        `data` is a source as in a recipe, or a list of prompts. It defaults to the evaluation rows,
        or to training rows if there are none. The tuned model answers as it does when it is scored.
        A conversation is asked up to its last answer, and a plain text is continued from its
        middle. Short answers also get the columns `base_exact` and `tuned_exact`. The result's
        `attrs` holds `exact_match` and `held_out_loss`.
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
        """Score the tuned model beside the base model, a baseline and a constant answer.

        `data` is a source as in a recipe, and defaults to the run's test rows. If its columns have
        other names than in training, give them in `columns`. `metrics` lists names and functions,
        with the main metric first, and defaults to those that suit the kind of answer. `against` is
        another run, or a column with another system's answers, and takes the base model's place.
        """
        from ftmagic.api.evaluating import evaluate  # which imports scikit-learn

        if not isinstance(against, Run | str | None):
            message = f"`against` is a {type(against).__name__}."
            raise FtmagicError(message, "Give a run, or the name of a column of `data`.")
        other = against._watch if isinstance(against, Run) else against
        return evaluate(self._watch, data, metrics, columns, other)

    @interruptible()
    def suspects(self, limit: int | None = 100) -> "pd.DataFrame":
        """The training rows whose answers are most likely to be wrong, with the likeliest first.

        Each row is judged by models that were not fitted on it. A row has its prompt and answer
        columns, a `suggestion`, and a `doubt` from 0 to 1. Rows that are already in `corrections`
        are left out.
        """
        from ftmagic.api.reviewing import suspects  # which imports scikit-learn

        return suspects(self._watch, limit)

    @interruptible()
    def review(self, to: object = None, *, data: object = None) -> "ReviewWidget":
        """Open a widget that walks you through the suspects, and a random sample to score on.

        Given a table from `predict`, as the first argument or as `data`, the widget shows the rows
        that a threshold held back. Your answers to them become rows of the next run.

        Each decision is saved at once to the CSV file `to`, which a cell can name as `corrections`.
        `to` defaults to the recipe's own file, or else to `NAME-corrections.csv`.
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
        """Export the model, and test that the export answers as the run does.

        A decoder's `format` is `adapter`, `merged`, `gguf`, `mlflow`, `mlflow-chat`, `ollama` or
        `hub`. `script` writes a script that repeats the run in plain TRL. An encoder exports
        `merged`, `mlflow`, `hub` and `onnx`, and TF-IDF only `mlflow`.

        `to` is a new or empty folder, and defaults to one inside the run's folder. `name` is the
        model's name in MLflow's registry, in Ollama or on the Hub, and may also be given as `to`.
        `quantization` defaults to `q8_0` for GGUF, and can be `int8` for ONNX. `overwrite` replaces
        an existing model. With a `threshold`, an `mlflow` model holds rows back as `predict` does.

        An export that fails its test raises an error, and is not pushed, registered or left in
        Ollama, unless `force` is set.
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
    """Open the run in that folder, or with that name. Opening a run does not start it.

    If several runs have the name, they are listed, and the running one or else the latest is
    returned. If the base model has moved, give its new folder as `model`.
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
