"""What every format of export has in common."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ftmagic.messages import FtmagicError, size
from ftmagic.records.delivery import Delivery
from ftmagic.runs.tracking import Tracker
from ftmagic.runs.watch import Watch

if TYPE_CHECKING:
    from ftmagic.export.trial import Program
    from ftmagic.inference.tuned_model import TunedModel
    from ftmagic.serving.predictor import Example

Publish = Callable[[Path], str]
"""It hands a staged export to a service, and returns its address there."""


@dataclass(frozen=True)
class Arguments:
    """Those of `Run.export`."""

    to: str | os.PathLike[str] | None
    name: str | None
    quantization: str | None
    private: bool
    overwrite: bool
    force: bool
    tracker: Callable[[], Tracker]
    """It starts the run's record in MLflow, if there is none yet."""


class Format:
    has_a_name: ClassVar[bool] = False
    """Whether it goes to a service under a name, which may stand in the place of the folder."""
    is_quantized: ClassVar[bool] = False
    can_be_public: ClassVar[bool] = False
    reads_images: ClassVar[bool] = True
    file_ending: ClassVar[str | None] = None

    def __init__(self, run: Watch, arguments: Arguments) -> None:
        """Raises for what this format cannot be given."""
        to, name = arguments.to, arguments.name
        if name is None and isinstance(to, str) and self.is_a_name(to):
            arguments = replace(arguments, to=None, name=to)
        self.run, self.arguments = run, arguments
        if arguments.name is not None and not self.has_a_name:
            message = "Only a model in MLflow, in Ollama or on the Hub has a name."
            raise FtmagicError(message, "Leave `name` out.")
        if arguments.quantization is not None and not self.is_quantized:
            raise FtmagicError(
                "Only `gguf` and `ollama` are quantized.", "Leave `quantization` out."
            )
        if not (arguments.private or self.can_be_public):
            raise FtmagicError("Only a model on the Hub can be public.", "Leave that out.")
        trained = run.latest().trained
        if trained and trained.data and trained.data.images and not self.reads_images:
            raise FtmagicError(
                "This run reads images, which this format of export does not.",
                "Export `adapter`, `merged`, `mlflow` or `hub`.",
            )

    def is_a_name(self, to: str) -> bool:
        return self.has_a_name


class ModelFormat(Format):
    """A format that holds the trained weights, and is tried before it is published."""

    library: ClassVar[str] = "transformers"
    usage: ClassVar[str]
    """For the card: how it is loaded. It may name `{auto_class}`."""
    of_the_base: ClassVar[str] = "The base was {base} in training."
    constrains: ClassVar[bool] = False
    """Whether it holds answers to the labels or the schema, as `predict` does."""
    rounds_weights: ClassVar[bool] = True
    tokens_hint: ClassVar[str] = ""
    """What may help where its prompts are tokenized differently."""
    published_as: ClassVar[str] = ""

    def needed_bytes(self) -> int:
        return 2 * self.run.facts.model.parameters

    def open(self, place: Delivery, stack: ExitStack) -> Publish | None:
        """Whatever another program or service may refuse, it does so here, before the merge."""
        return None

    def can_be_asked(self, example: "Example") -> bool:
        return True

    def write(self, tuned: "TunedModel", folder: Path) -> "AbstractContextManager[Program | None]":
        """Into a new `folder` on local disk. Returns what opens the export in its program."""
        raise NotImplementedError

    def path_in(self, folder: Path) -> Path:
        return folder

    def places(self, path: Path, total: int, uri: str | None) -> list[tuple[str, str]]:
        """For the closing note."""
        return [("Path", f"`{path}` ({size(total)})")]

    def loading(self, uri: str | None) -> str | None:
        """The line that loads it."""
        raise NotImplementedError
