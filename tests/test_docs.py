import re
import runpy
from pathlib import Path

import pytest

from ftmagic.recipe.recipe import Recipe, all_mistakes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_tables_are_those_of_the_code():
    regenerated = runpy.run_path(str(ROOT / "docs" / "generate.py"))["regenerated"]
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        assert regenerated(text) == text, f"run `make docs` for {page.name}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], name


def test_the_translated_lines_are_a_recipes():
    rows = (ROOT / "docs" / "words.md").read_text(encoding="utf-8").splitlines()
    lines = [line for row in rows for line in re.findall(r"`(\w+: [^`]+)`[^|]*\|$", row)]
    assert len(lines) > 10
    for line in lines:
        assert not all_mistakes(Recipe.from_yaml(f"model: a/b\ndata: a/b\n{line}"))
