"""Conversations as the model's chat template writes them, in training and in use alike."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ftmagic.messages import Record, counted
from ftmagic.serving.turns import PLACE, Message, Tool, images_in, message, with_system

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ftmagic.serving.vision import Vision


# Letters only, so that no template trims, escapes or splits them.
MARK = "QZXMARKXZQ"


class Template(Record):
    """How conversations are written out. `generate` repeats it."""

    own: bool = True
    """False where the tokenizer had no chat template and was given a plain one."""
    options: dict[str, Any] = {}
    folds_system: bool = False
    has_parts: bool = False
    """Whether a turn's content is a list of parts, as the templates of models that see expect."""
    stop_ids: list[int] = []
    stop_token: str = ""
    answer_opening: str = ""
    """What the model writes before an answer's own text, such as gpt-oss's name of a channel."""


class TemplateRejects(Exception):
    """The template raised on this conversation."""


class ChatFormat:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        template: Template,
        system: str | None,
        vision: "Vision | None" = None,
    ) -> None:
        """Without `vision`, an image stays the one token that the template writes."""
        self.vision = vision
        self.tokenizer = tokenizer
        self.template = template
        self.system = system

    def folded(self, messages: list[Message]) -> list[Message]:
        """For a template without a system turn, that text opens the first user turn."""
        roles = [turn["role"] for turn in messages[:2]]
        if not self.template.folds_system or roles != ["system", "user"]:
            return messages
        system, user, *rest = messages
        return [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]

    def render(
        self, messages: Sequence[Message], tools: list[Tool] | None = None, prompt: bool = False
    ) -> str:
        turns = [as_parts(each) if self.template.has_parts else dict(each) for each in messages]
        try:
            text = str(
                self.tokenizer.apply_chat_template(
                    list(map(_in_every_spelling, turns)),
                    tools=tools,
                    tokenize=False,
                    add_generation_prompt=prompt,
                    **self.template.options,
                )
            )
        except ImportError:  # the installation's fault, and not the row's
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateRejects(str(error)) from None
        if not self.vision:
            return text
        images, (text, *rest) = images_in(messages), text.split(self.vision.marker)
        if len(rest) != len(images):
            written = f"`{self.vision.marker}` stands {counted(len(rest), 'time')} in the row"
            raise TemplateRejects(f"{written}, which has {counted(len(images), 'image')}.")
        expansions = (self.vision.expansion(each).text for each in images)
        return text + "".join(map(str.__add__, expansions, rest))

    def prompt(self, messages: Sequence[Message], tools: list[Tool] | None = None) -> str:
        return self.render(self.folded(with_system(messages, self.system)), tools, prompt=True)

    def after_answer(self, turns: Sequence[Message]) -> str:
        """What is written past the first mark in these turns, which follow a user's."""
        try:
            return self.render([message("user", "Hello"), *turns]).partition(MARK)[2]
        except TemplateRejects:
            return ""


def as_parts(turn: Message) -> dict[str, object]:
    texts = turn["content"].split(PLACE) if "images" in turn else [turn["content"]]
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
    kept = [part for part in parts[1:] if part.get("text") != "" or len(texts) == 1]
    return {name: value for name, value in turn.items() if name != "images"} | {"content": kept}


def _in_every_spelling(turn: Mapping[str, object]) -> Mapping[str, object]:
    """Templates differ in the key under which they look for reasoning."""
    reasoning = turn.get("reasoning_content")
    return {**turn, "thinking": reasoning, "reasoning": reasoning} if reasoning else turn


def opening_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """The BOS that this tokenizer puts before plain text, if it does."""
    first: list[int] = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


class Encoded(NamedTuple):
    """A prompt as the model gets it."""

    ids: tuple[int, ...]
    images: tuple[str, ...]

    @classmethod
    def of(cls, ids: Iterable[int], images: Iterable[str] = ()) -> Self:
        return cls(tuple(ids), tuple(images))
