"""The `ftmagic` command."""

import argparse
import io
import json
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ftmagic.api.environment import environment
from ftmagic.api.exported import ModelExport
from ftmagic.api.finetune import carry_out, check
from ftmagic.api.listing import delete_run, show_runs, stop_runs
from ftmagic.api.report import Report, failure_report
from ftmagic.api.run import Interrupted, Run, RunError, follow_run, open_run
from ftmagic.api.views.data import describe_source
from ftmagic.api.views.imported import verdict_of, with_its_notes
from ftmagic.api.views.lines import LineView
from ftmagic.api.views.text import printable, verdict_text
from ftmagic.data.guessing import UnclearColumns
from ftmagic.data.rows import SourceRows
from ftmagic.data.snapshot import encoded
from ftmagic.export import FORMATS
from ftmagic.importers.draft import Options
from ftmagic.importers.importer import import_file
from ftmagic.messages import FtmagicError
from ftmagic.methods import METHODS
from ftmagic.recipe.recipe import Recipe, without_a_model

_FAILED, _INTERRUPTED = 1, 130
_SOURCE_OPTIONS = ("config", "split", "sheet", "encoding", "limit", "sample", "documents")
_GOALS = {
    "plan": "decide everything that needs no weights",
    "check": "load the model and run the trial step",
    "train": "check, then train",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding="utf-8"
            )  # a pipe on Windows would refuse the panel's glyphs
    try:
        arguments.action(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except FtmagicError as error:
        print(f"ftmagic: {error}", file=sys.stderr)
        return _FAILED
    except BrokenPipeError:  # as from `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ftmagic", description="Fine-tune a language model.")
    parser.add_argument("--version", action="version", version=version("ftmagic"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for goal, help in _GOALS.items():
        command = commands.add_parser(goal, help=help, description=help)
        command.add_argument("recipe", type=Path, help="a YAML file")
        command.add_argument("--json", action="store_true", help="print the report as one object")
        command.set_defaults(action=_carry_out, name="run", background=False, fresh=False, gpu=None)
        if goal == "plan":
            command.add_argument("--gpu", metavar="NAME", help="plan for this card, such as T4")
        if goal == "train":
            command.add_argument("--name", default="run", help="the run's name (default: run)")
            command.add_argument("--background", action="store_true", help="return at once")
            command.add_argument("--fresh", action="store_true", help="do not reuse an earlier run")
    _add_run_commands(commands)
    _add_import_command(commands)

    data = commands.add_parser("data", help="print a source's rows as they are understood")
    _add_source_arguments(data)
    data.set_defaults(action=_print_rows)

    env = commands.add_parser("env", help="describe this host")
    env.add_argument("--json", action="store_true", help="print one object")
    env.set_defaults(action=_print_environment)

    doctor = commands.add_parser("doctor", help="try this host's libraries, device and Hub access")
    doctor.add_argument("--json", action="store_true", help="print the report as one object")
    doctor.set_defaults(action=_doctor)

    demo = commands.add_parser("demo", help="tune a small model on a bundled task")
    demo.add_argument("--output", help="the folder that keeps the run")
    demo.set_defaults(action=_demo)
    return parser


def _add_run_commands(commands: Any) -> None:
    runs = commands.add_parser("runs", help="list the runs, or compare those named")
    runs.add_argument("runs", nargs="*", metavar="RUN", help="or a folder that keeps runs")
    runs.set_defaults(action=lambda arguments: print(show_runs(arguments.runs)[0]))

    attach = commands.add_parser("attach", help="follow a run, and complete its MLflow record")
    attach.set_defaults(action=lambda asked: follow_run(open_run(asked.run), keeps_panel=True))
    stop = commands.add_parser("stop", help="save a checkpoint and stop a run")
    stop.set_defaults(action=_stop)
    export = commands.add_parser("export", help="write a run's model for use elsewhere")
    export.set_defaults(action=_export)
    evaluate = commands.add_parser("evaluate", help="score a run beside its base and a baseline")
    evaluate.set_defaults(action=_evaluate)
    predict = commands.add_parser("predict", help="write a table's rows with their predictions")
    predict.set_defaults(action=_predict)
    resume = commands.add_parser("resume", help="go on with a run from its folder alone")
    resume.set_defaults(action=_resume)
    delete = commands.add_parser("delete", help="remove a run's files, but no export")
    delete.set_defaults(action=lambda asked: delete_run([asked.run]))
    for command in (attach, stop, export, evaluate, predict, resume, delete):
        command.add_argument("run", help="a run's name or folder")
    for command in (export, predict, resume):
        command.add_argument("--model", metavar="FOLDER", help="where the run's base has moved")
    resume.add_argument("--background", action="store_true", help="return at once")
    _add_source_arguments(predict)
    predict.add_argument(
        "--to", required=True, metavar="OUT", help="a new .csv, .tsv, .jsonl, .parquet or .xlsx"
    )
    predict.add_argument("--schema", type=Path, metavar="FILE", help="a JSON schema for answers")
    predict.add_argument("--unconstrained", action="store_true", help="take answers as they come")
    predict.add_argument("--engine", default="auto", help="auto, transformers or vllm")
    predict.add_argument("--max-new-tokens", type=int, metavar="N", help="of one answer")
    evaluate.add_argument("data", nargs="?", metavar="FILE", help="default: the evaluation rows")
    evaluate.add_argument("--json", action="store_true", help="print the scores as one object")
    export.add_argument("format", choices=list(FORMATS))
    export.add_argument(
        "to", nargs="?", help="a new folder or file, or a name in MLflow, in Ollama or on the Hub"
    )
    export.add_argument("--quantization", metavar="TYPE", help="of a GGUF (default: q8_0)")
    export.add_argument("--public", action="store_true", help="let anyone see it on the Hub")
    export.add_argument("--overwrite", action="store_true", help="replace a model that is there")
    export.add_argument("--force", action="store_true", help="accept one that fails its trial")
    export.add_argument("--name", help="register an MLflow model under this name")


def _add_source_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", metavar="FILE", help="a file, a folder, a glob or a Hub id")
    command.add_argument(
        "--column", action="append", default=[], type=_role_and_name, metavar="ROLE=NAME",
        help="as `columns` in a recipe; a role that is given again joins its columns",
    )  # fmt: skip
    for option in _SOURCE_OPTIONS:
        command.add_argument(f"--{option}", help="as in a recipe's `data`")


def _add_import_command(commands: Any) -> None:
    help = "print a recipe from a LLaMA-Factory, Axolotl or TRL config, or from a script"
    command = commands.add_parser("import", help=help, description=help)
    command.add_argument("file", metavar="FILE", help="YAML, or a .py or .ipynb, which is not run")
    command.add_argument("--devices", type=int, metavar="N", help="how many it ran on (default: 1)")
    command.add_argument("--method", choices=METHODS, help="where the file does not settle it")
    command.add_argument(
        "--code", default="", metavar="NEW.py", help="for the script's own rewards and rows"
    )
    command.set_defaults(action=_import)


def _import(arguments: argparse.Namespace) -> None:
    options = Options(arguments.devices, arguments.method, arguments.code)
    imported = import_file(arguments.file, options)
    if imported.code and arguments.code:
        try:
            with Path(arguments.code).open("x", encoding="utf-8") as file:
                print(imported.code, file=file)
        except OSError as error:
            message = f"`{arguments.code}` cannot be written: {error.strerror}."
            raise FtmagicError(message, "Give `--code` a new file.") from None
    print(with_its_notes(imported))
    print(printable(verdict_text(verdict_of(imported))), file=sys.stderr)
    if imported.code and not arguments.code:
        need = "Its `$names` stand for the script's own code, which `--code NEW.py` writes out."
        print(need, file=sys.stderr)


def _stop(arguments: argparse.Namespace) -> None:
    if not (run := stop_runs([arguments.run]))._state.is_stopping:
        print(f"{run.name}/{run.path.name} is not running: it has {run.status}.")


def _export(arguments: argparse.Namespace) -> None:
    run = open_run(arguments.run, model=arguments.model)
    options = {"quantization": arguments.quantization, "private": not arguments.public}
    options |= {"overwrite": arguments.overwrite, "force": arguments.force}
    print(
        repr(export := run.export(arguments.format, arguments.to, name=arguments.name, **options))
    )
    if isinstance(export, ModelExport) and export.program and not (export.ok or arguments.force):
        message = "The export is written, and differs from the trained model."
        raise FtmagicError(message, "To accept that, add `--force`.", id="export-unproven")


def _evaluate(arguments: argparse.Namespace) -> None:
    data = arguments.data and {"source": arguments.data}
    evaluation = open_run(arguments.run).evaluate(data)
    print(json.dumps(evaluation.to_dict(), indent=2) if arguments.json else evaluation)


def _predict(arguments: argparse.Namespace) -> None:
    try:
        schema = arguments.schema and json.loads(arguments.schema.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        message = f"`{arguments.schema}` cannot be read: {error}."
        raise FtmagicError(message, "Give `--schema` a JSON file.") from None
    open_run(arguments.run, model=arguments.model).predict(
        {name: getattr(arguments, name) for name in ("source", *_SOURCE_OPTIONS)},
        False if arguments.unconstrained else "auto",
        schema=schema,
        columns=_columns(arguments),
        max_new_tokens=arguments.max_new_tokens,
        to=arguments.to,
        engine=arguments.engine,
    )


def _resume(arguments: argparse.Namespace) -> None:
    open_run(arguments.run).resume(arguments.model, background=arguments.background)


def _columns(arguments: argparse.Namespace) -> dict[str, object] | None:
    names: dict[str, list[str]] = {}
    for role, name in dict.fromkeys(arguments.column):
        names.setdefault(role, []).append(name)
    return {role: each if each[1:] else each[0] for role, each in names.items()} or None


def _role_and_name(text: str) -> tuple[str, str]:
    role, equals, name = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write ROLE=NAME, such as prompt=question")
    return role, name


def _carry_out(arguments: argparse.Namespace) -> None:
    view = LineView(True, sys.stderr if arguments.json else sys.stdout, sys.stderr)
    result: Run | Report | FtmagicError | None = None
    try:
        recipe = Recipe.from_yaml(arguments.recipe)
        options = {
            "background": arguments.background,
            "fresh": arguments.fresh,
            "gpu": arguments.gpu,
        }
        result = carry_out(recipe, arguments.command, arguments.name, view, **options)
    except (RunError, Interrupted) as error:
        result = error.result
        raise
    except FtmagicError as error:
        result = error
        raise
    finally:
        if arguments.json and result is not None:
            print(json.dumps(_as_json(result, arguments.command == "train"), indent=2))


def _as_json(result: Run | Report | FtmagicError, trains: bool) -> dict[str, object]:
    outcome: dict[str, object] = {
        "status": "failed",
        "adapter": None,
        "path": None,
        "resumed_from": None,
    }
    if isinstance(result, FtmagicError):
        report = failure_report(result)
    elif isinstance(result, Run):
        report = result.report
        outcome |= {"status": result.status, "path": str(result.path)}
        outcome["resumed_from"] = result._state.began_after or None
        with suppress(FtmagicError):
            outcome["adapter"] = str(result.adapter)
    else:
        report = result
    return report.to_dict() | (outcome if trains else {})


def _print_rows(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("source", *_SOURCE_OPTIONS)}
    recipe = without_a_model(options, columns=_columns(arguments))
    rows = SourceRows(recipe.data[0], recipe)
    try:
        for place, row in rows:
            sys.stdout.buffer.write(encoded(row, place))
    except UnclearColumns as error:
        flags = shlex.join(
            word for role, name in error.guess.items() for word in ("--column", f"{role}={name}")
        )
        raise FtmagicError(str(error), f"For this command, that is `{flags}`.") from None
    sys.stdout.flush()
    print(describe_source(rows.summary()), file=sys.stderr)


def _print_environment(arguments: argparse.Namespace) -> None:
    host = environment()
    print(json.dumps(host.to_dict(), indent=2) if arguments.json else host)


def _doctor(arguments: argparse.Namespace) -> None:
    report = check()
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    if not report.ok:
        raise RunError(report)


def _demo(arguments: argparse.Namespace) -> None:
    from ftmagic.ui.demo.show import show_demo

    show_demo(arguments.output)
