"""From a recipe to a run folder that a worker can take over."""

import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

from ftmagic.checks import run_checks
from ftmagic.data.snapshot import write_snapshot
from ftmagic.planning.settings import describe_settings
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.places import model_folder
from ftmagic.recipe.schema import Recipe, lines_of, split_keys
from ftmagic.records.errors import FtmagicError
from ftmagic.records.events import Preflight, RunState, Stage
from ftmagic.records.facts import Facts
from ftmagic.records.folder import Attempt, Manifest, Request, RunFolder
from ftmagic.runs.follow import Show


def first_preflight(recipe: Recipe, facts: Facts) -> Preflight:
    findings = locate(run_checks(facts, recipe), lines_of(recipe))
    return Preflight(facts=facts, settings=describe_settings(recipe, facts), findings=findings)


def create_run(recipe: Recipe, output: Path, state: RunState, show: Show) -> Attempt:
    """Write the recipe, its rows and the first request. Where that fails, no folder is left."""
    try:
        folder = RunFolder.create(output, state.name)
        try:
            return _fill(folder, recipe, state, show)
        except BaseException:
            shutil.rmtree(folder.path, ignore_errors=True)
            raise
    except OSError as error:
        raise FtmagicError(
            f"A run cannot be written to `{output}`: {error.strerror}.",
            "Set `output` to a folder that has space and that you may write to.",
            id="output-unwritable",
        ) from None


def _fill(folder: RunFolder, recipe: Recipe, state: RunState, show: Show) -> Attempt:
    def reading(rows: int) -> None:
        state.apply(Stage(name="reading", done=rows))
        show(state)

    reading(0)
    facts = state.facts.model_copy(update={"sources": write_snapshot(recipe, folder, reading)})
    state.apply(first_preflight(recipe, facts))
    state.apply(Stage(name="starting"))
    experiment, execution = split_keys(recipe)
    # The run must find its model from any working directory.
    experiment["model"] = model_folder(recipe.model) or recipe.model
    folder.write_manifest(
        Manifest(
            name=state.name,
            created=datetime.now(UTC),
            ftmagic_version=facts.host.versions["ftmagic"] or "unknown",
            experiment=experiment,
        )
    )
    return folder.new_attempt(
        Request(
            goal=state.goal,
            execution=execution,
            lines=lines_of(recipe),
            preflight=state.preflight,
            parent_pid=os.getpid(),
        )
    )
