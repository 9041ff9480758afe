"""The branches that only a CUDA device runs, each in a real worker."""

import pytest
import torch

import ftmagic
from ftmagic.training.device import apple_gpu_has_bf16
from tests.support.reports import complaints, errors
from tests.support.tiny import colour_rows


@pytest.mark.gpu
def test_auto_is_native_and_on_one_gpu(recipe):
    report = ftmagic.check(recipe(precision="auto", checkpointing=[0, 2]))
    observed = report.to_dict()["observed"]
    native = "bf16" if torch.cuda.get_device_capability(0) >= (8, 0) else "fp16"
    assert complaints(report) == []
    assert (observed["autocast"], observed["devices"]) == (native, ["cuda:0"])
    assert (observed["recomputed"], observed["wrapper"]) == ([0, 2], None)
    assert observed["peak_bytes"] > sum(observed["stored_bytes"].values())


@pytest.mark.gpu
def test_fp16_learns_under_a_scaler(recipe):
    run = ftmagic.train(recipe(precision="fp16", max_steps=80, learning_rate=5e-3))
    observed = run.report.to_dict()["observed"]
    assert (observed["scaler"], observed["adapter_dtypes"]) == (True, ["fp32"])
    rows = colour_rows()
    assert run.generate([row["prompt"] for row in rows]) == [row["completion"] for row in rows]
    assert run.load()[0].device.type == "cuda"


@pytest.mark.gpu
def test_a_stray_local_rank_does_not_bring_ddp(recipe, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    report = ftmagic.check(recipe(precision="auto"))
    assert errors(report) == []
    assert report.settings["distribution"].observed == "one process"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_fast_path_and_offloading_give_the_stock_losses(recipe, precision):
    keys = {"precision": precision, "system": "Name the colour of it.", "learning_rate": 1e-3}
    stock, fast, offloaded = (
        ftmagic.train(recipe(**keys, **more), fresh=True)
        for more in ({"fast_path": "off"}, {}, {"checkpointing": "offload"})
    )
    for run in (fast, offloaded):
        assert run.report.settings["fast_path"].observed == "on"
        gap = (run.history.loss / stock.history.loss - 1).abs().max()
        assert gap < (1e-4 if precision == "fp32" else 0.02)


@pytest.mark.parametrize(
    ("chip", "macos", "native"),
    [("Apple M1 Max", "15.1", False), ("Apple M2", "13.6", False), ("Apple M3 Pro", "14.0", True)],
)
def test_which_apple_gpus_have_bf16(chip, macos, native):
    assert apple_gpu_has_bf16(chip, macos) is native
