"""From a recipe to a run that is under way: a new one, or the one that this recipe already has."""

import hashlib
import os
import platform
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from ftmagic.checks import run_checks
from ftmagic.data.snapshot import write_snapshot
from ftmagic.host.children import child_environment
from ftmagic.host.processes import identify
from ftmagic.host.scratch import make_scratch, rewards_in
from ftmagic.planning.settings import describe_settings
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.schema import Recipe, lines_of, split_keys
from ftmagic.records.errors import FtmagicError
from ftmagic.records.events import Goal, Preflight, RunState, Stage
from ftmagic.records.facts import Facts
from ftmagic.records.files import copy_once
from ftmagic.records.folder import (
    ADAPTER_WEIGHTS,
    WHOLE_WEIGHTS,
    Manifest,
    Request,
    RunFolder,
    weights_in,
)
from ftmagic.records.wording import numbered
from ftmagic.runs.continuing import StartingPoint, starting_point
from ftmagic.runs.follow import Show, ask_to_stop, follow
from ftmagic.runs.identity import experiment_of, fingerprint, model_digest
from ftmagic.runs.index import runs_under
from ftmagic.runs.launch import start_worker
from ftmagic.runs.rewards import Parcel
from ftmagic.runs.spark import distribute
from ftmagic.runs.watch import Watch

_ID_CHARACTERS = 10


@dataclass(frozen=True)
class Order:
    recipe: Recipe
    parent: Watch | None
    goal: Goal
    output: Path
    fresh: bool
    background: bool
    gpu: str | None
    rewards: Parcel
    distributor: Any
    """Spark's, where that is the launcher."""


def first_preflight(recipe: Recipe, facts: Facts) -> Preflight:
    findings = locate(run_checks(facts, recipe), lines_of(recipe))
    return Preflight(facts=facts, settings=describe_settings(recipe, facts), findings=findings)


def start_run(order: Order, state: RunState, show: Show) -> Watch:
    """`state` is only for showing, until there is a run. Bad data leaves no folder."""
    with _writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as local:
        staged = RunFolder(Path(local))
        digest = _read_rows(order.recipe, staged, state, show) + order.rewards.digest
        point = (
            starting_point(order.parent, order.recipe, state.name, digest) if order.parent else None
        )
        key = fingerprint(order.recipe, digest, point.start if point else None)
        with _writing_to(order.output), _alone(order):
            existing = None if order.fresh else _existing(order.output / state.name, key)
            if existing is None:
                return _launch(order, _create(order, state, staged, key, point), 1, state.preflight)
            if existing.is_winding_down:  # as just after a kernel's restart
                ask_to_stop(existing)
                if follow(existing, lambda _: show(state), interrupt_stops=False):
                    raise KeyboardInterrupt
            if existing.state.status in ("running", "finished"):
                existing.state.was_found = True
                return existing
            return _launch(order, existing.folder, existing.next_number, state.preflight)


def resume_run(order: Order, watch: Watch, preflight: Preflight) -> Watch:
    with _writing_to(order.output), _alone(order):
        watch.refresh()
        if watch.state.status in ("running", "finished"):
            return watch
        return _launch(order, watch.folder, watch.next_number, preflight)


def _read_rows(recipe: Recipe, staged: RunFolder, state: RunState, show: Show) -> str:
    def reading(rows: int) -> None:
        state.apply(Stage(name="reading", done=rows))
        show(state)

    reading(0)
    sources, digest = write_snapshot(recipe, staged, reading)
    state.apply(first_preflight(recipe, state.facts.model_copy(update={"sources": sources})))
    state.apply(Stage(name="starting"))
    return digest


def _existing(runs: Path, key: str) -> Watch | None:
    watches = runs_under([runs], f"{key[:_ID_CHARACTERS]}*")
    alike = [each for each in watches if each.manifest.fingerprint == key]
    newest = max(alike, key=lambda each: each.manifest.created, default=None)
    if newest and newest.state.status == "finished":
        return newest if weights_in(newest.folder.adapter) else None
    return newest


def _create(
    order: Order, state: RunState, staged: RunFolder, key: str, point: StartingPoint | None
) -> RunFolder:
    for run_id in numbered(key[:_ID_CHARACTERS]):
        folder = RunFolder(order.output / state.name / run_id)
        folder.path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            folder.path.mkdir()
            break
    manifest = Manifest(
        name=state.name,
        uid=uuid.uuid4().hex,
        fingerprint=key,
        created=datetime.now(UTC),
        ftmagic_version=state.facts.host.versions["ftmagic"] or "unknown",
        experiment=experiment_of(order.recipe),
        model_digest=model_digest(order.recipe.model),
        start=point.start if point else None,
    )
    try:
        copy_once(staged.path, folder.path)
        if point:
            names = (ADAPTER_WEIGHTS, "adapter_config.json", WHOLE_WEIGHTS)
            copy_once(point.adapter, folder.starting_adapter, names)
        folder.write_manifest(manifest)
    except BaseException:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    return folder


def _launch(order: Order, folder: RunFolder, number: int, preflight: Preflight) -> Watch:
    scratch = make_scratch()
    request = Request(
        goal=order.goal,
        execution=split_keys(order.recipe)[1],
        lines=lines_of(order.recipe),
        preflight=preflight,
        at=time.time(),
        machine=platform.node(),
        kernel=identify(os.getpid()),
        background=order.background,
        gpu=order.gpu,
        scratch=str(scratch),
    )
    try:
        attempt = folder.claim_attempt(number, request)
    except FileExistsError:  # a kernel on another machine was first, and is writing its request
        scratch.rmdir()
        time.sleep(1)
        (watch := Watch(folder)).state.was_found = True
        return watch
    if order.rewards.pickled:
        rewards_in(scratch).write_bytes(order.rewards.pickled)
    has_ranks = order.goal != "plan" and bool(order.recipe.devices != 1 or order.distributor)
    environ = child_environment(order.recipe.hub_endpoint, all_gpus=has_ranks)
    module = "ftmagic.training" + ".supervisor" * has_ranks
    worker = start_worker(attempt, scratch, environ, module)
    if order.distributor:
        distribute(order.distributor, attempt, worker, environ, order.rewards.pickled)
    return Watch(folder, worker)


def _alone(order: Order) -> AbstractContextManager[object]:
    """Among this machine's kernels. The lock is on local disk, since mounts have none."""
    if order.goal != "train":
        return nullcontext()
    name = hashlib.sha256(os.fsencode(f"{Path.home()} {order.output.resolve()}"))
    return FileLock(Path(tempfile.gettempdir(), f"ftmagic-{name.hexdigest()[:16]}.lock"))


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FtmagicError(
            f"A run cannot be written to `{folder}`: {error.strerror}.",
            "Set `output` to a folder that has space and that you may write to.",
            id="output-unwritable",
        ) from None
