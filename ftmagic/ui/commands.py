"""The one table of commands, from which the shell's and the magic's parsers and help are made."""

import argparse
import json
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ftmagic.export import ALL_FORMATS

Front = Literal["shell", "notebook"]

SOURCE_OPTIONS = ("config", "split", "sheet", "encoding", "limit", "sample", "documents")


class Argument:
    def __init__(
        self, name: str, help: str, *, only: Front | None = None, suggests: str = "", **options: Any
    ) -> None:
        """`suggests` names a function of `notebook.names`. `options` are argparse's.

        In a notebook, an argument without dashes that has a `default` may be left out.
        """
        self.name, self.help, self.only, self.suggests = name, help, only, suggests
        self.options, self.is_a_flag = options, name.startswith("--")

    def add_to(self, parser: argparse.ArgumentParser, front: Front) -> None:
        options: dict[str, Any] = self.options | {"help": self.help}
        if front == "notebook" and not self.is_a_flag:  # so that `--help` needs no other argument
            options = {"nargs": "?"} | options
        parser.add_argument(self.name, **options)

    @property
    def is_required(self) -> bool:
        return not self.is_a_flag and not self.options.keys() & {"default", "nargs"}

    @property
    def usage(self) -> str:
        value = self.options.get("metavar", "")
        words = f"{self.name} {value}".strip() if self.is_a_flag else value or self.name.upper()
        words += "..." if self.options.get("nargs") == "*" else ""
        return words if self.is_required else f"[{words}]"


@dataclass(frozen=True)
class Command:
    help: str
    arguments: tuple[Argument, ...] = ()
    only: Front | None = None

    def arguments_in(self, front: Front) -> list[Argument]:
        return [each for each in self.arguments if each.only in (None, front)]


def _switch(name: str, help: str, only: Front | None = None) -> Argument:
    return Argument(name, help, only=only, action="store_true")


def _role_and_name(text: str) -> tuple[str, str]:
    role, equals, name = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write ROLE=NAME, such as prompt=question")
    return role, name


_OF_A_RUN: dict[str, Any] = {
    "help": "a run's name or folder",
    "metavar": "NAME",
    "suggests": "runs",
}
_NAMED_RUN, _RUN = Argument("run", **_OF_A_RUN), Argument("run", default="run", **_OF_A_RUN)
_RECIPE = Argument("recipe", "a YAML file", type=Path)
_JSON = _switch("--json", "print the result as one object", "shell")
_BACKGROUND = _switch("--background", "return at once")
_MODEL = Argument("--model", "where the run's base has moved", metavar="FOLDER")
IGNORE = Argument(
    "--ignore", "findings to let pass", only="notebook", suggests="finding_ids", metavar="ID,...",
    action="extend", default=[], type=lambda ids: ids.split(","),
)  # fmt: skip
_COLUMN = Argument(
    "--column", "as `columns` in a recipe; a role that is given again joins its columns",
    metavar="ROLE=NAME", action="append", default=[], type=_role_and_name,
)  # fmt: skip
_SOURCE = (
    Argument("source", "a file, a folder or a Hub id", metavar="DATA", suggests="table_variables"),
    _COLUMN,
    *(Argument(f"--{it}", "as in a recipe's `data`", only="shell") for it in SOURCE_OPTIONS),
)  # fmt: skip
_SHARE: dict[str, Any] = {"type": float, "metavar": "SHARE"}
_THRESHOLD = Argument(
    "--threshold", "hold back rows by a proven one, such as accuracy=0.98", metavar="NAME"
)
_TO = "a new .csv, .tsv, .jsonl, .parquet or .xlsx"

COMMANDS = {
    "plan": Command(
        "decide everything that needs no weights",
        (_RECIPE, _JSON, Argument("--gpu", "plan for this card, such as T4", metavar="NAME")),
        "shell",
    ),
    "check": Command("load the model and run the trial step", (_RECIPE, _JSON), "shell"),
    "train": Command(
        "check, then train",
        (
            *(_RECIPE, _JSON, Argument("--name", "the run's name (default: run)", default="run")),
            *(_BACKGROUND, _switch("--fresh", "do not reuse an earlier run")),
        ),
        "shell",
    ),
    "form": Command(
        "open the form, on a table, a `Recipe`, a YAML file or a run",
        (Argument("subject", "", metavar="FROM", nargs="?", suggests="form_subjects"),),
        "notebook",
    ),
    "cell": Command("put the form's cell into the notebook", only="notebook"),
    "import": Command(
        "make a recipe from a LLaMA-Factory, Axolotl or TRL config, or from a script or notebook",
        (
            Argument("file", "YAML, or a .py or .ipynb, which is not run", suggests="importable"),
            Argument("--devices", "how many it ran on (default: 1)", type=int, metavar="N"),
            Argument("--method", "where the file does not say", metavar="M", suggests="methods"),
            Argument("--code", "for the script's own code", only="shell", metavar="NEW.py"),
        ),
    ),
    "runs": Command(
        "list the runs, or compare those named",
        (Argument("runs", "or a folder of runs", nargs="*", metavar="NAME", suggests="runs"),),
    ),
    "attach": Command(
        "follow a run, and complete its MLflow record",
        (_RUN, _switch("--background", "return at once", "notebook")),
    ),
    "stop": Command("save a checkpoint and stop every run of that name", (_RUN,)),
    "resume": Command("go on with a run from its folder alone", (_RUN, _MODEL, _BACKGROUND)),
    "delete": Command("remove a run's files, but no export", (_NAMED_RUN,)),
    "evaluate": Command(
        "score a run beside its base and a baseline",
        (
            _RUN,
            Argument("data", "default: its evaluation rows", nargs="?", suggests="table_variables"),
            _COLUMN,
            Argument("--against", "another run, on the same rows", metavar="RUN", suggests="runs"),
            Argument("--against-column", "of another system's answers", metavar="NAME"),
            _JSON,
        ),
    ),
    "threshold": Command(
        "find the confidence from which a run's answers keep a promise, and store it",
        (
            _RUN,
            Argument("data", "default: its evaluation rows", nargs="?", suggests="table_variables"),
            _COLUMN,
            Argument("--accuracy", "of the answered rows, such as 0.98", **_SHARE),
            Argument("--precision", "of the positive one of two labels", **_SHARE),
            Argument("--recall", "of the positive one of two labels", **_SHARE),
            _JSON,
        ),
    ),
    "predict": Command(
        "add predictions to a table's rows",
        (
            *(_NAMED_RUN, *_SOURCE, _MODEL),
            Argument("--to", _TO, only="shell", metavar="OUT", required=True),
            Argument("--to", _TO, only="notebook", metavar="OUT"),
            Argument("--schema", "a JSON schema for the answers", type=Path, metavar="FILE"),
            _switch("--unconstrained", "take the answers as they come"),
            _switch("--probabilities", "add a column for each label"),
            _switch("--offsets", "add where each copied value starts and ends"),
            Argument("--engine", "auto, transformers or vllm", default="auto", metavar="NAME"),
            Argument("--max-new-tokens", "of one answer", type=int, metavar="N"),
            _THRESHOLD,
            Argument("--fallback", "a run or a teacher that answers those", metavar="NAME"),
        ),
    ),
    "chat": Command(
        "talk to a run's model; before the text may stand --temperature T, --top-p P, --seed N "
        "and --tools $LIST",
        (_RUN, Argument("text", "", nargs="?", metavar='"TEXT"')),
        "notebook",
    ),
    "export": Command(
        f"write a run's model for use elsewhere: {', '.join(ALL_FORMATS)}",
        (
            _RUN,
            Argument("format", "", only="shell", choices=list(ALL_FORMATS)),
            Argument("format", "", only="notebook", default="merged", suggests="export_formats"),
            Argument(
                "to", "a new folder or file, or a name in MLflow, Ollama or the Hub", nargs="?"
            ),
            Argument("--name", "register an MLflow model under this name", metavar="NAME"),
            Argument("--quantization", "of a GGUF (default: q8_0)", metavar="TYPE"),
            _switch("--public", "let anyone see it on the Hub"),
            _switch("--overwrite", "replace a model that is there"),
            _switch("--force", "accept one that fails its trial"),
            _THRESHOLD,
            _MODEL,
        ),
    ),
    "data": Command("print a source's rows as they are understood", _SOURCE, "shell"),
    "env": Command("describe this host, and what it has set that matters to training", (_JSON,)),
    "doctor": Command(
        "try this host's libraries, device and Hub access; in a notebook, also a Trainer",
        (Argument("trainer", "", only="notebook", nargs="?", suggests="trainers"), IGNORE, _JSON),
    ),
    "explain": Command(
        "give the cause and cure of the last error, of a run, or of a message",
        (Argument("text", "", nargs="?", suggests="runs"),),
        "notebook",
    ),
    "guard": Command(
        "run every cell as under `%%finetune --python`",
        (Argument("switch", "", nargs="?", choices=["on", "off"], metavar="on|off"), IGNORE),
        "notebook",
    ),
    "free": Command(
        "release what old tracebacks and outputs hold, and name the rest", (), "notebook"
    ),
    "demo": Command(
        "tune a small model on a bundled task",
        (Argument("--output", "the folder that keeps the run"),),
        "shell",
    ),
}


def commands_in(front: Front) -> dict[str, Command]:
    return {name: each for name, each in COMMANDS.items() if each.only in (None, front)}


def usage_in_a_notebook(name: str) -> str:
    return " ".join([name, *(each.usage for each in COMMANDS[name].arguments_in("notebook"))])


def help_in_a_notebook() -> str:
    lines = []
    for name, command in commands_in("notebook").items():
        lines += textwrap.wrap(usage_in_a_notebook(name), 96, subsequent_indent=" " * 8)
        lines += textwrap.wrap(command.help, 96, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines)


def export_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("format", "to", "name", "quantization", "overwrite", "force", "threshold")
    return {name: getattr(arguments, name) for name in names} | {"private": not arguments.public}


def threshold_options(arguments: argparse.Namespace) -> dict[str, Any]:
    targets = {name: getattr(arguments, name) for name in ("accuracy", "precision", "recall")}
    return targets | {"columns": columns_in(arguments)}


def predict_options(arguments: argparse.Namespace, named: Callable[[str], Any]) -> dict[str, Any]:
    """`named` finds a run."""
    from ftmagic.messages import FtmagicError

    try:
        schema = arguments.schema and json.loads(arguments.schema.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        message = f"`{arguments.schema}` cannot be read: {error}."
        raise FtmagicError(message, "Give `--schema` a JSON file.") from None
    names = ("max_new_tokens", "to", "engine", "probabilities", "offsets", "threshold")
    options = {name: getattr(arguments, name) for name in names}
    options["fallback"] = _fallback(arguments.fallback, named)
    constrain = False if arguments.unconstrained else "auto"
    return options | {"constrain": constrain, "schema": schema, "columns": columns_in(arguments)}


def _fallback(given: object, named: Callable[[str], Any]) -> object:
    """A plain word is a run's name. Any other text is written as a recipe's `teacher` is."""
    from ftmagic.recipe.recipe import PartialRecipe

    if not isinstance(given, str):
        return given
    if given.startswith("{"):
        return PartialRecipe.from_yaml(f"teacher: {given}\n").teacher
    return named(given) if re.fullmatch(r"\w[\w.-]*", given) else given


def evaluate_options(arguments: argparse.Namespace, named: Callable[[str], Any]) -> dict[str, Any]:
    """`named` finds a run."""
    from ftmagic.messages import FtmagicError

    if arguments.against and arguments.against_column:
        raise FtmagicError("A run is scored against one other.", "Give only one of the two.")
    against = named(arguments.against) if arguments.against else arguments.against_column
    return {"columns": columns_in(arguments), "against": against}


def columns_in(arguments: argparse.Namespace) -> dict[str, object] | None:
    names: dict[str, list[str]] = {}
    for role, name in dict.fromkeys(arguments.column):
        names.setdefault(role, []).append(name)
    return {role: each if each[1:] else each[0] for role, each in names.items()} or None
