"""`model: $run`: a new run that starts from another's adapter."""

from dataclasses import dataclass
from pathlib import Path

from ftmagic.data.earlier import Keys
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.recipe import Recipe, lines_of
from ftmagic.recipe.writing import write_value
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.errors import recipe_error
from ftmagic.records.files import digest_of, write_once
from ftmagic.records.findings import Finding, mistake
from ftmagic.records.folder import EarlierRun, RunFolder, Start, weights_in
from ftmagic.records.model_files import model_folder
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.identity import is_run_of
from ftmagic.runs.stages import stages_before, stages_through
from ftmagic.runs.watch import Watch

# The adapter fits only the base that it was trained on, and keeps its shape.
_FIXED = ("revision", "lora", "quantization")
_INHERITED = (*_FIXED, "hub_endpoint", "trust_remote_code")
# These shape the prompt, and a stage that leaves them out is seldom meant to.
_NOT_INHERITED = {"system": "null", "template_options": "{}"}
_TO_CHANGE_IT = "Remove it. Or export that run as `merged`, and name that folder as the `model`."


@dataclass(frozen=True)
class StartingPoint:
    adapter: Path
    start: Start
    stages: list[EarlierRun]
    rows: Keys

    def write_stages(self, folder: RunFolder) -> None:
        folder.write_earlier_runs(self.stages)
        write_once(folder.earlier_rows, self.rows.tobytes())

    def dropped_keys(self, recipe: Recipe) -> list[Finding]:
        before = self.stages[-1]
        return [
            Finding(
                id="continued-without-key",
                level="warning",
                message=f"`{before.run}` was trained with a `{key}`, and this run has none, so "
                "the model now gets other prompts than it learnt on.",
                fix=f"To keep it, add the line below. To drop it, write `{key}: {nothing}`.",
                evidence=f"{key}: {write_value(before.recipe[key], key)}",
            )
            for key, nothing in _NOT_INHERITED.items()
            if key in before.recipe and key not in recipe.model_fields_set
        ]


def resolve_parent(recipe: Recipe) -> tuple[Recipe, Watch | None]:
    """Where `model` is a run: the recipe with that run's base in its place."""
    if not (path := model_folder(recipe.model)) or not (folder := RunFolder(Path(path))).exists:
        return recipe, None
    watch = Watch(folder)
    earlier = recipe_on_its_base(watch)
    if mistakes := [
        mistake(key, f"`{key}` differs from that of the run in `model`.", _TO_CHANGE_IT)
        for key in _FIXED
        if (key in recipe.model_fields_set and getattr(recipe, key) != getattr(earlier, key))
        or any(swept.startswith(f"{key}.") for swept in recipe.sweep or ())
    ]:
        raise recipe_error(locate(mistakes, lines_of(recipe)))
    base = watch.state.trained and watch.state.trained.model
    keys = {key: getattr(earlier, key) for key in _INHERITED if key not in recipe.model_fields_set}
    keys |= {"model": earlier.model, "revision": base.commit if base else earlier.revision}
    return recipe.model_copy(update=keys), watch


def starting_point(parent: Watch, recipe: Recipe, name: str, rows_digest: str) -> StartingPoint:
    made, state = parent.manifest, parent.state
    # A cell with `model: $run` binds `run` anew, so on a rerun it names its own result.
    start = made.start if made.name == name else None
    if start and is_run_of(made, recipe, rows_digest, start):
        return StartingPoint(parent.folder.starting_adapter, start, *stages_before(parent))
    saved = state.ended and state.ended.adapter
    if not saved or not (weights := weights_in(parent.folder.path / saved)):
        cause = f"The run in `model` has no adapter to continue from: its status is {state.status}."
        problem = mistake("model", cause, "Wait for it, or run the cell that made it again.")
        raise recipe_error(locate([problem], lines_of(recipe)))
    Checkpoint(weights.parent).refuse_damage()
    start = Start(run=parent.folder.label, digest=digest_of(weights))
    return StartingPoint(weights.parent, start, *stages_through(parent))
