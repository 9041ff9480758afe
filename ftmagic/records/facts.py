"""What is known about a run. Decisions and checks read nothing else."""

import math
from typing import Literal

from ftmagic.messages import Occurrences, Record
from ftmagic.records.costs import Comparison, Technique, Timing
from ftmagic.records.data import Data, SourceSummary
from ftmagic.records.host import Host, Installation, Storage
from ftmagic.records.labelling import Correcting, Teaching
from ftmagic.records.model import Embeddings, Model, Precision, Quantization
from ftmagic.records.scores import Answers, Scoring
from ftmagic.records.trainer import NoTrial, ObservedLoss, OwnTrainer

Strategy = Literal["ddp", "fsdp", "zero2", "zero3"]
Reference = Literal["base", "start", "precomputed", "model"]
"""The base with the adapter off, a frozen copy of the starting adapter, log-probabilities that are
computed before training, or a second model."""
Route = Literal["recipe", "trainer", "host"]
"""What is looked at: a recipe, the user's own Trainer, or the host alone."""


class Device(Record):
    """The one device that a process trains on."""

    kind: Literal["cuda", "mps", "cpu"]
    index: int = 0
    name: str
    total_bytes: int
    free_bytes: int
    capability: tuple[int, int] | None = None
    kernels: list[str] = []
    """The CUDA architectures that this build of torch has code for, such as `sm_75`."""
    is_imagined: bool = False
    """A card that is planned for, and is not here."""
    bf16_instructions: bool = False
    """Whether a CPU or an Apple GPU has bf16. A CUDA device is judged by its capability."""

    @property
    def torch_name(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"


class Memory(Record):
    by_component: dict[str, int]
    limit_bytes: int
    is_rough: bool = True
    """Whether activations come from a rule, because no layer was traced."""
    remedies: list[str] = []
    """Where the run does not fit: changes that would each make it fit."""

    @property
    def predicted_bytes(self) -> int:
        return sum(self.by_component.values())


class Plan(Record):
    """Every `auto` resolved. `reasons` is keyed by the setting's name."""

    method: str = "sft"
    reference: Reference | None = None
    device: str
    processes: int = 1
    strategy: Strategy = "ddp"
    precision: Precision
    quantization: Quantization
    checkpointed: list[int]
    offload: bool = False
    techniques: list[Technique] = []
    left_out: dict[Technique, str] = {}
    timing: Timing | None = None
    learning_rate: float
    batch_size: int
    updates: int
    updates_per_epoch: int
    warmup_updates: int = 0
    micro_batch_tokens: int
    micro_batch_rows: int
    micro_batch_padding: int | None = None
    """The most that a row is padded by, where rows of similar lengths go together."""
    sampled_at_once: int = 0
    """Completions, in GRPO."""
    dequantizes_to_sample: bool = False
    """Whether 4-bit weights are held in 16 bits too while it samples."""
    tokens_per_update: int = 0
    """A step's tokens as computed, on average."""
    memory: Memory
    reasons: dict[str, str]
    setbacks: list[str] = []
    """Why earlier plans were given up."""


class TrainerOptions(Record):
    """The keys under `trainer:` that the installed TRL does not take as they stand."""

    trl_version: str
    unknown: dict[str, str] = {}
    """Each unknown key with a suggestion, which may be empty."""
    invalid: dict[str, str] = {}
    """Each invalid key with the library's reason.

    The key is empty where only a combination is refused.
    """


class Observed(Record):
    """What the trial step saw."""

    steps: int
    skipped_steps: int = 0
    """Steps that the loss scaler threw away while it found its scale."""
    loss_scale: float | None = None
    """The one that it found."""
    rows: int
    row_length: int
    losses: list[float]
    seconds: float
    step_seconds: float = 0
    """The time of the last step's forward and backward pass."""
    layers: int
    recomputed: list[int]
    reentrant: bool = False
    stored_bytes: dict[str, int]
    """Frozen weights, by storage type."""
    quantized_share: float | None = None
    """The share of the decoder layers' frozen weights that is stored in 4 or 8 bits."""
    unquantized: dict[str, int] = {}
    """The bytes of the largest of the others, by their name within a layer."""
    compute_dtypes: list[str]
    autocast: str | None
    adapter_dtypes: list[str]
    scaler: bool
    devices: list[str]
    wrapper: str | None
    trainable_parameters: int
    trainable_tensors: int
    without_gradient: Occurrences = Occurrences()
    not_finite: Occurrences = Occurrences()
    unmoved: Occurrences = Occurrences()
    rounded_away: Occurrences = Occurrences()
    """16-bit tensors in which most values had a gradient and did not change."""
    outside_optimizer: Occurrences = Occurrences()
    packed_rows_leak: bool | None = None
    """Whether one row of a packed batch changed the next. None where rows are not packed."""
    techniques: list[Technique] | None = None
    """The techniques of the fast path that ran."""
    shareable_prefix: int = 0
    """The tokens that the trial's rows could have shared."""
    peak_bytes: int
    peak_method: str
    ranks: int = 1
    """The number of ranks that each ran the trial."""
    first_drift: float | None = None
    """In DPO: the larger of the two answers' implicit rewards before any step. It is 0 where
    the model starts as its reference."""
    losses_by_image: tuple[float, float] | None = None
    """A row's with its own image, and with another."""
    evaluated_loss: float | None = None
    """The loss of an evaluation between the two steps."""
    loss: ObservedLoss | None = None
    """What the loss does, for the user's own supervised trainer."""

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.losses)) and not self.not_finite


class Completion(Record):
    prompt: str
    text: str
    reward: float


class HiddenToken(Record):
    text: str
    id: int
    completions: int
    """How many of those that were sampled held it."""


class RewardSpread(Record):
    name: str
    mean: float
    spread: float
    """The standard deviation within a group, on average. Only that teaches anything."""
    looks_for: HiddenToken | None = None
    """A special token that would earn it, and that TRL takes out of the text."""


class Sampled(Record):
    """Real groups of completions, and what the rewards made of them."""

    groups: int
    group_size: int
    tied_groups: int
    rewards: list[RewardSpread]
    cut_off_share: float
    most_tokens: int
    drops_cut_off: bool = False
    mean_tokens: float = 0
    """The mean length of a prompt with its completion."""
    seconds_per_group: float = 0
    differs_in_training: bool = False
    """Whether greedy text, sampled as the trainer samples, is not that of eval mode."""
    examples: list[Completion] = []


class Resume(Record):
    step: int
    """0 where no checkpoint is whole."""
    torn: list[int] = []
    replanned_because: str | None = None
    precision: Precision | None = None
    trained_tokens: int = 0
    """The trained tokens and the `precision` are as the run had them before."""
    is_relabelled: bool = False
    """Whether another release began it, under which its rows gave other tokens."""


class Facts(Record):
    """Filled in from the top as the preflight goes on."""

    route: Route = "recipe"
    host: Host
    storage: Storage | None = None
    installation: Installation | None = None
    trainer: OwnTrainer | None = None
    sources: list[SourceSummary] = []
    teaching: Teaching | None = None
    correcting: Correcting | None = None
    device: Device | None = None
    options: TrainerOptions | None = None
    model: Model | None = None
    data: Data | None = None
    plan: Plan | None = None
    answers: Answers | None = None
    scoring: Scoring | None = None
    resume: Resume | None = None
    embeddings: Embeddings | None = None
    comparison: Comparison | None = None
    failed_speedups: dict[str, str] = {}
    """Each speed-up that failed, with its error."""
    sampled: Sampled | None = None
    observed: Observed | None = None
    no_trial: NoTrial | None = None

    @property
    def is_classifier(self) -> bool:
        return bool(self.data and self.data.for_a_classifier)

    @property
    def planned(self) -> "Planned":
        """Raises `LookupError` until the run is planned."""
        if not (self.device and self.model and self.data and self.plan):
            raise LookupError("The run has no plan yet.")
        return Planned.model_construct(**dict(self))


class Planned(Facts):
    """The facts of a run that has been planned, as every run has that has trained."""

    device: Device
    model: Model
    data: Data
    plan: Plan
