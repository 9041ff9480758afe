"""What every model is to ftmagic: examples go in, and predictions come out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ftmagic.messages import FtmagicError
from ftmagic.serving.images import RowImage
from ftmagic.serving.turns import PLACE, Function, Message, Tool, images_in, message

END_OF_REASONING = "</think>"
EMPTY_PROMPT = "The prompt is empty."


@dataclass(frozen=True)
class Example:
    """One row as a model meets it: a prompt, and perhaps the answer that is due."""

    prompt: str | list[Message]
    """A text, or the turns before the answer."""
    reference: str | None = None
    tools: list[Tool] | None = None
    calls: tuple[Function, ...] = ()
    """The tool calls that the reference makes."""
    id: str = ""
    """Where the example's row stands in its source."""
    problem: str | None = None
    """Why its row makes no prompt."""
    group: str = ""
    """Examples of one group are not independent of each other."""
    is_model_labelled: bool = False
    """Whether the reference is a teacher's."""
    teachers_answer: str | None = None
    """What a teacher answered, where the reference is a person's."""

    @property
    def key(self) -> str:
        """The same for prompts that differ only in case and spacing."""
        turns = [] if isinstance(self.prompt, str) else self.prompt
        texts = [turn["content"] for turn in turns] or [self.shown]
        return " ".join(" ".join([*texts, *self.images]).casefold().split())

    @property
    def turns(self) -> list[Message]:
        """The prompt as a conversation, in which a text is the user's one turn."""
        return [message("user", self.prompt)] if isinstance(self.prompt, str) else self.prompt

    @property
    def images(self) -> list[RowImage]:
        return [] if isinstance(self.prompt, str) else images_in(self.prompt)

    @property
    def shown(self) -> str:
        if isinstance(self.prompt, str):
            return self.prompt
        text = str(self.prompt[-1]["content"])
        for image in self.prompt[-1].get("images", ()):
            text = text.replace(PLACE, f"[{image}] ", 1).rstrip()
        return text


def without_reasoning(answer: str, opening: str = "") -> str:
    """`opening` is what the template writes before an answer's own text."""
    answer = answer.rpartition(END_OF_REASONING)[2]
    return (answer.rpartition(opening)[2] if opening else answer).strip()


@dataclass(frozen=True)
class Prediction:
    text: str | None = None
    confidence: float | None = None
    """The probability that the whole answer is right."""
    reason: str | None = None
    """Why there is no text, or why it is incomplete."""
    probabilities: Mapping[str, float] | None = None
    """The probability of every label, where that was asked for. Of a record, each field's."""
    offsets: Mapping[str, Sequence[tuple[str, int, int]]] | None = None
    """The column, the start and the end of each value that a field has from the text."""
    best_guess: str | None = None
    """Under a threshold, the model's answer, whether or not it was held back."""
    answered_by: str | None = None
    """With a fallback, whose answer `text` is."""


class Predictor(ABC):
    """A tuned model, its base, a baseline and an export in its server are each one."""

    @abstractmethod
    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        """One prediction for each example, in their order.

        No example's failure stops the others.
        """

    @property
    def baseline_name(self) -> str:
        """The baseline that this model is, and so is not compared with."""
        return ""

    def accepts(self, example: Example) -> bool:
        """Whether the model can take this prompt at all."""
        return not example.problem

    def final_answer(self, text: str) -> str:
        """The part of a prediction that is scored."""
        return without_reasoning(text)

    def refuse(self, failed: Prediction) -> None:
        """Raise the error for a model that has answered no example at all."""
        raise FtmagicError(f"The model gave no answer. {failed.reason}")


@dataclass
class Recorded(Predictor):
    """The predictions that a model has given already, for the same examples."""

    predictions: list[Prediction]

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        return self.predictions

    def refuse(self, failed: Prediction) -> None:
        """The model itself has refused, if that was due."""
