import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import mlflow
import pytest

import ftmagic
from ftmagic.export.mlflow_model import registry_for
from ftmagic.runs.tracking import Unreachable, ping
from tests.support import forks
from tests.support.kernels import launcher_variables, wait_until
from tests.support.reports import complaints, finding
from tests.support.runs import failing
from tests.support.seeing import make_seeing, painted
from tests.support.tiny import OF_METHOD, colour_rows, things

KEYS = {"max_steps": 8, "save_every": 3, "eval_data": 0.25}
TOKEN = "a-secret-of-this-test"


@pytest.fixture(autouse=True)
def quick_syncs(monkeypatch):
    monkeypatch.setattr("ftmagic.runs.tracking._SYNC_SECONDS", 0.1)
    monkeypatch.setattr("ftmagic.runs.tracking._RETRY_SECONDS", 0.1)


@pytest.fixture
def store(tmp_path):
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/mlflow.db"
    os.environ["MLFLOW_EXPERIMENT_ID"] = mlflow.create_experiment("tests", str(tmp_path / "kept"))
    return mlflow.MlflowClient()


class Server:
    def __init__(self):
        self.port = launcher_variables(1)["MASTER_PORT"]
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        place = ["--backend-store-uri=sqlite:///server.db", "--artifacts-destination=served"]
        address = ["--host=127.0.0.1", f"--port={self.port}", "--workers=1"]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", *place, *address],
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            start_new_session=True,
        )
        wait_until(self.answers)

    def answers(self):
        try:
            return ping(self.uri) is None
        except Unreachable:
            return False

    def stop(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        wait_until(lambda: not self.answers())


def only_run(client):
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    return run


def logged(client, name="loss"):
    points = client.get_metric_history(only_run(client).info.run_id, name)
    return sorted((point.step, point.value) for point in points)


def assert_whole(client, run):
    record = only_run(client)
    assert (record.info.status, record.info.run_name) == ("FINISHED", "run")
    assert logged(client) == list(zip(run.history.step, run.history.loss, strict=True))
    assert [step for step, _ in logged(client, "eval_loss")] == [0, 2, 4, 6, 8]
    assert (record.data.params["lora.r"], record.data.tags["ftmagic.precision"]) == ("16", "fp32")
    kept = Path(client.download_artifacts(record.info.run_id, "", "."))
    assert (
        ftmagic.Recipe.from_yaml(
            (kept / "recipe.yaml").read_text().replace("source: list", "source: $rows"),
            {"rows": colour_rows()},
        ).max_steps
        == 8
    )
    assert (kept / "report.json").exists()
    weights = "adapter_model.safetensors"
    assert (kept / "adapter" / weights).read_bytes() == (run.adapter / weights).read_bytes()


@pytest.mark.full_stack
def test_one_record_is_failed_then_continued_and_holds_no_token(
    recipe, forked, store, hub, tiny_model, tmp_path
):
    os.environ["HF_TOKEN"] = TOKEN
    asked = recipe(**KEYS, model=hub.add("tests/tracked", tiny_model, token=TOKEN), system="x" * 90)
    forked.faults = [(forks.kill_at, "list", 2)]
    with pytest.raises(ftmagic.RunError):
        ftmagic.train(asked)
    assert (only_run(store).info.status, len(logged(store))) == ("FAILED", 6)
    run = ftmagic.train(asked)
    assert_whole(store, run)
    assert only_run(store).info.run_id in repr(run)
    ftmagic.train(asked)
    ftmagic.open_run("run").wait()
    assert_whole(store, run)
    assert mlflow.active_run() is None

    export = run.export("mlflow", "main.default.router")
    assert export.uri == "models:/main.default.router/1"
    prompts = [row["prompt"] for row in colour_rows()]
    assert len(mlflow.pyfunc.load_model(export.uri).predict({"prompt": prompts})) == 16
    assert run.export("mlflow", name="main.default.router").uri.endswith("/2")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert tmp_path / "mlflow.db" in files
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]


@pytest.mark.full_stack
@pytest.mark.usefixtures("in_process")
def test_the_users_open_run_gets_a_child_and_stays_open(recipe, store):
    with mlflow.start_run() as theirs:
        mlflow.log_param("max_steps", "their own")
        ftmagic.train(recipe())
        ftmagic.train(recipe(seed=1, tracking="none"))
        assert mlflow.active_run().info.run_id == theirs.info.run_id
    ours, parent = store.search_runs([theirs.info.experiment_id])
    ours, parent = (ours, parent) if ours.data.metrics else (parent, ours)
    assert ours.data.tags["mlflow.parentRunId"] == theirs.info.run_id
    assert (parent.data.params, parent.data.metrics) == ({"max_steps": "their own"}, {})


@pytest.mark.full_stack
@pytest.mark.slow
def test_a_server_that_stops_in_mid_run(recipe, forked, shell):
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "1"
    server = Server()
    server.start()
    try:
        os.environ["MLFLOW_TRACKING_URI"] = server.uri
        client = mlflow.MlflowClient()
        forked.faults = [(forks.pause_before_step, 5, str(Path("go").absolute()))]
        run = ftmagic.train(recipe(**KEYS), background=True)
        wait_until(lambda: client.search_runs(["0"]) and len(logged(client)) == 4)
        server.stop()
        Path("go").touch()
        assert run.wait().status == "finished"
        assert "does not answer" in finding(run.report, "mlflow-unreachable").evidence
        server.start()
        assert only_run(client).info.status == "RUNNING"
        shell.run_cell("%finetune attach run").raise_error()
        assert_whole(client, shell.user_ns["run"])
    finally:
        server.stop()


@pytest.mark.usefixtures("in_process")
def test_a_store_that_cannot_be_opened_is_only_a_warning_without_its_password(recipe):
    os.environ["MLFLOW_TRACKING_URI"] = f"nonsense://user:{TOKEN}@127.0.0.1/runs"
    run = ftmagic.train(recipe())
    assert (run.status, complaints(run.report)) == ("finished", ["mlflow-unreachable"])
    assert TOKEN not in repr(run) + repr(run.report)


@pytest.mark.usefixtures("in_process")
def test_a_folder_store_is_fed_with_no_more_than_the_skinny_client(recipe, tmp_path):
    os.environ.update(
        MLFLOW_TRACKING_URI=(tmp_path / "mlruns").as_uri(), MLFLOW_ALLOW_FILE_STORE="true"
    )
    run = ftmagic.train(recipe(**KEYS))
    assert_whole(mlflow.MlflowClient(), run)


@pytest.mark.parametrize(
    ("name", "current", "chosen"),
    [
        ("main.default.router", "databricks", "databricks-uc"),
        ("main.default.router", "databricks://profile", "databricks-uc://profile"),
        ("router", "databricks", "databricks"),
        ("main.default.router", "sqlite:///mlflow.db", "sqlite:///mlflow.db"),
    ],
)
def test_a_name_of_three_parts_goes_to_unity_catalog_on_databricks(name, current, chosen):
    assert registry_for(name, current) == chosen


@pytest.mark.full_stack
@pytest.mark.usefixtures("in_process")
def test_scores_are_logged_and_a_sweeps_candidates_are_child_runs(recipe, store):
    sweep = {"learning_rate": [1e-3, 1e-2]}
    run = ftmagic.train(recipe(data=things(40, 0), eval_data=12, sweep=sweep))
    run.wait()
    runs = {
        each.info.run_name: each for each in store.search_runs([os.environ["MLFLOW_EXPERIMENT_ID"]])
    }
    assert sorted(runs) == ["run", "run-1", "run-2"]
    assert runs["run"].data.metrics["baseline_accuracy"] == run.scores.scores.baseline.accuracy
    assert len(store.get_metric_history(runs["run"].info.run_id, "eval_accuracy")) == 4
    child = runs["run-2"]
    assert child.data.tags["mlflow.parentRunId"] == runs["run"].info.run_id
    assert (child.data.params, child.info.status) == ({"learning_rate": "0.01"}, "FINISHED")
    assert child.data.metrics["eval_loss"] == run.candidates.eval_loss[1]


@pytest.mark.full_stack
@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("method", ["sft", "grpo", "images"])
def test_no_row_prompt_or_answer_reaches_the_record(recipe, store, tmp_path, method):
    rows = [{"prompt": f"zebra {n}?", "completion": f"okapi {n % 2}"} for n in (*range(12), 0)]
    rows += [{"prompt": "zebra 0?", "completion": "okapi rare"}]
    keys = {
        "data": [row | {"system": "wildebeest"} for row in rows],
        "eval_data": 2,
        "max_steps": 1,
    }
    if method == "images":
        keys |= {"model": make_seeing("idefics3", tmp_path / "smol"), "data": painted(9)}
    run = ftmagic.train(recipe(**keys | OF_METHOD.get(method, {})))
    assert ("jpeg" if method == "images" else "zebra") in str(run.report.to_dict())
    if method == "grpo":

        def quoting(prompts):
            raise ValueError(prompts[0])

        failing(recipe(**keys | OF_METHOD["grpo"] | {"rewards": [quoting]}))
    kept = [path for path in Path("kept").rglob("*.*") if "adapter" not in path.parts]
    assert len([path for path in kept if path.stem == "report"]) == 2 + 2 * (method == "grpo")
    for path in kept:
        assert not re.search("zebra|okapi|wildebeest|jpeg", path.read_text()), path
