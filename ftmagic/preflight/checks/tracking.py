"""MLflow beside the user's own trainer. A recipe's run is tracked apart from training."""

from ftmagic.records.checks import Findings, check, found
from ftmagic.records.trainer import OwnTrainer

_AZURE_PARAMETERS = 200


@check("mlflow-active-run")
def no_run_is_left_open(trainer: OwnTrainer) -> Findings:
    """Whether the trainer would log into an open run that already has a trainer's parameters."""
    if trainer.mlflow and trainer.mlflow.open_run_has_parameters:
        yield found(
            "warning",
            "An MLflow run is open and already has a trainer's parameters, as after a failed cell. "
            "This attempt would log into it, and MLflow refuses to change a parameter.",
            'Call `mlflow.end_run("FAILED")` first.',
        )


@check("mlflow-file-store")
def store_can_be_opened(trainer: OwnTrainer) -> Findings:
    """Whether the MLflow store that the trainer logs to can be opened."""
    if trainer.mlflow and (problem := trainer.mlflow.problem):
        yield found(
            "error",
            "The trainer logs to MLflow, whose store cannot be opened. Recent versions refuse a "
            "folder of runs, and `mlflow-skinny` alone cannot open a database.",
            'Call `mlflow.set_tracking_uri` with a server or "sqlite:///mlflow.db", or pass '
            '`report_to="none"`.',
            evidence=problem,
        )


@check("mlflow-param-limits")
def parameters_are_few_enough(trainer: OwnTrainer) -> Findings:
    """Whether the trainer would log more parameters than Azure ML takes."""
    mlflow = trainer.mlflow
    if mlflow and mlflow.scheme == "azureml" and mlflow.parameters > _AZURE_PARAMETERS:
        yield found(
            "warning",
            f"The trainer logs {mlflow.parameters} parameters, and Azure ML refuses more than "
            f"{_AZURE_PARAMETERS}, which ends the run.",
            f"Set `MLFLOW_MAX_LOG_PARAMS={_AZURE_PARAMETERS}`.",
        )
