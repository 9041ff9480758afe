"""A run's one MLflow run, fed from its events by a thread of the kernel, and without any row.

Only `MlflowClient` is used, which leaves the user's active run alone.
"""

import hashlib
import json
import os
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ftmagic.host import internals
from ftmagic.host.secrets import scrubbed
from ftmagic.host.survey import detect_runtime, read_signals
from ftmagic.messages import Finding, Occurrences, shortened
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.events import Evaluated, RunState, Step, report_dict
from ftmagic.records.facts import Facts
from ftmagic.records.files import write_once
from ftmagic.records.folder import RunFolder
from ftmagic.records.ladder import Rung
from ftmagic.runs.history import History
from ftmagic.runs.stages import stage_recipes
from ftmagic.runs.watch import Watch

if TYPE_CHECKING:
    from mlflow import MlflowClient


_IN_THE_RUN = "Its cause may quote a row, so it stands only in the run's own report."

_STATUSES = {"running": "RUNNING", "finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_METRICS = {"loss", "learning_rate", "grad_norm", "epoch", "tokens"}
_UID_TAG, _RECORDED_TAG = "ftmagic.uid", "ftmagic.recorded"
# What the strictest servers take. The recipe is attached whole.
_BATCH, _MOST_PARAMETERS, _LONGEST_VALUE = 900, 100, 250
_PING_SECONDS = 5

_SYNC_SECONDS, _RETRY_SECONDS, _POLL_SECONDS = 3.0, 20.0, 0.3
# An adapter can take this long to upload.
_LONGEST_WAIT = 600.0

_trackers: dict[tuple[RunFolder, str], "Tracker"] = {}

_Point = tuple[str, float, int, int]


def without_rows(state: RunState) -> RunState:
    """A check's message gives counts, and its evidence the rows. Any other message may do both."""
    checked, notices = (
        [each.model_copy(update={"evidence": ""}) for each in findings]
        for findings in (state.preflight.findings, state.notices)
    )
    preflight = {"facts": _facts(state.facts), "findings": checked}
    failures = {"failures": list(map(_bare, state.ended.failures))} if state.ended else {}
    return replace(
        state,
        preflight=state.preflight.model_copy(update=preflight),
        trained=state.trained and _facts(state.trained),
        ended=state.ended and state.ended.model_copy(update=failures),
        notes=list(map(_bare, state.notes)),
        notices=notices,
        rungs={number: _without_answers(each) for number, each in state.rungs.items()},
        samples=None,
        scored=None,
    )


def _without_answers(rung: Rung) -> Rung:
    """The words of a failure may quote a row."""
    reason = _IN_THE_RUN if rung.status == "dropped" else rung.reason
    return rung.model_copy(update={"answers": [], "reason": reason})


def _bare(finding: Finding) -> Finding:
    return Finding(id=finding.id, level=finding.level, message=_IN_THE_RUN, key=finding.key)


def _facts(facts: Facts) -> Facts:
    data, answers, sampled = facts.data, facts.answers, facts.sampled
    if data:
        images = data.images and data.images.model_copy(update={"thumbnails": []})
        faults = {fault: Occurrences(count=each.count) for fault, each in data.faults.items()}
        hidden: dict[str, object] = {"previews": [], "system": None, "tools": None}
        data = data.model_copy(update=hidden | {"images": images, "faults": faults})
    if answers:
        counts = {n: Occurrences(count=v.count) for n, v in answers if isinstance(v, Occurrences)}
        answers = answers.model_copy(update=counts)
    sampled = sampled and sampled.model_copy(update={"examples": []})
    if teaching := facts.teaching:  # an endpoint's reason may quote a row
        places = [place for each in teaching.unanswered.values() for place in each]
        teaching = teaching.model_copy(
            update={"unanswered": {_IN_THE_RUN: places} if places else {}}
        )
    bare = {"data": data, "answers": answers, "sampled": sampled, "teaching": teaching}
    return facts.model_copy(update=bare)


class Unreachable(Exception):
    pass


def ping(uri: str) -> None:
    if not uri.startswith(("http://", "https://")):
        return
    import requests

    try:
        requests.get(f"{uri.rstrip('/')}/health", timeout=_PING_SECONDS, allow_redirects=False)
    except requests.exceptions.SSLError:
        pass  # it answered, and MLflow may have been told to trust it
    except requests.RequestException:
        raise Unreachable(f"{scrubbed(uri)} does not answer.") from None


class MlflowRecord:
    def __init__(self, folder: RunFolder, uri: str, users_run: Any) -> None:
        self._folder, self.uri, self._users_run = folder, uri, users_run
        self._client: Any = None
        self._logged: dict[str, set[int]] = {}
        self._status, self._recorded, self._steps_logged = "", "", 0
        self.run_id: str | None = None

    def forget(self) -> None:
        """After a failure, only the store knows what it has."""
        self._client = None

    def sync(self, history: History, render: Callable[[RunState], str]) -> None:
        from mlflow.entities import Metric, RunStatus

        ping(self.uri)
        if self._client is None:
            self._connect(history)
        state, client, status = history.state, self._client, _STATUSES[history.state.status]
        # Until a model is chosen, the steps are those of one candidate after another.
        steps, held_out = ([], []) if state.is_choosing else (state.steps, state.held_out)
        points = [*_points(steps[self._steps_logged :], held_out), *_scores(state)]
        missing = [point for point in points if point[3] not in self._logged[point[0]]]
        for start in range(0, len(missing), _BATCH):
            batch = missing[start : start + _BATCH]
            client.log_batch(self.run_id, [Metric(*point) for point in batch], synchronous=True)
            for name, _, _, step in batch:
                self._logged[name].add(step)
        self._steps_logged = len(steps)
        outcome = f"attempt {history.attempt.number} {state.status}"
        if state.ended and self._recorded != outcome:
            self._log_candidates(history)
            self._log_outcome(history, render)
            client.set_tag(self.run_id, _RECORDED_TAG, outcome, synchronous=True)
            self._recorded = outcome
        if self._status != status:
            end_time = round(state.heard_at * 1000) if state.ended else None
            store = internals.store_of(client)  # `set_terminated` prints, from this thread
            store.update_run_info(self.run_id, RunStatus.from_string(status), end_time, None)
            self._status = status

    def _connect(self, history: History) -> None:
        import mlflow
        from mlflow.entities import Param

        client = mlflow.MlflowClient(self.uri)
        run = self._find(client, history) or self._create(client, history)
        self.run_id, self._status = run.info.run_id, run.info.status
        self._recorded = run.data.tags.get(_RECORDED_TAG, "")
        with suppress(OSError):  # a run that was only opened may be read-only
            write_once(self._note(run.info.run_id), b"")
        if not run.data.params:
            parameters = [Param(*pair) for pair in _flat(history.manifest.experiment)]
            client.log_batch(self.run_id, params=parameters[:_MOST_PARAMETERS], synchronous=True)
        self._logged = defaultdict(set)
        for name in run.data.metrics:
            self._logged[name] = {
                each.step for each in client.get_metric_history(self.run_id, name)
            }
        self._client, self._steps_logged = client, 0

    def _note(self, run_id: str) -> Path:
        """The name says it all, so that a note is never half written."""
        store = hashlib.sha256(scrubbed(self.uri).encode()).hexdigest()[:12]
        return self._folder.path / "mlflow" / f"{store}-{run_id}"

    def _find(self, client: "MlflowClient", history: History) -> Any:
        from mlflow.exceptions import MlflowException

        pattern = self._note("*")
        for note in pattern.parent.glob(pattern.name):
            try:
                run = client.get_run(note.name.partition("-")[2])
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
            else:
                if run.info.lifecycle_stage == "active":
                    return run
        # The answer to a request that made it may have been lost.
        query = f"tags.`{_UID_TAG}` = '{history.manifest.uid}'"
        return next(iter(client.search_runs([self._experiment()], query, max_results=1)), None)

    def _create(self, client: "MlflowClient", history: History) -> Any:
        manifest = history.manifest
        tags = {_UID_TAG: manifest.uid, "ftmagic.path": str(self._folder.path)}
        tags |= {"mlflow.parentRunId": self._users_run.info.run_id} if self._users_run else {}
        if self.uri.startswith("databricks"):  # whose lineage is read from these
            from mlflow.tracking.context.registry import resolve_tags

            tags = resolve_tags(tags)
        began = round(manifest.created.timestamp() * 1000)
        return client.create_run(self._experiment(), began, tags, manifest.name)

    def _experiment(self) -> str:
        if self._users_run:
            return str(self._users_run.info.experiment_id)
        if (current := internals.current_experiment()) is None:  # on Databricks, in a script
            raise LookupError("There is no current experiment. Call `mlflow.set_experiment(NAME)`.")
        return str(current)

    def _log_candidates(self, history: History) -> None:
        """A child run for each candidate that a sweep, or the choice of a model, is done with."""
        from mlflow.entities import Metric, Param, RunStatus

        client, state, parent = self._client, history.state, "mlflow.parentRunId"
        if not (decided := list(_decided(state))):
            return
        experiment = client.get_run(self.run_id).info.experiment_id
        found = client.search_runs([experiment], f"tags.`{parent}` = '{self.run_id}'")
        children = {each.info.run_name: each for each in found}
        for number, status, keys, points in decided:
            name, tags = f"{state.name}-{number}", {parent: self.run_id, "ftmagic.outcome": status}
            child = (children.get(name) or client.create_run(experiment, None, tags, name)).info
            if child.status != "FINISHED":
                metrics = [Metric(*point) for point in points]
                parameters = [Param(key, str(value)) for key, value in keys.items()]
                client.log_batch(child.run_id, metrics, parameters, synchronous=True)
                finished = RunStatus.FINISHED, round(state.heard_at * 1000)
                internals.store_of(client).update_run_info(child.run_id, *finished, None)

    def _log_outcome(self, history: History, render: Callable[[RunState], str]) -> None:
        from mlflow.entities import RunTag

        state, client = without_rows(history.state), self._client
        *earlier, (_, recipe) = stage_recipes(history)
        texts = {
            **{f"stage-{n}-{name}.yaml": text for n, (name, text) in enumerate(earlier, 1)},
            "recipe.yaml": recipe,
            "report.json": json.dumps(report_dict(state), indent=1),
            "report.html": f'<meta charset="utf-8">{render(state)}',
        }
        with tempfile.TemporaryDirectory() as folder:
            for name, text in texts.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            client.log_artifacts(self.run_id, folder)
        if state.status == "finished":
            Checkpoint(self._folder.adapter).refuse_damage()
            client.log_artifacts(self.run_id, str(self._folder.adapter), "adapter")
        # Tags, because a resumed run may be planned anew, and a parameter cannot change.
        seen = {name: s.observed or s.planned for name, s in state.preflight.settings.items()}
        tags = [RunTag(f"ftmagic.{name}", value) for name, value in seen.items() if value]
        tags += [RunTag("ftmagic.model", state.chosen.model)] if state.chosen else []
        client.log_batch(self.run_id, tags=tags, synchronous=True)


def _decided(state: RunState) -> Iterator[tuple[int, str, Mapping[str, object], list[_Point]]]:
    for each in state.candidates.values():
        if each.status in ("dropped", "won"):
            yield each.number, each.status, each.keys, [*_points([], each.rounds)]
    for rung in state.rungs.values() if state.chosen else ():
        if rung.status != "skipped":
            figures = {rung.metric: rung.score, "rows_per_second": rung.rows_per_second}
            figures, at = figures | {"seconds": rung.seconds}, round(state.heard_at * 1000)
            points = [(name, n, at, 0) for name, n in figures.items() if n is not None]
            yield rung.number, rung.status, {"model": rung.model}, points


def _points(steps: list[Step], held_out: list[Evaluated]) -> Iterator[_Point]:
    """Name, value, time and step. With the event's own time, a repeat is the very same row."""
    for step in steps:
        for name, value in (step.model_dump(include=_METRICS) | step.metrics).items():
            if value is not None:
                yield name, value, round(step.at * 1000), step.step
    for point in held_out:
        for name, value in {"loss": point.loss, **point.metrics}.items():
            if value is not None:
                yield f"eval_{name}", value, round(point.at * 1000), point.step


def _scores(state: RunState) -> Iterator[_Point]:
    """The closing ones, such as `tuned_accuracy` and `base_accuracy`."""
    if scored := state.scored:
        for side, scores in scored.summary.scores.items():
            for name, score in scores.items():
                yield f"{side}_{name}", score.value, round(scored.at * 1000), state.adapter_step


def _flat(keys: dict[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in keys.items():
        if isinstance(value, dict) and not prefix:
            yield from _flat(value, f"{name}.")
        elif value is not None:
            items = value if isinstance(value, list) else [value]
            words = (each.get("source", each) if isinstance(each, dict) else each for each in items)
            yield prefix + name, shortened(scrubbed(", ".join(map(str, words))), _LONGEST_VALUE)


def wants_tracking(asked: str | Sequence[str]) -> bool:
    if asked != "auto":
        return "mlflow" in asked
    loaded = sys.modules.get("mlflow")
    has_uri = os.environ.get("MLFLOW_TRACKING_URI") or (loaded and loaded.is_tracking_uri_set())
    return bool(has_uri) or detect_runtime(read_signals()).name == "databricks"


class Tracker:
    """Whatever fails here is kept in `problem`, and tried again. It never reaches training."""

    def __init__(self, folder: RunFolder, render: Callable[[RunState], str]) -> None:
        self._folder, self._render = folder, render
        self._thread: threading.Thread | None = None
        self._is_asked = False
        self.record: MlflowRecord | None = None
        self.problem: str | None = None

    @classmethod
    def of(cls, folder: RunFolder, render: Callable[[RunState], str]) -> "Tracker":
        """The one tracker for each run and store, so that attaching twice does not write twice."""
        try:
            import mlflow
        except Exception as error:
            (tracker := cls(folder, render)).problem = f"`import mlflow` fails: {error}"
            return tracker
        tracker = _trackers.setdefault((folder, mlflow.get_tracking_uri()), cls(folder, render))
        tracker._is_asked = True
        if not (tracker._thread and tracker._thread.is_alive()):
            # The user's open run is known only to the thread that opened it.
            record = MlflowRecord(folder, mlflow.get_tracking_uri(), mlflow.active_run())
            tracker.record, tracker.problem = record, None
            tracker._thread = threading.Thread(target=tracker._feed, args=(record,), daemon=True)
            tracker._thread.start()
        return tracker

    def wait(self) -> None:
        """Wait for the record of a run that has ended, as long as the server is there to take
        it."""
        deadline = time.monotonic() + _LONGEST_WAIT
        while self.record and self._thread and self._thread.is_alive():
            self._thread.join(_SYNC_SECONDS)
            try:
                # MLflow's client retries for minutes before it gives up.
                if self._thread.is_alive():
                    ping(self.record.uri)
            except Unreachable as error:
                self.problem = str(error)
                return
            if time.monotonic() > deadline:
                self.problem = "It is still being written."
                return

    @property
    def finding(self) -> Finding | None:
        if not self.problem:
            run_id = self.record and self.record.run_id
            message = f"Recorded as the MLflow run `{run_id}`."
            return Finding(id="mlflow-unreachable", level="ok", message=message) if run_id else None
        name = self._folder.path.parent.name
        is_remote = bool(self.record and self.record.uri.startswith(("http", "databricks")))
        local = " A local store needs `%pip install mlflow`, and a URI like `sqlite:///mlflow.db`."
        return Finding(
            id="mlflow-unreachable",
            level="warning",
            message="The MLflow record is incomplete. The run itself is not affected.",
            fix=f"Once MLflow works, `%finetune attach {name}` completes it."
            + ("" if is_remote else local),
            evidence=self.problem,
        )

    def _feed(self, record: MlflowRecord) -> None:
        with suppress(Exception):  # the run's folder was removed
            watch, due = Watch(self._folder), 0.0
            while True:
                self._is_asked = False
                watch.refresh()
                has_ended = watch.state.ended is not None
                if has_ended or time.monotonic() >= due:
                    self._sync(record, watch)
                    due = time.monotonic() + (_RETRY_SECONDS if self.problem else _SYNC_SECONDS)
                if has_ended and not self._is_asked:  # as by a resume, during that last sync
                    return
                time.sleep(_POLL_SECONDS)

    def _sync(self, record: MlflowRecord, watch: Watch) -> None:
        try:
            record.sync(watch, self._render)
            self.problem = None
        except Exception as error:
            record.forget()
            is_ours = isinstance(error, Unreachable)
            reason = str(error) if is_ours else f"{type(error).__name__}: {error}"
            self.problem = " ".join(scrubbed(reason).split())[:400]
