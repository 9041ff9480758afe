"""The first line of each magic: its flags, and the usage that a mistake shows."""

import argparse
import re
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError

_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|(?<!\S)#.*""")
_MODES = ("plan", "check", "background", "python")
CELL_FLAGS = (*(f"--{mode}" for mode in _MODES), "--fresh", "--gpu", "--ignore")
COMMANDS = (
    "form", "cell", "import", "runs", "attach", "stop", "resume", "delete", "evaluate", "predict",
    "chat", "export", "env", "doctor", "explain", "guard", "free",
)  # fmt: skip
_USAGES = {
    "form": "[TABLE | RECIPE | RUN]",
    "import": "FILE [--devices N] [--method sft|dpo|grpo]",
    "doctor": "[TRAINER] [--ignore ID,...]",
    "guard": "on|off [--ignore ID,...]",
    "runs": "[OUTPUT | RUN...]",
    "attach": "NAME [--background]",
    "stop": "NAME",
    "resume": "NAME [--model FOLDER] [--background]",
    "delete": "NAME",
    "predict": "NAME FILE | $TABLE [--to OUT]",
    "evaluate": "NAME [FILE | $TABLE]",
    "export": "NAME [FORMAT] [TO] [--name NAME] [--quantization TYPE] [--public] [--model FOLDER] "
    "[--overwrite] [--force]",
}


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

    def add_ignore(self) -> None:
        self.add_argument("--ignore", action="extend", default=[], type=lambda ids: ids.split(","))


def read_cell_line(line: str) -> argparse.Namespace:
    modes = "--plan [--gpu NAME] | --check | --background | --python [--ignore ID,...]"
    parser = _Parser(f"%%finetune [NAME] [--fresh] [{modes}]")
    parser.add_argument("--fresh", action="store_true")
    parser.add_argument("--gpu")
    parser.add_argument("name", nargs="?")
    parser.add_ignore()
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
    """Those at its start, and the message, which need not pair its quotes."""
    kinds = {"temperature": float, "top-p": float, "seed": int, "tools": str}
    parser = _Parser(f"%finetune chat NAME {' '.join(f'[--{each} VALUE]' for each in kinds)} TEXT")
    for name, kind in kinds.items():
        parser.add_argument(f"--{name}", type=kind, default=argparse.SUPPRESS)
    flags = re.match(rf"(\s*--({'|'.join(kinds)})[ =]+\S+)*", text)
    assert flags
    options = vars(parser.read(flags[0]))
    del options["help"]
    return options, text[flags.end() :]


def command_parser(command: str) -> _Parser:
    parser = _Parser(f"%finetune {command} {_USAGES.get(command, '')}")
    match command:
        case "doctor":
            parser.add_argument("trainer", nargs="?")
            parser.add_ignore()
        case "guard":
            parser.add_argument("switch", nargs="?", choices=["on", "off"])
            parser.add_ignore()
        case "form":
            parser.add_argument("subject", nargs="?")
        case "import":
            from ftmagic.methods import METHODS

            parser.add_argument("file", nargs="?")
            parser.add_argument("--devices", type=int)
            parser.add_argument("--method", choices=METHODS)
        case "runs":
            parser.add_argument("runs", nargs="*")
        case "attach":
            parser.add_argument("run", nargs="?", default="run")
            parser.add_argument("--background", action="store_true")
        case "stop":
            parser.add_argument("run", nargs="?", default="run")
        case "resume":
            parser.add_argument("run", nargs="?", default="run")
            parser.add_argument("--model")
            parser.add_argument("--background", action="store_true")
        case "delete":
            parser.add_argument("run", nargs="?")
        case "predict":
            parser.add_argument("run", nargs="?")
            parser.add_argument("data", nargs="?")
            parser.add_argument("--to")
        case "evaluate":
            parser.add_argument("run", nargs="?", default="run")
            parser.add_argument("data", nargs="?")
        case "export":
            parser.add_argument("run", nargs="?", default="run")
            parser.add_argument("format", nargs="?", default="merged")
            parser.add_argument("to", nargs="?")
            parser.add_argument("--name")
            parser.add_argument("--quantization")
            for flag in ("--public", "--overwrite", "--force"):
                parser.add_argument(flag, action="store_true")
            parser.add_argument("--model")
    return parser
