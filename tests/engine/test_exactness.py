"""The fast path against plain transformers and PEFT, on each family."""

import random

import pytest
import torch

import ftmagic
from ftmagic.engine.batches import labelled_pass
from ftmagic.engine.fastpath import head, packing
from ftmagic.engine.schedule import shape_of
from ftmagic.engine.switches import checkpoint_layers, use_techniques
from ftmagic.models.architecture import architecture_of
from ftmagic.models.hub import ModelFiles
from ftmagic.models.loading import attach_adapters, load_base
from ftmagic.recipe.schema import Lora
from ftmagic.records.costs import TECHNIQUES
from ftmagic.records.model import LoraSpec
from tests.support.reports import complaints, finding
from tests.support.tiny import make_model

NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "mistral": {},
    "phi": {},
    "phi3": {},
    "gpt2": NO_DROPOUT,
}


def rows_behind(prefix):
    """They make every kind of block: a long row alone, and short ones together."""
    rng = random.Random(0)
    opening, rows = rng.choices(range(300), k=prefix), []
    for length in (200, 190, 50, 30, 9):
        ids = opening + rng.choices(range(300), k=length)
        labels = [-100] * (prefix + 3) + [rng.choice([-100, each]) for each in ids[prefix + 3 :]]
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def gradient_of(model, loss):
    trainable = [p for p in model.parameters() if p.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trainable)])


def stock_loss(model, rows):
    def of(row):
        logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
        return torch.nn.functional.cross_entropy(
            logits, torch.tensor(row["labels"][1:]), reduction="sum"
        )

    return sum(map(of, rows))


@pytest.mark.parametrize("kind", FAMILIES)
def test_loss_and_gradients_are_the_stock_ones(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "head_slice_tokens", lambda *_: 50)
    files = ModelFiles(
        kind, make_model(tmp_path / kind, kind, num_hidden_layers=2, **FAMILIES[kind])
    )
    for quantization, prefix, layers, offload in (
        ("none", 0, [], False),
        ("4bit", 40, [], False),
        ("4bit", 40, [0, 1], False),
        ("none", 40, [1], True),
    ):
        options = {"device": "cpu", "precision": "fp32"}
        base = load_base(files, quantization=quantization, **options)
        model, rows = (
            attach_adapters(base, LoraSpec(**dict(Lora())), seed=0).train(),
            rows_behind(prefix),
        )
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.02)
        expected = stock_loss(model, rows)
        expected_gradient = gradient_of(model, expected)

        use_techniques(base, TECHNIQUES.keys() - {"fused_swiglu"})
        checkpoint_layers(base, layers, offload=offload)
        assert shape_of(rows).prefix == prefix
        loss = -labelled_pass(architecture_of(base), packing.pack((rows, prefix))).log_probs.sum()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        assert (
            gradient_of(model, loss) - expected_gradient
        ).norm() < 1e-4 * expected_gradient.norm()


@pytest.mark.usefixtures("in_process")
def test_a_run_is_the_same_with_it_and_without(recipe):
    keys = {"system": "Name the colour of it.", "learning_rate": 1e-3, "eval_data": 0.25}
    fast, stock = (ftmagic.train(recipe(fast_path=each, **keys), each) for each in ("auto", "off"))
    assert [run.report.settings["fast_path"].observed for run in (fast, stock)] == ["on", "off"]
    assert "a shared prefix once" in fast.report.settings["fast_path"].reason
    columns = ["loss", "eval_loss", "tokens"]
    assert (fast.history[columns] - stock.history[columns]).abs().max().max() < 1e-4
    computed = [run.report.to_dict()["plan"]["tokens_per_update"] for run in (fast, stock)]
    assert computed[0] < computed[1] / 1.5


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("kind", "config", "keys", "left_out", "why"),
    [
        ("gpt2", {}, {}, {"shared_prefix"}, "dropout"),
        ("llama", {}, {"lora": {"dropout": 0.1}}, {"fused_lora", "shared_prefix"}, "dropout"),
        ("lfm2", {"full_attn_idxs": [1]}, {}, {"packing", "shared_prefix"}, "recurrent"),
        # As for a family whose config tells of its scale in no way that ftmagic reads.
        ("granite", {"logits_scaling": 4.0}, {}, {"labelled_head"}, "gradients differ"),
    ],
)
def test_what_would_differ_is_left_out(
    recipe, tmp_path, monkeypatch, kind, config, keys, left_out, why
):
    monkeypatch.setattr("ftmagic.models.architecture.Architecture.logit_scale", 1.0)
    model = make_model(tmp_path / kind, kind, num_hidden_layers=2, **config)
    report = ftmagic.check(recipe(model=model, **keys))
    assert complaints(report) == []
    assert report.to_dict()["plan"]["left_out"].keys() == left_out
    assert why in report.settings["fast_path"].reason


@pytest.mark.usefixtures("in_process")
def test_rows_that_would_see_each_other_are_caught_by_the_trial(recipe, monkeypatch):
    def losses(**keys):
        run = ftmagic.train(recipe(max_steps=1, **keys), fresh=True)
        return run.history.loss[0], run.report

    expected, _ = losses(fast_path="off")
    monkeypatch.setattr(packing.Layout, "mask", lambda *_: None)
    loss, report = losses()
    assert loss == pytest.approx(expected, abs=1e-4)
    assert "no padding" in finding(report, "fast-path-differs").message

    monkeypatch.setattr("ftmagic.engine.exactness._TOLERANCES", {"fp32": (1e9, 1e9)})
    assert losses()[0] != pytest.approx(expected, abs=1e-2)


@pytest.mark.usefixtures("in_process")
def test_what_is_shown_as_observed_is_what_ran(recipe, monkeypatch):
    monkeypatch.setattr("ftmagic.engine.switches.fusable_layers", lambda model: ())
    setting = ftmagic.check(recipe(system="Name the colour of it.")).settings["fast_path"]
    assert (setting.planned, setting.observed) == ("on", "3 techniques")
    assert setting.detail.startswith("ran logits only at labels, no padding and a shared prefix")


@pytest.mark.parametrize("margin", [0, 18, 22, 30])
def test_in_fp16_a_token_that_is_nearly_learnt_keeps_its_gradient(margin):
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 2000, bias=False).half().requires_grad_(False)
    torch.nn.init.normal_(layer.weight, std=1 / 16)
    targets = torch.arange(20)
    hidden = (layer.weight[targets] * margin + 0.1).requires_grad_()
    # A loss scale under which the smallest of these gradients fits fp16.
    scale = 2.0 ** (4 + margin)
    losses = head._CrossEntropy.apply(hidden, None, None, targets, layer, head._Shaping(1.0, None))
    (found,) = torch.autograd.grad(losses.sum() * scale, hidden)
    errors = layer(hidden).double().softmax(1) - torch.eye(20, 2000)
    expected = scale * errors @ layer.weight.double()
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 2e-3
