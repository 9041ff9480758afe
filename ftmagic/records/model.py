"""What is known about a model, its adapters, and what a run changes in its tokenizer."""

from dataclasses import dataclass
from typing import Literal

from ftmagic.messages import Record
from ftmagic.records.costs import LayerCost

TEMPLATE_ENDINGS = (".jinja", ".jinja2", ".j2")
ChatTemplate = str | dict[str, str]
"""A template's Jinja source.

A few models have one for each purpose, such as `default` and `tool_use`.
"""

Precision = Literal["bf16", "fp16", "fp32"]
ModelKind = Literal["decoder", "encoder", "frozen", "linear"]
"""A language model that writes, a tuned encoder, a frozen one, or TF-IDF and its like.

All but the first are classifiers: features of the prompt, and a linear head.
"""
Quantization = Literal["4bit", "8bit", "none"]
# Their activations pass fp16's largest number on ordinary text.
_OVERFLOWING_FAMILIES = ("gemma3", "gemma4", "glm4_moe", "gpt_oss", "qwen3_5", "qwen3_moe")
_STORED_IN: dict[str | None, Quantization] = {
    **dict.fromkeys(("bitsandbytes nf4", "bitsandbytes fp4", "mxfp4"), "4bit"),
    "bitsandbytes int8": "8bit",
}


class TrainedToken(Record):
    """A token whose embeddings are trained, also under LoRA."""

    text: str
    id: int
    is_new: bool
    """Whether the base's tokenizer lacks it."""
    is_special: bool
    """Whether `skip_special_tokens` drops it from decoded text."""
    starts_from: list[int]
    """Unless the base has learnt the token, its embeddings start as the mean of these tokens'."""


class TokenizerChanges(Record):
    chat_template: ChatTemplate | None = None
    """None where the model keeps its own."""
    tokens: list[TrainedToken] = []
    """The tokens of the earlier stages come first."""
    inherited: int = 0
    """How many of the tokens those are."""

    @property
    def own_tokens(self) -> list[TrainedToken]:
        return self.tokens[self.inherited :]


def vocabulary_for(tokens: list[TrainedToken], vocabulary: int) -> int:
    """Many models have spare rows. Others grow to a multiple of 8, as tensor cores want it."""
    needed = max((token.id + 1 for token in tokens), default=0)
    return vocabulary if needed <= vocabulary else -(-needed // 8) * 8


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
    vision: bool = False

    @property
    def all_linear(self) -> bool:
        return self.targets == ("all-linear",)

    def trains(self, path: str) -> bool:
        """Whether the module at this path is trained in full."""
        return any(f".{path}".endswith(f".{name}") for name in self.modules_to_save)


class Tower(Record):
    """The part that sees."""

    layers: int
    layer_width: int
    patch_values: int
    is_plain: bool
    """Whether the language model treats an image's tokens as it does a text's."""


class Layout(Record):
    """Which parts of a model are loaded, quantized and adapted. An adapter fits only its own."""

    is_flat: bool = False
    """Whether it is loaded as a plain causal model, with all of its linear layers treated alike."""
    mamba_classes: str = ""
    """A pattern for the Mamba mixers whose projections get no adapters. It is empty for all."""


USUAL_LAYOUT = Layout()


class Model(Record, extra="allow"):
    """Read from the config, before any weights are downloaded."""

    name: str
    kind: ModelKind = "decoder"
    commit: str | None = None
    layout: Layout = USUAL_LAYOUT
    architecture: str
    auto_class: str = "AutoModelForCausalLM"
    family: str = ""
    """The config's `model_type`."""
    parameters: int
    linear_parameters: int
    """The parameters that 4-bit loading shrinks."""
    expert_parameters: int = 0
    """The parameters of experts that are fused into one tensor."""
    quantizes_experts: bool = False
    has_experts: bool = False
    """Fused or not."""
    idle_parameters: int = 0
    """The parameters that full tuning leaves alone: a vision tower's, or an encoder's table."""
    tower: Tower | None = None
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
    """The entries of `modules_to_save` that name nothing, or only layers that take adapters."""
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
    """The width of the embeddings that each layer gets for itself, as in Gemma 4."""
    attention: str = "sdpa"
    takes_other_attention: bool = False
    window: int | None = None
    """The window of the layers that attend to recent tokens only."""
    has_dropout: bool = False
    has_router: bool = False
    is_recurrent: bool = False
    chunk: int = 1
    """Recurrent layers pad each row to a multiple of this."""
    has_rms_norms: bool = False
    has_swiglu: bool = False
    caps_logits: bool = False
    layer_costs: list[LayerCost] = []
    """One cost for each kind of layer."""
    layer_kinds: list[int] = []
    """For each layer, its place in `layer_costs`."""
    is_tuned_whole: bool = False
    tables: list[str] = []
    """The names of the embeddings, and of the head unless it is tied to them."""
    tokenizer_changes: TokenizerChanges = TokenizerChanges()
    """`vocabulary` and the counts of parameters include its tokens."""
    overflowed_in_trial: bool = False

    @property
    def is_classifier(self) -> bool:
        return self.kind != "decoder"

    @property
    def overflows_fp16(self) -> bool:
        return self.overflowed_in_trial or self.family.startswith(_OVERFLOWING_FAMILIES)

    @property
    def trained_parameters(self) -> int:
        whole = self.parameters - self.idle_parameters
        return whole if self.is_tuned_whole else self.adapter_parameters

    @property
    def stored_in(self) -> Quantization | None:
        """The checkpoint's quantization, where the checkpoint is quantized in a way that can be
        trained on as it is."""
        return _STORED_IN.get(self.stored_as)


class Embeddings(Record):
    untrained: list[str]
    """Special tokens that the rows use, and whose vectors look as they were initialised."""
    started: list[int] = []
    """The trained tokens that got their first vectors from other tokens'."""
