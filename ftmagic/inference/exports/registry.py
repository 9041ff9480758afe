"""An MLflow model that is on disk, into its run and into the registry."""

from pathlib import Path

import mlflow
from mlflow.exceptions import MlflowException

from ftmagic.records.wording import numbered

_UNITY_CATALOG = "databricks-uc"


def log_and_register(folder: Path, run_id: str, name: str | None) -> str:
    client = mlflow.MlflowClient()
    taken = {each.path for each in client.list_artifacts(run_id)}
    place = next(each for each in numbered("model") if each not in taken)
    client.log_artifacts(run_id, str(folder), place)
    if name is None:
        return f"runs:/{run_id}/{place}"
    registry = mlflow.MlflowClient(registry_uri=registry_for(name, mlflow.get_registry_uri()))
    try:
        registry.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/{place}"
    return f"models:/{name}/{registry.create_model_version(name, source, run_id).version}"


def registry_for(name: str, current: str) -> str:
    """Before MLflow 3, Databricks' default is the workspace's registry, not Unity Catalog."""
    scheme, separator, profile = current.partition("://")
    is_three_parts = name.count(".") == 2
    return (
        _UNITY_CATALOG + separator + profile
        if is_three_parts and scheme == "databricks"
        else current
    )
