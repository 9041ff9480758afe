"""Two rules that ruff and import-linter cannot state. It prints each breach, and fails on any."""

import ast
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp

from ftmagic.methods import METHODS

MAY_NAME_METHODS = ("methods", "importers")


def circles(package: str) -> Iterator[str]:
    """Imports within functions, and those for type checking, count too."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        yield f"These modules import each other in a circle: {' <- '.join(error.args[1])}"


def method_names(source: str) -> Iterator[int]:
    """The lines that spell a method's name, other than as the default of a stored `method`."""
    nodes = list(ast.walk(ast.parse(source)))
    fields = (each for each in nodes if isinstance(each, ast.AnnAssign))
    defaults = [each.value for each in fields if ast.unparse(each.target) == "method"]
    for node in nodes:
        if isinstance(node, ast.Constant) and node.value in METHODS and node not in defaults:
            yield node.lineno


def breaches(folder: Path) -> Iterator[str]:
    yield from circles(folder.name)
    for path in sorted(folder.rglob("*.py")):
        if path.relative_to(folder).parts[0] not in MAY_NAME_METHODS:
            for line in method_names(path.read_text(encoding="utf-8")):
                yield f"{path}:{line} names a method. Ask its `Method` object instead."


if __name__ == "__main__":
    sys.exit("\n".join(breaches(Path(__file__).parents[1] / "ftmagic")) or None)
