"""Rewrite the tables in these pages that come from the code. Run it as `make docs`."""

import re
from pathlib import Path

from ftmagic.checks.registry import CHECKS
from ftmagic.recipe.mistakes import key_of
from ftmagic.recipe.schema import Lora, Recipe
from ftmagic.recipe.sources import Source

DOCS = Path(__file__).parent
KNOWN_FROM = {"observed": "trial", "embeddings": "loading"}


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
    rows = [("Id", "Establishes", "Known after", "Can be ignored")]
    for check in CHECKS.values():
        stage = next((KNOWN_FROM[name] for name in check.needs if name in KNOWN_FROM), "planning")
        ignorable = "yes" if check.can_be_ignored else "no"
        rows.append((f"`{check.id}`", check.question, stage, ignorable))
    return table(*rows)


def regenerated(text):
    tables = {
        "recipe": keys(Recipe, with_kind=True),
        "lora": keys(Lora),
        "source": keys(Source),
        "checks": checks(),
    }
    return re.sub(
        r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}",
        text,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerated(page.read_text(encoding="utf-8")), encoding="utf-8")
