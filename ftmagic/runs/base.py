"""A base in a folder is its weights, config and tokenizer, wherever they lie."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ftmagic.messages import FtmagicError
from ftmagic.recipe.recipe import Recipe, join_keys
from ftmagic.records.checkpoints import (
    CODE_FILES,
    CONFIG_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    digest_of_files,
    model_folder,
)
from ftmagic.records.files import write_once
from ftmagic.records.folder import Manifest
from ftmagic.records.ladder import AUTO, ModelName
from ftmagic.runs import migration
from ftmagic.runs.history import History

_MODEL_FILES = (*WEIGHT_FILES, *CONFIG_FILES, *TOKENIZER_FILES, *CODE_FILES)


def folder_of(model: str) -> str | None:
    """The folder that a value of `model` names. A word such as `auto` never does."""
    name = ModelName.of(model)
    return None if model == AUTO or name.is_linear else model_folder(name.base)


def model_digest(model: str) -> str | None:
    folder = folder_of(model)
    return digest_of_files(_files_in(folder)[0]) if folder else None


def is_base_of(manifest: Manifest, model: str) -> bool:
    if not (folder := folder_of(model)):
        return False
    own, others = _files_in(folder)
    choices = [own, *migration.base_files(manifest, own, others)]
    return any(digest_of_files(each) == manifest.model_digest for each in choices)


def recipe_on_its_base(run: History) -> Recipe:
    """The run's recipe, with the base where it lies now. A classifier holds its own."""
    manifest, model, facts = run.manifest, run.experiment["model"], run.state.trained
    if manifest.model_digest and not (facts and facts.is_classifier):
        places = dict.fromkeys(_candidates(run))
        if not (found := next((each for each in places if is_base_of(manifest, each)), None)):
            raise FtmagicError(
                f"The base in `{model}` is gone or has changed since the run `{manifest.name}` "
                "was trained on it, and the adapter fits no other.",
                f"If it has moved, say where: `ftmagic.open_run({run.folder.label!r}, "
                "model=FOLDER)`, or `--model FOLDER` in an export. Else train again.",
                id="model-unusable",
            )
        model = found
    return join_keys(run.experiment | {"model": model}, run.request.execution)


def model_as_asked(run: History) -> object:
    """What its cell has under `model`, with a folder at the place where that lies now."""
    named = run.manifest.experiment["model"]
    if run.manifest.model_digest:
        return recipe_on_its_base(run).model
    return named if isinstance(named, str) else tuple(named)


def point_at_base(run: History, model: str) -> None:
    if not is_base_of(run.manifest, model):
        where = run.manifest.experiment["model"]
        raise FtmagicError(
            f"`{model}` does not hold the base of the run `{run.manifest.name}`.",
            f"Give a folder with the weights, config and tokenizer that `{where}` had."
            if run.manifest.model_digest
            else f"That is `{where}` on the Hub, and is fetched from there: leave the folder out.",
            id="model-unusable",
        )
    note_base(run, model)


def note_base(run: History, model: str) -> None:
    folder = model_folder(model) if run.manifest.model_digest else None
    if folder and folder != run.manifest.experiment["model"]:
        run.base_folder, place = folder, os.fsencode(folder)
        with suppress(OSError):  # it is noted already, or the run is read-only
            write_once(run.folder.path / "bases" / hashlib.sha256(place).hexdigest()[:16], place)


def _candidates(run: History) -> Iterator[str]:
    trained_at, storage = run.manifest.experiment["model"], run.request.preflight.facts.storage
    yield from filter(None, [run.base_folder])
    yield (latest := run.request.model or trained_at)
    yield trained_at
    yield from (os.fsdecode(note.read_bytes()) for note in run.folder.path.glob("bases/*"))
    with suppress(ValueError):  # on Windows they may have been on different drives
        if storage:  # a project that has moved keeps its base beside its runs as before
            beside = os.path.relpath(Path(latest).resolve(), storage.path)
            yield os.path.normpath(run.folder.path.resolve().parent.parent / beside)
    yield str(Path(Path(trained_at).name).absolute())


def _files_in(folder: str) -> tuple[list[Path], list[Path]]:
    """The model's own, and the others."""
    paths = [path for path in Path(folder).iterdir() if path.is_file()]
    own = [path for path in paths if any(map(path.match, _MODEL_FILES))]
    return own, [path for path in paths if path not in own]
