"""Which notebook service this is, and what shows it."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ftmagic.records.host import Runtime


@dataclass(frozen=True)
class Signals:
    """Everything that detection reads, so that a host can be a test fixture."""

    environ: Mapping[str, str] = field(default_factory=dict)
    databricks_version_file: str | None = None
    databricks_job: bool | None = None
    shell_module: str = ""


def current_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def read_signals() -> Signals:
    version_file = Path("/databricks/DBR_VERSION")
    shell = current_shell()
    return Signals(
        environ=os.environ,
        databricks_version_file=version_file.read_text().strip() if version_file.exists() else None,
        databricks_job=_databricks_job(),
        shell_module=type(shell).__module__ if shell else "",
    )


def detect_runtime(signals: Signals) -> Runtime:
    # Kaggle comes before Colab because its image is built on Colab's, variables and all.
    return _databricks(signals) or _kaggle(signals) or _colab(signals) or _local(signals)


def _databricks_job() -> bool | None:
    # The context is closed source and differs by runtime, so any failure means "not known".
    with suppress(Exception):
        return bool(sys.modules["dbruntime.databricks_repl_context"].get_context().isInJob)
    return None


def _set(signals: Signals, *names: str) -> list[str]:
    return [f"{name}={signals.environ[name]}" for name in names if signals.environ.get(name)]


def _databricks(signals: Signals) -> Runtime | None:
    environ = signals.environ
    version = environ.get("DATABRICKS_RUNTIME_VERSION") or signals.databricks_version_file
    if not version:
        return None
    evidence = _set(signals, "DATABRICKS_RUNTIME_VERSION") or [f"/databricks/DBR_VERSION={version}"]
    evidence += _set(signals, "DATABRICKS_ENV_VERSION", "IS_SERVERLESS", "DATABRICKS_ACCELERATOR")
    serverless = (
        version.startswith("client.")
        or environ.get("DATABRICKS_ENV_VERSION")
        or environ.get("IS_SERVERLESS", "").upper() == "TRUE"
    )
    variant = "classic"
    if serverless:
        variant = "serverless GPU" if environ.get("DATABRICKS_ACCELERATOR") else "serverless"
    job = signals.databricks_job
    if job is not None:
        evidence.append(f"the notebook's context has isInJob={job}")
    elif cluster := _set(signals, "DB_IS_JOB_CLUSTER"):
        evidence += cluster
        # A job may run on an all-purpose cluster too, so FALSE settles nothing.
        job = environ["DB_IS_JOB_CLUSTER"].upper() == "TRUE" or None
    return Runtime(name="databricks", variant=variant, version=version, job=job, evidence=evidence)


def _kaggle(signals: Signals) -> Runtime | None:
    if evidence := _set(signals, "KAGGLE_KERNEL_RUN_TYPE"):
        job = signals.environ["KAGGLE_KERNEL_RUN_TYPE"] == "Batch"
        return Runtime(name="kaggle", job=job, evidence=evidence)
    return None


def _colab(signals: Signals) -> Runtime | None:
    enterprise = signals.environ.get("VERTEX_PRODUCT") == "COLAB_ENTERPRISE"
    evidence = _set(signals, "COLAB_RELEASE_TAG", *(["VERTEX_PRODUCT"] if enterprise else []))
    if signals.shell_module.startswith("google.colab"):
        evidence.append(f"the shell comes from {signals.shell_module}")
    if not evidence:
        return None
    return Runtime(name="colab", variant="Enterprise" if enterprise else None, evidence=evidence)


def _local(signals: Signals) -> Runtime:
    evidence = ["no sign of Databricks, Kaggle or Colab"]
    remote = ("DATABRICKS_HOST", "DATABRICKS_CLUSTER_ID", "DATABRICKS_SERVERLESS_COMPUTE_ID")
    if names := [name for name in remote if signals.environ.get(name)]:
        evidence.append(f"{names[0]} is set, as for Databricks Connect, but the code runs here")
    return Runtime(name="local", evidence=evidence)
