"""The earlier stages of a continued run: their recipes, their rows and their task."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import yaml

from ftmagic.data.examples import has_reasoning, training_examples
from ftmagic.data.splitting import NO_KEYS, Keys, earlier_keys, training_keys
from ftmagic.messages import FtmagicError
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import join_keys
from ftmagic.records.facts import Facts
from ftmagic.records.folder import EarlierRun, RunFolder
from ftmagic.records.model import USUAL_LAYOUT, TokenizerChanges
from ftmagic.runs import migration
from ftmagic.runs.history import History
from ftmagic.serving.task import Task
from ftmagic.tasks.inferring import infer_task

PROMPT_KEYS: dict[str, object] = {"system": None, "template_options": {}}
"""The keys that shape each prompt, with the value that switches each off."""


def stages_before(run: History) -> tuple[list[EarlierRun], Keys]:
    if not (start := run.manifest.start):
        return [], NO_KEYS
    with suppress(OSError, ValueError):
        rows = earlier_keys(run.folder)
        if stored := run.earlier_runs():
            return stored, rows
    with suppress(FtmagicError):  # without that record, the run before may lie beside this one
        parent = History(RunFolder(run.folder.path.parent.parent / start.run))
        if parent.manifest.created < run.manifest.created:
            return stages_through(parent)
    return [EarlierRun(run=start.run)], NO_KEYS


def stages_through(run: History) -> tuple[list[EarlierRun], Keys]:
    (stages, rows), facts, own = stages_before(run), run.trained, None
    recipe = join_keys(run.manifest.experiment, run.request.execution)
    task = None
    with suppress(FtmagicError):  # its rows are gone
        task = task_of(run, facts) if facts and facts.data else None
        own = (
            training_keys(run.folder, recipe, facts.data, run.split())
            if facts and facts.data
            else None
        )
    stage = EarlierRun(
        run=run.folder.label,
        recipe=_stated(run),
        stopped_after=None if run.state.status == "finished" else run.state.adapter_step,
        rows_are_known=own is not None,
        tokenizer_changes=tokenizer_changes_of(run),
        layout=facts.model.layout if facts and facts.model else USUAL_LAYOUT,
        task=task,
    )
    return [*stages, stage], rows if own is None else np.concatenate([rows, own])


def task_of(run: History, facts: Facts) -> Task:
    """The stored one. Until there is one, it is decided from the rows and the stage before."""
    if stored := run.folder.task():
        return stored
    assert facts.data
    recipe = run.as_trained(join_keys(run.experiment, run.request.execution))
    is_chat, kinds = bool(facts.data.conversations), migration.kinds_of(run.folder)
    examples = training_examples(run.folder, facts, method_of(recipe).rows)
    earlier = _earlier_task(run)
    task = infer_task(
        recipe, facts.sources, examples, is_chat=is_chat, earlier=earlier, kinds=kinds
    )
    return replace(task, reasons_first=is_chat and has_reasoning(run.folder, facts))


def _earlier_task(run: History) -> Task | None:
    if not (start := run.manifest.start):
        return None
    if (stages := run.folder.earlier_runs()) and stages[-1].task:
        return stages[-1].task
    with suppress(FtmagicError):  # the record is lost, and that run may still lie beside this one
        parent = History(RunFolder(run.folder.path.parent.parent / start.run))
        if (facts := parent.state.trained) and parent.manifest.created < run.manifest.created:
            return task_of(parent, facts)
    return None


def tokenizer_changes_of(run: History) -> TokenizerChanges:
    model = run.state.trained and run.state.trained.model
    return model.tokenizer_changes if model else TokenizerChanges()


def stage_recipes(
    run: History, edit: Callable[[dict[str, Any]], dict[str, Any]] = dict
) -> list[tuple[str, str]]:
    """For each stage up to this run, its variable and the YAML that continues the one before."""
    recipes: list[tuple[str, str]] = []
    before: dict[str, Any] = {}
    for stage in (*stages_before(run)[0], EarlierRun(run=run.folder.label, recipe=_stated(run))):
        keys = edit(stage.recipe)
        # A cell that left these out would take them over from the stage before.
        keys |= {key: unset for key, unset in PROMPT_KEYS.items() if key in before.keys() - keys}
        before = stage.recipe
        if recipes:
            keys["model"] = f"${recipes[-1][0]}"
            keys.pop("revision", None)
        text = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)
        if not stage.recipe:
            text = f"# The run {stage.run} is gone, and its recipe is not known.\n"
        elif stage.stopped_after is not None:
            text = f"# It was stopped after step {stage.stopped_after:,}.\n{text}"
        recipes.append((re.sub(r"\W|^(?=\d)", "_", stage.run.partition("/")[0]), text))
    return recipes


def _stated(run: History) -> dict[str, Any]:
    recipe = join_keys(run.manifest.experiment, run.request.execution)
    return recipe.model_dump(mode="json", exclude_defaults=True)
