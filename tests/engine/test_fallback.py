"""Each speed-up, made to fail: the run goes on without it, says so, and learns the same."""

from itertools import count

import pytest
import torch

import ftmagic
from ftmagic.engine import switches
from ftmagic.engine.fastpath import attention, fused, head
from ftmagic.engine.image_features import ImageFeatures
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host import internals
from ftmagic.preflight.planning import techniques
from ftmagic.records.costs import ON_PACKED_ROWS, SPEEDUPS
from ftmagic.runs.worker import flow, verify
from tests.support.plain_attention import PlainKernel
from tests.support.reports import finding
from tests.support.runs import failing
from tests.support.seeing import make_seeing, painted
from tests.support.simulated_gpu import SWIGLU
from tests.support.tiny import MAY_LEAK, OF_METHOD, colour_rows

pytestmark = pytest.mark.usefixtures("in_process")

KEYS = {"system": "Name the colour of it.", "learning_rate": 1e-3, "max_steps": 3}
# Where each technique computes.
PLACES = {
    "fused_lora": (switches, "fused_forward"),
    "fused_norms": (fused, "_normalize"),
    "fused_swiglu": (fused, "_through"),
    "labelled_head": (head._CrossEntropy, "apply"),
    "packing": (attention, "attend_varlen"),
    "varlen_attention": (attention, "attend_varlen"),
    "shared_prefix": (attention, "attend_varlen"),
}


class FailsBackwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, upstream):
        raise RuntimeError("no kernel image")


def spoil(monkeypatch, technique, moment, is_due):
    """Only while the trainer uses that technique."""
    in_use = set()

    def use(model, asked, *others, usual=switches.use_techniques):
        in_use.clear()
        in_use.update(asked)
        usual(model, asked, *others)
        if moment == "set-up" and technique in asked and is_due():
            raise RuntimeError("no kernel image")

    def spoilt(usual):
        def compute(*arguments, **options):
            if moment == "set-up" or technique not in in_use or not is_due():
                return usual(*arguments, **options)
            if moment == "forward":
                raise RuntimeError("no kernel image")
            return FailsBackwards.apply(usual(*arguments, **options))

        return compute

    monkeypatch.setattr("ftmagic.engine.trainer.use_techniques", use)
    places = [PLACES[technique]] + [(attention, "attend_by_kernel")] * (technique == "packing")
    for owner, name in places:
        monkeypatch.setattr(owner, name, spoilt(getattr(owner, name)))


def once_past(monkeypatch, owner, name):
    """Tells whether that function has returned."""
    calls, usual = [], getattr(owner, name)

    def noting(*arguments, **options):
        result = usual(*arguments, **options)
        calls.append(name)
        return result

    monkeypatch.setattr(owner, name, noting)
    return lambda: bool(calls)


@pytest.fixture
def all_techniques(monkeypatch):
    """CUDA's too, on stand-ins for their kernels."""

    def choose(recipe, device, model, *others):
        on_cuda = device.model_copy(update={"kind": "cuda"})
        with_norms = model.model_copy(update={"has_rms_norms": True})
        return techniques.choose_techniques(recipe, on_cuda, with_norms, *others)

    for module in ("preflight.planning.decide", "runs.worker.flow"):
        monkeypatch.setattr(f"ftmagic.{module}.choose_techniques", choose)
    monkeypatch.setattr(attention, "kernel_for", lambda *_: PlainKernel(pads=False))
    monkeypatch.setattr(switches, "cuda_kernels", lambda: SWIGLU)


@pytest.fixture(scope="module")
def stock_losses():
    return {}


def assert_goes_on_without(technique, run, recipe, stock_losses, method="sft"):
    plan = run.report.to_dict()["plan"]
    gone = {technique, *ON_PACKED_ROWS} if technique == "packing" else {technique}
    assert (run.status, plan["left_out"].keys()) == ("finished", gone)
    told = [each.message for each in run.report.findings if each.level == "fixed"]
    assert any(SPEEDUPS[technique] in each for each in told)
    if method not in stock_losses:
        stock = ftmagic.train(recipe(**KEYS | OF_METHOD[method], fast_path="off"), "stock")
        stock_losses[method] = stock.history.loss.tolist()
    assert run.history.loss.tolist() == pytest.approx(stock_losses[method], abs=1e-4)


@pytest.mark.usefixtures("all_techniques")
@pytest.mark.parametrize("moment", ["set-up", "forward", "backward"])
@pytest.mark.parametrize("technique", PLACES)
def test_from_the_start(recipe, monkeypatch, stock_losses, technique, moment):
    spoil(monkeypatch, technique, moment, lambda: True)
    assert_goes_on_without(technique, ftmagic.train(recipe(**KEYS)), recipe, stock_losses)


@pytest.mark.usefixtures("all_techniques")
@pytest.mark.parametrize("moment", ["forward", "backward"])
@pytest.mark.parametrize(
    "technique",
    [pytest.param(t, marks=() if t == "shared_prefix" else pytest.mark.slow) for t in PLACES],
)
@pytest.mark.parametrize("after", [(verify, "compare_with_stock"), (flow, "verify_plan")])
def test_in_the_trial_or_in_training(recipe, monkeypatch, stock_losses, after, technique, moment):
    spoil(monkeypatch, technique, moment, once_past(monkeypatch, *after))
    run = ftmagic.train(recipe(**KEYS))
    assert_goes_on_without(technique, run, recipe, stock_losses)
    assert finding(run.report, "speedup-failed").evidence == "RuntimeError: no kernel image"


@pytest.mark.usefixtures("all_techniques")
@pytest.mark.parametrize("method", ["dpo", "kto", "grpo"])
def test_in_every_method(recipe, monkeypatch, stock_losses, method):
    spoil(monkeypatch, "packing", "backward", once_past(monkeypatch, flow, "verify_plan"))
    run = ftmagic.train(recipe(**KEYS | OF_METHOD[method]))
    if method == "grpo":  # whose stock path draws other completions
        assert "no padding" in finding(run.report, "speedup-failed").message
        assert (len(run.history), run.history.grad_norm.min() > 0) == (3, True)
    else:
        assert_goes_on_without("packing", run, recipe, stock_losses, method)


def test_in_a_sweep(recipe, monkeypatch):
    spoil(monkeypatch, "fused_lora", "forward", once_past(monkeypatch, flow, "verify_plan"))
    sweep = {"sweep": {"learning_rate": [1e-3, 1e-4]}, "eval_data": colour_rows()} | MAY_LEAK
    run = ftmagic.train(recipe(**sweep, metrics="none"))
    assert "fused LoRA" in finding(run.report, "speedup-failed").message


@pytest.mark.parametrize("is_late", [False, True])
def test_kept_image_features(recipe, monkeypatch, tmp_path, is_late):
    def features(*arguments, usual=ImageFeatures._of):
        if is_due():
            raise RuntimeError("no kernel image")
        return usual(*arguments)

    is_due = once_past(monkeypatch, flow, "verify_plan") if is_late else lambda: True
    monkeypatch.setattr(ImageFeatures, "_of", features)
    run = ftmagic.train(recipe(model=make_seeing("idefics3", tmp_path / "sees"), data=painted(9)))
    assert list(run.report.to_dict()["plan"]["left_out"]) == ["image_features"]


@pytest.mark.parametrize("fast_path", ["auto", "off"])
@pytest.mark.parametrize("moment", ["forward", "backward", "at a later shape"])
def test_trls_triton_head(recipe, monkeypatch, moment, fast_path):
    class Kernel:
        def __init__(self, plain, fails):
            self.plain, self.fails = plain, fails

        def __getitem__(self, grid):
            if self.fails(grid):
                raise RuntimeError("Failed to find C compiler.")
            return lambda *arguments, enable_fp_fusion, **options: self.plain(*arguments, **options)

    def fails_forward(grid):
        return moment == "forward" or (moment == "at a later shape" and grid[0] != 16)

    module, triton = internals._trl_head(), type("triton", (), {"cdiv": lambda *_: 1})
    for name, value in {
        "triton": triton,
        "_TRITON_AVAILABLE": True,
        "_use_triton": lambda device: module._TRITON_AVAILABLE,
        "_forward_kernel": Kernel(module._forward_tile, fails_forward),
        "_backward_kernel": Kernel(module._backward_tile, lambda grid: moment == "backward"),
    }.items():
        monkeypatch.setattr(module, name, value, raising=False)
    if moment != "at a later shape":  # as in a sharded run, which has only the probe
        monkeypatch.setattr(flow.Planner, "with_fallback", lambda _, trainer, compute: compute())
    run = ftmagic.train(recipe(fast_path=fast_path))
    assert "Triton" in finding(run.report, "speedup-failed").message
    assert run.report.settings["fast_path"].observed == {"auto": "on", "off": "off"}[fast_path]


def test_a_rival_that_fails_in_the_timing_only_loses_the_race(recipe, monkeypatch):
    def step(trainer, *arguments, usual=BaseTrainer.training_step):
        if not trainer.techniques:
            raise RuntimeError("no kernel image")
        return usual(trainer, *arguments)

    monkeypatch.setattr(BaseTrainer, "training_step", step)
    monkeypatch.setattr(verify, "expected_seconds", lambda facts: 10**6)
    plan = ftmagic.check(recipe()).to_dict()["plan"]
    assert (plan["timing"]["gain"], plan["left_out"]) == (None, {})


def test_a_failure_that_no_speedup_causes_ends_the_run_and_blames_none(recipe, monkeypatch):
    def backward(*arguments, usual=torch.Tensor.backward, **options):
        if is_due():
            raise RuntimeError(f"attempt {next(attempts)}")
        return usual(*arguments, **options)

    is_due, attempts = once_past(monkeypatch, flow, "verify_plan"), count()
    monkeypatch.setattr(torch.Tensor, "backward", backward)
    report = failing(recipe()).report
    assert "attempt 0" in finding(report, "worker-failed").message
    assert report.to_dict()["plan"]["left_out"] == {}
    assert "speedup-failed" not in [each.id for each in report.findings]
