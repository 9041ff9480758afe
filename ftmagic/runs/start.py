"""From a recipe to a run that is under way: a new one, a continued one, or the one it has."""

import hashlib
import json
import os
import platform
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from ftmagic.data.snapshot import digest_of_rows, read_snapshot, write_snapshot
from ftmagic.data.splitting import Keys
from ftmagic.host.helper import child_environment
from ftmagic.host.scratch import code_in, identify, make_scratch
from ftmagic.host.storage import IN_ANOTHER_OUTPUT, IN_ANOTHER_TEMPORARY, writing
from ftmagic.host.variables import KEEPING_FREED_MEMORY
from ftmagic.messages import Finding, mistake, numbered, recipe_error
from ftmagic.preflight.panel import preflight_of
from ftmagic.recipe.derived import model_of
from ftmagic.recipe.recipe import Recipe, error_in, lines_of
from ftmagic.recipe.writing import write_value
from ftmagic.records.checkpoints import Checkpoint, model_folder
from ftmagic.records.events import Goal, RunState, Stage
from ftmagic.records.files import copy_once, digest_of, remove_folder, write_once
from ftmagic.records.folder import (
    ADAPTER_WEIGHTS,
    WHOLE_WEIGHTS,
    EarlierRun,
    Manifest,
    Request,
    RunFolder,
    Start,
    weights_in,
)
from ftmagic.runs.base import folder_of, model_digest, note_base, recipe_on_its_base
from ftmagic.runs.identity import (
    ID_CHARACTERS,
    experiment_of,
    find_existing,
    fingerprint,
    is_run_of,
    restore,
)
from ftmagic.runs.launch import distribute, start_worker
from ftmagic.runs.migration import execution_of
from ftmagic.runs.stages import PROMPT_KEYS, stages_before, stages_through
from ftmagic.runs.user_code import Contents, PackedCode, copy_template
from ftmagic.runs.watch import Show, Watch, ask_to_stop, follow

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
    is_listed = isinstance(recipe.model, tuple)
    paths = filter(None, map(folder_of, recipe.model if is_listed else [model_of(recipe)]))
    if not (runs := [each for path in paths if (each := RunFolder(Path(path))).exists]):
        return recipe, None
    watch = Watch(runs[0])
    facts = watch.state.trained
    if is_listed or watch.state.is_choosing or (facts and facts.is_classifier):
        message = "Only a decoder's run can be continued, and only as the one `model`."
        fix = "Give `data` the earlier rows and the new ones, and train anew."
        raise error_in(recipe, mistake("model", message, fix))
    earlier = recipe_on_its_base(watch)
    if mistakes := [
        mistake(key, f"`{key}` differs from that of the run in `model`.", _TO_CHANGE_IT)
        for key in _FIXED
        if (key in recipe.model_fields_set and getattr(recipe, key) != getattr(earlier, key))
        or any(swept.startswith(f"{key}.") for swept in recipe.sweep or ())
    ]:
        raise error_in(recipe, *mistakes)
    base = watch.state.trained and watch.state.trained.model
    keys = {key: getattr(earlier, key) for key in _INHERITED if key not in recipe.model_fields_set}
    keys |= {"model": earlier.model, "revision": base.commit if base else earlier.revision}
    return recipe.model_copy(update=keys), watch


def with_its_prompt(
    recipe: Recipe, parent: Watch, staged: RunFolder
) -> tuple[Recipe, list[Finding]]:
    """The recipe with the `system` and `template_options` of the run that it continues, unless it
    has its own.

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
        raise error_in(recipe, problem)
    Checkpoint(weights.parent).refuse_damage()
    start = Start(run=parent.folder.label, digest=digest_of(weights))
    return StartingPoint(weights.parent, start, *stages_through(parent))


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
    answer_rows: Callable[[RunFolder, RunState], bool] | None = None
    """Gives the staged rows their taught and corrected answers, and says whether all have one."""


def start_run(order: Submission, state: RunState, show: Show) -> Watch | None:
    """`state` is only for showing, until there is a run. Bad data leaves no folder.

    None where the rows still wait for their teacher, so that there is nothing to plan yet.
    """
    recipe = order.recipe
    with (
        writing("A run", Path(tempfile.gettempdir()), IN_ANOTHER_TEMPORARY),
        tempfile.TemporaryDirectory() as local,
    ):
        staged = RunFolder(Path(local))
        template = copy_template(recipe, staged)
        digest = _read_rows(recipe, staged, state, show)
        if order.answer_rows:
            _refuse_lost_text(state)  # before a teacher is paid
            if not order.answer_rows(staged, state):
                return None
            digest = digest_of_rows(staged)
        state.apply(Stage(name="starting"))
        contents = Contents(digest, order.code, template)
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
            note_base(existing, model_of(recipe))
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
    """Refuse a recipe that YAML has cut, but only for a new run, since the cell of one that was
    trained so must still find it."""
    if lost := [each for each in state.notes if each.id == "recipe-text-lost"]:
        raise recipe_error([each.model_copy(update={"level": "error"}) for each in lost])


def _read_rows(recipe: Recipe, staged: RunFolder, state: RunState, show: Show) -> str:
    def reading(rows: int) -> None:
        state.apply(Stage(name="reading", done=rows))
        show(state)

    reading(0)
    sources, digest = write_snapshot(recipe, staged, reading)
    state.apply(preflight_of(recipe, state.facts.model_copy(update={"sources": sources})))
    return digest


def _manifest(recipe: Recipe, state: RunState, contents: Contents, start: Start | None) -> Manifest:
    return Manifest(
        name=state.name,
        uid=uuid.uuid4().hex,
        fingerprint=fingerprint(recipe, contents, start),
        created=datetime.now(UTC),
        ftmagic_version=state.facts.host.versions["ftmagic"] or "unknown",
        experiment=experiment_of(recipe),
        model_digest=model_digest(model_of(recipe)),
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
        model=model_folder(named) if folder_of(named := model_of(order.recipe)) else None,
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
    module = "ftmagic.runs.worker" + (".supervisor" if has_ranks else "")
    worker = start_worker(attempt, scratch, environ, module)
    if order.distributor:
        distribute(order.distributor, attempt, worker, environ, order.code.pickled)
    return Watch(folder, worker)


def _alone(order: Submission) -> AbstractContextManager[object]:
    """A lock among this machine's kernels. It is on local disk, since mounts have none."""
    if order.goal != "train":
        return nullcontext()
    name = hashlib.sha256(os.fsencode(f"{Path.home()} {order.output.resolve()}"))
    return FileLock(Path(tempfile.gettempdir(), f"ftmagic-{name.hexdigest()[:16]}.lock"))
