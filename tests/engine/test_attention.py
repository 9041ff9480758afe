"""Both ways of attending over packed rows, against each row attending alone."""

import random
from functools import partial
from itertools import islice

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ftmagic.engine.fastpath.attention import Scoring, attend, attend_by_kernel, attend_in_tiles
from ftmagic.engine.fastpath.packing import Layout
from ftmagic.engine.fastpath.varlen import attend_varlen
from ftmagic.host.operators import EfficientAttention, FlashAttention
from tests.support.plain_attention import PlainKernel


def row_by_row(query, key, value, layout, scale):
    results, at = [], 0
    for prefix, lengths in layout.prefix_groups:
        shared = [*range(at, at := at + prefix)]
        for index, length in enumerate(lengths):
            whole = [*shared, *range(at, at := at + length)]
            parts = (each[:, :, whole] for each in (query, key, value))
            row = scaled_dot_product_attention(*parts, is_causal=True, scale=scale, enable_gqa=True)
            results.append(row[:, :, prefix * (index > 0) :])
    return torch.cat(results, dim=2).transpose(1, 2)


def cases(device, width=8):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(25):
        layout = Layout(
            [
                (
                    rng.choice([0, 1, 40, 300]),
                    rng.choices([1, 7, 90, 128, 270], k=rng.randint(1, 4)),
                )
                for _ in range(rng.randint(1, 3))
            ]
        )
        tokens = sum(prefix + sum(lengths) for prefix, lengths in layout.prefix_groups)
        states = [
            torch.randn(1, tokens, heads, width, device=device).transpose(1, 2).requires_grad_()
            for heads in (4, *[rng.choice([1, 2, 4])] * 2)
        ]
        yield layout, states


def with_gradients(attend, states, layout):
    result = attend(*states, layout, 0.3)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
    return [result, *torch.autograd.grad((result * weights).sum(), states)]


def in_tiles(query, key, value, layout, scale):
    return attend_in_tiles(query, key, value, layout, Scoring(scale))


def by_the_formula(query, key, value, sinks, layout, window, cap):
    results, at = [], 0
    for prefix, lengths in layout.prefix_groups:
        shared = [*range(at, at := at + prefix)]
        for index, length in enumerate(lengths):
            whole = [*shared, *range(at, at := at + length)]
            k, v = (
                each[:, :, whole].repeat_interleave(4 // key.shape[1], 1) for each in (key, value)
            )
            scores = 0.3 * query[:, :, whole] @ k.mT
            scores = cap * (scores / cap).tanh() if cap else scores
            is_seen = torch.ones_like(scores, dtype=torch.bool).tril().triu(1 - (window or 10**6))
            odds = scores.exp() * is_seen
            total = odds.sum(-1, keepdim=True) + (
                0 if sinks is None else sinks.exp()[:, None, None]
            )
            results.append((odds / total @ v)[:, :, prefix * (index > 0) :])
    return torch.cat(results, dim=2).transpose(1, 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("window", "cap", "has_sinks"),
    [(1, None, False), (45, None, False), (200, 1.5, False), (45, None, True), (None, 2.0, True)],
)
def test_windows_caps_and_sinks_are_kept(device, window, cap, has_sinks):
    for layout, states in islice(cases(device), 8):
        sinks = torch.randn(4, device=device, requires_grad=True) if has_sinks else None
        options = {"scaling": 0.3, "sliding_window": window, "softcap": cap, "s_aux": sinks}
        found, _ = attend(None, *states, None, row_layout=layout, **options)
        expected = by_the_formula(*states, sinks, layout, window, cap)
        inputs, weights = [*states, *[sinks] * has_sinks], torch.randn_like(expected)
        ours, theirs = (
            [each, *torch.autograd.grad((each * weights).sum(), inputs)]
            for each in (found, expected)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("attend", "device"),
    [
        (attend_by_kernel, "cpu"),
        (in_tiles, "cpu"),
        pytest.param(attend_by_kernel, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_any_layout_gives_what_rows_give_alone(attend, device):
    for layout, states in cases(device):
        found, expected = (with_gradients(each, states, layout) for each in (attend, row_by_row))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("pads", [False, True])
def test_two_calls_merge_to_what_rows_give_alone(pads):
    for layout, states in islice(cases("cpu"), 8):
        found = with_gradients(partial(attend_varlen, kernel=PlainKernel(pads)), states, layout)
        expected = with_gradients(row_by_row, states, layout)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_flash_attention_takes_the_calls_and_nothing_is_kept_for_each_row():
    """At Llama-8B's shapes, on tensors that have no values."""
    layout, kept = Layout([(1500, [150] * 32)]), []
    states = [
        torch.empty(1, 6300, heads, 128, device="meta").bfloat16().transpose(1, 2).requires_grad_()
        for heads in (32, 8, 8)
    ]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.nbytes) or t, lambda t: t
    ):
        result = attend_varlen(*states, layout, 0.1, FlashAttention)
    gradients = torch.autograd.grad(result.sum(), states)
    assert [each.shape for each in gradients] == [each.shape for each in states]
    assert sum(kept) < 1.01 * sum(each.nbytes for each in (*states, result))


@pytest.mark.gpu
def test_flash_attentions_window_ends_where_the_models_does():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or later")
    layout = Layout([(0, [90, 3, 40])], is_varlen=True)
    states = [torch.randn(1, 4, 133, 64, device="cuda").half() / 2 for _ in range(3)]
    found, _ = attend(None, *states, None, row_layout=layout, scaling=0.3, sliding_window=4)
    expected = by_the_formula(*(each.double() for each in states), None, layout, 4, None)
    assert layout.calls
    assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [8, 64, 128, 256])
@pytest.mark.parametrize(
    ("kernel", "dtype", "tolerance"),
    [
        (FlashAttention, torch.bfloat16, 1e-2),
        (FlashAttention, torch.float16, 2e-3),
        (EfficientAttention, torch.float16, 2e-3),
        (EfficientAttention, torch.float32, 1e-4),
    ],
)
def test_cudas_kernels_give_what_rows_give_alone_in_fp64(kernel, dtype, tolerance, width):
    if kernel is FlashAttention and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or later")
    for layout, states in cases("cuda", width):
        narrow = [(each / width**0.25).detach().to(dtype).requires_grad_() for each in states]
        wide = [each.detach().double().requires_grad_() for each in narrow]
        found = with_gradients(partial(attend_varlen, kernel=kernel), narrow, layout)
        for ours, expected in zip(found, with_gradients(row_by_row, wide, layout), strict=True):
            assert (ours - expected).norm() <= tolerance * max(expected.norm(), 1)
