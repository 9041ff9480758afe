"""The recipe's `chat_template` and `special_tokens`, put on the model's tokenizer."""

import re
from collections.abc import Iterable
from importlib.resources import files
from typing import TYPE_CHECKING

from tokenizers import AddedToken

from ftmagic.data.chat import added_tokens, study_template, template_source
from ftmagic.messages import FtmagicError
from ftmagic.models.hub import fetch_small_files, load_tokenizer
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.folder import RunFolder
from ftmagic.records.model import TEMPLATE_ENDINGS, ChatTemplate, TokenizerChanges, TrainedToken
from ftmagic.serving.chat import MARK, ChatFormat, Template, TemplateRejects, opening_ids
from ftmagic.serving.turns import message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# How the families spell a control token: `<|im_end|>`, `<turn|>`, `<end_of_turn>`.
_CONTROL = re.compile(r"<[|\uff5c][\w▁]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>")


def apply_changes(tokenizer: "PreTrainedTokenizerBase", changes: TokenizerChanges) -> None:
    tokenizer.chat_template = changes.chat_template or tokenizer.chat_template
    _add(tokenizer, {token.text: token.is_special for token in changes.tokens})


def change_tokenizer(
    tokenizer: "PreTrainedTokenizerBase", recipe: Recipe, run: RunFolder
) -> TokenizerChanges:
    """A continued run goes on from the tokenizer that the run before it had."""
    earlier = (stages := run.earlier_runs()) and stages[-1].tokenizer_changes
    earlier = earlier or TokenizerChanges()
    known = tokenizer.get_vocab()
    apply_changes(tokenizer, earlier)
    template, wanted = earlier.chat_template, dict[str, bool]()
    if recipe.chat_template != "auto":
        template, wanted = _take_template(tokenizer, recipe, run)
    wanted |= {text: False for text in recipe.special_tokens if text not in wanted}
    for token in earlier.tokens:
        wanted.pop(token.text, None)
    pieces = {text: _pieces(tokenizer, text) for text in wanted}
    _add(tokenizer, wanted)
    if recipe.chat_template != "auto":
        # The model knows how to stop on its own token, so a new one starts as that.
        stop = study_template(tokenizer, recipe.template_options, ()).stop_token
        pieces[stop] = [tokenizer.eos_token_id]
    tokens = [
        TrainedToken(
            text=text,
            id=tokenizer.convert_tokens_to_ids(text),
            is_new=text not in known,
            is_special=is_special,
            starts_from=pieces[text],
        )
        for text, is_special in wanted.items()
    ]
    return TokenizerChanges(
        chat_template=template, tokens=[*earlier.tokens, *tokens], inherited=len(earlier.tokens)
    )


def _take_template(
    tokenizer: "PreTrainedTokenizerBase", recipe: Recipe, run: RunFolder
) -> tuple[ChatTemplate, dict[str, bool]]:
    """The template, the control tokens that only it writes, and whether each is special."""
    before = _all_it_spells(tokenizer, recipe)
    tokenizer.chat_template, controls = _chosen(recipe, run)
    if not template_source(tokenizer).strip():
        raise _unusable(recipe, "is empty")
    if tokenizer.bos_token is None and "bos_token" in template_source(tokenizer):
        _open_with(tokenizer, "{% set bos_token = '' %}")
    try:
        sample = _sample(tokenizer, recipe)
    except TemplateRejects as error:
        raise _unusable(recipe, f"fails on a question with its answer: {error}") from None
    if MARK not in sample:
        raise _unusable(recipe, "does not write the `content` of the turns in `messages`")
    if opening_ids(tokenizer) and not sample.lstrip().startswith(tokenizer.bos_token):
        _open_with(tokenizer, "{{ bos_token }}")
    spelt = _all_it_spells(tokenizer, recipe)
    controls = dict.fromkeys(_CONTROL.findall(spelt), True) | controls | _controls(tokenizer)
    learnt = (tokenizer.bos_token, tokenizer.eos_token)
    return tokenizer.chat_template, {
        text: is_special
        for text, is_special in controls.items()
        if text in spelt and text not in before and text not in learnt
    }


def _chosen(recipe: Recipe, run: RunFolder) -> tuple[ChatTemplate, dict[str, bool]]:
    """The chosen template, with the control tokens of the model that it comes from."""
    name = recipe.chat_template
    if name == "chatml":
        return (files(__package__) / "chatml.jinja").read_text(encoding="utf-8"), {}
    if name.lower().endswith(TEMPLATE_ENDINGS):
        if not run.chat_template.exists():
            raise run.damaged("its copy of the chat template is missing")
        return run.chat_template.read_text(encoding="utf-8"), {}
    try:
        other = load_tokenizer(fetch_small_files(name, None, recipe.hub_endpoint, is_trusted=False))
    except FtmagicError as error:
        cause = error.findings[0]
        message = f"`chat_template` names a model that cannot be read. {cause.message}"
        raise FtmagicError(message, cause.fix, id=cause.id, evidence=cause.evidence) from None
    if not other.chat_template:
        raise _unusable(recipe, "is a model that has none")
    return other.chat_template, _controls(other)


def _open_with(tokenizer: "PreTrainedTokenizerBase", jinja: str) -> None:
    source = tokenizer.chat_template
    is_one = isinstance(source, str)
    tokenizer.chat_template = jinja + source if is_one else {k: jinja + source[k] for k in source}


def _sample(tokenizer: "PreTrainedTokenizerBase", recipe: Recipe, *first_roles: str) -> str:
    turns = [message(role, MARK) for role in (*first_roles, "user", "assistant")]
    return ChatFormat(tokenizer, Template(options=recipe.template_options), None).render(turns)


def _all_it_spells(tokenizer: "PreTrainedTokenizerBase", recipe: Recipe) -> str:
    """Some templates put a token together from a role's name."""
    for roles in (["system"], []) if tokenizer.chat_template else ():
        try:
            return _sample(tokenizer, recipe, *roles) + template_source(tokenizer)
        except TemplateRejects:
            continue
    return template_source(tokenizer)


def _controls(tokenizer: "PreTrainedTokenizerBase") -> dict[str, bool]:
    added = tokenizer.added_tokens_decoder
    return {text: added[index].special for index, text in added_tokens(tokenizer).items()}


def _pieces(tokenizer: "PreTrainedTokenizerBase", text: str) -> list[int]:
    """The text's tokens, taken in two parts, since the whole may be a token already."""
    parts: Iterable[list[int]] = tokenizer([text[:1], text[1:]], add_special_tokens=False).input_ids
    return [piece for part in parts for piece in part] or [tokenizer.eos_token_id]


def _add(tokenizer: "PreTrainedTokenizerBase", special_by_text: dict[str, bool]) -> None:
    """A token that is a plain word must not cut other words apart."""
    present = tokenizer.get_added_vocab()
    tokenizer.add_tokens(
        [
            AddedToken(
                text, single_word=text.isascii() and text.isalnum(), normalized=False, special=flag
            )
            for text, flag in special_by_text.items()
            if text not in present
        ]
    )


def _unusable(recipe: Recipe, cause: str) -> FtmagicError:
    return FtmagicError(
        f"`chat_template: {recipe.chat_template}` {cause.rstrip('.')}.",
        "Give a Jinja template as `apply_chat_template` takes it, an instruct model, or `chatml`.",
        id="chat-template-unusable",
    )
