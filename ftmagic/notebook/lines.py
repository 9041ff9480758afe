"""The first line of each magic: its flags, and the usage that a mistake shows."""

import argparse
import shlex
from typing import NoReturn

from IPython.core.error import UsageError


class _Parser(argparse.ArgumentParser):
    def __init__(self, usage: str) -> None:
        # argparse applies % formatting to the usage line.
        super().__init__(usage=usage.replace("%", "%%"), add_help=False)
        self.add_argument("-h", "--help", action="store_true")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")

    def read(self, line: str) -> argparse.Namespace:
        try:
            return self.parse_intermixed_args(shlex.split(line, comments=True))
        except ValueError as error:
            self.error(str(error))

    def add_ignore(self) -> None:
        self.add_argument("--ignore", action="extend", default=[], type=lambda ids: ids.split(","))


def read_cell_line(line: str) -> argparse.Namespace:
    parser = _Parser("%%finetune [NAME] [--plan | --check | --python [--ignore ID,...]]")
    parser.add_argument("name", nargs="?")
    parser.add_ignore()
    modes = parser.add_mutually_exclusive_group()
    for mode in ("plan", "check", "python"):
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode)
    arguments = parser.read(line)
    if arguments.ignore and arguments.mode != "python":
        parser.error("`--ignore` goes with `--python`. A recipe has the key `ignore`.")
    return arguments


def read_command(command: str, rest: str) -> argparse.Namespace:
    usages = {"doctor": "[TRAINER] [--ignore ID,...]", "guard": "on|off [--ignore ID,...]"}
    parser = _Parser(f"%finetune {command} {usages.get(command, '')}")
    if command == "doctor":
        parser.add_argument("trainer", nargs="?")
    if command == "guard":
        parser.add_argument("switch", nargs="?", choices=["on", "off"])
    if command in usages:
        parser.add_ignore()
    return parser.read(rest)
