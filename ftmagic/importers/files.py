"""Reading the file that is imported."""

from pathlib import Path
from typing import Any

from ftmagic.importers.source_keys import Entry
from ftmagic.messages import FtmagicError, RecipeError, shortened, size
from ftmagic.recipe.parser import parse, typed
from ftmagic.recipe.writing import AnyVariable, Variable

_MOST_BYTES = 50 * 2**20  # a notebook holds its images


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        message = f"`{shortened(str(path), 200)}` cannot be read: {error.strerror}."
        raise unreadable(message, "Give the path of a YAML file, a script or a notebook.") from None
    if len(content) > _MOST_BYTES:
        fix = "For a notebook, clear its outputs first."
        raise unreadable(f"`{path}` is larger than {size(_MOST_BYTES)}.", fix)
    return content


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise unreadable(f"`{path}` is not UTF-8 text.", "Save it as UTF-8.") from None


def read_config(path: Path) -> dict[str, Entry]:
    try:
        parsed = parse(read_text(path), AnyVariable())
        mistakes = parsed.mistakes
    except RecipeError as error:
        mistakes = error.findings
    if mistakes:
        text = str(mistakes[0]).replace("A recipe", "A config").replace("The recipe", "It")
        raise unreadable(f"`{path}` cannot be read as a config: {text.split(' Start with')[0]}")
    return {
        name: Entry(_typed(value), f"line {parsed.lines[name]}")
        for name, value in parsed.values.items()
    }


def unreadable(message: str, fix: str = "") -> FtmagicError:
    return FtmagicError(message, fix, id="import-unreadable")


def _typed(value: object) -> Any:
    if isinstance(value, dict):
        return {name: _typed(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    return typed(str(value)) if isinstance(value, str | Variable) else value
