"""The branches that only a CUDA device runs."""

import json
import math
import runpy
from importlib.util import find_spec

import pytest
import torch

import ftmagic
from ftmagic.models.device import apple_gpu_has_bf16
from ftmagic.runs.worker import flow
from ftmagic.runs.worker.job import Job
from tests.inference.test_script import losses_in
from tests.support.families import FAMILIES, make_family
from tests.support.reports import complaints, errors, finding
from tests.support.runs import state_of
from tests.support.seeing import make_seeing, painted
from tests.support.tiny import MAY_LEAK, OF_METHOD, colour_pairs, colour_rows, make_model


def overflowing(model):
    """Its last layer's output is beyond fp16, as Gemma 3's is."""
    mlp = model.model.layers[-1].mlp
    mlp.up_proj.weight.mul_(3e3)
    mlp.down_proj.weight.mul_(3e4)


@pytest.fixture
def as_on_a_t4(monkeypatch):
    """From the call on, whatever the card is."""
    return lambda: monkeypatch.setattr("torch.cuda.get_device_capability", lambda *_: (7, 5))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_users_path_needs_nothing_from_the_hub(recipe, hub, kind, tmp_path):
    keys = {"precision": "auto", "eval_data": colour_rows()[:4], "learning_rate": 3e-3} | MAY_LEAK
    hub.asked.clear()
    run = ftmagic.train(recipe(**keys, model=make_family(kind, tmp_path / kind)))
    assert (errors(run.report), run.report.settings["fast_path"].observed) == ([], "on")
    assert run.scores.to_dict()["rows"] == 4
    assert run.predict(["sky?", "what colour is snow?"]).prediction.notna().all()
    formats = ["adapter", "merged", *["mlflow"] * bool(find_spec("mlflow"))]
    for export in (run.export(each, tmp_path / each) for each in formats):
        assert export.logit_difference < export.adapter_effect / 2
    assert hub.asked == []


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_exported_script_needs_nothing_from_the_hub(recipe, hub, kind, tmp_path):
    run = ftmagic.train(recipe(model=make_family(kind, tmp_path / kind), max_steps=2))
    script = run.export("script")
    hub.asked.clear()
    runpy.run_path(str(script))
    assert hub.asked == []
    assert losses_in(script.path.parent) == pytest.approx(run.history.loss.tolist(), abs=1e-3)


@pytest.mark.gpu
@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_auto_leaves_fp16_where_the_trial_overflows(recipe, as_on_a_t4, method, tmp_path):
    model, keys = make_model(tmp_path / "wide", change=overflowing), OF_METHOD[method]
    as_on_a_t4()
    run = ftmagic.train(recipe(**keys, model=model, precision="auto", max_steps=2))
    precision = run.report.settings["precision"]
    assert (precision.observed, "overflowed fp16" in precision.reason) == ("fp32", True)
    assert set(complaints(run.report)) <= set(keys.get("ignore", ()))
    assert run.report.settings["fast_path"].observed == "on"
    assert (
        json.loads((run.export("merged").path / "config.json").read_text())["dtype"] == "bfloat16"
    )
    asked_for = ftmagic.check(recipe(**keys, model=model, precision="fp16"))
    assert errors(asked_for) == ["fp16-overflow-nan" if method == "sft" else "logits-not-finite"]


@pytest.mark.gpu
@pytest.mark.usefixtures("in_process")
def test_a_run_in_bf16_answers_and_resumes_on_a_card_without_it(
    recipe, as_on_a_t4, tmp_path, monkeypatch
):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda *_: (8, 6))
    asked = recipe(model=make_model(tmp_path / "wide", change=overflowing), precision="auto")
    with monkeypatch.context() as patch:
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 2))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(asked, "moved")
    as_on_a_t4()
    stopped = ftmagic.open_run("moved")
    assert stopped.report.settings["precision"].observed == "bf16"
    assert stopped.predict(["sky?"]).prediction.notna().all()
    resumed = ftmagic.train(asked, "moved")
    assert (state_of(resumed).began_after, len(resumed.history)) == (3, 4)
    assert resumed.report.settings["precision"].observed == "fp32"


@pytest.mark.gpu
@pytest.mark.usefixtures("in_process")
def test_images_train_and_are_read(recipe, tmp_path):
    model, rows = make_seeing("idefics3", tmp_path / "sees"), painted(9)
    run = ftmagic.train(recipe(model=model, data=rows, precision="auto"))
    assert (errors(run.report), run.report.settings["fast_path"].observed) == ([], "on")
    assert run.predict(rows[:2]).prediction.notna().all()


@pytest.mark.gpu
@pytest.mark.usefixtures("in_process")
def test_json_is_held_to_its_schema_and_sampling_repeats(recipe):
    run = ftmagic.train(recipe(precision="auto", max_steps=1))
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    answers = run.predict(["sky?", "a b"], schema=schema | {"additionalProperties": False})
    assert answers.ok.notna().all()
    hot = {"temperature": 2, "top_p": 0.9, "seed": 0, "max_new_tokens": 4}
    assert run.generate("sky?", **hot) == run.generate("sky?", **hot)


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


@pytest.mark.gpu(real=True)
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
        keys = {
            "precision": precision,
            "learning_rate": 1e-3,
            "max_steps": 10,
            "eval_data": colour_pairs()[:4],
        }
        run = ftmagic.train(recipe(**OF_METHOD["dpo"] | keys))
        assert (errors(run.report), run.report.settings["fast_path"].observed) == ([], "on")
        assert run.history.loss[0] == pytest.approx(math.log(2), abs=1e-3)
        assert run.history.margin.iloc[-1] > 0.1

    def test_kto_starts_at_a_half_and_raises_the_margin(self, recipe, precision):
        keys = {"precision": precision, "learning_rate": 3e-3, "max_steps": 24}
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
        if precision == "fp16" and "fp16-overflow-family" in complaints(report):
            pytest.skip("`auto` takes fp32 for this family")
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

    rows = [{"prompt": f"{n}?", "completion": "red green " * 50} for n in range(64)]
    model = make_model(tmp_path / "wide", intermediate_size=4096)
    asked, train = recipe(model=model, data=rows, batch_size=32, max_steps=2), flow.train
    expected = ftmagic.train(asked).history.loss
    monkeypatch.setattr(flow, "train", with_less_room)
    run = ftmagic.train(asked, fresh=True)
    assert "after step 0" in finding(run.report, "memory-replanned").message
    assert (run.history.loss - expected).abs().max() < 1e-3


@pytest.mark.gpu
@pytest.mark.usefixtures("in_process")
def test_a_gpu_that_others_have_filled_is_not_blamed_on_the_recipe(recipe, monkeypatch):
    def without_room_for_a_context(*_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr("torch.cuda.mem_get_info", without_room_for_a_context)
    found = finding(ftmagic.plan(recipe()), "out-of-memory")
    assert ("nvidia-smi" in found.fix, "memory_limit" in found.fix) == (True, False)


@pytest.mark.gpu(real=True)
@pytest.mark.usefixtures("in_process")
def test_a_long_run_is_timed_and_is_no_slower_than_stock(recipe):
    report = ftmagic.check(recipe(precision="auto", max_steps=10**6))
    assert report.to_dict()["plan"]["timing"]["gain"] >= 0.95


@pytest.mark.gpu(real=True)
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
