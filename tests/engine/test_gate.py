"""The comparison with the stock path, with faults put into the fast one."""

import os
import random
from functools import partial
from unittest import mock

import pytest
import torch

import ftmagic
from ftmagic.engine import exactness
from ftmagic.engine.exactness import compare_with_stock
from ftmagic.engine.fastpath import attention, lora, packing
from ftmagic.records.costs import tile_tokens
from ftmagic.runs.worker import verify
from ftmagic.runs.worker.flow import work
from ftmagic.runs.worker.job import Job
from tests.support.tiny import colour_rows, make_model


class Reached(BaseException):
    pass


def arguments_of_the_gate(folder, **keys):
    def stop(*arguments, **options):
        raise Reached(*arguments)

    asked = ftmagic.Recipe(
        model=folder, data=colour_rows(), output=folder / "runs", ignore=["bf16-on-old-gpu"], **keys
    )
    # transformers 4 leaves its precision in a variable, and a module's fixture is not isolated.
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
        patch.setattr("ftmagic.runs.start.start_worker", lambda it, *_: work(Job(it)))
        patch.setattr(verify, "compare_with_stock", stop)
        with pytest.raises(Reached) as caught:
            ftmagic.check(asked)
    return caught.value.args


@pytest.fixture(scope="module", params=["fp32", "bf16"])
def gate(request, tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("gate"), num_hidden_layers=2)
    return arguments_of_the_gate(folder, precision=request.param)


def test_a_sound_path_passes_and_everything_is_left_as_found(gate):
    def state():
        weights = {name: p.tolist() for name, p in gate[0].model.state_dict().items()}
        modes = [module.training for module in gate[0].model.modules()]
        return weights, modes, torch.get_rng_state().tolist(), random.getstate()

    before = state()
    assert compare_with_stock(*gate).refused == {}
    assert state() == before
    assert all(p.grad is None for p in gate[0].model.parameters())


@pytest.mark.parametrize("factor", [0, -1, 0.85])
@pytest.mark.parametrize(("kind", "place"), [("lora_A", 1), ("lora_B", 2)])
def test_a_wrong_adapter_gradient_is_refused(gate, monkeypatch, kind, place, factor):
    def backward(ctx, upstream, usual=lora._Adapted.backward):
        gradients = list(usual(ctx, upstream))
        gradients[place] = gradients[place] * factor
        return tuple(gradients)

    monkeypatch.setattr(lora._Adapted, "backward", staticmethod(backward))
    refused = compare_with_stock(*gate).refused
    assert list(refused) == ["fused_lora"]
    assert kind in refused["fused_lora"]


def test_in_16_bits_rows_that_magnify_rounding_get_a_second_opinion(gate, monkeypatch):
    def gaps(fast, stock, usual=exactness._gaps):
        stocks.append(stock)
        return {"any": (0.5, 0.4)} if stock is stocks[0] else usual(fast, stock)

    stocks = []
    monkeypatch.setattr(exactness, "_gaps", gaps)
    assert bool(compare_with_stock(*gate).refused) == (gate[1].precision == "fp32")


def without_gradient(states, positions):
    """As they are in the forward pass. Heads come before tokens."""
    is_cut = torch.isin(torch.arange(states.shape[2]), torch.tensor(positions, dtype=torch.long))
    return torch.where(is_cut[:, None], states.detach(), states)


def spoil_attention(monkeypatch, change):
    def spoilt(usual, query, key, value, layout, *others):
        return usual(*change(query, key, value, layout), layout, *others)

    for name in ("attend_by_kernel", "attend_in_tiles"):
        monkeypatch.setattr(attention, name, partial(spoilt, getattr(attention, name)))


def test_a_prefix_whose_keys_get_no_gradient_is_refused(gate, monkeypatch):
    def change(query, key, value, layout):
        return query, without_gradient(key, range(layout.prefix_groups[0][0])), value

    spoil_attention(monkeypatch, change)
    assert list(compare_with_stock(*gate).refused) == ["shared_prefix"]


def test_later_blocks_whose_queries_get_no_gradient_are_refused(gate, monkeypatch):
    def change(query, key, value, layout):
        first = next(layout.blocks(tile_tokens("cpu"), cuts_rows=False))
        return without_gradient(query, range(first.own.stop, query.shape[2])), key, value

    spoil_attention(monkeypatch, change)
    assert list(compare_with_stock(*gate).refused) == ["packing"]


def test_a_block_of_short_rows_that_sees_half_its_prefix_is_refused(gate, monkeypatch):
    def mask(layout, lengths, context, like, window=None, usual=packing.Layout.mask):
        half = torch.arange(context + sum(lengths)) < context // 2
        return usual(layout, lengths, context, like, window).masked_fill(half, -torch.inf)

    def seen(block, usual=packing.Block.seen.fget):
        first, *others = usual(block)
        is_shortened = others and len(block.lengths) > 1
        return [slice(first.stop // 2, first.stop) if is_shortened else first, *others]

    monkeypatch.setattr(packing.Layout, "mask", mask)
    monkeypatch.setattr(packing.Block, "seen", property(seen))
    assert list(compare_with_stock(*gate).refused) == ["shared_prefix"]


def test_a_bias_that_has_no_gradient_but_rounding_raises_no_alarm(tmp_path):
    """OPT has no rotary embeddings, so the bias of its keys cancels in the softmax."""
    shape = {"num_hidden_layers": 2, "ffn_dim": 64, "word_embed_proj_dim": 64}
    folder = make_model(tmp_path / "opt", "opt", **shape)
    comparison = compare_with_stock(*arguments_of_the_gate(folder, precision="fp32", lora="none"))
    assert comparison.refused == {}
    assert comparison.difference is not None
