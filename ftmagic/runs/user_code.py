"""What a recipe only names: the user's functions and chat template, packed and digested."""

import hashlib
import os
import pickle
import pkgutil
import runpy
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle

from ftmagic.messages import RecipeError, mistake, numbered, recipe_error, shortened
from ftmagic.recipe.derived import code_under
from ftmagic.recipe.recipe import Recipe, error_in
from ftmagic.recipe.sources import why_absent
from ftmagic.recipe.values import CODE_KEYS, Reward
from ftmagic.records.checkpoints import model_folder
from ftmagic.records.files import write_once
from ftmagic.records.folder import RunFolder
from ftmagic.records.model import TEMPLATE_ENDINGS
from ftmagic.runs.code_digests import Parts, digest_of_code, parts_of, values_read_by

SOURCE = "their source"
"""Among the values, the digest of all the code together."""

_MOST_CHARACTERS = 200_000


@dataclass(frozen=True)
class PackedCode:
    pickled: bytes = b""
    digest: str = ""
    """The digest of the code and the plain values that it names.

    It is a part of the run's fingerprint.
    """
    values: dict[str, str] = field(default_factory=dict)
    """A digest of each thing that the code reads. A run is the same only where these are too."""
    functions: list[tuple[str, str, object]] = field(default_factory=list)
    """Each function after its recipe key and its name."""


def pack_code(recipe: Recipe) -> PackedCode:
    packed: dict[str, dict[str, bytes]] = {key: {} for key in CODE_KEYS}
    functions: list[tuple[str, str, object]] = []
    for key, named in ((k, each) for k in CODE_KEYS for each in code_under(recipe, k)):
        try:
            function = named.function or find_function(named, key)
            name = next(each for each in numbered(named.name) if each not in packed[key])
            packed[key][name] = _pickled(named.name, function, key)
        except RecipeError as error:
            raise error_in(recipe, *error.findings) from None
        functions.append((key, name, function))
    if not functions:
        return PackedCode()
    digests = " ".join(digest_of_code(function) for _, _, function in functions)
    digest, values = hashlib.sha256(digests.encode()).hexdigest(), values_of(functions)
    return PackedCode(pickle.dumps(packed), digest, values and values | {SOURCE: digest}, functions)


def values_of(
    functions: list[tuple[str, str, object]], parts: Parts | None = None
) -> dict[str, str]:
    return {
        f"{name}: {part}": digest
        for key, name, function in functions
        if key != "callbacks"  # which mostly write to what they name
        for part, digest in values_read_by(function, parts).items()
    }


def _refusal(key: str, message: str, fix: str) -> RecipeError:
    return recipe_error([mistake(key, message, fix)])


def find_function(reward: Reward, key: str) -> object:
    place, _, name = reward.label.rpartition(":")
    if not place:
        raise _refusal(
            key, f"`{reward.label}` is text here.", "Give the function itself, unquoted."
        )
    try:
        found = (
            runpy.run_path(str(Path(place).expanduser())).get(name)
            if place.endswith(".py")
            else getattr(pkgutil.resolve_name(place), name, None)
        )
    except Exception as error:
        cause = f"`{place}` cannot be loaded: {type(error).__name__}: {shortened(str(error), 200)}"
        raise _refusal(key, cause, "Check its path, and that it runs.") from None
    if not (hasattr(found, "on_step_end") if key == "callbacks" else callable(found)):
        what = "callback" if key == "callbacks" else "function"
        raise _refusal(key, f"`{place}` has no {what} `{name}`.", "Check its name.")
    return found


def _pickled(name: str, function: object, key: str) -> bytes:
    if not (reason := why_stuck(function)):
        return bytes(cloudpickle.dumps(function))
    path, part = _culprit(function)
    through = "".join(f", through `{each}`" for each in path[-2::-1])
    culprit = f"it uses `{path[-1]}`, a {type(part).__name__}{through}" if path else reason
    raise _refusal(
        key,
        f"The {key[:-1]} `{name}` cannot travel to the worker, which is another process: "
        f"{culprit}.",
        "Make that object inside the function, or pass the plain values that it needs.",
    )


def why_stuck(part: object) -> str:
    try:
        cloudpickle.dumps(part)
    except Exception as error:  # each object refuses in a way of its own
        return shortened(str(error), 200) or type(error).__name__
    return ""


def _culprit(function: object) -> tuple[list[str], object]:
    """The innermost part that cannot be pickled, after the names that lead to it."""
    path, part, seen = list[str](), function, {id(function)}
    while callable(part) or type(part).__module__ == "__main__" or "<" in type(part).__qualname__:
        inner = ((name, each) for name, each in parts_of(part).items() if id(each) not in seen)
        if not (found := next(((name, each) for name, each in inner if why_stuck(each)), None)):
            break
        path.append(found[0])
        seen.add(id(part := found[1]))
    return path, part


@dataclass(frozen=True)
class Contents:
    """The digests of what a recipe only names."""

    rows: str
    code: PackedCode
    template: str


def template_on_disk(recipe: Recipe) -> Path | None:
    """A file, or a model's folder."""
    name = recipe.chat_template
    is_file = name.lower().endswith(TEMPLATE_ENDINGS)
    is_local = is_file or (name not in ("auto", "chatml") and model_folder(name))
    return Path(os.path.expanduser(name)).absolute() if is_local else None  # noqa: PTH111


def copy_template(recipe: Recipe, run: RunFolder) -> str:
    """Returns its digest, which is empty for a template that is not on disk."""
    if (path := template_on_disk(recipe)) and path.suffix.lower() in TEMPLATE_ENDINGS:
        write_once(run.chat_template, _text(path, recipe).encode())
    return digest_of_template(recipe, run)


def digest_of_template(recipe: Recipe, run: RunFolder) -> str:
    if not (path := template_on_disk(recipe)):
        return ""
    if run.chat_template.exists():
        content = run.chat_template.read_bytes()
    else:
        holders = sorted([*path.glob("chat_template.*"), *path.glob("tokenizer_config.json")])
        content = b"".join(map(Path.read_bytes, holders))
    return hashlib.sha256(content).hexdigest()


def _text(path: Path, recipe: Recipe) -> str:
    name = recipe.chat_template
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except FileNotFoundError:
        problem = why_absent(name)
    except OSError as error:
        problem = f"`{name}` cannot be read: {error.strerror}.", "Check the file."
    except UnicodeDecodeError:
        problem = f"`{name}` is not in UTF-8.", "Save it as UTF-8."
    else:
        if len(text) <= _MOST_CHARACTERS:
            return text
        problem = f"`{name}` has over {_MOST_CHARACTERS:,} characters.", "Give only the template."
    raise error_in(recipe, mistake("chat_template", *problem))
