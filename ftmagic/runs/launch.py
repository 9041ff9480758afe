"""Starting a worker on a recipe's devices: in a fresh interpreter, or through Spark."""

import logging
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ftmagic.data.readers.objects import active_session, how_to_start_a_session
from ftmagic.host.scratch import identify, log_in
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import FtmagicError, counted, mistake
from ftmagic.recipe.recipe import Recipe, error_in
from ftmagic.records.event_files import launcher_note
from ftmagic.records.events import Goal
from ftmagic.records.files import write_once
from ftmagic.records.folder import Attempt
from ftmagic.records.host import Host

if TYPE_CHECKING:
    from pyspark.ml.torch.distributor import TorchDistributor
    from pyspark.sql import SparkSession


# An executor has an environment of its own, and is handed only what says where models come from.
_HANDED_ON = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_", "PYTHONPATH")


def with_its_devices(recipe: Recipe, host: Host, goal: Goal) -> Recipe:
    here, asked = len(host.gpus), recipe.devices
    if sys.platform == "win32" and goal != "plan" and (here if asked == "all" else asked) > 1:
        cause = "Several devices need NCCL, which Windows lacks."
        problem = mistake("devices", cause, "Remove `devices`, or train under WSL.")
        raise error_in(recipe, problem)
    if asked == "all":
        is_elsewhere = recipe.launcher == "spark-executors"
        return recipe if is_elsewhere else recipe.model_copy(update={"devices": here or 1})
    if 0 < here < asked and goal != "plan" and recipe.launcher in ("local", "spark-driver"):
        cause = f"`devices` is {asked}, and this machine shows {counted(here, 'GPU')}."
        problem = mistake("devices", cause, "Set `devices: all`.")
        raise error_in(recipe, problem)
    return recipe


def start_worker(
    attempt: Attempt, scratch: Path, environ: dict[str, str], module: str
) -> subprocess.Popen[bytes]:
    with log_in(scratch).open("wb") as log:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(attempt.path)],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            # An interrupt and a kernel's shutdown go to its whole process group. The worker is to
            # hear of them through the run folder, and stop between two steps.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    try:
        attempt.write_worker(identify(worker.pid, str(attempt.path.resolve())))
    except BaseException:
        worker.kill()
        raise
    finally:
        threading.Thread(target=worker.wait, daemon=True).start()  # or it would stay a zombie
    return worker


def distributor_for(recipe: Recipe, host: Host) -> "TorchDistributor":
    """Spark's distributor, made before there is a run, so that a cluster which cannot take it
    leaves no folder."""
    if not (session := active_session()):
        raise FtmagicError(
            "`launcher: spark` needs a Spark session, and none is running.",
            f"{how_to_start_a_session()}, or remove `launcher`.",
            id="launcher-unusable",
        )
    try:
        distributor = _distributor(session, recipe, host)
    except Exception as error:  # a serverless session refuses even to tell its settings
        cause = f"Spark refuses: {scrubbed(str(error)).strip()[:400]}"
        raise FtmagicError(
            cause, "Change `devices` or the cluster, or remove `launcher`.", id="launcher-unusable"
        ) from None
    if distributor.num_processes != recipe.devices:  # it lowers the number, and only logs that
        cause = f"Spark gives the driver only {distributor.num_processes} GPUs."
        raise FtmagicError(cause, "Lower `devices`.", id="launcher-unusable")
    distributor.logger.setLevel(logging.WARNING)
    return distributor


def _distributor(session: "SparkSession", recipe: Recipe, host: Host) -> "TorchDistributor":
    from pyspark.ml.torch.distributor import TorchDistributor

    assert isinstance(recipe.devices, int)
    is_alone = session.conf.get("spark.master", "").startswith("local")
    on_driver = recipe.launcher == "spark-driver" or (
        recipe.launcher == "spark" and (is_alone or len(host.gpus) >= recipe.devices)
    )
    resource = f"spark.{'driver' if on_driver else 'task'}.resource.gpu.amount"
    has_gpus = float(session.conf.get(resource, "0")) > 0
    return TorchDistributor(recipe.devices, local_mode=on_driver, use_gpu=has_gpus)


def distribute(
    distributor: "TorchDistributor",
    attempt: Attempt,
    supervisor: subprocess.Popen[bytes],
    environ: dict[str, str],
    code: bytes,
) -> None:
    """Returns at once. Tokens and functions travel with the task, and not by the run folder."""
    handed = {name: value for name, value in environ.items() if name.startswith(_HANDED_ON)}
    tag, session = f"ftmagic-{uuid.uuid4().hex}", distributor.spark
    # A classic session's own tags are known only to the thread that added them.
    is_connect = ".connect." in type(session).__module__

    def run() -> None:
        note = ""
        try:
            (session.addTag if is_connect else session.sparkContext.addJobTag)(tag)
            distributor.run(_entrance(), str(attempt.path), handed, code)
        except Exception as error:  # Py4J's, Spark's and its own share no base
            note = scrubbed(str(error))
        if supervisor.poll() is None:
            with suppress(OSError):
                write_once(launcher_note(attempt), note.encode())

    def cancel_when_over() -> None:
        supervisor.wait()
        with suppress(Exception):  # a job may still be waiting for its slots
            (session.interruptTag if is_connect else session.sparkContext.cancelJobsWithTag)(tag)

    for target in (run, cancel_when_over):
        threading.Thread(target=target, daemon=True).start()


def _entrance() -> Callable[[str, dict[str, str], bytes], None]:
    """A nested function travels by value, and so can say where ftmagic is before it is imported."""

    def enter(attempt: str, environ: dict[str, str], code: bytes) -> None:
        import os
        import sys

        sys.path += environ.pop("PYTHONPATH").split(os.pathsep)
        os.environ.update(environ)
        from importlib import import_module

        import_module("ftmagic.runs.worker.rank").serve(attempt, code)

    return enter
