"""What a Trainer's own MLflow callback would meet."""

import os
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ftmagic.host.secrets import scrubbed
from ftmagic.records.trainer import MlflowUse

if TYPE_CHECKING:
    from transformers import Trainer


def read_mlflow(trainer: "Trainer") -> MlflowUse | None:
    callbacks = trainer.callback_handler.callbacks
    if not any(type(each).__name__ == "MLflowCallback" for each in callbacks):
        return None
    import mlflow

    config: Any = getattr(trainer.model, "config", None)
    names = trainer.args.to_dict().keys() | (config.to_dict() if hasattr(config, "to_dict") else {})
    cap = os.environ.get("MLFLOW_MAX_LOG_PARAMS", "")
    scheme, problem, is_used = urlsplit(mlflow.get_tracking_uri()).scheme, None, False
    try:
        # Opening a database would create it, and a server is not asked before its time.
        if scheme in ("", "file"):
            mlflow.MlflowClient()
        if run := mlflow.active_run():
            is_used = "per_device_train_batch_size" in mlflow.get_run(run.info.run_id).data.params
    except Exception as error:
        problem = scrubbed(str(error))[:300]
    return MlflowUse(
        scheme=scheme,
        problem=problem,
        open_run_has_parameters=is_used,
        parameters=min(len(names), int(cap)) if cap.isdecimal() else len(names),
    )
