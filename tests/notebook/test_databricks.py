"""The bundle's notebooks on a simulated host, with real local Spark and real MLflow."""

import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import yaml

from tests.support.kernels import execute, launcher_variables, shown

FOLDER = Path(__file__).parents[2] / "databricks"
BUNDLE = yaml.safe_load((FOLDER / "databricks.yml").read_text())
JOB = BUNDLE["resources"]["jobs"]["finetune"]

HOST = """
import sys, types, mlflow
from pyspark.sql import SparkSession
from tests.support.forks import be_a_volume
settings = {{
    "spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": "1", "spark.ui.showConsoleProgress": "false",
}}
spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
mlflow.autolog()
be_a_volume({volume!r})
import ftmagic.host.storage
ftmagic.host.storage._DATABRICKS_MOUNTS += ({volume!r},)
in_a_job = types.SimpleNamespace(get_context=lambda: types.SimpleNamespace(isInJob=True))
sys.modules["dbruntime.databricks_repl_context"] = in_a_job
given, declared = {parameters!r}, set()
dbutils = types.SimpleNamespace(
    widgets=types.SimpleNamespace(
        text=lambda name, default: declared.add(name),
        get=lambda name: {{name: given[name] for name in declared}}[name],
    ),
    notebook=types.SimpleNamespace(exit=print),
)
"""
AFTER = """
client, name = mlflow.MlflowClient(), given["registered_name"]
version = client.get_model_version_by_alias(name, "champion")
status, count = mlflow.get_run(version.run_id).info.status, len(client.search_model_versions())
print(status, declared == given.keys(), version.version, count)
written = spark.table(given["predictions"]).toPandas().sort_values("text")
written.to_csv(f"predictions-{given['epochs']}.csv", index=False)
"""


def cells_of(path):
    header, _, source = path.read_text().partition("\n")
    assert header == "# Databricks notebook source"
    for cell in source.split("# COMMAND ----------"):
        code = re.sub(r"^# DBTITLE .*\n|^# MAGIC ?", "", cell.strip(), flags=re.MULTILINE)
        if not code.startswith("%md"):
            yield code


def job_parameters():
    def variable(found):
        return BUNDLE["variables"][found[1]]["default"]

    return {
        p["name"]: re.sub(r"\$\{var\.(\w+)\}", variable, p["default"]) for p in JOB["parameters"]
    }


def test_the_job_has_only_fields_that_the_jobs_api_knows():
    from databricks.sdk.service.jobs import JobSettings

    assert JobSettings.from_dict(JOB).as_dict() == JOB
    assert JobSettings.from_dict(JOB | {"task": []}).as_dict() != JOB | {"task": []}
    source = (FOLDER / "finetune.py").read_text()
    assert all(f'"{name}": "{value}"' in source for name, value in job_parameters().items())


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, "is no table"),
        ({"table": "tikcets"}, "is no table"),
        ({"table": "tickets", "predictions": "tickets"}, "not overwritten"),
        ({"table": "tickets", "predictions": "customers"}, "not overwritten"),
        ({"table": "tickets", "predictions": "of_other_rows"}, "not overwritten"),
    ],
)
def test_the_job_makes_no_table_to_train_on_and_overwrites_only_its_own(given, words):
    tables = {"tickets": ["text"], "customers": ["name"], "of_other_rows": ["note", "prediction"]}
    host = {
        "dbutils": SimpleNamespace(widgets=SimpleNamespace(get=(job_parameters() | given).get)),
        "spark": SimpleNamespace(
            catalog=SimpleNamespace(tableExists=tables.__contains__),
            table=lambda name: SimpleNamespace(columns=tables[name]),
        ),
    }
    (task,) = JOB["tasks"]
    cells = cells_of(FOLDER / task["notebook_task"]["notebook_path"])
    with pytest.raises(ValueError, match=words):
        exec(next(cell for cell in cells if "spark.table" in cell), host)


@pytest.mark.full_stack
@pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")
@pytest.mark.slow
def test_the_job_registers_a_proven_champion_and_keeps_it_when_the_next_run_is_worse(
    warm, tiny_model, monkeypatch, tmp_path
):
    warm.for_kernels()
    host = {
        "DATABRICKS_RUNTIME_VERSION": "17.3",
        "PYSPARK_PYTHON": sys.executable,
        **launcher_variables(world_size=1),
    }
    for name, value in (host | {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}).items():
        monkeypatch.setenv(name, value)
    volume = tmp_path / "volume"
    parameters = job_parameters() | {
        "table": "spark_catalog.default.tickets",
        "predictions": "spark_catalog.default.predictions",
        "model": str(tiny_model),
        "epochs": "3",
        "accuracy": "0.8",
        "output": str(volume / "runs"),
    }
    example, job = (list(cells_of(FOLDER / f"{name}.py")) for name in ("example_table", "finetune"))
    host, worse = HOST.format(volume=str(volume), parameters=parameters), 'given["epochs"] = "0.02"'
    ran = execute([host, *example, *job, AFTER, worse, *job, AFTER]).cells
    training = next(cell for cell in ran if cell.source.startswith("%%finetune"))
    for kind in ("text/plain", "text/html"):
        for words in ("Databricks 17.3", "MLflow autologging away", "LOCAL_RANK"):
            assert words in shown(training, kind)
    assert "CHECKING" in "".join(each.get("text", "") for each in training.outputs)
    for end in (n for n, cell in enumerate(ran) if cell.source == AFTER):
        assert shown(ran[end - 1]) == "models:/main.default.ticket_router/1\n"
        assert shown(ran[end]).startswith("FINISHED True 1 1\n")
    said = "".join(map(shown, ran))
    assert said.count("at least 80% of those answers are right") >= 2
    assert "version 1 stays the champion" in said
    first, second = (pd.read_csv(f"predictions-{epochs}.csv") for epochs in ("3", "0.02"))
    assert (
        [*first]
        == [*second]
        == ["text", "team", "prediction", "confidence", "best_guess", "reason"]
    )
    assert (len(first), first.prediction.eq(first.team).mean() > 0.6) == (600, True)
    assert first.prediction.fillna("").eq(second.prediction.fillna("")).mean() > 0.95
    assert len(list(volume.glob("runs/router/*/adapter/adapter_model.safetensors"))) == 2
