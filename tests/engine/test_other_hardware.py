"""Branches for hardware that may not be here, each with that hardware's one trait simulated."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments
from transformers.integrations import sdpa_attention

import ftmagic
from ftmagic.engine.restoring import copied_trainer
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.export.mlflow_model import endpoint_for
from ftmagic.host.survey import host_memory
from ftmagic.models import libraries
from ftmagic.models.saving import edited
from ftmagic.runs.worker.job import Job
from ftmagic.serving.decoding import BatchLimits, Decoder, choose_cuda_attention
from ftmagic.serving.samplers import Generation, Greedy
from tests.support.reports import errors, finding
from tests.support.tiny import make_model

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_check_does_not_let_bitsandbytes_repack_the_users_weights(tiny_model, monkeypatch):
    def repack(*arguments):
        raise NotImplementedError

    model, _ = ftmagic.load_model(tiny_model, precision="fp32")
    monkeypatch.setattr("bitsandbytes.nn.modules._convert_weight_packed_for_cpu", repack)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = True
    ids = torch.arange(8)[None]
    with copied_trainer(Trainer(model, TrainingArguments("out", report_to=[]))), torch.no_grad():
        model.eval()(input_ids=ids)
    with pytest.raises(NotImplementedError), torch.no_grad():
        model.eval()(input_ids=ids)


def test_widths_that_this_cpu_misreads_in_4_bits_are_refused(recipe, tmp_path):
    """Only a CPU with AVX-512 has the fault. On any other, nothing may be refused."""
    folder = make_model(tmp_path / "ragged", intermediate_size=96)
    weight = load_file(folder / "model.safetensors")["model.layers.0.mlp.down_proj.weight"]
    functional = libraries.import_bitsandbytes().functional
    unpacked = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
    is_misread = bool((unpacked - weight).norm() > 0.15 * weight.norm())
    assert errors(ftmagic.plan(recipe(model=folder))) == ["4bit-misread"] * is_misread
    assert ftmagic.plan(recipe(model=folder, quantization="none")).ok


def test_a_run_with_a_scaler_resumes_without_one(recipe, monkeypatch):
    usual = BaseTrainer.follow

    def with_a_scaler(trainer, plan):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        usual(trainer, plan)

    with monkeypatch.context() as patch:
        patch.setattr(BaseTrainer, "follow", with_a_scaler)
        patch.setattr(Job, "should_stop", property(lambda each: bool(each.state.steps)))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(recipe(ignore=["precision-differs"]))
    assert list(Path().glob("ftmagic-runs/**/scaler.pt"))
    assert len(ftmagic.train(recipe()).history) == 4


@pytest.mark.parametrize(
    ("capability", "precision", "is_grouped"),
    [(7, "fp16", False), (9, "fp32", False), (8, "bf16", True)],
)
def test_heads_stay_grouped_only_for_flash_attention(
    capability, precision, is_grouped, monkeypatch
):
    seen = []

    def attend(query, key, value, **options):
        seen.append(key.shape[1])
        return query

    monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", sdpa_attention.use_gqa_in_sdpa)
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", attend)
    choose_cuda_attention(capability, precision)
    module, keys = torch.nn.Module(), torch.zeros(1, 2, 5, 8)
    module.num_key_value_groups = 2
    sdpa_attention.sdpa_attention_forward(module, torch.zeros(1, 4, 5, 8), keys, keys, None)
    assert seen == [2 if is_grouped else 4]


def test_the_kernel_decodes_with_the_workers_attention_and_puts_its_own_back(
    tiny_model, monkeypatch
):
    def choice():
        return torch.backends.cuda.cudnn_sdp_enabled(), sdpa_attention.use_gqa_in_sdpa

    torch.backends.cuda.enable_cudnn_sdp(True)
    model, before, seen = ftmagic.load_model(tiny_model, precision="fp32")[0], choice(), []
    monkeypatch.setattr(type(model), "device", torch.device("cuda"), raising=False)
    monkeypatch.setattr("ftmagic.serving.decoding.device_for_inputs", lambda _: "cpu")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (7, 5))
    decoder = Decoder(
        model, 0, None, BatchLimits(100, 1), Greedy([0]), lambda: seen.append(choice())
    )
    decoder.finish([Generation([1, 2], 1)], lambda *_: None)
    assert [(has_cudnn, groups()) for has_cudnn, groups in seen] == [(False, False)]
    assert choice() == before


@pytest.mark.parametrize("bias", [None, torch.arange(256.0)])
def test_onednn_multiplies_as_torch_does(bias):
    x, weight = torch.randn(2, 5, 512), torch.randn(256, 512)
    expected = torch.nn.functional.linear(x, weight, bias)
    for matrix in (weight, weight.t().contiguous().t(), libraries.laid_out_for_products(weight)):
        torch.testing.assert_close(libraries.linear(x, matrix, bias), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("gibibytes", "dtype", "expected"),
    [
        (5, "bf16", ("cuda", torch.float32)),
        (9, "bf16", ("cuda", "auto")),
        (5, "fp16", ("cuda", "auto")),
        (9999, "fp16", ("cpu", "auto")),
    ],
)
def test_an_mlflow_model_goes_where_it_fits_beside_a_t4(gibibytes, dtype, expected, monkeypatch):
    from ftmagic.serving.mlflow_model import placement

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (14 * 2**30, 15 * 2**30))
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (7, 5))
    assert placement(gibibytes * 2**30, dtype) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "4000000000", "memory.stat": "anon 500000000\nfile 3000000000"},
        {"memory/memory.limit_in_bytes": "4000000000", "memory/memory.stat": "total_rss 500000000"},
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_an_mlflow_model_is_widened_only_within_its_containers_limit(files, tmp_path, monkeypatch):
    from ftmagic.serving import mlflow_model

    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(
        "psutil.virtual_memory", lambda: SimpleNamespace(total=2**38, available=2**37)
    )
    monkeypatch.setattr(mlflow_model, "free_memory", partial(mlflow_model.free_memory, tmp_path))
    assert [mlflow_model.placement(each, "fp16")[1] for each in (1e9, 2e9)] == [
        torch.float32,
        "auto",
    ]
    assert host_memory(tmp_path) == (4e9, mlflow_model.free_memory()) == (4e9, 3.5e9)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [(135e6, "`CPU`"), (1.7e9, "`GPU_SMALL`"), (8e9, "`GPU_MEDIUM`"), (32e9, "72.5 GiB")],
)
def test_which_endpoint_a_model_needs(parameters, words):
    assert words in endpoint_for(2 * parameters)


def test_importing_bitsandbytes_fetches_no_kernel(hub):
    """It would on a CPU with AVX512-BF16."""
    pytest.importorskip("kernels")
    script = """
import sys, kernels
from importlib.abc import MetaPathFinder
from ftmagic.models.libraries import import_bitsandbytes
class AsOnThatCpu(MetaPathFinder):
    def find_spec(self, name, *others):
        if name == "bitsandbytes.backends.cpu.ops":
            sys.modules["bitsandbytes.functional"].has_avx512bf16 = lambda: True
sys.meta_path.insert(0, AsOnThatCpu())
assert import_bitsandbytes().backends.cpu.ops.gemm_4bit_forward_kernel is None
"""
    hub.asked.clear()
    subprocess.run([sys.executable, "-c", script], check=True)
    assert hub.asked == []


def test_a_config_that_names_a_kernel_needs_trust(recipe, hub, tmp_path):
    pytest.importorskip("kernels")
    with edited(make_model(tmp_path / "base") / "config.json") as config:
        config["attn_implementation"] = "kernels-community/flash-attn2"
    hub.asked.clear()
    report = ftmagic.check(recipe(model=tmp_path / "base"))
    assert "trust_remote_code: true" in finding(report, "model-unusable").fix
    assert hub.asked == []
