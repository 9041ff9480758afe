"""What a run of 0.1 or 0.2 needs beside its fingerprint to be told from another."""

import platform
from collections.abc import Iterable

from ftmagic.recipe.recipe import Recipe, has_first_defaults, is_lenient, join_keys, with_defaults
from ftmagic.recipe.trainer_keys import EVALUATION_FIELDS
from ftmagic.records.folder import Manifest, Request, RunFolder
from ftmagic.runs.user_code import SOURCE, PackedCode


def as_begun_in(manifest: Manifest, recipe: Recipe) -> Recipe:
    """As the release that began this run would have read it."""
    return with_defaults(recipe, manifest.experiment.get("defaults", 1))


def began_leniently(manifest: Manifest) -> bool:
    return is_lenient(join_keys(manifest.experiment, {"trainer": {}}))


def evaluates_alike(folder: RunFolder, recipe: Recipe) -> bool:
    """Release 0.2 chose its weights by these fields, and left them out of the fingerprint."""
    latest = _first_request(folder, reversed(folder.attempt_numbers()))
    if not latest or has_first_defaults(recipe):
        return True
    stored = latest.execution["trainer"]
    return all(stored.get(name) == recipe.trainer.get(name) for name in EVALUATION_FIELDS)


def began_under_another_python(folder: RunFolder) -> bool:
    """The bytecode in its fingerprint then cannot be made again."""
    first = _first_request(folder, folder.attempt_numbers())
    version = first.preflight.facts.host.python if first else ""
    return bool(version) and version.split(".")[:2] != list(platform.python_version_tuple()[:2])


def changed_values(folder: RunFolder, code: PackedCode) -> list[str]:
    """The names of what the rewards read, where that is not what the run has stored."""
    stored, now = folder.reward_values(), code.values
    if stored and SOURCE not in stored and code.by_bytecode:
        now = code.by_bytecode.values
        if began_under_another_python(folder):  # so only what holds no code can be compared
            now = dict(now.items() & code.values.items())
            stored = {name: stored.get(name, "") for name in now}
    return sorted({name for name, _ in stored.items() ^ now.items()}) if stored else []


def _first_request(folder: RunFolder, numbers: Iterable[int]) -> Request | None:
    return next(filter(None, (folder.attempt(number).request() for number in numbers)), None)
