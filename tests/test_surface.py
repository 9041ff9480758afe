"""What users may rely on: the names that the docs show, as `surface.txt` lists them."""

import argparse
import inspect
import re
from pathlib import Path

import ftmagic
from ftmagic.api.exporting import ModelExport, ScriptExport
from ftmagic.api.guarding import Guard
from ftmagic.api.reports import failure_report
from ftmagic.api.views.imported import ImportView
from ftmagic.messages import Finding
from ftmagic.preflight.checks import CHECKS
from ftmagic.recipe.mistakes import key_of, section_in
from ftmagic.records.events import Setting
from ftmagic.serving.task import Task
from ftmagic.ui import cli
from ftmagic.ui.commands import commands_in
from ftmagic.ui.notebook.lines import CELL_FLAGS, command_parser

RETURNED = (Finding, Setting, Guard, ModelExport, ScriptExport, ImportView, Task)
DOCS = Path(__file__).parents[1] / "docs"


def shown_in(pages, lines):
    """The lines whose last name stands in these pages as code."""
    text = "".join((DOCS / f"{page}.md").read_text() for page in pages)
    names = set(re.findall(r"[`.](\w+)\b", text))
    return (line for line in lines if re.split("[. ]", line)[-1] in names)


def of_python(name, thing):
    yield name
    if inspect.isfunction(thing):
        parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
        for position, each in enumerate(p for p in parameters if p.name != "cls"):
            place = position if each.kind is each.POSITIONAL_OR_KEYWORD else "*"
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name}({place}: {each.name}{default})"
    elif inspect.isclass(thing):
        own = [kind for kind in thing.__mro__ if kind.__module__.startswith("ftmagic.")]
        members = {
            n: v
            for kind in own
            for n, v in (inspect.get_annotations(kind) | dict(vars(kind))).items()
        }
        for member, value in members.items():
            is_a_key = thing is ftmagic.Recipe and member in thing.model_fields
            if not member.startswith(("_", "model_")) and not is_a_key:
                function = getattr(value, "__func__", value)
                yield from of_python(f"{name}.{member}", inspect.isfunction(function) and function)


def of_a_section(prefix, section):
    for name, field in section.model_fields.items():
        yield f"recipe {prefix}{name}"
        yield from (f"recipe {prefix}{name}: {choice}" for choice in key_of(field).choices)
        if (inner := section_in(field.annotation)) and name not in ("eval_data", "corrections"):
            yield from of_a_section(f"{prefix}{name}.", inner)


def of_a_parser(prefix, parser):
    yield prefix
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from of_a_parser(f"{prefix} {name}", inner)
        elif action.dest != "help":
            words = action.option_strings or action.choices or ()
            yield from (f"{prefix} {word}" for word in words)


def surface():
    for name in ftmagic.__all__:
        yield from of_python(f"ftmagic.{name}", getattr(ftmagic, name))
    for kind in RETURNED:
        members = of_python(f"<{kind.__name__}>", kind)
        yield from shown_in(("reference", "results", "importing", "own-code"), members)
    yield from of_a_section("", ftmagic.Recipe)
    yield from of_a_parser("$ ftmagic", cli._parser())
    yield from (f"%%finetune {flag}" for flag in CELL_FLAGS)
    for command in commands_in("notebook"):
        yield from of_a_parser(f"%finetune {command}", command_parser(command))
    report = failure_report(ftmagic.FtmagicError("")).to_dict()
    yield from shown_in(["usage"], (f"report {key}" for key in report))
    yield from (f"finding {check.id}" for check in CHECKS)


def test_nothing_is_lost_and_nothing_is_added_by_accident():
    promised, present = (
        set(Path(__file__).with_name("surface.txt").read_text().splitlines()),
        set(surface()),
    )
    assert promised - present == set(), "programs that use these would break"
    assert present - promised == set(), "make these private, or promise them in surface.txt"
