"""Both ways of attending over packed rows, against each row attending alone."""

import random
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ftmagic.engine.fastpath.attention import attend_by_kernel
from ftmagic.engine.fastpath.packing import Layout
from ftmagic.engine.fastpath.tiles import attend_in_tiles
from ftmagic.engine.fastpath.varlen import attend_varlen
from ftmagic.host.internals import EfficientAttention, FlashAttention


def row_by_row(query, key, value, layout, scale):
    results, at = [], 0
    for prefix, lengths in layout.families:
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
        tokens = sum(prefix + sum(lengths) for prefix, lengths in layout.families)
        states = [
            torch.randn(1, tokens, heads, width, device=device).transpose(1, 2).requires_grad_()
            for heads in (4, *[rng.choice([1, 2, 4])] * 2)
        ]
        yield layout, states


def with_gradients(attend, states, layout):
    result = attend(*states, layout, 0.3)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
    return [result, *torch.autograd.grad((result * weights).sum(), states)]


@pytest.mark.parametrize(
    ("attend", "device"),
    [
        (attend_by_kernel, "cpu"),
        (attend_in_tiles, "cpu"),
        pytest.param(attend_by_kernel, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_any_layout_gives_what_rows_give_alone(attend, device):
    for layout, states in cases(device):
        found, expected = (with_gradients(each, states, layout) for each in (attend, row_by_row))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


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
