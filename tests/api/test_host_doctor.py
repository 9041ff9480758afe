import os
import sys

import pytest

import ftmagic
from ftmagic.doctor import selftest
from ftmagic.host.storage import survey_storage
from ftmagic.host.survey import survey_host
from ftmagic.host.variables import named_launcher
from tests.support.mock_hub import MockHub
from tests.support.reports import errors, finding


def test_the_host_is_tried_in_a_fresh_process(shell, hub, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DDP", "false")
    report = shell.run_cell("%finetune doctor").result
    assert report.ok
    assert 0.05 < report.to_dict()["installation"]["product_error"] < 0.15
    assert hub.url in finding(report, "hub-unreachable").message
    assert finding(report, "folklore-variables").level == "warning"
    assert "Precision" in report._repr_html_()


def test_a_library_that_does_not_import_is_named(tmp_path, monkeypatch):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "torch.py").write_text("raise ImportError('libcudnn is missing')")
    monkeypatch.syspath_prepend(tmp_path / "broken")
    report = ftmagic.check()
    assert errors(report) == ["notebook-install-broken"]
    assert finding(report, "4bit-product-wrong").level == "not_checked"


def test_the_hub_and_the_token_are_told_apart(hub, tiny_model, monkeypatch):
    hub.add("tests/of-an-account", tiny_model, token="a-valid-one")
    assert selftest.ask_hub(hub.url).token == "none"
    for token, verdict in (("a-valid-one", "accepted"), ("expired", "refused")):
        monkeypatch.setenv("HF_TOKEN", token)
        assert selftest.ask_hub(hub.url).token == verdict
    gone = MockHub()
    gone.close()
    assert selftest.ask_hub(gone.url).problem


def test_a_library_that_was_upgraded_under_the_kernel(monkeypatch):
    assert survey_host().stale_imports == {}
    monkeypatch.setattr(sys.modules["torch"], "__version__", "2.5.1+cu124")
    assert survey_host().stale_imports == {"torch": "2.5.1+cu124"}


@pytest.mark.parametrize(
    ("environ", "launcher"),
    [
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "2"}, None),
        ({"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "1"}, "torchrun"),
        ({"PMIX_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, "mpirun"),
        ({"SLURM_STEP_NUM_TASKS": "4", "WORLD_SIZE": "4"}, "srun"),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0", "WORLD_SIZE": "4"}, None),
    ],
)
def test_a_launcher_is_told_from_stray_variables(environ, launcher):
    assert named_launcher(environ) == launcher


def test_storage_is_probed_and_left_empty(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(95, "Operation not supported")

    assert survey_storage(tmp_path, "local", probe=True).refuses is None
    monkeypatch.setattr(os, "rename", refuse)
    storage = survey_storage(tmp_path / "not" / "yet", "databricks", probe=True)
    assert (storage.refuses, storage.lasting, list(tmp_path.iterdir())) == ("rename", False, [])
    assert survey_storage(tmp_path.parents[-1] / "Volumes/a/b/c", "databricks").lasting
