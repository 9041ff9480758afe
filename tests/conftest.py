import gc
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.mock_hub import MockHub
from tests.support.tiny import colour_rows, make_model

# Set before any library reads them. Whatever asks for the Hub gets the mock.
HUB = MockHub()
HOME = Path(tempfile.mkdtemp(prefix="ftmagic-tests-"))
for name in (
    "HF_TOKEN",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "MLFLOW_EXPERIMENT_NAME",
    "MLFLOW_TRACKING_URI",
):
    os.environ.pop(name, None)
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=str(HOME / "huggingface"),
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    IPYTHONDIR=str(HOME / "ipython"),
    MLFLOW_DISABLE_TELEMETRY="true",
    XDG_STATE_HOME=str(HOME / "state"),
    DO_NOT_TRACK="true",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",  # tiny models gain nothing from threads, which spin on a busy machine
    SPARK_LOCAL_IP="127.0.0.1",
)


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=7, help="moments at which a run is killed")
    parser.addoption("--gpu", action="store_true", help="show the tests a GPU, for `-m gpu`")
    parser.addoption("--simulate", metavar="CARD", help="for `-m gpu` on a CPU, such as T4")


def pytest_configure(config):
    """All other tests expect a CPU, and a worker takes any GPU that it can see."""
    # A shell's background job ignores interrupts, and the tests that send one would wait for good.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if card := config.getoption("simulate"):
        from tests.support.simulated_gpu import simulate

        simulate(card)


def pytest_unconfigure():
    HUB.close()
    shutil.rmtree(HOME, ignore_errors=True)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        if marker.kwargs.get("real") and item.config.getoption("simulate"):
            pytest.skip("needs a real GPU")
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device and `--gpu`, or `--simulate`")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A working directory of its own, and no variable left behind: trainers set a few."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def workers_see_the_simulated_gpu(request):
    if request.config.getoption("simulate"):
        request.getfixturevalue("in_process")


@pytest.fixture(autouse=True, scope="module")
def imports_frozen():
    """Trainers collect often, and going through all that is imported would take most of a run."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def hub():
    return HUB


@pytest.fixture
def lent(hub):
    """Publishes a model for one test. The cache would serve it to those that need it missing."""

    def uncache(name):
        cached = HOME / "huggingface" / "hub" / f"models--{name.replace('/', '--')}"
        shutil.rmtree(cached, ignore_errors=True)

    with ExitStack() as stack:

        def lend(name, folder):
            stack.callback(uncache, hub.add(name, folder))
            stack.callback(hub.repositories.pop, name, None)
            return name

        yield lend


@pytest.fixture
def shell():
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell("%load_ext ftmagic").raise_error()
    yield shell
    shell.run_cell("%finetune guard off")
    InteractiveShell.clear_instance()
    sys.modules["__main__"] = main
    for name in ("last_exc", "last_value", "last_traceback", "last_type"):
        vars(sys).pop(name, None)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import_module("ftmagic.runs.worker.flow")
    import_module("ftmagic.methods.sft.trainer")
    gc.freeze()
    return make_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    if not shutil.which("java"):
        pytest.skip("Spark needs Java")
    from pyspark.sql import SparkSession

    from ftmagic import DataError
    from tests.support.rows import read

    with pytest.raises(DataError, match="needs a Spark session"):
        read("table:main.default.tickets")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    yield session
    session.stop()


@pytest.fixture
def recipe(tiny_model):
    """Makes a small recipe, in fp32 so that results are the same on every CPU."""
    from ftmagic import Recipe

    def make(**keys):
        usual = {"model": tiny_model, "data": colour_rows(), "precision": "fp32", "max_steps": 4}
        return Recipe(**usual | keys)

    return make


@pytest.fixture
def in_process(monkeypatch):
    """Call the worker as a function, so that torch is imported once for all tests."""
    from ftmagic.runs.worker.flow import work
    from ftmagic.runs.worker.job import Job

    monkeypatch.setattr("ftmagic.runs.start.start_worker", lambda attempt, *_: work(Job(attempt)))


@pytest.fixture(scope="session")
def train_once(tiny_model, tmp_path_factory):
    """For a fixture that several tests share. They must leave its run as it is."""
    import ftmagic
    from ftmagic.host.variables import restored_environment
    from ftmagic.runs.worker.flow import work
    from ftmagic.runs.worker.job import Job

    def train(**keys):
        usual = {"model": tiny_model, "precision": "fp32", "tracking": "none"}
        usual["output"] = str(tmp_path_factory.mktemp("runs"))
        with pytest.MonkeyPatch.context() as patch, restored_environment():
            patch.setattr("ftmagic.runs.start.start_worker", lambda at, *_: work(Job(at)))
            return ftmagic.train(ftmagic.Recipe(**usual | keys))

    return train


@pytest.fixture
def forked(monkeypatch):
    """Workers that are real processes, and start at once because they need import nothing."""
    from tests.support.forks import Forks

    forks = Forks()
    monkeypatch.setattr("ftmagic.runs.start.start_worker", forks.start_worker)
    yield forks
    forks.end_all()


@pytest.fixture
def warm():
    """A `python` that has imported the stack already. See `WarmPython`."""
    from tests.support.warm import WarmPython

    with WarmPython(Path(tempfile.mkdtemp(dir=HOME))) as python:
        yield python
