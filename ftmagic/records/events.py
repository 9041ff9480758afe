"""What a worker tells whoever follows it, and the state that those events add up to."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from ftmagic.records.base import Record
from ftmagic.records.facts import Facts
from ftmagic.records.findings import Finding

Goal = Literal["plan", "check", "train"]
Status = Literal["running", "finished", "stopped", "failed"]
StageName = Literal[
    "reading", "starting", "inspecting", "tokenizing", "downloading", "loading", "trial",
    "training", "stopping", "saving", "examining", "collating", "trying",
]  # fmt: skip


class Setting(Record):
    asked: str
    planned: str | None = None
    observed: str | None = None
    reason: str = ""
    detail: str = ""
    """What else the trial step saw of this setting."""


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
    """Since training began, padding not counted."""


class HeldOut(Record):
    kind: Literal["held_out"] = "held_out"
    step: int
    loss: float


class Ended(Record):
    kind: Literal["ended"] = "ended"
    status: Status
    failures: list[Finding] = []
    adapter: str | None = None
    """Relative to the run folder. Its files are whole once this event exists."""


Event = Annotated[Stage | Preflight | Step | HeldOut | Ended, Field(discriminator="kind")]


@dataclass
class RunState:
    name: str
    goal: Goal
    model: str
    preflight: Preflight
    stage: Stage = field(default_factory=lambda: Stage(name="starting"))
    steps: list[Step] = field(default_factory=list)
    held_out: list[HeldOut] = field(default_factory=list)
    ended: Ended | None = None

    def apply(self, event: Event) -> None:
        match event:
            case Stage():
                self.stage = event
            case Preflight():
                self.preflight = event
            case Step():
                self.steps.append(event)
            case HeldOut():
                self.held_out.append(event)
            case Ended():
                self.ended = event

    @property
    def facts(self) -> Facts:
        return self.preflight.facts

    @property
    def status(self) -> Status:
        return self.ended.status if self.ended else "running"

    @property
    def training_began(self) -> bool:
        return self.stage.name in ("training", "stopping", "saving")

    @property
    def findings(self) -> list[Finding]:
        return [*(self.ended.failures if self.ended else ()), *self.preflight.findings]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]
