"""The trainer's own trackers: whether the trackers are there, and where their files go."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from transformers.integrations import integration_utils

from ftmagic.host.storage import survey_storage
from ftmagic.messages import code, did_you_mean
from ftmagic.records.folder import Manifest, RunFolder

if TYPE_CHECKING:
    from transformers import TrainingArguments


_DIRECTORY = "TENSORBOARD_LOGGING_DIR"


def refuse_absent_trackers(report_to: str | list[str] | None) -> None:
    known = integration_utils.INTEGRATION_TO_CALLBACK
    for name in [report_to] if isinstance(report_to, str) else report_to or ():
        if name in ("none", "all", "flyte"):  # of the last, transformers does not tell
            continue
        if name not in known:
            advice = did_you_mean(name, known) or f"It knows {code(known, most=20)}"
            raise ValueError(f"transformers has no tracker `{name}`. {advice}")
        if name not in integration_utils.get_available_reporting_integrations():
            raise ValueError(f"`{name}` is not installed. Run `%pip install {name}`")


def log_to_the_run(
    config: "TrainingArguments", run: RunFolder, manifest: Manifest, scratch: Path
) -> None:
    """TensorBoard appends. Where the run's folder cannot, its files are copied there at the end."""
    if "wandb" in config.report_to:  # one run there, however often this one resumes
        own = {"RUN_ID": manifest.uid, "RESUME": "allow", "NAME": manifest.name}
        for name, value in own.items():
            os.environ.setdefault(f"WANDB_{name}", value)
    chosen = getattr(config, "logging_dir", None) or os.environ.get(_DIRECTORY)
    is_chosen = chosen and not Path(chosen).is_relative_to(scratch)
    if "tensorboard" not in config.report_to or is_chosen:
        return
    if not survey_storage(run.path, "local", probe=True).refuses:
        # Version 4 reads the first, and version 5 the second.
        config.logging_dir = os.environ[_DIRECTORY] = str(run.path / "tensorboard")
