"""From a recipe to a run that is under way: a new one, or the one that this recipe already has."""

import hashlib
import os
import platform
import tempfile
import time
import uuid
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from ftmagic.data.snapshot import write_snapshot
from ftmagic.host.processes import identify
from ftmagic.host.scratch import code_in, make_scratch
from ftmagic.host.subprocesses import child_environment
from ftmagic.host.variables import KEEPING_FREED_MEMORY
from ftmagic.host.writing import IN_ANOTHER_OUTPUT, IN_ANOTHER_TEMPORARY, writing
from ftmagic.messages import numbered, recipe_error
from ftmagic.preflight.panel import preflight_of
from ftmagic.recipe.recipe import Recipe, lines_of
from ftmagic.records.events import Goal, RunState, Stage
from ftmagic.records.files import copy_once, remove_folder
from ftmagic.records.folder import (
    ADAPTER_WEIGHTS,
    WHOLE_WEIGHTS,
    Manifest,
    Request,
    RunFolder,
    Start,
)
from ftmagic.records.model_files import model_folder
from ftmagic.runs.base import model_digest, note_base
from ftmagic.runs.continuing import TAKEN_OVER, StartingPoint, starting_point, with_its_prompt
from ftmagic.runs.existing import ID_CHARACTERS, find_existing, restore
from ftmagic.runs.follow import Show, ask_to_stop, follow
from ftmagic.runs.identity import experiment_of, fingerprint, is_run_of
from ftmagic.runs.launch import start_worker
from ftmagic.runs.migration import execution_of
from ftmagic.runs.spark import distribute
from ftmagic.runs.stages import PROMPT_KEYS
from ftmagic.runs.template_file import copy_template
from ftmagic.runs.user_code import Contents, PackedCode
from ftmagic.runs.watch import Watch


@dataclass(frozen=True)
class Submission:
    recipe: Recipe
    parent: Watch | None
    goal: Goal
    output: Path
    fresh: bool
    background: bool
    gpu: str | None
    code: PackedCode
    distributor: Any
    """Spark's, where that is the launcher."""


def start_run(order: Submission, state: RunState, show: Show) -> Watch:
    """`state` is only for showing, until there is a run. Bad data leaves no folder."""
    recipe = order.recipe
    with (
        writing("A run", Path(tempfile.gettempdir()), IN_ANOTHER_TEMPORARY),
        tempfile.TemporaryDirectory() as local,
    ):
        staged = RunFolder(Path(local))
        template = copy_template(recipe, staged)
        contents = Contents(_read_rows(recipe, staged, state, show), order.code, template)
        if order.code.values:
            staged.write_reward_values(order.code.values)
        if order.parent:
            recipe, taken_over = with_its_prompt(recipe, order.parent, staged)
            state.notes += taken_over

        def is_run(folder: RunFolder, start: Start | None) -> bool:
            return is_run_of(folder, recipe, contents, start, order.recipe)

        point = starting_point(order.parent, recipe, state.name, is_run) if order.parent else None
        if point:
            point.write_stages(staged)
        manifest = _manifest(recipe, state, contents, point.start if point else None)
        is_wanted = partial(is_run, start=manifest.start)
        with writing("A run", order.output, IN_ANOTHER_OUTPUT), _alone(order):
            runs, existing = order.output / state.name, None
            if not order.fresh:
                existing = find_existing(runs, manifest, order.code, is_wanted, state.notes)
            if existing is None:
                _refuse_lost_text(state)
                return _launch(order, _create(runs, manifest, staged, point), 1, state)
            if existing.is_winding_down:  # as just after a kernel's restart
                ask_to_stop(existing)
                if follow(existing, lambda _: show(state), interrupt_stops=False):
                    raise KeyboardInterrupt
            if any(existing.experiment[key] != getattr(recipe, key) for key in PROMPT_KEYS):
                state.notes = [each for each in state.notes if each.id != TAKEN_OVER]
            note_base(existing, recipe.model)
            state.notes += restore(existing, staged)
            if existing.state.status in ("running", "finished"):
                existing.state.was_found, existing.state.notes = True, state.notes
                return existing
            if point and not existing.folder.has_its_start():
                _copy_start(point, existing.folder)
            return _launch(order, existing.folder, existing.next_number, state)


def resume_run(order: Submission, watch: Watch, state: RunState) -> Watch:
    with writing("A run", order.output, IN_ANOTHER_OUTPUT), _alone(order):
        watch.refresh()
        if watch.state.status in ("running", "finished"):
            return watch
        return _launch(order, watch.folder, watch.next_number, state)


def _refuse_lost_text(state: RunState) -> None:
    """Only for a new run, since the cell of one that was trained so must still find it."""
    if lost := [each for each in state.notes if each.id == "recipe-text-lost"]:
        raise recipe_error([each.model_copy(update={"level": "error"}) for each in lost])


def _read_rows(recipe: Recipe, staged: RunFolder, state: RunState, show: Show) -> str:
    def reading(rows: int) -> None:
        state.apply(Stage(name="reading", done=rows))
        show(state)

    reading(0)
    sources, digest = write_snapshot(recipe, staged, reading)
    state.apply(preflight_of(recipe, state.facts.model_copy(update={"sources": sources})))
    state.apply(Stage(name="starting"))
    return digest


def _manifest(recipe: Recipe, state: RunState, contents: Contents, start: Start | None) -> Manifest:
    return Manifest(
        name=state.name,
        uid=uuid.uuid4().hex,
        fingerprint=fingerprint(recipe, contents, start),
        created=datetime.now(UTC),
        ftmagic_version=state.facts.host.versions["ftmagic"] or "unknown",
        experiment=experiment_of(recipe),
        model_digest=model_digest(recipe.model),
        start=start,
    )


def _create(
    runs: Path, manifest: Manifest, staged: RunFolder, point: StartingPoint | None
) -> RunFolder:
    runs.mkdir(parents=True, exist_ok=True)
    for run_id in numbered(manifest.fingerprint[:ID_CHARACTERS]):
        with suppress(FileExistsError):
            (folder := RunFolder(runs / run_id)).path.mkdir()
            break
    try:
        copy_once(staged.path, folder.path)
        if point:
            _copy_start(point, folder)
        folder.write_manifest(manifest)
    except BaseException:
        remove_folder(folder.path)
        raise
    return folder


def _copy_start(point: StartingPoint, folder: RunFolder) -> None:
    if point.adapter != folder.starting_adapter:
        remove_folder(folder.starting_adapter)
        names = (ADAPTER_WEIGHTS, "adapter_config.json", WHOLE_WEIGHTS)
        copy_once(point.adapter, folder.starting_adapter, names)


def _launch(order: Submission, folder: RunFolder, number: int, state: RunState) -> Watch:
    scratch = make_scratch()
    request = Request(
        goal=order.goal,
        execution=execution_of(folder, order.recipe),
        lines=lines_of(order.recipe),
        preflight=state.preflight,
        at=time.time(),
        machine=platform.node(),
        kernel=identify(os.getpid()),
        background=order.background,
        gpu=order.gpu,
        scratch=str(scratch),
        model=model_folder(order.recipe.model),
        notes=state.notes,
    )
    try:
        attempt = folder.claim_attempt(number, request)
    except FileExistsError:  # a kernel on another machine was first, and is writing its request
        scratch.rmdir()
        time.sleep(1)
        (watch := Watch(folder)).state.was_found = True
        return watch
    if order.code.pickled:
        code_in(scratch).write_bytes(order.code.pickled)
    has_ranks = order.goal != "plan" and bool(order.recipe.devices != 1 or order.distributor)
    environ = child_environment(order.recipe.hub_endpoint, all_gpus=has_ranks)
    environ = ({} if state.facts.host.gpus else KEEPING_FREED_MEMORY) | environ
    module = "ftmagic.runs.worker" + ".supervisor" * has_ranks
    worker = start_worker(attempt, scratch, environ, module)
    if order.distributor:
        distribute(order.distributor, attempt, worker, environ, order.code.pickled)
    return Watch(folder, worker)


def _alone(order: Submission) -> AbstractContextManager[object]:
    """Among this machine's kernels. The lock is on local disk, since mounts have none."""
    if order.goal != "train":
        return nullcontext()
    name = hashlib.sha256(os.fsencode(f"{Path.home()} {order.output.resolve()}"))
    return FileLock(Path(tempfile.gettempdir(), f"ftmagic-{name.hexdigest()[:16]}.lock"))
