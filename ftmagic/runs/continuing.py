"""`model: $run`: a new run that starts from another's adapter."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ftmagic.data.earlier import Keys
from ftmagic.data.snapshot import read_snapshot
from ftmagic.messages import Finding, mistake, recipe_error
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.recipe import Recipe, lines_of
from ftmagic.recipe.writing import write_value
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.files import digest_of, write_once
from ftmagic.records.folder import EarlierRun, RunFolder, Start, weights_in
from ftmagic.records.model_files import model_folder
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.stages import PROMPT_KEYS, stages_before, stages_through
from ftmagic.runs.watch import Watch

# The adapter fits only the base that it was trained on, and keeps its shape.
_FIXED = ("revision", "lora", "quantization")
_INHERITED = (*_FIXED, "hub_endpoint", "trust_remote_code")
TAKEN_OVER = "continued-without-key"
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


def with_its_prompt(
    recipe: Recipe, parent: Watch, staged: RunFolder
) -> tuple[Recipe, list[Finding]]:
    """With the `system` and `template_options` of the run that it continues, unless it has its own.

    A system prompt that none of the rows in `staged` would get is not taken over.
    """
    before, data = parent.recipe, parent.trained and parent.trained.data
    keys = {"system": data.system if data else before.system}
    conversations = (
        row["messages"] for row in read_snapshot(staged.rows("train")) if "messages" in row
    )
    if not any(turns and turns[0]["role"] != "system" for turns in conversations):
        keys["system"] = None
    both = keys | {"template_options": before.template_options}
    taken = {key: each for key, each in both.items() if each and key not in recipe.model_fields_set}
    notes = [
        Finding(
            id=TAKEN_OVER,
            level="fixed",
            message=f"`{key}` is taken over from `{parent.folder.label}`, which learnt with it.",
            fix=f"To train without it, write `{key}: {json.dumps(PROMPT_KEYS[key])}`.",
            evidence=f"{key}: {write_value(each, key)}",
        )
        for key, each in taken.items()
    ]
    return recipe.model_copy(update=taken), notes


def starting_point(
    parent: Watch, recipe: Recipe, name: str, is_run: Callable[[RunFolder, Start], bool]
) -> StartingPoint:
    """`is_run` tells whether a folder holds this recipe's run from that start."""
    made, state = parent.manifest, parent.state
    # A cell with `model: $run` binds `run` anew, so on a rerun it names its own result.
    start = made.start if made.name == name else None
    if start and is_run(parent.folder, start):
        return StartingPoint(parent.folder.starting_adapter, start, *stages_before(parent))
    saved = state.ended and state.ended.adapter
    if not saved or not (weights := weights_in(parent.folder.path / saved)):
        cause = f"The run in `model` has no adapter to continue from: its status is {state.status}."
        problem = mistake("model", cause, "Wait for it, or run the cell that made it again.")
        raise recipe_error(locate([problem], lines_of(recipe)))
    Checkpoint(weights.parent).refuse_damage()
    start = Start(run=parent.folder.label, digest=digest_of(weights))
    return StartingPoint(weights.parent, start, *stages_through(parent))
