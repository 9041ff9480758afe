"""`run.export("script")`."""

import os

from ftmagic.api.export_places import (
    deliver,
    destination_of,
    staging_folder,
)
from ftmagic.api.exported import ScriptExport
from ftmagic.api.result import Result
from ftmagic.api.views.front_end import working
from ftmagic.data.snapshot import refuse_missing_rows
from ftmagic.preflight.planning.reproducibility import accumulation_effects
from ftmagic.recipe.derived import lora_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.errors import FtmagicError
from ftmagic.records.facts import Facts
from ftmagic.records.files import write_once
from ftmagic.runs.base import recipe_on_its_base


@working("Exporting", "Tokenizing the rows…")
def export_script(run: Result, to: str | os.PathLike[str] | None, overwrite: bool) -> ScriptExport:
    recipe, state, watch = run.recipe, run.tracked.state, run.tracked.watch
    if not method_of(recipe).is_supervised:
        message = f"A script repeats a supervised run, and this one is {recipe.method.upper()}."
        raise FtmagicError(message, "Export the `adapter` or the `merged` model.")
    if not state.trained:
        message = f"The run `{state.name}` has not begun to train, so its settings are not settled."
        raise FtmagicError(message, "Its `report` says how far it has come.")
    recipe = recipe_on_its_base(watch)
    refuse_missing_rows(watch.folder, state.trained.sources)
    inputs = place = destination_of(run, "script", to, overwrite)
    if place.name:
        beside = place.folder / f"{place.path.stem}_files"
        inputs = destination_of(run, "inputs", beside, overwrite)
    script = place.path if place.name else place.folder / "train.py"

    from ftmagic.inference.exports.script import script_text, write_inputs

    text = script_text(watch.folder, recipe, state.trained, inputs.path.name if place.name else "")
    with staging_folder() as staged:
        write_inputs(watch.folder, recipe, state.trained, [s.loss for s in state.steps], staged)
        if place.name:
            deliver(staged, inputs, overwrite)
        write_once(staged / script.name, text.encode())
        deliver(staged, place, overwrite)
    return ScriptExport(watch.folder.label, "script", script, _differences(recipe, state.trained))


def _differences(recipe: Recipe, facts: Facts) -> tuple[str, ...]:
    assert facts.plan
    assert facts.model
    rounding = [f"{facts.plan.precision} rounds differently in other batches"]
    lora, model = lora_of(recipe), facts.model
    packed = (
        model.quantizes_experts and model.expert_parameters and facts.plan.quantization == "4bit"
    )
    experts = ["the experts stay unquantized, since PEFT adapts only those"]
    return (
        *rounding * (facts.plan.precision != "fp32"),
        *experts * bool(packed and lora and lora.experts),
        *accumulation_effects(recipe, model),
    )
