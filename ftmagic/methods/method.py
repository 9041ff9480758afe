"""What a training method tells the rest of ftmagic, such as its rows. Nothing here needs torch."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import JsonValue

from ftmagic.messages import Finding
from ftmagic.records.costs import StepShape, Technique
from ftmagic.records.data import Data, RowKind
from ftmagic.records.events import Evaluated, Figure, Setting
from ftmagic.records.facts import Device, Facts, Reference
from ftmagic.records.model import Model
from ftmagic.serving.turns import Row

if TYPE_CHECKING:
    from ftmagic.engine.trainer import BaseTrainer


# docs/defaults.md has the study behind these.
_NARROW = 576
_SHORT, _LONG, FALL_WITH_STEPS = 60, 480, 1 / 3
_STUDIED_ALPHA, _LEAST_SHARE = 32, 1 / 4


@dataclass(frozen=True)
class ExtraColumn:
    """A number that a method needs for each row, beside its text."""

    role: str
    title: str
    """What the form calls it."""
    names: tuple[str, ...]
    """The columns that play the role without being named in `columns`, the best first."""
    read: Callable[[str], float | None]
    """Reads the value from a cell's text. None refuses the row."""
    expects: str


@dataclass(frozen=True)
class Rows:
    kind: RowKind
    forms: Mapping[str, tuple[str, ...]]
    """The sets of roles that make a row, each under the words that describe it."""
    extras: tuple[ExtraColumn, ...] = ()
    train_on: str = "auto"
    """Which tokens carry loss, where the recipe does not say."""
    has_good_answer: Callable[[Row], bool] = lambda row: True
    """Whether the row's answer is one that the model's can be compared with."""

    @property
    def roles(self) -> set[str]:
        return {role for roles in self.forms.values() for role in roles}

    @property
    def own_roles(self) -> set[str]:
        """The columns' roles that the other methods refuse."""
        return {each.role for each in self.extras} | (self.roles & {"image"})

    def as_record(self, record: Mapping[str, object]) -> Mapping[str, object]:
        """A stored `Row` may be read again as a source, with its extras as columns once more."""
        stored = record.get("extras")
        if not self.extras or not isinstance(stored, dict):
            return record
        return {**record, **{e.role: stored[e.role] for e in self.extras if e.role in stored}}


@dataclass(frozen=True)
class Method:
    """The class describes the method, and an instance adds what one recipe says of it."""

    name: ClassVar[str]
    """The method's name, which in capitals also starts the names of TRL's config and trainer."""
    title: ClassVar[str]
    learns_from: ClassVar[str]
    rows: ClassVar[Rows]
    lora_rate: ClassVar[float] = 1e-5
    """The default learning rate of LoRA where no `narrow_rate` was studied."""
    narrow_rate: ClassVar[float | None] = None
    """The default learning rate of LoRA in a short run on a narrow model, where it was studied."""
    fall_with_width: ClassVar[float] = 0.85
    defaults: ClassVar[Mapping[str, JsonValue]] = {}
    """The defaults of the fields under `trainer` that the plan depends on."""
    own_keys: ClassVar[tuple[str, ...]] = ()
    """The recipe keys that it takes and other methods refuse."""
    row_noun: ClassVar[str] = "row"
    score: ClassVar[str] = "loss"
    """The metric that is charted, because it tells whether the run is learning."""
    judged_by: ClassVar[str] = "loss"
    """The metric of its own evaluations that tells the better of two sets of weights."""
    metric: ClassVar[str] = ""
    """What the closing scores call that, where no answers are compared."""
    base_words: ClassVar[str] = "the model as this run began"
    is_supervised: ClassVar[bool] = False
    samples: ClassVar[bool] = False
    """Whether it learns from completions that it generates at each step."""
    evaluates_in_trial: ClassVar[bool] = False
    """Whether evaluation takes a path of its own, which the trial step must also try."""

    options: Mapping[str, JsonValue] = field(default_factory=dict)
    """The recipe's `trainer`."""
    batch_size: int = 1
    has_lora: bool = True
    rewards: int = 0
    is_sharded: bool = False

    @classmethod
    def trainer_class(cls) -> "type[BaseTrainer]":
        found: type[BaseTrainer] = import_module(f"{__package__}.{cls.name}.trainer").MethodTrainer
        return found

    @classmethod
    def trl_name(cls, of: str) -> str:
        return f"{cls.name.upper()}{of}"

    def usual_rate(self, width: int | None, steps: int, alpha: float = _STUDIED_ALPHA) -> float:
        """The learning rate for a model of this hidden size.

        Full fine-tuning takes a tenth of LoRA's.
        """
        rate = self.lora_rate
        if width and self.narrow_rate:
            rate = self.narrow_rate * min(_NARROW / width, 1) ** self.fall_with_width
            rate *= (_SHORT / min(max(steps, _SHORT), _LONG)) ** FALL_WITH_STEPS
            rate = max(rate * min(_STUDIED_ALPHA / alpha, 1), self.lora_rate * _LEAST_SHARE)
        return float(f"{rate / (1 if self.has_lora else 10):.2g}")

    def option(self, name: str) -> Any:
        return self.options.get(name, self.defaults.get(name))

    def config_fields(self) -> dict[str, JsonValue]:
        """What TRL's config must say, whatever the user's fields are."""
        return {"max_length": None}

    def mistakes(self) -> Iterable[Finding]:
        """Mistakes in keys that are each valid, and that this method cannot take together."""
        return ()

    @property
    def rows_per_step(self) -> int:
        return self.batch_size

    @property
    def batch_words(self) -> str:
        return f"{self.row_noun}s per optimizer step"

    @property
    def has_dropout(self) -> bool:
        return self.option("disable_dropout") is False

    def stock_only(self) -> dict[Technique, str]:
        """The techniques of the fast path that it cannot use, each with the reason."""
        return {}

    def accumulation_effects(self) -> list[str]:
        """Why other micro-batches would change what is learnt, beyond rounding."""
        return []

    def as_computed(self, step: StepShape, techniques: Collection[Technique]) -> StepShape:
        return step.as_computed(techniques)

    def reference(self, *, continues: bool) -> Reference | None:
        """What the model is kept near to. `continues` is for a run that starts from another."""
        return None

    def extra_bytes(self, device: Device) -> dict[str, int]:
        """What it holds all along, beside the model and the reference."""
        return {}

    def completion_bytes(self, model: Model, data: Data, value_bytes: int) -> int:
        """What sampling one completion takes."""
        return 0

    @classmethod
    def row_scores(cls, point: Evaluated, rows: int) -> list[float]:
        """Each row's score in an evaluation, by what the method is `judged_by`."""
        return point.rewards

    @classmethod
    def settings(cls, facts: Facts) -> dict[str, Setting]:
        """The method's own rows of the panel."""
        return {}

    @classmethod
    def figures(cls, metrics: Mapping[str, float]) -> list[Figure]:
        """What the live view shows of the last step, beside the score."""
        return []
