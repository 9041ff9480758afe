"""What a CUDA device would run, as far as a CPU and tensors without values can show it."""

import ctypes
import shutil
import subprocess
from collections import Counter

import pytest
import torch
from accelerate import init_empty_weights
from peft import LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, LlamaConfig

import ftmagic
from ftmagic.engine import switches
from ftmagic.engine.fastpath import attention, fused
from ftmagic.engine.fastpath.packing import RAN, pack
from ftmagic.engine.tracing import with_layer_costs
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host import internals, operators
from ftmagic.models.architecture import architecture_of
from ftmagic.models.description import summarize
from ftmagic.preflight.planning import techniques
from ftmagic.preflight.planning.memory import Footprint, MicroBatch
from ftmagic.records.costs import TECHNIQUES
from tests.support.plain_attention import PlainKernel
from tests.support.reports import errors, finding
from tests.support.tiny import OF_METHOD, make_model

pytestmark = pytest.mark.usefixtures("in_process")


def llama_8b():
    """Four of its layers."""
    config = LlamaConfig(num_hidden_layers=4, intermediate_size=14336, num_key_value_heads=8)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config).bfloat16()
        return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))


def rows_behind(prefix, rows, length):
    ids = [1] * (prefix + length)
    return [{"input_ids": ids, "labels": ids}] * rows, prefix


@pytest.mark.parametrize("is_varlen", [True, False])
@pytest.mark.parametrize(
    "families",
    [[(1500, 8, 150)], [(1500, 32, 150)], [(700, 2, 150)] * 8],
    ids=["8 rows", "32 rows", "pairs"],
)
def test_what_is_kept_at_8b_is_what_was_planned(families, is_varlen, monkeypatch):
    monkeypatch.setattr(attention, "kernel_for", lambda *_: operators.FlashAttention)
    monkeypatch.setattr(switches, "cuda_kernels", lambda: fused.ALLOCATING)
    monkeypatch.setattr(
        "torch.autocast", lambda device_type, *a, usual=torch.autocast, **k: usual("cpu", *a, **k)
    )
    monkeypatch.setattr("torch.is_autocast_enabled", lambda *_: False)
    used = TECHNIQUES.keys() - {"fused_norms", "" if is_varlen else "varlen_attention"}
    model, kept = llama_8b().to("meta"), {}
    facts = with_layer_costs(summarize(model, "8B"), llama_8b(), "bf16", "none", used)
    parts = architecture_of(model)
    switches.use_techniques(parts.base, used)
    inputs = pack(*(rows_behind(*each) for each in families), is_varlen=is_varlen)
    weights = {each.untyped_storage() for each in model.parameters()}

    def keep(tensor):
        if (storage := tensor.untyped_storage()) not in weights:
            kept[storage] = storage.nbytes()
        return tensor

    tokens = inputs["input_ids"].shape[1]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        parts.body(
            inputs_embeds=torch.empty(1, tokens, 4096, device="meta").bfloat16().requires_grad_(),
            position_ids=inputs["position_ids"].to("meta"),
            row_layout=inputs["row_layout"],
            use_cache=False,
        )
    (prefix, _, length), rows = families[0], sum(each[1] for each in families)
    batch = MicroBatch(tokens, rows, prefix + length, 0, prefix)
    planned = Footprint(facts, "cuda", "bf16", "none", used).moments(batch, [], False)[0]
    assert planned == pytest.approx(sum(kept.values()), rel=0.05)


class EfficientBackward(internals.dispatch_mode_class()):
    """torch's stand-in for it lacks an argument. A call gets here once it has met the schema."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "_efficient_attention_backward" in function.__name__:
            return *arguments[1:4], None
        return function(*arguments, **options or {})


@pytest.mark.parametrize(
    ("kernel", "dtype", "window"),
    [
        (operators.FlashAttention, torch.bfloat16, None),
        (operators.FlashAttention, torch.bfloat16, 16),
        (operators.EfficientAttention, torch.float16, None),
    ],
)
def test_torchs_operators_take_the_calls_both_ways(kernel, dtype, window, monkeypatch):
    """A CPU build of torch runs no backward pass on CUDA's fakes, so they are on `meta`."""
    monkeypatch.setattr(attention, "kernel_for", lambda *_: kernel)
    layout = pack(rows_behind(0 if window else 40, 3, 30), is_varlen=True)["row_layout"]
    with internals.fake_tensors():
        states = [
            torch.empty(1, heads, 90 if window else 130, 64, dtype=dtype, device="meta")
            for heads in (8, 2, 2)
        ]
    RAN.clear()
    inputs = [each.requires_grad_() for each in states]
    result, _ = attention.attend(None, *inputs, None, row_layout=layout, sliding_window=window)
    with EfficientBackward():
        gradients = torch.autograd.grad(result.sum(), inputs)
    assert "varlen_attention" in RAN
    assert [each.shape for each in gradients] == [each.shape for each in inputs]


@pytest.fixture(scope="module")
def compiled_swiglu(tmp_path_factory):
    """The kernels' own source, by the host's compiler."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    library = tmp_path_factory.mktemp("swiglu") / "kernels.so"
    source = f"""#include <math.h>
        {fused.FORWARD} {fused.BACKWARD}
        extern "C" void forward(long n, float* a, float* b, float* c) {{
            while (n--) swiglu(a[n], b[n], c[n]);
        }}
        extern "C" void backward(long n, float* a, float* b, float* c, float* d, float* e) {{
            while (n--) swiglu_back(a[n], b[n], c[n], d[n], e[n]);
        }}"""
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)

    def launch(name, outputs, *tensors):
        inputs = [each.float().contiguous() for each in tensors]
        results = [torch.empty_like(inputs[0]) for _ in range(outputs)]
        pointers = (ctypes.c_void_p(each.data_ptr()) for each in (*inputs, *results))
        getattr(ctypes.CDLL(library), name)(ctypes.c_long(inputs[0].numel()), *pointers)
        return [each.to(tensors[0].dtype) for each in results]

    return fused.Kernels(
        lambda *inputs: launch("forward", 1, *inputs)[0],
        lambda *inputs: launch("backward", 2, *inputs),
    )


def test_jiterator_reads_both_kernels():
    assert [each.kernel_name for each in fused.cuda_kernels()] == ["swiglu", "swiglu_back"]


@pytest.fixture
def cudas_techniques(monkeypatch):
    def choose(recipe, device, *others):
        on_cuda = device.model_copy(update={"kind": "cuda"})
        return techniques.choose_techniques(recipe, on_cuda, *others)

    for module in ("preflight.planning.decide", "runs.worker.flow"):
        monkeypatch.setattr(f"ftmagic.{module}.choose_techniques", choose)


@pytest.mark.usefixtures("cudas_techniques")
def test_cudas_techniques_give_the_stock_losses(recipe, compiled_swiglu, monkeypatch):
    monkeypatch.setattr(attention, "kernel_for", lambda *_: PlainKernel(pads=False))
    monkeypatch.setattr(switches, "cuda_kernels", lambda: compiled_swiglu)
    keys = {"system": "Name the colour of it.", "learning_rate": 1e-3, "max_steps": 3}
    fast, stock = (
        ftmagic.train(recipe(**keys, fast_path=path), fresh=True) for path in ("auto", "off")
    )
    assert {"fused_swiglu", "varlen_attention"} < {*fast.report.to_dict()["observed"]["techniques"]}
    assert (fast.history.loss - stock.history.loss).abs().max() < 1e-4


@pytest.mark.usefixtures("cudas_techniques")
def test_kernels_that_fail_are_left_out_alone(recipe):
    plan = ftmagic.check(recipe()).to_dict()["plan"]
    assert plan["left_out"].keys() == {"fused_swiglu", "varlen_attention"}
    assert "no kernel" in plan["left_out"]["varlen_attention"]


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_the_worker_learns_in_fp16_under_a_scaler(recipe, method, monkeypatch):
    def build(trainer, *arguments, usual=BaseTrainer.__init__, **options):
        usual(trainer, *arguments, **options)
        accelerator = trainer.accelerator
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", 2.0**24)

    def autocast(native_amp=True, autocast_kwargs=None):
        return torch.autocast("cpu", torch.float16)

    keys = OF_METHOD[method] | {"learning_rate": 1e-3, "max_steps": 3, "batch_size": 4}
    exact = ftmagic.train(recipe(**keys))
    monkeypatch.setattr(BaseTrainer, "__init__", build)
    monkeypatch.setattr("accelerate.accelerator.get_mixed_precision_context_manager", autocast)
    monkeypatch.setattr("ftmagic.preflight.checks.precision.can_run", lambda *_: True)
    half = ftmagic.train(recipe(**keys, precision="fp16"))
    observed = half.report.to_dict()["observed"]
    assert (errors(half.report), finding(half.report, "fast-path-differs").level) == ([], "ok")
    assert (observed["autocast"], observed["skipped_steps"] > 0) == ("fp16", True)
    assert (half.history.loss / exact.history.loss - 1).abs().max() < 0.01


class Counting(TorchFunctionMode):
    """Calls after which a GPU would have to tell the host something."""

    WAITING = ("item", "tolist", "nonzero", "cpu", "__bool__", "__int__", "__float__")

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = getattr(function, "__name__", "")
        is_masked = name == "__getitem__" and getattr(arguments[1], "dtype", 0) is torch.bool
        self.counts["syncs"] += name in self.WAITING or is_masked
        return function(*arguments, **options or {})


class Operations(internals.dispatch_mode_class()):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.counts["operations"] += not function.is_view
        return function(*arguments, **options or {})


def test_a_step_keeps_to_its_budget_of_operations_and_syncs(recipe, tmp_path, monkeypatch):
    """One call stands for each of CUDA's kernels, and so the counts hold for any number of rows."""

    class OneCall:
        @staticmethod
        def forward(query, *_):
            return query.clone(), query.new_zeros(query.shape[1], len(query)), None

        @staticmethod
        def backward(above, *inputs):
            return [each.clone() for each in inputs[:3]]

    def counts_of(layers, rows):
        def step(trainer, *arguments, usual=BaseTrainer.training_step):
            trainer.use(TECHNIQUES.keys() - {"image_features"})
            counts.clear()
            with Counting(counts), Operations(counts):
                return usual(trainer, *arguments)

        counts, model = Counter(), make_model(tmp_path / f"{layers}", num_hidden_layers=layers)
        with monkeypatch.context() as patch:
            patch.setattr(BaseTrainer, "training_step", step)
            keys = {"batch_size": rows, "max_steps": 1, "quantization": "none"}
            ftmagic.train(recipe(model=model, system="Name the colour of it.", **keys))
        return counts

    monkeypatch.setattr("ftmagic.runs.worker.flow.verify_plan", lambda *_: None)
    monkeypatch.setattr(attention, "kernel_for", lambda *_: OneCall)
    monkeypatch.setattr(switches, "cuda_kernels", lambda: fused.ALLOCATING)
    few, deep, wide = counts_of(1, 4), counts_of(3, 4), counts_of(3, 16)

    assert deep == wide
    assert (deep["operations"] - few["operations"]) / 2 <= 180
    assert few["syncs"] == deep["syncs"] <= 3
