"""What makes two requests the same run: the experiment keys, the model and the rows."""

import hashlib
import json
from typing import Any

from ftmagic.recipe.derived import eval_sources
from ftmagic.recipe.recipe import Recipe, split_keys, with_defaults
from ftmagic.records.folder import Manifest, Start
from ftmagic.records.model_files import model_folder
from ftmagic.runs.base import is_base_of, model_digest
from ftmagic.runs.template_file import template_on_disk


def experiment_of(recipe: Recipe) -> dict[str, Any]:
    """The run must find its model from any working directory."""
    return split_keys(recipe)[0] | {"model": model_folder(recipe.model) or recipe.model}


def fingerprint(recipe: Recipe, rows_digest: str, start: Start | None) -> str:
    model = experiment_of(recipe)["model"]
    return _fingerprint(recipe, rows_digest, start, model, model_digest(model))


def is_run_of(manifest: Manifest, recipe: Recipe, rows_digest: str, start: Start | None) -> bool:
    """A fingerprint holds a base folder's path, so that is taken from the run, and its files
    are compared instead."""
    is_local = manifest.model_digest is not None
    if is_local != bool(model_folder(recipe.model)):
        return False
    model = manifest.experiment["model"] if is_local else recipe.model
    recipe = with_defaults(recipe, manifest.experiment.get("defaults", 1))
    key = _fingerprint(recipe, rows_digest, start, model, manifest.model_digest)
    return key == manifest.fingerprint and (not is_local or is_base_of(manifest, recipe.model))


def _fingerprint(
    recipe: Recipe, rows_digest: str, start: Start | None, model: str, base_digest: str | None
) -> str:
    # Keys at their default are left out, so that a release which adds one finds older runs.
    experiment = split_keys(recipe)[0]
    stated = recipe.model_dump(mode="json", exclude_defaults=True)
    # These say where the rows came from. The rows themselves stand in for them.
    about_sources = {"data", "columns", *(["eval_data"] if eval_sources(recipe) else [])}
    about_sources |= {"chat_template"} if template_on_disk(recipe) else set()
    keys = {name: stated[name] for name in (stated.keys() & experiment.keys()) - about_sources}
    keys |= {"model": model, "trainer": experiment["trainer"]}
    parts = [keys, rows_digest, base_digest, start and start.digest]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
