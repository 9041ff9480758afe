"""What is known about a run. Decisions and checks read nothing else."""

from dataclasses import dataclass
from typing import Any, Literal

from ftmagic.records.base import Record
from ftmagic.records.costs import Comparison, LayerCost, StepShape, Technique
from ftmagic.records.findings import Occurrences
from ftmagic.records.host import Host, Installation, Storage
from ftmagic.records.tokenizer import TokenizerChanges
from ftmagic.records.trainer import NoTrial, ObservedLoss, OwnTrainer, Targets

Precision = Literal["bf16", "fp16", "fp32"]
Quantization = Literal["4bit", "8bit", "none"]
RowKind = Literal["answers", "pairs", "prompts"]
Strategy = Literal["ddp", "fsdp", "zero2", "zero3"]
Reference = Literal["base", "start", "precomputed", "model"]
"""The base with the adapter off, a frozen copy of the starting adapter, log-probabilities that are
computed before training, or a second model."""
Route = Literal["recipe", "trainer", "host"]
"""What is looked at: a recipe, the user's own Trainer, or the host alone."""
Fault = Literal[
    "cut", "no_stop", "cut_away", "no_answer", "empty_answer", "empty_prompt", "rejected",
    "turn_lost", "prompt_differs", "system_folded", "double_bos", "special_in_text", "duplicate",
    "leaked", "stop_masked", "unknown_role", "string_arguments", "null_keys", "missing_cell",
    "pair_equal", "pair_equal_cut", "seen_before", "system_unused", "unread_key",
]  # fmt: skip

LABELLING = 2
"""Raised whenever a release labels some rows differently, so that no run mixes the two ways."""


LOADING = 2
"""Raised whenever a release quantizes or adapts other parts of a model. A run keeps its own."""
_STORED_IN: dict[str | None, Quantization] = {
    **dict.fromkeys(("bitsandbytes nf4", "bitsandbytes fp4", "mxfp4"), "4bit"),
    "bitsandbytes int8": "8bit",
}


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
    """For a CPU or an Apple GPU. A CUDA device is judged by its capability."""

    @property
    def torch_name(self) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"


@dataclass(frozen=True)
class LoraSpec:
    r: int
    alpha: float
    dropout: float
    targets: tuple[str, ...]
    experts: bool = False
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: tuple[str, ...] = ()

    @property
    def all_linear(self) -> bool:
        return self.targets == ("all-linear",)

    def trains(self, path: str) -> bool:
        """Whether the module at this path is trained in full."""
        return any(f".{path}".endswith(f".{name}") for name in self.modules_to_save)


class Model(Record):
    """Read from the config, before any weights are downloaded."""

    name: str
    commit: str | None = None
    loading: int = 1
    architecture: str
    auto_class: str = "AutoModelForCausalLM"
    family: str = ""
    """The config's `model_type`."""
    parameters: int
    linear_parameters: int
    """Those that 4-bit loading shrinks."""
    expert_parameters: int = 0
    """Those of experts that are fused into one tensor."""
    quantizes_experts: bool = False
    has_experts: bool = False
    """Fused or not."""
    idle_parameters: int = 0
    """Those that text does not pass through, such as a vision tower's."""
    adapter_parameters: int
    layers: int
    hidden_size: int
    layer_width: int
    """The outputs of one layer's linear maps, summed: what a token keeps for the backward pass."""
    vocabulary: int
    context: int | None = None
    supports_checkpointing: bool = True
    linear_names: list[str] = []
    unmatched_targets: list[str] = []
    unsavable: list[str] = []
    """Of `modules_to_save`, those that name nothing, or only layers that take adapters."""
    stored_as: str | None = None
    """How the checkpoint is already quantized, such as `awq` or `bitsandbytes nf4`."""
    lacks_weights: bool = False
    """A config and a tokenizer are enough to plan for a card."""
    pickled: bool = False
    """Whether the only weights are pickle files."""
    misread_in_4bit: list[str] = []
    """Linear layers of a width that bitsandbytes unpacks wrongly on this machine's CPU."""
    largest_linear: int = 0
    query_width: int = 0
    key_width: int = 0
    heads: int = 1
    layer_input_width: int = 0
    """Of the embeddings that each layer gets for itself, as in Gemma 4."""
    attention: str = "sdpa"
    takes_other_attention: bool = False
    window: int | None = None
    """Of the layers that attend to recent tokens only."""
    has_dropout: bool = False
    has_router: bool = False
    is_recurrent: bool = False
    chunk: int = 1
    """Recurrent layers pad each row to a multiple of this."""
    has_rms_norms: bool = False
    caps_logits: bool = False
    layer_costs: list[LayerCost] = []
    """One for each kind of layer."""
    layer_kinds: list[int] = []
    """For each layer, its place in `layer_costs`."""
    is_tuned_whole: bool = False
    tables: list[str] = []
    """The names of the embeddings, and of the head unless it is tied to them."""
    tokenizer_changes: TokenizerChanges = TokenizerChanges()
    """`vocabulary` and the counts of parameters include its tokens."""

    @property
    def trained_parameters(self) -> int:
        whole = self.parameters - self.idle_parameters
        return whole if self.is_tuned_whole else self.adapter_parameters

    @property
    def stored_in(self) -> Quantization | None:
        """Where the checkpoint is quantized in a way that can be trained on as it is."""
        return _STORED_IN.get(self.stored_as)


class SourceSummary(Record):
    name: str
    held_out: bool = False
    part: str | None = None
    """Which sheet or split, or how many files."""
    shape: str
    rows: int
    columns: dict[str, str] = {}
    """By role."""
    unused_columns: list[str] = []
    skipped: dict[str, int] = {}
    """Lines that are not rows, by kind: empty ones, a title, a repeated header."""
    encodings: list[str] = []
    """Those other than UTF-8."""
    unread_files: Occurrences = Occurrences()
    """In its folder, or matched by its pattern."""
    stray_quotes: Occurrences = Occurrences()
    """Lines that were read as rows of their own, though a quote would have joined them."""
    sampled_from: int | None = None
    weight: float | None = None


class Piece(Record):
    """A stretch of a row's tokens."""

    text: str
    trained: bool
    special: bool


class Preview(Record):
    origin: str
    tokens: int
    cut_tokens: int
    pieces: list[Piece]


class Histogram(Record):
    """Row lengths before any cut. Bin `i` starts at `first + i * width` tokens."""

    first: int
    width: int
    counts: list[int]


class Template(Record):
    """How conversations are written out. `generate` repeats it."""

    own: bool = True
    """False where the tokenizer had no chat template and was given a plain one."""
    options: dict[str, Any] = {}
    folds_system: bool = False
    stop_ids: list[int] = []
    stop_token: str = ""
    answer_opening: str = ""
    """What the model writes before an answer's own text, such as gpt-oss's name of a channel."""


class Data(Record):
    """The tokenized rows. Counts of rows and tokens are of what is trained on."""

    rows: int
    kind: RowKind = "answers"
    examined: int | None = None
    """Set where only this many of the rows were looked at. Tokens and faults are then theirs."""
    conversations: int = 0
    eval_rows: int = 0
    eval_reason: str = ""
    held_out_numbers: list[int] = []
    """Of the first few, counted through the snapshot's training and then evaluation rows."""
    earlier_rows_unknown: bool = False
    """Whether it continues a run of which it is not known what it trained on."""
    tokens: int
    trained_tokens: int
    longest: int
    """Before any cut."""
    median: int = 0
    longest_answer: int = 0
    max_length: int
    largest_token_id: int = 0
    special_tokens: dict[int, str] = {}
    """Those that the rows use."""
    template: Template = Template()
    rows_dropped: int = 0
    rows_split: int = 0
    split_into: int = 0
    """How many sequences those became. `rows` counts each, and each repeat by `weight`."""
    labelling: int = 1
    extra_totals: dict[str, float] = {}
    """The sum of each of the method's extra columns."""
    faults: dict[Fault, Occurrences] = {}
    """Over training and evaluation rows alike."""
    histogram: Histogram | None = None
    previews: list[Preview] = []
    heavy_updates: list[StepShape] = []
    targets: Targets | None = None
    """For the user's own supervised trainer."""

    @property
    def rows_seen(self) -> int:
        return self.examined or self.rows + self.eval_rows

    def having(self, fault: Fault) -> Occurrences:
        return self.faults.get(fault, Occurrences())


class Memory(Record):
    by_component: dict[str, int]
    limit_bytes: int
    is_rough: bool = True
    """Whether activations come from a rule, because no layer was traced."""
    remedies: list[str] = []
    """Where it is too much: changes that would each make it fit."""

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
    tokens_per_update: int = 0
    """As computed, on average."""
    memory: Memory
    reasons: dict[str, str]
    setbacks: list[str] = []
    """Why earlier plans were given up."""


class TrainerOptions(Record):
    """The keys under `trainer:` that the installed TRL does not take as they stand."""

    trl_version: str
    unknown: dict[str, str] = {}
    """Each with a suggestion, which may be empty."""
    invalid: dict[str, str] = {}
    """Each with the library's reason. The key is empty where only a combination is refused."""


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
    """Of the last step's forward and backward pass."""
    layers: int
    recomputed: list[int]
    reentrant: bool = False
    stored_bytes: dict[str, int]
    """Frozen weights, by storage type."""
    quantized_share: float | None = None
    """Of the decoder layers' frozen weights, those that are stored in 4 or 8 bits."""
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
    """Those of the fast path that ran."""
    shareable_prefix: int = 0
    """The tokens that the trial's rows could have shared."""
    peak_bytes: int
    peak_method: str
    ranks: int = 1
    """That each ran the trial."""
    first_drift: float | None = None
    """In DPO: the larger of the two answers' implicit rewards before any step. It is 0 where
    the model starts as its reference."""
    evaluated_loss: float | None = None
    """Of an evaluation between the two steps."""
    loss: ObservedLoss | None = None
    """For the user's own supervised trainer."""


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
    """Of a prompt with its completion."""
    seconds_per_group: float = 0
    differs_in_training: bool = False
    """Whether greedy text, sampled as the trainer samples, is not that of eval mode."""
    examples: list[Completion] = []


class Embeddings(Record):
    untrained: list[str]
    """Special tokens that the rows use, and whose vectors look as they were initialised."""
    started: list[int] = []
    """The trained tokens that got their first vectors from other tokens'."""


class Resume(Record):
    step: int
    """0 where no checkpoint is whole."""
    torn: list[int] = []
    replanned_because: str | None = None
    precision: Precision | None = None
    trained_tokens: int = 0
    """This and `precision` are as the run had them before."""
    is_relabelled: bool = False
    """Whether an earlier release began it, and labelled its rows in another way."""


class Facts(Record):
    """Filled in from the top as the preflight goes on."""

    route: Route = "recipe"
    host: Host
    storage: Storage | None = None
    installation: Installation | None = None
    trainer: OwnTrainer | None = None
    sources: list[SourceSummary] = []
    device: Device | None = None
    options: TrainerOptions | None = None
    model: Model | None = None
    data: Data | None = None
    plan: Plan | None = None
    resume: Resume | None = None
    embeddings: Embeddings | None = None
    comparison: Comparison | None = None
    sampled: Sampled | None = None
    observed: Observed | None = None
    no_trial: NoTrial | None = None
