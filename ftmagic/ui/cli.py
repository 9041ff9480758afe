"""The `ftmagic` command."""

import argparse
import io
import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from ftmagic.api.exporting import ModelExport
from ftmagic.api.finetune import carry_out, check
from ftmagic.api.listing import delete_run, show_runs, stop_runs
from ftmagic.api.reports import Report, environment, failure_report
from ftmagic.api.run import Interrupted, Run, RunError, follow_run, open_run
from ftmagic.api.views.front_end import LineView
from ftmagic.api.views.imported import verdict_of, with_its_notes
from ftmagic.api.views.panel import describe_source
from ftmagic.api.views.rendering import printable, verdict_text
from ftmagic.data.guessing import UnclearColumns
from ftmagic.data.snapshot import SourceRows, encoded
from ftmagic.importers.draft import Options
from ftmagic.importers.importer import import_file
from ftmagic.messages import FtmagicError
from ftmagic.recipe.recipe import PartialRecipe, Recipe
from ftmagic.ui.commands import (
    SOURCE_OPTIONS,
    columns_in,
    commands_in,
    evaluate_options,
    export_options,
    predict_options,
    threshold_options,
)

_FAILED, _INTERRUPTED = 1, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")  # a pipe on Windows would refuse our glyphs
    try:
        _ACTIONS[arguments.command](arguments)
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
    for name, command in commands_in("shell").items():
        own = commands.add_parser(name, help=command.help, description=command.help)
        for each in command.arguments_in("shell"):
            each.add_to(own, "shell")
    return parser


def _import(arguments: argparse.Namespace) -> None:
    options = Options(arguments.devices, arguments.method, arguments.code or "")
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
    print(repr(export := run.export(**export_options(arguments))))
    if isinstance(export, ModelExport) and export.program and not (export.ok or arguments.force):
        message = "The export is written, and differs from the trained model."
        raise FtmagicError(message, "To accept that, add `--force`.", id="export-unproven")


def _evaluate(arguments: argparse.Namespace) -> None:
    data = arguments.data and {"source": arguments.data}
    evaluation = open_run(arguments.run).evaluate(data, **evaluate_options(arguments, open_run))
    print(json.dumps(evaluation.to_dict(), indent=2) if arguments.json else evaluation)


def _threshold(arguments: argparse.Namespace) -> None:
    data = arguments.data and {"source": arguments.data}
    threshold = open_run(arguments.run).threshold(data=data, **threshold_options(arguments))
    use = f"\nTo use it, give `predict` or `export` the flag `--threshold {threshold.name}`."
    print(json.dumps(threshold.to_dict(), indent=2) if arguments.json else f"{threshold!r}\n{use}")


def _predict(arguments: argparse.Namespace) -> None:
    open_run(arguments.run, model=arguments.model).predict(
        _source(arguments), **predict_options(arguments, open_run)
    )


def _source(arguments: argparse.Namespace) -> dict[str, object]:
    return {name: getattr(arguments, name) for name in ("source", *SOURCE_OPTIONS)}


def _resume(arguments: argparse.Namespace) -> None:
    open_run(arguments.run).resume(arguments.model, background=arguments.background)


def _carry_out(arguments: argparse.Namespace) -> None:
    view = LineView(True, sys.stderr if arguments.json else sys.stdout, sys.stderr)
    result: Run | Report | FtmagicError | None = None
    try:
        recipe = Recipe.from_yaml(arguments.recipe)
        options = {k: v for k, v in vars(arguments).items() if k in ("background", "fresh", "gpu")}
        name = getattr(arguments, "name", "run")
        result = carry_out(recipe, arguments.command, name, view, **options)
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
    recipe = PartialRecipe(data=_source(arguments), columns=columns_in(arguments))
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
    from ftmagic.ui.demo import show_demo

    show_demo(arguments.output)


_ACTIONS: dict[str, Callable[[argparse.Namespace], object]] = {
    **dict.fromkeys(("plan", "check", "train"), _carry_out),
    "import": _import,
    "runs": lambda arguments: print(show_runs(arguments.runs)[0]),
    "attach": lambda arguments: follow_run(open_run(arguments.run), keeps_panel=True),
    "stop": _stop,
    "resume": _resume,
    "delete": lambda arguments: delete_run([arguments.run]),
    "evaluate": _evaluate,
    "threshold": _threshold,
    "predict": _predict,
    "export": _export,
    "data": _print_rows,
    "env": _print_environment,
    "doctor": _doctor,
    "demo": _demo,
}
