"""The project's own lint rules, on a package that breaks them."""

import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.full_stack


@pytest.mark.parametrize(
    ("files", "breach"),
    [
        ({"a": "from . import b", "b": "def late():\n from . import a"}, "in a circle"),
        ({"a": "from . import b", "b": "if TYPE_CHECKING:\n from . import a"}, "in a circle"),
        ({"a": "rate = 1\nif recipe.method == 'dpo': rate = 2"}, "a.py:2 names a method"),
        ({"a": "rate = {'grpo': 1}[method]"}, "a.py:1 names a method"),
        ({"a": "from . import b", "b": "class Plan:\n method: str = 'sft'"}, ""),
    ],
)
def test_a_breach_is_named(tmp_path, monkeypatch, files, breach):
    (package := tmp_path / "sample").mkdir()
    for name, source in ({"__init__": ""} | files).items():
        (package / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    rules = runpy.run_path(str(Path(__file__).parents[1] / "lint" / "structure.py"))
    assert [breach in each for each in rules["breaches"](package)] == [True] * bool(breach)
