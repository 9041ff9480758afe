"""What is read from the user's own Trainer before it runs."""

from ftmagic.messages import Finding, Record


class Wrapper(Record):
    """Something that stands in the place of `Trainer.train`."""

    name: str
    can_be_bypassed: bool


class Checkpointing(Record):
    reads_on: bool = False
    """`args.gradient_checkpointing`, which is what people look at."""
    will_enable: bool = False
    """The field that `train()` reads."""
    field: str = "gradient_checkpointing"
    on_model: list[int] = []
    """The layers that were switched on before `train()`."""
    reentrant: bool = False
    offload: bool = False
    options_ignored: bool = False
    """The options under the old name differ from those that `train()` reads."""
    function_from: str | None = None
    """The module whose function has replaced torch's `checkpoint`."""

    @property
    def is_active(self) -> bool:
        return self.will_enable or bool(self.on_model)


class Distribution(Record):
    is_distributed: bool = False
    processes: int = 1
    gpus: int = 0
    """More than one means DataParallel, or for a quantized model only its batch size."""
    sharded_by: str | None = None
    finds_unused: bool = False
    static_graph: bool = False
    state_is_lost: bool = False
    """Newer training arguments have wiped or replaced accelerate's shared state."""
    old_wrappers: int = 0
    """DDP wrappers of earlier attempts whose hooks are still on the parameters."""


class Adapters(Record):
    tensors: int = 0
    trainable: int = 0
    rank: int | None = None
    alpha: float | None = None
    targets: list[str] = []
    """The layer names that have one."""
    wrapped_twice: bool = False
    grown_embeddings: int = 0
    """Rows more than the base has, or fewer if negative."""


class Evaluation(Record):
    rows: int
    batch_size: int
    keeps_logits: bool


class SavedCheckpoint(Record):
    path: str
    lacks: list[str] = []
    last_whole: str | None = None
    step: int
    updates: int


class MlflowUse(Record):
    scheme: str
    problem: str | None = None
    open_run_has_parameters: bool = False
    parameters: int = 0


class OwnTrainer(Record):
    name: str
    wrappers: list[Wrapper] = []
    checkpointing: Checkpointing = Checkpointing()
    distribution: Distribution = Distribution()
    adapters: Adapters = Adapters()
    evaluation: Evaluation | None = None
    """None where `train()` does not evaluate."""
    flagged_precision: str | None = None
    """What `args.bf16` and `args.fp16` say."""
    mixed_precision: str | None = None
    """What the accelerator was built with."""
    quantized_compute: str | None = None
    trainable_parameters: int = 0
    trainable_dtypes: list[str] = []
    placement: list[str] = []
    """The parameters' devices, with `disk` and `meta`."""
    moves_model: bool = True
    """Whether the trainer will put every parameter on its device."""
    attention: str | None = None
    has_sdpa: bool = False
    packing: str | None = None
    is_supervised: bool = True
    has_own_loss: bool = False
    """Whether code that is not a library's computes the loss."""
    method: str = "sft"
    """The method's name, which is `sft` also for a trainer that is of no known method."""
    recomputes_some: bool = False
    """Whether its options choose layers or operators to recompute, and not all."""
    deepspeed_stage: int | None = None
    will_repack: bool = False
    """Whether bitsandbytes would repack the 4-bit weights at the first evaluation."""
    numbers_as_text: dict[str, str] = {}
    checkpoints_kept: int = 0
    resumes_from: SavedCheckpoint | None = None
    mlflow: MlflowUse | None = None
    steps_taken: int = 0
    """The steps taken by an earlier `train()` that did not finish, where this one does not
    resume."""


class Targets(Record):
    """What carries loss in real batches of the rows."""

    rows: int
    real_tokens: int
    trained: int
    trained_padding: int = 0
    misaligned_rows: int = 0
    offset: int | None = None
    """How many places beyond the next token most of those rows' targets lie."""


class LossScale(Record):
    """The scale of the loss of an optimizer step whose micro-batches are all the same."""

    accumulation: int
    by_accumulation: float
    """The gradient's size, over its size without accumulation."""
    gradient: float | None = None
    loss: float | None = None
    """The loss and the `gradient`, divided by those of the stock loss."""
    tokens: int = 0
    """The tokens that a micro-batch trains."""


class ObservedLoss(Record):
    """What the trainer's loss did with a real batch. None stands for not seen."""

    shift: int | None = None
    """How many places ahead a position's label stands. The stock loss has 1."""
    skips_padding: bool | None = None
    ignored_label: int | None = None
    """A token that it passes over, as it does -100."""
    scale: LossScale | None = None


class NoTrial(Record):
    """Why nothing was observed."""

    reason: str
    failure: Finding | None = None
    """What the trial raised, explained."""
