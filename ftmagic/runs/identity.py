"""What makes two requests the same run: the experiment keys, the model and the rows."""

import hashlib
import json
from typing import Any

from ftmagic.recipe.derived import eval_sources
from ftmagic.recipe.recipe import Recipe, split_keys
from ftmagic.records.data import HARMFUL_FAULTS
from ftmagic.records.folder import RunFolder, Start
from ftmagic.records.model_files import model_folder
from ftmagic.runs import migration
from ftmagic.runs.base import is_base_of, model_digest
from ftmagic.runs.template_file import template_on_disk
from ftmagic.runs.user_code import Contents, PackedCode


def experiment_of(recipe: Recipe) -> dict[str, Any]:
    """The run must find its model from any working directory."""
    return split_keys(recipe)[0] | {"model": model_folder(recipe.model) or recipe.model}


def fingerprint(recipe: Recipe, contents: Contents, start: Start | None) -> str:
    model = experiment_of(recipe)["model"]
    return _fingerprint(recipe, contents, start, model, model_digest(model))


def is_run_of(
    folder: RunFolder,
    recipe: Recipe,
    contents: Contents,
    start: Start | None,
    as_typed: Recipe | None = None,
) -> bool:
    """`as_typed` is the recipe before it took keys over from an earlier stage.

    A fingerprint holds a base folder's path, so that is taken from the run, and the folder's files
    are compared instead.
    """
    manifest = folder.manifest()
    is_local = manifest.model_digest is not None
    if is_local != bool(model_folder(recipe.model)):
        return False
    if migration.is_old(folder):
        is_same = migration.has_the_fingerprint(folder, as_typed or recipe, contents, start)
    else:
        model = manifest.experiment["model"] if is_local else recipe.model
        key = _fingerprint(recipe, contents, start, model, manifest.model_digest)
        is_same = key == manifest.fingerprint
    return is_same and (not is_local or is_base_of(manifest, recipe.model))


def changed_values(folder: RunFolder, code: PackedCode) -> list[str]:
    """The names of what the code reads, where that is not what the run has stored."""
    stored, now = migration.comparable_values(folder, code)
    return sorted({name for name, _ in stored.items() ^ now.items()}) if stored else []


def _fingerprint(
    recipe: Recipe, contents: Contents, start: Start | None, model: str, base_digest: str | None
) -> str:
    # Keys at their default are left out, so that a release which adds one finds older runs.
    experiment = split_keys(recipe)[0]
    stated = recipe.model_dump(mode="json", exclude_defaults=True)
    # These say where the rows came from. The rows themselves stand in for them.
    about_sources = {"data", "columns", *(["eval_data"] if eval_sources(recipe) else [])}
    about_sources |= {"chat_template"} if template_on_disk(recipe) else set()
    keys = {name: stated[name] for name in (stated.keys() & experiment.keys()) - about_sources}
    keys |= {"model": model, "trainer": experiment["trainer"]}
    if kept := set(recipe.ignore) & set(HARMFUL_FAULTS.values()):  # which decide the rows
        keys["ignore"] = sorted(kept)
    digest = contents.rows + contents.code.digest + contents.template
    parts = [keys, digest, base_digest, start and start.digest]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
