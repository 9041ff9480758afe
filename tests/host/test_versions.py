"""The bounds in `pyproject.toml`, and the cures that name them."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from ftmagic.host.versions import SUPPORTED, requirement
from ftmagic.preflight.checks import run_checks
from ftmagic.records.facts import Facts
from tests.support.recorded import HOST, recipe

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["mlflow"]]
# A cap on these would replace the host's own. What ftmagic takes from torch has a fallback.
OF_THE_HOST = {"numpy", "torch"}


def with_private_names():
    """`internals.py` has a heading for each library."""
    headings = re.findall(r"(?m)^# (.+)$", (ROOT / "ftmagic/host/internals.py").read_text())
    names = {name.lower().replace("_", "-") for each in headings for name in re.split(", ", each)}
    return sorted(names - OF_THE_HOST)


def test_the_supported_versions_are_those_that_are_required():
    assert {requirement(name) for name in SUPPORTED} <= set(REQUIRED)


@pytest.mark.parametrize("name", with_private_names())
def test_a_library_with_private_names_is_capped_at_the_minor_that_is_tested(name):
    (allowed,) = (each.specifier for each in map(Requirement, REQUIRED) if each.name == name)
    pins = (ROOT / "constraints/dev.txt").read_text().lower().replace("_", "-")
    tested = Version(re.search(rf"(?m)^{name}==(.+)", pins)[1])
    assert tested in allowed
    assert f"{tested.major}.{tested.minor + 1}" not in allowed


def test_a_newer_minor_is_named_with_the_line_that_brings_a_tested_one():
    host = HOST.model_copy(update={"versions": {"trl": "1.22.0", "peft": "0.22.9"}})
    (found,) = (f for f in run_checks(Facts(host=host), recipe()) if f.id == "version-mismatch")
    assert (found.level, "peft" in found.message) == ("warning", False)
    assert f'`%pip install --upgrade "{requirement("trl")}"`' in found.fix


def test_nothing_says_to_install_ftmagic_by_name():
    """It is not on PyPI, where that name may come to be a stranger's."""
    patterns = ("ftmagic/**/*.py", "docs/*.md", "notebooks/*.ipynb", "databricks/*", "*.md")
    by_name = re.compile(r"""pip install (-\S+ )*\\?["']?ftmagic(?![-/])""")
    files = (path for each in patterns for path in ROOT.glob(each) if path.is_file())
    assert [path.name for path in files if by_name.search(path.read_text("utf-8"))] == []
