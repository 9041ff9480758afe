"""The branches that only a CUDA device runs."""

import math

import pytest
import torch

import ftmagic
from ftmagic.models.device import apple_gpu_has_bf16
from ftmagic.runs.worker import flow
from ftmagic.runs.worker.job import Job
from tests.support.families import FAMILIES, make_family
from tests.support.reports import complaints, errors, finding
from tests.support.tiny import OF_METHOD, colour_rows, make_model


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


@pytest.mark.gpu
@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("precision", ["auto", "fp16"])
class TestInHalfPrecision:
    def test_dpo_starts_at_ln_2_and_raises_the_margin(self, recipe, precision):
        keys = {"precision": precision, "learning_rate": 1e-3, "max_steps": 10, "eval_data": 0.25}
        run = ftmagic.train(recipe(**OF_METHOD["dpo"] | keys))
        assert (complaints(run.report), run.report.settings["fast_path"].observed) == ([], "on")
        assert run.history.loss[0] == pytest.approx(math.log(2), abs=1e-3)
        assert run.history.margin.iloc[-1] > 0.1

    def test_kto_starts_at_a_half_and_raises_the_margin(self, recipe, precision):
        keys = {"precision": precision, "learning_rate": 1e-3, "max_steps": 24}
        history = ftmagic.train(recipe(**OF_METHOD["kto"] | keys)).history
        assert history.loss[0] == pytest.approx(0.5, abs=1e-3)
        assert history.margin.tail(4).mean() > 0.1

    def test_grpo_raises_the_reward(self, recipe, precision):
        keys = {"precision": precision, "learning_rate": 5e-3, "max_steps": 20, "batch_size": 16}
        rewards = ftmagic.train(recipe(**OF_METHOD["grpo"] | keys)).history.reward
        assert rewards.tail(4).mean() > rewards.head(4).mean() + 0.1

    @pytest.mark.parametrize("keys", [{"quantization": "8bit"}, {"lora": "none"}, {}])
    def test_it_learns_and_its_merged_export_agrees(self, recipe, precision, keys):
        run = ftmagic.train(recipe(**keys, precision=precision, max_steps=60, learning_rate=3e-3))
        assert complaints(run.report) == []
        assert run.history.loss.iloc[-1] < run.history.loss[0] / 5
        export = run.export("merged")
        assert export.same_answers >= 0.75 * export.prompts

    def test_a_stopped_run_resumes_to_the_same_losses(self, recipe, precision, monkeypatch):
        asked = recipe(precision=precision, max_steps=8, learning_rate=1e-3, system="Name it.")
        with monkeypatch.context() as patch:
            patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 3))
            with pytest.raises(KeyboardInterrupt):
                ftmagic.train(asked, "stopped")
        resumed, whole = (ftmagic.train(asked, name) for name in ("stopped", "whole"))
        assert "step 4" in repr(resumed.report)
        assert (resumed.history.loss / whole.history.loss - 1).abs().max() < 0.01

    def test_added_tokens_and_adapters_on_packed_experts_learn(self, recipe, precision, tmp_path):
        keys = {"special_tokens": ["sky", "blue"], "lora": {"experts": True}, "max_steps": 30}
        model = make_family("qwen3_moe", tmp_path / "mixture")
        run = ftmagic.train(recipe(**keys, model=model, precision=precision, learning_rate=3e-3))
        assert run.report.to_dict()["observed"]["quantized_share"] > 0.9
        assert run.history.loss.iloc[-1] < run.history.loss[0] / 3
        export = run.export("merged")
        assert export.same_answers >= 0.75 * export.prompts

    @pytest.mark.parametrize("kind", [*FAMILIES, "gpt2"])
    def test_no_technique_is_refused(self, recipe, precision, kind, tmp_path):
        model = make_family(kind, tmp_path) if kind in FAMILIES else make_model(tmp_path, kind)
        report = ftmagic.check(recipe(model=model, precision=precision, system="Name it."))
        facts = report.to_dict()
        assert complaints(report) == []
        assert facts["observed"]["techniques"] == sorted(facts["plan"]["techniques"])
        assert finding(report, "fast-path-differs").level == "ok"


@pytest.mark.gpu
@pytest.mark.usefixtures("in_process")
def test_when_the_allocator_runs_out_a_leaner_plan_learns_the_same(recipe, tmp_path, monkeypatch):
    def with_less_room(job, *others):
        torch.cuda.empty_cache()
        parts = job.state.facts.plan.memory.by_component
        room = torch.cuda.memory_reserved() + 0.75 * parts["activations"]
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        try:
            return train(job, *others)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    rows = [{"prompt": f"{n}?", "completion": "red green " * 100} for n in range(64)]
    model = make_model(tmp_path / "wide", intermediate_size=4096)
    asked, train = recipe(model=model, data=rows, batch_size=32, max_steps=3), flow.train
    expected = ftmagic.train(asked).history.loss
    monkeypatch.setattr(flow, "train", with_less_room)
    run = ftmagic.train(asked, fresh=True)
    assert "after step 0" in finding(run.report, "memory-replanned").message
    assert (run.history.loss - expected).abs().max() < 1e-3


@pytest.mark.gpu
@pytest.mark.usefixtures("in_process")
def test_a_long_run_is_timed_and_is_no_slower_than_stock(recipe):
    report = ftmagic.check(recipe(precision="auto", max_steps=10**6))
    assert report.to_dict()["plan"]["timing"]["gain"] >= 0.95


@pytest.mark.gpu
def test_a_host_without_a_c_compiler_trains(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    assert ftmagic.check(recipe(precision="auto")).settings["fast_path"].observed == "on"


@pytest.mark.parametrize(
    ("chip", "macos", "native"),
    [("Apple M1 Max", "15.1", False), ("Apple M2", "13.6", False), ("Apple M3 Pro", "14.0", True)],
)
def test_which_apple_gpus_have_bf16(chip, macos, native):
    assert apple_gpu_has_bf16(chip, macos) is native
