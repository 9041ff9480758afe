"""Plans against what torch's profiler sees, and running out of memory."""

import random
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ftmagic
from ftmagic.host.diagnosis.explain import is_out_of_memory
from ftmagic.methods.sft.trainer import MethodTrainer
from ftmagic.preflight.planning.cards import CARDS, estimated_seconds
from tests.support import recorded
from tests.support.reports import errors, finding
from tests.support.tiny import COLOURS, make_model

pytestmark = pytest.mark.usefixtures("in_process")

_WORDS = random.Random(0)
ROWS = [
    {"prompt": "Say colours.", "completion": " ".join(_WORDS.choices([*COLOURS], k=40 + 4 * n))}
    for n in range(8)
]


def memory_of(report):
    facts = report.to_dict()
    return facts["memory"]["predicted_bytes"], facts["observed"]["peak_bytes"]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("llama", {"quantization": "none"}),
        ("qwen3", {"checkpointing": "on"}),
        ("gpt2", {"checkpointing": [0, 2]}),
        ("llama", {"fast_path": "off"}),
    ],
)
def test_the_prediction_is_near_the_observed_peak(recipe, tmp_path, kind, keys):
    report = ftmagic.check(recipe(model=make_model(tmp_path / kind, kind), data=ROWS, **keys))
    predicted, observed = memory_of(report)
    assert not report.to_dict()["memory"]["is_rough"]
    assert predicted == pytest.approx(observed, rel=0.12)


def test_falling_limits_give_other_plans_and_the_same_losses(recipe):
    runs = {
        limit: ftmagic.train(recipe(data=ROWS, memory_limit=f"{limit}MiB", max_steps=3), fresh=True)
        for limit in (40, 8, 4)
    }
    plans = [run.report.to_dict()["plan"] for run in runs.values()]
    assert len({(p["micro_batch_tokens"], len(p["checkpointed"])) for p in plans}) == 3
    assert plans[-1]["checkpointed"]
    for limit, run in runs.items():
        assert memory_of(run.report)[1] <= limit * 2**20
        assert (run.history.loss - runs[40].history.loss).abs().max() < 1e-4


def run_out_when(monkeypatch, is_too_much):
    usual = MethodTrainer.compute_loss

    def compute_loss(self, model, inputs, **options):
        loss = usual(self, model, inputs, **options)
        if is_too_much(self, inputs["input_ids"].numel()):
            if loss.requires_grad:
                loss.backward()  # as when it runs out late, and leaves half a step's gradient
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return loss

    monkeypatch.setattr(MethodTrainer, "compute_loss", compute_loss)


@pytest.mark.parametrize(("after", "when"), [(0, "in the trial"), (3, "after step 3")])
def test_running_out_gives_a_leaner_plan_and_the_same_run(recipe, monkeypatch, after, when):
    asked = recipe(data=ROWS, max_steps=5, learning_rate=1e-3)
    expected = ftmagic.train(asked).history.loss
    run_out_when(monkeypatch, lambda self, tokens: self.state.global_step >= after and tokens > 300)
    run = ftmagic.train(asked, fresh=True)
    assert when in finding(run.report, "memory-replanned").message
    assert (run.history.loss - expected).abs().max() < 1e-4


def test_cublas_running_out_is_running_out():
    text = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
    assert is_out_of_memory(RuntimeError(text))


@pytest.mark.parametrize(
    "keys", [{}, {"checkpointing": "off", "trainer": {"per_device_train_batch_size": 8}}]
)
def test_replanning_ends_and_leaves_alone_what_was_asked(recipe, monkeypatch, keys):
    run_out_when(monkeypatch, lambda self, tokens: True)
    report = ftmagic.check(recipe(data=ROWS, **keys))
    assert errors(report) == ["out-of-memory"]
    assert "memory_limit" in finding(report, "out-of-memory").fix
    assert len(report.to_dict()["plan"]["setbacks"]) in ((0,) if keys else (1, 2, 3))


def test_a_plan_for_another_gpu_needs_no_weights(recipe, hub, tiny_model):
    report = ftmagic.plan(
        recipe(model=hub.add("tiny/for-a-card", tiny_model), precision="auto"), gpu="Tesla T4"
    )
    assert (report.ok, report.settings["precision"].planned) == (True, "fp16")
    assert "T4, which is not here" in report.settings["device_map"].reason
    assert "tiny/for-a-card/model.safetensors" not in hub.downloads
    with pytest.raises(ftmagic.FtmagicError, match="Choose `T4`"):
        ftmagic.plan(recipe(), gpu="T5")


def test_a_plan_for_a_card_gives_a_range_of_time_that_follows_the_card(recipe):
    report = ftmagic.plan(recipe(max_steps=100_000), gpu="T4")
    assert re.search(
        r"rough estimate, the steps take about \d+ min to \d+ min on the T4", repr(report)
    )
    facts = report._state.facts
    large = facts.model.model_copy(update={"parameters": 8 * 10**9})
    slow, fast = (
        estimated_seconds(facts.model_copy(update={"model": large, "device": CARDS[card]}))
        for card in ("T4", "H100")
    )
    assert fast[0] < fast[1] < slow[0] < slow[1]


@pytest.mark.parametrize(("tokens", "measured"), [(1900, 0.29), (8800, 0.68)])
def test_the_range_holds_the_steps_of_llama_8b_that_an_h100_took(recipe, tokens, measured):
    facts = ftmagic.plan(recipe(max_steps=1, precision="auto"), gpu="H100")._state.facts
    model = facts.model.model_copy(update={"parameters": 8 * 10**9, "layers": 32})
    plan = facts.plan.model_copy(update={"tokens_per_update": tokens, "micro_batch_tokens": 16_384})
    least, most = estimated_seconds(facts.model_copy(update={"model": model, "plan": plan}))
    assert least < measured < most


@pytest.mark.parametrize(
    "optim",
    ["adamw_torch", "sgd", "adagrad", "rmsprop", "adafactor", "adamw_bnb_8bit", "lion_8bit"],
)
def test_the_optimizers_state_is_planned_as_it_is_saved(recipe, monkeypatch, optim):
    held, save = [], torch.save

    def measuring(saved, *others, **options):
        if "param_groups" in saved:
            held.append(sum(each.nbytes for each in tree_leaves(saved) if torch.is_tensor(each)))
        save(saved, *others, **options)

    monkeypatch.setattr(torch, "save", measuring)
    rank = 4 if optim == "adafactor" else 256  # 8 bits are only for large tensors
    keys = {"lora": {"r": rank, "targets": "o_proj"}, "max_steps": 2, "save_every": 1}
    run = ftmagic.train(recipe(**keys, trainer={"optim": optim}))
    planned = run.report.to_dict()["memory"]["by_component"]["optimizer"]
    assert planned == pytest.approx(held[0], rel=0.1)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "is the same"),
        ({"lora": {"dropout": 0.1}}, "dropout draws"),
        ({"quantization": "8bit"}, "8-bit layers"),
        ({"method": "grpo"}, "other completions"),
        ({"method": "dpo", "trainer": {"loss_type": ["sigmoid", "sft"]}}, "mixes the pairs"),
    ],
)
def test_a_leaner_plan_says_whether_it_learns_the_same(keys, words):
    facts = recorded.healthy_facts(plan={"setbacks": ["Memory ran out"]})
    message = recorded.notable(recorded.recipe(**keys), facts)["memory-replanned"].message
    assert words in message
    assert ("is the same" in message) == (not keys)
