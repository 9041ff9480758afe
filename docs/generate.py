"""Rewrite the tables in these pages that come from the code. Run it as `make docs`.

With `--families`, it also tries each family of models, which takes a few minutes.
"""

import argparse
import inspect
import json
import re
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean

import ftmagic
from ftmagic.data.shapes import PROMPTS, SHAPES
from ftmagic.preflight.checks import CHECKS
from ftmagic.preflight.planning.cards import CARDS
from ftmagic.recipe.labelling import Teacher
from ftmagic.recipe.mistakes import key_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.schema import Lora
from ftmagic.recipe.sources import Source
from ftmagic.ui import cli
from ftmagic.ui.notebook.magics import FinetuneMagics

DOCS = Path(__file__).parent


def table(*rows):
    header, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def default_of(field):
    if field.is_required():
        return "required"
    value = field.default
    if isinstance(value, tuple):
        value = ", ".join(value)
    is_shown = isinstance(value, str | int | float) and value != ""
    return f"`{str(value).lower()}`" if is_shown else ""


def keys(section, with_kind=False):
    rows = [("Key", "Default", "Takes", "Meaning", "Kind")]
    for name, field in section.model_fields.items():
        key = key_of(field)
        rows.append((f"`{name}`", default_of(field), key.expects, key.help, key.kind))
    return table(*(row if with_kind else row[:-1] for row in rows))


def checks():
    rows = [("Id", "Establishes", "Recipe", "Trainer", "Host")]
    for id in sorted({check.id for check in CHECKS}):
        named = [check for check in CHECKS if check.id == id]
        cells = [when(named, route) for route in ("recipe", "trainer", "host")]
        rows.append((f"`{id}`", named[0].question, *cells))
    return table(*rows)


def when(checks, route):
    for check in checks:
        if route in check.routes:
            is_observed = "observed" in check.needs
            return ("trial" if is_observed else "yes") + ("" if check.can_be_ignored else ", fatal")
    return ""


def magics():
    helps = (FinetuneMagics.finetune_cell, FinetuneMagics.finetune_line)
    return "\n\n".join(f"```text\n{inspect.getdoc(each)}\n```" for each in helps)


def python():
    rows = [("Name", "What it is")]
    for name in sorted(ftmagic.__all__, key=lambda name: ("Error" in name, name[0].isupper())):
        rows.append(described(name, thing := getattr(ftmagic, name)))
        members = vars(thing).items() if inspect.isclass(thing) else ()
        public = [n for n, _ in members if not n.startswith(("_", "model_"))]
        rows += [described(f"{name}.{each}", getattr(thing, each)) for each in public]
    return table(*rows)


def described(name, thing):
    if inspect.isroutine(thing):
        signature = inspect.signature(thing)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        name += str(inspect.Signature([each for each in bare if each.name != "self"]))
    assert thing.__doc__, f"`{name}` needs a docstring"
    return f"`{name}`", " ".join(thing.__doc__.split())


def commands():
    (every,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    rows = [("`ftmagic`", "Does")]
    for each in every._choices_actions:
        usage = every.choices[each.dest].format_usage().partition("[-h]")[2]
        rows.append((f"`{' '.join([each.dest, *usage.split()])}`", each.help))
    return table(*rows)


def shapes():
    def names(roles):
        return "; ".join(
            " or ".join(f"`{n}`" for n in each) for each in dict.fromkeys(roles.values()) if each
        )

    rows = [(s.name, names(s.required), names(s.optional)) for s in (*SHAPES, *PROMPTS)]
    return table(("Shape", "Columns", "Also read"), *rows)


def cards():
    sizes = (f"{each.total_bytes / 2**30:.1f}" for each in CARDS.values())
    return table(("`--gpu`", *(f"`{name}`" for name in CARDS)), ("GiB", *sizes))


def study():
    scores = defaultdict(lambda: defaultdict(list))
    lines = (DOCS.parent / "benchmarks" / "defaults.jsonl").read_text().splitlines()
    for size, task, variant, _, value in map(json.loads, lines):
        scores[size, task][variant].append(value)
    variants = sorted({v for row in scores.values() for v in row}, key=lambda v: (v != "Usual", v))
    rows = [
        (*row, *(f"{fmean(s):.1f} ({len(s)})" if (s := scores[row][v]) else "" for v in variants))
        for row in sorted(scores)
    ]
    return table(("SmolLM2", "Task", *variants), *rows)


def families():
    """From a trial step on each family's tiny copy. Its test holds the page to the same row."""
    sys.path.insert(0, str(DOCS.parent))
    from tests.models.test_families import KEYS
    from tests.support.families import FAMILIES, make_family, table_row

    head = ("Family", "Such as", "Loaded as", "Over 90% in 4 bits")
    lines = [table((*head, "Logits only at labels", "No padding", "A shared prefix once"))]
    for kind in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            model = make_family(kind, Path(folder))
            report = ftmagic.check(Recipe(**KEYS, model=model, precision="fp32"))
        lines.append(table_row(kind, report.to_dict()))
    return "\n".join(lines)


def regenerated(text, with_families=False):
    makers = {
        "recipe": partial(keys, Recipe, with_kind=True),
        "lora": partial(keys, Lora),
        "source": partial(keys, Source),
        "teacher": partial(keys, Teacher),
    }
    makers |= {
        each.__name__: each for each in (checks, magics, python, commands, shapes, cards, study)
    }
    if with_families:
        makers["families"] = families
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda found: (
            f"{found[1]}{makers[found[2]]()}\n{found[3]}" if found[2] in makers else found[0]
        ),
        text,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        text = regenerated(page.read_text(encoding="utf-8"), "--families" in sys.argv)
        page.write_text(text, encoding="utf-8")
