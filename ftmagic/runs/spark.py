"""Starting the ranks through Spark's `TorchDistributor`, which needs the kernel's own session."""

import logging
import subprocess
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ftmagic.data.readers.spark import active_session, how_to_start_a_session
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import FtmagicError
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.files import write_once
from ftmagic.records.folder import Attempt
from ftmagic.records.host import Host
from ftmagic.records.ranks import launcher_note

if TYPE_CHECKING:
    from pyspark.ml.torch.distributor import TorchDistributor
    from pyspark.sql import SparkSession


# An executor has an environment of its own, and is handed only what says where models come from.
_HANDED_ON = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_", "PYTHONPATH")


def distributor_for(recipe: Recipe, host: Host) -> "TorchDistributor":
    """Before there is a run, so that a cluster which cannot take it leaves no folder."""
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
