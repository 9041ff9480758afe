import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_tables_are_those_of_the_code():
    regenerated = runpy.run_path(str(ROOT / "docs" / "generate.py"))["regenerated"]
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        assert regenerated(text) == text, f"run `make docs` for {page.name}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
