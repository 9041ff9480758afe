"""What a run changes in its model's tokenizer."""

from ftmagic.messages import Record

TEMPLATE_ENDINGS = (".jinja", ".jinja2", ".j2")
ChatTemplate = str | dict[str, str]
"""Its Jinja source. A few models have one for each purpose, such as `default` and `tool_use`."""


class TrainedToken(Record):
    """A token whose embeddings are trained, also under LoRA."""

    text: str
    id: int
    is_new: bool
    """Whether the base's tokenizer lacks it."""
    is_special: bool
    """Whether `skip_special_tokens` drops it from decoded text."""
    starts_from: list[int]
    """Unless the base has learnt it, its embeddings start as the mean of these tokens'."""


class TokenizerChanges(Record):
    chat_template: ChatTemplate | None = None
    """None where the model keeps its own."""
    tokens: list[TrainedToken] = []
    """Those of the earlier stages come first."""
    inherited: int = 0
    """How many of the tokens those are."""

    @property
    def own_tokens(self) -> list[TrainedToken]:
        return self.tokens[self.inherited :]


def vocabulary_for(tokens: list[TrainedToken], vocabulary: int) -> int:
    """Many models have spare rows. Others grow to a multiple of 8, as tensor cores want it."""
    needed = max((token.id + 1 for token in tokens), default=0)
    return vocabulary if needed <= vocabulary else -(-needed // 8) * 8
