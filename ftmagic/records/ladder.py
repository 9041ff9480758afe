"""The candidates of `model: auto`, or of a list of models, and how each is named."""

from dataclasses import dataclass
from typing import Literal

from ftmagic.messages import Record

AUTO = "auto"
ENGLISH_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LINEAR_MODELS = {"tfidf": "TF-IDF", "similarity": "String similarity"}
_PREFIXES = {"frozen-pair": (True, True), "frozen": (True, False), "pair": (False, True)}


@dataclass(frozen=True)
class ModelName:
    """What a value of `model` says, such as `frozen:OWNER/NAME`."""

    base: str
    """A Hub id or a folder, or one of `LINEAR_MODELS`."""
    is_frozen: bool = False
    is_apart: bool = False
    """Whether each of two prompt columns is embedded by itself."""

    @classmethod
    def of(cls, text: str) -> "ModelName":
        prefix, colon, rest = text.partition(":")
        return cls(rest.strip(), *_PREFIXES[prefix]) if colon and prefix in _PREFIXES else cls(text)

    @property
    def is_linear(self) -> bool:
        return self.base in LINEAR_MODELS

    @property
    def is_cheap(self) -> bool:
        """Whether only a linear head is fitted, so that cross-validation is affordable."""
        return self.is_linear or self.is_frozen

    def __str__(self) -> str:
        prefixes = (
            f"{it}:" for it, of in _PREFIXES.items() if of == (self.is_frozen, self.is_apart)
        )
        return next(prefixes, "") + self.base


class Rung(Record):
    """A candidate model. Each event replaces the one before with its number."""

    kind: Literal["rung"] = "rung"
    number: int
    model: str
    status: Literal["waiting", "training", "skipped", "dropped", "tried", "won"] = "waiting"
    reason: str = ""
    needs_lead: tuple[str, str] | None = None
    """Two cheap candidates. This one is skipped where the first did no better than the second."""
    is_decoder: bool = False
    parameters: int = 0
    """The parameters that a token passes through, by which one model is cheaper than another."""
    download_bytes: int = 0
    expected_seconds: float = 0
    seconds: float = 0
    rows_per_second: float | None = None
    metric: str = ""
    score: float | None = None
    """What the choice goes by."""
    is_cross_validated: bool = False
    answers: list[tuple[str, float | None]] = []
    """Its answer to each validation row, with its confidence."""
