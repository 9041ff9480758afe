"""The first line of each magic: its flags, its usage, and a cell that has it in the wrong place."""

import argparse
import ast
import re
import shlex
from typing import TYPE_CHECKING, Any, NoReturn

from IPython.core.error import UsageError

from ftmagic.ui.commands import COMMANDS, IGNORE, commands_in, usage_in_a_notebook

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")
_MODES = ("plan", "check", "background", "python")
CELL_FLAGS = (*(f"--{mode}" for mode in _MODES), "--fresh", "--gpu", "--ignore")

_CELL_MAGIC = re.compile(r"%%finetune(\s|$)")
_LINE_MAGIC = re.compile(r"%finetune(?:\s+(\S+).*)?\s*$")
_RECIPE_LINE = re.compile(r"(model|data|method):(\s|$)")


class _Parser(argparse.ArgumentParser):
    def __init__(self, usage: str) -> None:
        # argparse applies % formatting to the usage line.
        super().__init__(usage=usage.replace("%", "%%"), add_help=False)
        self.add_argument("-h", "--help", action="store_true")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")

    def read(self, line: str) -> argparse.Namespace:
        # A path keeps its backslashes, and a `#` within it.
        words = shlex.shlex(_COMMENT.sub(r"\1", line), posix=True)
        words.whitespace_split, words.escape, words.commenters = True, "", ""
        try:
            return self.parse_intermixed_args(list(words))
        except ValueError as error:
            self.error(str(error))


def read_cell_line(line: str) -> argparse.Namespace:
    modes = "--plan [--gpu NAME] | --check | --background | --python [--ignore ID,...]"
    parser = _Parser(f"%%finetune [NAME] [--fresh] [{modes}]")
    parser.add_argument("--fresh", action="store_true")
    parser.add_argument("--gpu")
    parser.add_argument("name", nargs="?")
    IGNORE.add_to(parser, "notebook")
    group = parser.add_mutually_exclusive_group()
    for mode in _MODES:
        group.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode)
    arguments = parser.read(line)
    if arguments.ignore and arguments.mode != "python":
        parser.error("`--ignore` goes with `--python`. A recipe has the key `ignore`.")
    if arguments.gpu and arguments.mode != "plan":
        parser.error(
            "`--gpu` goes with `--plan`: only a plan can be made for a card that is not here."
        )
    if arguments.fresh and arguments.mode == "python":
        parser.error("`--fresh` is for a recipe.")
    return arguments


def read_chat_flags(text: str) -> tuple[dict[str, Any], str]:
    """The flags before and after the message, and the message, which need not pair its quotes."""
    kinds = {"temperature": float, "top-p": float, "seed": int, "tools": str}
    parser = _Parser(f"%finetune chat NAME {' '.join(f'[--{each} VALUE]' for each in kinds)} TEXT")
    for name, kind in kinds.items():
        parser.add_argument(f"--{name}", type=kind, default=argparse.SUPPRESS)
    before = re.match(r"(\s*--[a-z][\w-]*([ =]+\S+)?)*", text)
    assert before
    message = text[before.end() :].strip()
    # Other words with dashes may be the message's own, unless its quotes have closed.
    known = rf"(.*?)((\s+--({'|'.join(kinds)})[ =]+\S+)*)"
    quoted = re.fullmatch(r"(\".*\"|'.*')(\s+--[a-z][^\"']*)", message, re.DOTALL)
    parts = quoted or re.fullmatch(known, message, re.DOTALL)
    assert parts
    options = vars(parser.read(f"{before[0]} {parts[2]}"))
    del options["help"]
    return options, parts[1]


def command_parser(name: str) -> _Parser:
    parser = _Parser(f"%finetune {usage_in_a_notebook(name)}")
    for each in COMMANDS[name].arguments_in("notebook"):
        each.add_to(parser, "notebook")
    return parser


def read_command(name: str, line: str) -> argparse.Namespace:
    arguments = (parser := command_parser(name)).read(line)
    for each in COMMANDS[name].arguments_in("notebook"):
        if each.is_required and getattr(arguments, each.name) is None and not arguments.help:
            parser.error(f"Name the {each.name}: {each.help}.")
    return arguments


def register(shell: "InteractiveShell") -> None:
    unregister(shell)
    shell.input_transformers_cleanup.append(mend)


def unregister(shell: "InteractiveShell") -> None:
    transformers = shell.input_transformers_cleanup
    transformers[:] = [each for each in transformers if getattr(each, "__module__", "") != __name__]


def mend(lines: list[str]) -> list[str]:
    """Any other cell is left as it is."""
    code = [n for n, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")]
    if not code:
        return lines
    first = lines[code[0]]
    if _CELL_MAGIC.match(first):  # blank lines in the comments' place keep the lines' numbers
        return [first, *["\n"] * code[0], *lines[code[0] + 1 :]]
    if first.startswith("%%"):
        return lines
    for number in (each for each in code if "finetune" in lines[each]):
        single = _LINE_MAGIC.match(lines[number])
        is_single = single and single[1] not in commands_in("notebook")
        if is_single and any(map(_RECIPE_LINE.match, lines[number:])):
            cure = f"A recipe needs two percent signs: `%{lines[number].strip()}`."
        elif _CELL_MAGIC.match(lines[number]):
            cure = "`%%finetune` must begin its cell. Move what is above it to a cell of its own."
        else:
            continue
        if _statements("".join(lines[:number])) is not None:  # and so it is not inside a string
            return [f"raise __import__('IPython').core.error.UsageError({cure!r})\n"]
    return lines


def is_python(body: str) -> bool:
    """A recipe's `key: value` is also Python, as an annotation, and so is a lone word."""
    return any(
        not isinstance(each, ast.AnnAssign | ast.Expr) or isinstance(each.value, ast.Call)
        for each in _statements(body) or ()
    )


def _statements(text: str) -> list[ast.stmt] | None:
    try:
        return ast.parse(re.sub(r"(?m)^([ \t]*)[%!].*", r"\1pass", text)).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
