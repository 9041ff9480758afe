import sys
from types import SimpleNamespace

import pytest

import ftmagic
from ftmagic.host.storage import default_output
from ftmagic.host.survey import Signals, detect_runtime

DBR = "DATABRICKS_RUNTIME_VERSION"


@pytest.mark.parametrize(
    ("environ", "name", "variant", "job"),
    [
        ({DBR: "15.4"}, "databricks", "classic", None),
        ({DBR: "18.x-photon-scala2", "DB_IS_JOB_CLUSTER": "TRUE"}, "databricks", "classic", True),
        ({DBR: "16.4", "DB_IS_JOB_CLUSTER": "FALSE"}, "databricks", "classic", None),
        ({DBR: "client.4.9"}, "databricks", "serverless", None),
        ({DBR: "17.3", "IS_SERVERLESS": "TRUE"}, "databricks", "serverless", None),
        ({DBR: "client.5", "DATABRICKS_ACCELERATOR": "A10"}, "databricks", "serverless GPU", None),
        ({"KAGGLE_KERNEL_RUN_TYPE": "Batch", "COLAB_RELEASE_TAG": "r"}, "kaggle", None, True),
        ({"KAGGLE_KERNEL_RUN_TYPE": "Interactive"}, "kaggle", None, False),
        ({"COLAB_RELEASE_TAG": "r"}, "colab", None, None),
        ({"VERTEX_PRODUCT": "COLAB_ENTERPRISE"}, "colab", "Enterprise", None),
    ],
)
def test_a_host_is_told_from_its_variables(environ, name, variant, job):
    runtime = detect_runtime(Signals(environ))
    assert (runtime.name, runtime.variant, runtime.job) == (name, variant, job)
    assert "=".join(next(iter(environ.items()))) in runtime.evidence


@pytest.mark.parametrize("environ", [{}, {DBR: ""}, {"VERTEX_PRODUCT": "WORKBENCH"}])
def test_without_a_sign_it_is_local(environ):
    assert detect_runtime(Signals(environ)).name == "local"


def test_databricks_connect_is_local():
    runtime = detect_runtime(Signals({"DATABRICKS_HOST": "h", "DATABRICKS_TOKEN": "secret"}))
    assert runtime.name == "local"
    assert "Databricks Connect" in runtime.evidence[1]
    assert "secret" not in runtime.model_dump_json()


def test_hosts_without_variables():
    assert detect_runtime(Signals(databricks_version_file="16.4")).version == "16.4"
    assert detect_runtime(Signals(shell_module="google.colab._shell")).name == "colab"


@pytest.mark.parametrize(
    ("context", "job"),
    [(SimpleNamespace(isInJob=True), True), (SimpleNamespace(isInJob=False), False), (None, None)],
)
def test_the_notebook_context_tells_a_job_from_a_person(monkeypatch, context, job):
    monkeypatch.setenv(DBR, "17.3")
    module = SimpleNamespace(get_context=lambda: context)
    monkeypatch.setitem(sys.modules, "dbruntime.databricks_repl_context", module)
    host = ftmagic.environment()
    assert (host.runtime, host.to_dict()["job"]) == ("databricks", job)


def test_runs_are_kept_out_of_the_databricks_workspace(tmp_path):
    assert default_output("local") == tmp_path / "ftmagic-runs"
    assert default_output("databricks").is_absolute()
    assert tmp_path not in default_output("databricks").parents
