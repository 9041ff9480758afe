"""A chat template on disk is a part of the run by its text, wherever it lies."""

import hashlib
import os
from pathlib import Path

from ftmagic.messages import mistake, recipe_error
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.paths import why_absent
from ftmagic.recipe.recipe import Recipe, lines_of
from ftmagic.records.files import write_once
from ftmagic.records.folder import RunFolder
from ftmagic.records.model_files import model_folder
from ftmagic.records.tokenizer import TEMPLATE_ENDINGS

_MOST_CHARACTERS = 200_000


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
    raise recipe_error(locate([mistake("chat_template", *problem)], lines_of(recipe)))
