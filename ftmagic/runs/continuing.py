"""`model: $run`: a new run that starts from another's adapter."""

from dataclasses import dataclass
from pathlib import Path

from ftmagic.recipe.mistakes import locate, mistake
from ftmagic.recipe.places import model_folder
from ftmagic.recipe.schema import Recipe, join_keys, lines_of
from ftmagic.records.errors import recipe_error
from ftmagic.records.files import digest_of
from ftmagic.records.folder import RunFolder, Start, weights_in
from ftmagic.runs.identity import fingerprint, refuse_another_base
from ftmagic.runs.watch import Watch

# The adapter fits only the base that it was trained on, and keeps its shape.
_FIXED = ("revision", "lora", "quantization")
_INHERITED = (*_FIXED, "hub_endpoint", "trust_remote_code")
_TO_CHANGE_IT = "Remove it. Or export that run as `merged`, and name that folder as the `model`."


@dataclass(frozen=True)
class StartingPoint:
    adapter: Path
    start: Start


def resolve_parent(recipe: Recipe) -> tuple[Recipe, Watch | None]:
    """Where `model` is a run: the recipe with that run's base in its place."""
    if not (path := model_folder(recipe.model)) or not (folder := RunFolder(Path(path))).exists:
        return recipe, None
    watch = Watch(folder)
    earlier = join_keys(watch.manifest.experiment, watch.request.execution)
    if mistakes := [
        mistake(key, f"`{key}` differs from that of the run in `model`.", _TO_CHANGE_IT)
        for key in _FIXED
        if key in recipe.model_fields_set and getattr(recipe, key) != getattr(earlier, key)
    ]:
        raise recipe_error(locate(mistakes, lines_of(recipe)))
    refuse_another_base(watch.manifest)
    base = watch.state.trained and watch.state.trained.model
    keys = {key: getattr(earlier, key) for key in _INHERITED if key not in recipe.model_fields_set}
    keys |= {"model": earlier.model, "revision": base.commit if base else earlier.revision}
    return recipe.model_copy(update=keys), watch


def starting_point(parent: Watch, recipe: Recipe, name: str, rows_digest: str) -> StartingPoint:
    made, state = parent.manifest, parent.state
    # A cell with `model: $run` binds `run` anew, so on a rerun it names its own result.
    start = made.start if made.name == name else None
    if start and made.fingerprint == fingerprint(recipe, rows_digest, start):
        return StartingPoint(parent.folder.starting_adapter, start)
    saved = state.ended and state.ended.adapter
    if not saved or not (weights := weights_in(parent.folder.path / saved)):
        cause = f"The run in `model` has no adapter to continue from: its status is {state.status}."
        problem = mistake("model", cause, "Wait for it, or run the cell that made it again.")
        raise recipe_error(locate([problem], lines_of(recipe)))
    start = Start(run=parent.folder.label, digest=digest_of(weights))
    return StartingPoint(weights.parent, start)
