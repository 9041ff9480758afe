"""What a worker tells whoever follows it, the state that this adds up to, and that as a report."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from ftmagic.messages import Finding, Record
from ftmagic.records.facts import Completion, Facts
from ftmagic.records.ladder import Rung
from ftmagic.records.scores import Summary, scale_of

HEARTBEAT_SECONDS = 30.0
"""A living worker writes at least about this often."""

Goal = Literal["plan", "check", "train"]
Status = Literal["running", "finished", "stopped", "failed"]
StageName = Literal[
    "reading", "starting", "inspecting", "tokenizing", "downloading", "loading", "trial",
    "training", "evaluating", "checkpointing", "saving", "examining", "collating", "trying",
    "sampling", "scoring", "answering", "sweeping", "timing", "embedding", "fitting", "teaching",
]  # fmt: skip


class Setting(Record):
    asked: str
    planned: str | None = None
    observed: str | None = None
    reason: str = ""
    detail: str = ""
    """What else the trial step saw of this setting."""


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    detail: str = ""


class Stage(Record):
    kind: Literal["stage"] = "stage"
    name: StageName
    done: int = 0
    total: int | None = None


class Preflight(Record):
    """The whole panel so far. Each replaces the one before."""

    kind: Literal["preflight"] = "preflight"
    facts: Facts
    settings: dict[str, Setting]
    findings: list[Finding]


class Step(Record):
    kind: Literal["step"] = "step"
    step: int
    loss: float
    seconds: float
    epoch: float
    learning_rate: float
    grad_norm: float | None
    tokens: int
    """The tokens since training began, padding not counted."""
    memory_bytes: int | None = None
    """On CUDA the peak of tensors so far; elsewhere what the worker holds now."""
    at: float = 0
    metrics: dict[str, float] = {}
    """The method's own, such as `reward` or `margin`."""


class Evaluated(Record):
    kind: Literal["held_out"] = "held_out"
    step: int
    loss: float | None = None
    """GRPO has none."""
    at: float = 0
    metrics: dict[str, float] = {}
    rewards: list[float] = []
    """In GRPO, the reward of each prompt."""
    plateau: float | None = None
    """In a sweep, the loss of guessing the label, where this one is about as high."""
    test: "Evaluated | None" = None
    """The method's figures on the rows that choose nothing. Only the closing score reads them."""


def loss_of_source(number: int) -> str:
    """The name of a source's loss among an evaluation's metrics.

    Sources count from 1, `data` before `eval_data`.
    """
    return f"loss_source_{number}"


def score_of(point: Step | Evaluated, name: str) -> float | None:
    return point.loss if name == "loss" else point.metrics.get(name)


def sort_key(point: Evaluated, metric: str) -> tuple[float, float]:
    """Higher is better. Of two with the same score, that is the one with the lower loss."""
    loss = point.loss or 0
    score = scale_of(metric).sign * (
        loss if metric == "loss" else point.metrics.get(metric, math.nan)
    )
    return (score, -loss) if math.isfinite(score + loss) else (-math.inf, 0)


def ranked(points: Sequence[Evaluated], metric: str) -> list[Evaluated]:
    """The evaluations of trained weights that have this metric, from the best to the worst."""
    known = (each for each in points if each.step and score_of(each, metric) is not None)
    return sorted(known, key=lambda each: sort_key(each, metric), reverse=True)


def is_out_of_patience(ranking: Sequence[Evaluated], patience: int | None) -> bool:
    """Whether that many evaluations have followed the best one, which leads `ranking`."""
    return bool(patience and sum(each.step > ranking[0].step for each in ranking) >= patience)


class Candidate(Record):
    """A candidate of a sweep. Each event replaces the one before with its number."""

    kind: Literal["candidate"] = "candidate"
    number: int
    keys: dict[str, Any]
    status: Literal["waiting", "training", "dropped", "won"] = "waiting"
    rounds: list[Evaluated] = []
    """How each short run ended."""
    curve: list[tuple[int, float]] = []
    """Some steps of the latest short run, each with the method's score."""
    seconds: float = 0


class Kept(Record):
    """The weights that the run ends with."""

    kind: Literal["kept"] = "kept"
    step: int


class Scored(Record):
    kind: Literal["scored"] = "scored"
    summary: Summary
    at: float


class Samples(Record):
    """The best and the worst completion of one prompt. Each replaces the one before."""

    kind: Literal["samples"] = "samples"
    step: int
    completions: list[Completion]


class Began(Record):
    """Training goes on after this step. What an earlier attempt did beyond it is void."""

    kind: Literal["began"] = "began"
    step: int


class Saved(Record):
    kind: Literal["saved"] = "saved"
    step: int


class Heartbeat(Record):
    kind: Literal["pulse"] = "pulse"
    at: float


class Ended(Record):
    kind: Literal["ended"] = "ended"
    status: Status
    failures: list[Finding] = []
    adapter: str | None = None
    """Relative to the run folder. Its files are whole once this event exists."""


Event = Annotated[
    Stage
    | Preflight
    | Began
    | Step
    | Evaluated
    | Samples
    | Saved
    | Heartbeat
    | Ended
    | Candidate
    | Rung
    | Kept
    | Scored,
    Field(discriminator="kind"),
]


@dataclass
class RunState:
    name: str
    goal: Goal
    model: str
    preflight: Preflight
    stage: Stage = field(default_factory=lambda: Stage(name="starting"))
    steps: list[Step] = field(default_factory=list)
    held_out: list[Evaluated] = field(default_factory=list)
    samples: Samples | None = None
    candidates: dict[int, Candidate] = field(default_factory=dict)
    rungs: dict[int, Rung] = field(default_factory=dict)
    kept_step: int | None = None
    scored: Scored | None = None
    ended: Ended | None = None
    began_after: int | None = None
    """The step after which the present attempt took up training."""
    trained: Facts | None = None
    """The facts of the last attempt that got as far as training."""
    execution: dict[str, Any] = field(default_factory=dict)
    trained_execution: dict[str, Any] = field(default_factory=dict)
    saved_step: int | None = None
    saved_at: float = 0
    heard_at: float = 0
    stage_began: float = 0
    notes: list[Finding] = field(default_factory=list)

    # These are known only to whoever follows the run.
    notices: list[Finding] = field(default_factory=list)
    tracking: Finding | None = None
    is_stopping: bool = False
    stopping_since: float = -math.inf
    was_found: bool = False
    """The recipe had this run already, so nothing was started."""

    def begin_attempt(self, preflight: Preflight, execution: dict[str, object], at: float) -> None:
        self.execution = execution
        self.preflight, self.stage, self.heard_at = preflight, Stage(name="starting"), at
        self.ended, self.began_after, self.is_stopping = None, None, False

    def apply(self, event: Event) -> None:
        match event:
            case Heartbeat():
                self.heard_at = event.at
            case Began():
                self.began_after, self.trained = event.step, self.facts
                self.kept_step = self.scored = None
                self.trained_execution, self.saved_step = self.execution, event.step or None
                self.steps = [each for each in self.steps if each.step <= event.step]
                self.held_out = [p for p in self.held_out if event.step and p.step <= event.step]
            case Saved():
                self.saved_step, self.saved_at = event.step, self.heard_at
            case Stage():
                self.stage, self.stage_began = event, self.heard_at
            case Preflight():
                self.preflight = event
                self.trained = event.facts if self.training_began else self.trained
            case Step():
                self.steps.append(event)
            case Evaluated():
                self.held_out.append(event)
            case Samples():
                self.samples = event
            case Candidate():
                self.candidates[event.number] = event
            case Rung():
                self.rungs[event.number] = event
            case Kept():
                self.kept_step = event.step
            case Scored():
                self.scored = event
            case Ended():
                self.ended = event

    @property
    def facts(self) -> Facts:
        return self.preflight.facts

    @property
    def status(self) -> Status:
        return self.ended.status if self.ended else "running"

    @property
    def adapter_step(self) -> int:
        """The step after which the run's adapter, or its last checkpoint, was saved."""
        name = ((self.ended and self.ended.adapter) or "").rpartition("/")[2]
        if self.status == "finished" and self.trained and self.trained.plan:
            return self.kept_step or self.trained.plan.updates
        return int(name) if name.isdecimal() else self.last_step

    @property
    def lacks_scores(self) -> bool:
        """Whether it has finished without the scores that were due, as after a stop or a kill."""
        facts = self.trained
        if self.status != "finished" or self.scored or not (facts and facts.scoring):
            return False
        return bool(facts.scoring.rows or facts.scoring.test_rows)

    @property
    def winner(self) -> Candidate | None:
        return next((each for each in self.candidates.values() if each.status == "won"), None)

    @property
    def chosen(self) -> Rung | None:
        """The model that `model: auto` or a list came to."""
        return next((each for each in self.rungs.values() if each.status == "won"), None)

    @property
    def is_choosing(self) -> bool:
        return bool(self.rungs) and not self.chosen

    @property
    def last_step(self) -> int:
        return self.steps[-1].step if self.steps else 0

    @property
    def training_began(self) -> bool:
        return self.began_after is not None

    @property
    def findings(self) -> list[Finding]:
        failures = self.ended.failures if self.ended else ()
        others = (*self.notes, *self.notices, *filter(None, [self.tracking]))
        return [*failures, *others, *self.preflight.findings]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]


def passed(state: RunState) -> bool:
    """Whether everything that was asked for has been checked, without an error."""
    return not state.errors and (state.training_began or state.status == "finished")


def expected_seconds(facts: Facts) -> float | None:
    """The time of the steps that are left and their evaluations, at the trial's pace for a
    token."""
    plan, seen = facts.plan, facts.observed
    if not (plan and seen and plan.tokens_per_update and seen.step_seconds):
        return None
    left: float = plan.updates - (facts.resume.step if facts.resume else 0)
    left *= 1 + (facts.scoring.steps_worth if facts.scoring else 0) / plan.updates
    pace, each = seen.step_seconds / max(seen.rows * seen.row_length, 1), plan.tokens_per_update
    if sampled := facts.sampled:
        per_completion = sampled.mean_tokens * pace + sampled.seconds_per_group / sampled.group_size
        return left * plan.batch_size * per_completion / plan.processes
    return left * each * pace / plan.processes


def report_dict(state: RunState) -> dict[str, Any]:
    facts = state.facts
    return {
        "ok": passed(state),
        "runtime": facts.host.runtime.name,
        "host": _plain(facts.host),
        "device": _plain(facts.device),
        "model": _plain(facts.model),
        "trainer": _plain(facts.trainer),
        "installation": _plain(facts.installation),
        "settings": {name: _plain(value) for name, value in state.preflight.settings.items()},
        "observed": _observed(state),
        "memory": _memory(state),
        "plan": _plain(facts.plan),
        "answers": _plain(facts.answers),
        "scoring": _plain(facts.scoring) | {"kept_step": state.kept_step},
        "candidates": [
            _plain(it.model_copy(update={"answers": []})) for it in state.rungs.values()
        ],
        "sampled": _plain(facts.sampled),
        "expected_seconds": expected_seconds(facts),
        "data": _data(state),
        "teacher": _plain(facts.teaching),
        "corrections": _plain(facts.correcting),
        "findings": [_plain(finding) for finding in state.findings],
    }


def _observed(state: RunState) -> dict[str, object]:
    if observed := state.facts.observed:
        return _plain(observed) | {"layers_recomputed": len(observed.recomputed)}
    trainable = state.facts.trainer and state.facts.trainer.trainable_parameters
    unknown = dict.fromkeys(("layers", "layers_recomputed", "peak_bytes"))
    return unknown | {"trainable_parameters": trainable}


def _memory(state: RunState) -> dict[str, object]:
    if plan := state.facts.plan:
        return _plain(plan.memory) | {"predicted_bytes": plan.memory.predicted_bytes}
    return dict.fromkeys(("predicted_bytes", "limit_bytes", "by_component"))


def _data(state: RunState) -> Mapping[str, object]:
    sources = {"sources": [_plain(source) for source in state.facts.sources]}
    if data := state.facts.data:
        shown = {key: each for key, each in _plain(data).items() if key != "left_out_numbers"}
        return shown | {"rows_truncated": data.having("cut").count} | sources
    keys = ("rows", "rows_dropped", "rows_truncated", "tokens", "trained_tokens")
    return dict.fromkeys(keys) | sources


def _plain(record: Record | None) -> dict[str, Any]:
    # Through text, so that a loss of NaN becomes a string and the result is strict JSON.
    return dict(json.loads(record.model_dump_json())) if record else {}
