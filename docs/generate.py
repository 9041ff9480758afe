"""Rewrite the tables in these pages that come from the code. Run it as `make docs`."""

import re
from pathlib import Path

from ftmagic.preflight.checks import CHECKS
from ftmagic.recipe.mistakes import key_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.schema import Lora
from ftmagic.recipe.sources import Source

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
