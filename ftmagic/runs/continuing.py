"""`model: $run`: a new run that starts from another's adapter."""

from dataclasses import dataclass
from pathlib import Path

from ftmagic.recipe.mistakes import locate, mistake
from ftmagic.recipe.places import model_folder
from ftmagic.recipe.schema import Recipe, join_keys, lines_of
from ftmagic.records.errors import RecipeError
from ftmagic.records.files import digest_of
from ftmagic.records.folder import RunFolder, Start
from ftmagic.runs.watch import Watch

# The adapter fits only the base that it was trained on, and keeps its shape.
_FIXED = ("revision", "lora", "quantization")
_INHERITED = (*_FIXED, "hub_endpoint", "trust_remote_code")


@dataclass(frozen=True)
class Parent:
    watch: Watch
    adapter: Path
    start: Start


def resolve_parent(recipe: Recipe) -> tuple[Recipe, Parent | None]:
    """Where `model` is a run: the recipe with that run's base in its place."""
    if not (path := model_folder(recipe.model)) or not (folder := RunFolder(Path(path))).exists:
        return recipe, None
    watch = Watch(folder)
    earlier, state = join_keys(watch.manifest.experiment, watch.request.execution), watch.state
    mistakes = [
        mistake(key, f"`{key}` differs from that of the run in `model`.", "Remove it.")
        for key in _FIXED
        if key in recipe.model_fields_set and getattr(recipe, key) != getattr(earlier, key)
    ]
    saved, base = state.ended and state.ended.adapter, state.trained and state.trained.model
    if not (saved and base):
        cause = f"The run in `model` has no adapter to continue from: its status is {state.status}."
        mistakes.append(mistake("model", cause, "Wait for it, or run its cell again."))
    if mistakes or not (saved and base):
        raise RecipeError.of(locate(mistakes, lines_of(recipe)))
    keys = {key: getattr(earlier, key) for key in _INHERITED if key not in recipe.model_fields_set}
    keys |= {"model": earlier.model, "revision": base.commit}
    adapter = folder.path / saved
    start = Start(
        run=f"{state.name}/{folder.path.name}",
        digest=digest_of(adapter / "adapter_model.safetensors"),
    )
    return recipe.model_copy(update=keys), Parent(watch, adapter, start)
