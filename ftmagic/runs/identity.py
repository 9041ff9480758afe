"""What makes two requests the same run: the experiment keys, the model and the rows."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from ftmagic.data.snapshot import digest_of_rows
from ftmagic.recipe.derived import eval_sources
from ftmagic.recipe.recipe import Recipe, is_lenient, join_keys, split_keys
from ftmagic.records.data import HARMFUL_FAULTS
from ftmagic.records.folder import RunFolder, Start
from ftmagic.records.model_files import model_folder
from ftmagic.runs.base import is_base_of, model_digest
from ftmagic.runs.earlier_releases import as_begun_in, began_under_another_python, evaluates_alike
from ftmagic.runs.template_file import digest_of_template, template_on_disk
from ftmagic.runs.user_code import PackedCode


def experiment_of(recipe: Recipe) -> dict[str, Any]:
    """The run must find its model from any working directory."""
    return split_keys(recipe)[0] | {"model": model_folder(recipe.model) or recipe.model}


@dataclass(frozen=True)
class Contents:
    """Of what a recipe only names."""

    rows: str
    code: PackedCode
    template: str


def fingerprint(recipe: Recipe, contents: Contents, start: Start | None) -> str:
    model = experiment_of(recipe)["model"]
    return _fingerprint(recipe, contents, start, model, model_digest(model))


def is_run_of(folder: RunFolder, recipe: Recipe, contents: Contents, start: Start | None) -> bool:
    """A fingerprint holds a base folder's path, so that is taken from the run, and its files
    are compared instead."""
    manifest = folder.manifest()
    is_local = manifest.model_digest is not None
    if is_local != bool(model_folder(recipe.model)):
        return False
    model = manifest.experiment["model"] if is_local else recipe.model
    recipe = as_begun_in(manifest, recipe)
    key, stored = (
        _fingerprint(recipe, contents, start, model, manifest.model_digest),
        manifest.fingerprint,
    )
    if is_lenient(recipe) and not evaluates_alike(folder, recipe):
        return False
    if is_lenient(recipe) and contents.code.digest and began_under_another_python(folder):
        begun = join_keys(manifest.experiment, {"trainer": {}})
        own = Contents(digest_of_rows(folder), contents.code, digest_of_template(begun, folder))
        stored = _fingerprint(begun, own, manifest.start, begun.model, manifest.model_digest)
    return key == stored and (not is_local or is_base_of(manifest, recipe.model))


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
    code = contents.code
    if is_lenient(recipe):
        code = code.by_bytecode or code
    elif kept := set(recipe.ignore) & set(HARMFUL_FAULTS.values()):  # which decide the rows
        keys["ignore"] = sorted(kept)
    digest = contents.rows + code.digest + contents.template
    parts = [keys, digest, base_digest, start and start.digest]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
