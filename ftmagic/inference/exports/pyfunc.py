"""A merged model, packed as an MLflow model with a signature."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ftmagic.data.chat import opening_ids
from ftmagic.host.environ import restored_environment
from ftmagic.inference.predictor import BATCH_PROMPTS, Predictor

_PINNED = ("torch", "transformers")
# MLflow adds itself at its own version, and limits these. The host's may lie outside its limits.
_UNPINNED = ("jinja2", "pandas", "psutil")


def serving_settings(tuned: Predictor, dtype: str, trust_remote_code: bool) -> dict[str, object]:
    template = tuned.data.template
    return {
        "system": tuned.system,
        "conversations": bool(tuned.data.conversations),
        "folds_system": template.folds_system,
        "template_options": template.options,
        "opening": tuned.tokenizer.bos_token if opening_ids(tuned.tokenizer) else "",
        "answer_opening": template.answer_opening,
        "stop_ids": template.stop_ids,
        "max_new_tokens": tuned.usual_new_tokens,
        "context": tuned.context,
        "batch_size": BATCH_PROMPTS,
        "dtype": dtype,
        "trust_remote_code": trust_remote_code,
    }


@contextmanager
def quiet_mlflow() -> Iterator[None]:
    """Without its advice on signatures, which the model has, and its bar for a local copy."""
    with restored_environment(), warnings.catch_warnings():
        os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
        warnings.filterwarnings("ignore", category=UserWarning, module="mlflow")
        yield


@quiet_mlflow()
def save_pyfunc(merged: Path, settings: dict[str, object], folder: Path) -> None:
    import mlflow
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    # Unnamed, so that a list or any one column will do. Unity Catalog wants the outputs too.
    text = Schema([ColSpec("string")])
    length = ParamSchema([ParamSpec("max_new_tokens", "long", settings["max_new_tokens"])])
    mlflow.pyfunc.save_model(
        str(folder),
        python_model=str(Path(__file__).with_name("pyfunc_model.py")),
        artifacts={"model": str(merged)},
        model_config=settings,
        signature=ModelSignature(_as_this_mlflow_takes(text), text, length),
        # Without a build's tag, such as `+cpu`, which no index has.
        pip_requirements=[
            *(f"{name}=={version(name).partition('+')[0]}" for name in _PINNED),
            *_UNPINNED,
        ],
    )


def _as_this_mlflow_takes(text: object) -> Any:
    """MLflow from before pandas 3 refuses that version's text as a `string` column."""
    import pandas as pd
    from mlflow.exceptions import MlflowException
    from mlflow.models import validate_schema
    from mlflow.types.schema import AnyType, ColSpec, Schema

    try:
        validate_schema(pd.DataFrame(["text"]), text)
    except MlflowException:
        return Schema([ColSpec(AnyType())])
    return text


def load_pyfunc(folder: Path) -> Any:
    import mlflow

    return mlflow.pyfunc.load_model(str(folder))
