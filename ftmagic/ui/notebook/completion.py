"""Tab completion in the magics. It reads the schema and the notebook, and never the network."""

import inspect
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from IPython.core import completer
from IPython.core.interactiveshell import InteractiveShell

from ftmagic.ui.commands import commands_in
from ftmagic.ui.notebook.lines import CELL_FLAGS

_WORD = re.compile(r"[^\s,\[\]{}]*$")


def register(shell: InteractiveShell) -> None:
    """Register the matcher in place of any earlier one, which `%reload_ext` would otherwise
    double."""
    unregister(shell)
    make = _matcher if hasattr(completer, "context_matcher") else _matcher_before_ipython_8_6
    shell.Completer.custom_matchers.append(make(shell))


def unregister(shell: InteractiveShell) -> None:
    matchers = shell.Completer.custom_matchers
    matchers[:] = [each for each in matchers if getattr(each, "__module__", "") != __name__]


def complete(before: str, variables: dict[str, object]) -> list[str] | None:
    """Whole words for the one at the end of `before`. None where that is in no magic of ours."""
    *above, line = before.lstrip("\n").split("\n")
    first = (above[0] if above else line).split()
    if above and first[:1] == ["%%finetune"]:
        if {"--python", "explain", "chat"} & set(first):
            return None
        from ftmagic.ui.notebook.suggestions import recipe_words

        word, candidates = recipe_words(above[1:], line, variables)
    elif re.match(r"\s*%?%finetune\s", line):
        word = _last_word(line)
        candidates = _line_words(line.removesuffix(word).split(), variables)
    else:
        return None
    return [each for each in dict.fromkeys(candidates) if each.startswith(word)]


def _last_word(line: str) -> str:
    found = _WORD.search(line)
    return found[0] if found else ""


def _line_words(words: list[str], variables: dict[str, object]) -> Iterable[str]:
    from ftmagic.ui.notebook import suggestions

    if words[-1] == "--ignore":
        return suggestions.finding_ids(variables)
    if words[-1] == "--gpu":
        from ftmagic.preflight.planning.cards import CARDS

        return CARDS
    if words[0] == "%%finetune":
        return [flag for flag in CELL_FLAGS if flag not in words]
    if not (command := commands_in("notebook").get(words[1]) if words[1:] else None):
        return () if words[1:] else commands_in("notebook")
    arguments = command.arguments_in("notebook")
    flags = {each.name: each for each in arguments if each.is_a_flag}
    places = [each for each in arguments if not each.is_a_flag]
    takes_a_value = {name for name, each in flags.items() if "metavar" in each.options}
    pairs = pairwise(words[1:])
    given = sum(word not in flags and before not in takes_a_value for before, word in pairs)
    is_open_ended = bool(places) and places[-1].options.get("nargs") == "*"
    due = flags[words[-1]] if words[-1] in takes_a_value else None
    due = due or next(iter(places[-1:] if is_open_ended else places[given:]), None)
    if due and (due.suggests or due.is_a_flag):
        return getattr(suggestions, due.suggests)(variables) if due.suggests else ()
    return (due and due.options.get("choices")) or [each for each in flags if each not in words]


def _for_token(before: str, token: str, variables: dict[str, object]) -> list[str] | None:
    """IPython replaces only its own token, which may start within our word: after `$` or `:`."""
    if (words := complete(before, variables)) is None:
        return None
    kept = len(_last_word(before)) - len(token)
    return [word[kept:] for word in words] if kept >= 0 else []


def _matcher(shell: InteractiveShell) -> object:
    @completer.context_matcher(identifier="ftmagic", priority=100)
    def match(context: Any) -> dict[str, object]:
        above = context.full_text.split("\n")[: context.cursor_line]
        before = "\n".join([*above, context.text_until_cursor])
        words = _for_token(before, context.token, shell.user_ns)
        completions = [completer.SimpleCompletion(word, type="keyword") for word in words or ()]
        return {"completions": completions, "suppress": bool(words), "ordered": True}

    return match


def _matcher_before_ipython_8_6(shell: InteractiveShell) -> Callable[..., object]:
    def match(token: str) -> list[str]:
        # Such a matcher is told of its own line alone. Its caller knows the cell.
        caller = next((f.frame.f_locals for f in inspect.stack(0) if f.function == "_complete"), {})
        above = (caller.get("full_text") or "").split("\n")[: caller.get("cursor_line") or 0]
        before = "\n".join([*above, shell.Completer.text_until_cursor])
        return _for_token(before, token, shell.user_ns) or []

    return match
