"""What makes two requests the same run: the experiment keys, the model and the rows."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ftmagic.recipe.derived import eval_sources
from ftmagic.recipe.places import model_folder
from ftmagic.recipe.schema import Recipe, split_keys
from ftmagic.records.errors import FtmagicError
from ftmagic.records.folder import Manifest, Start

_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".jinja", ".txt", ".py")
# Reading a whole model would take minutes on a mount. Any tuning changes weights all over.
_SAMPLES, _SAMPLE_BYTES = 256, 2**16


def experiment_of(recipe: Recipe) -> dict[str, Any]:
    """The run must find its model from any working directory."""
    return split_keys(recipe)[0] | {"model": model_folder(recipe.model) or recipe.model}


def fingerprint(recipe: Recipe, rows_digest: str, start: Start | None) -> str:
    # Keys at their default are left out, so that a release which adds one finds older runs.
    experiment, stated = (
        experiment_of(recipe),
        recipe.model_dump(mode="json", exclude_defaults=True),
    )
    # These say where the rows came from. The rows themselves stand in for them.
    about_sources = {"data", "columns", *(["eval_data"] if eval_sources(recipe) else [])}
    keys = {name: stated[name] for name in (stated.keys() & experiment.keys()) - about_sources}
    keys |= {name: experiment[name] for name in ("model", "trainer")}
    parts = [keys, rows_digest, model_digest(recipe.model), start and start.digest]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def refuse_another_base(manifest: Manifest) -> None:
    model = manifest.experiment["model"]
    if manifest.model_digest and model_digest(model) != manifest.model_digest:
        raise FtmagicError(
            f"The base in `{model}` is gone or has changed since the run `{manifest.name}` was "
            "trained on it, and the adapter fits no other.",
            "Put that model back, or train again.",
            id="model-unusable",
        )


def model_digest(model: str) -> str | None:
    if not (folder := model_folder(model)):
        return None
    digest = hashlib.sha256()
    for path in sorted(Path(folder).iterdir()):
        if path.suffix in _MODEL_FILES and path.is_file():
            length = path.stat().st_size
            digest.update(f"{path.name} {length}".encode())
            with path.open("rb") as file:
                for start in range(0, length, max(length // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
