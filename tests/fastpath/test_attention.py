"""Both ways of attending over packed rows, against each row attending alone."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ftmagic.fastpath.attention import attend_by_kernel
from ftmagic.fastpath.packing import Layout
from ftmagic.fastpath.tiles import attend_in_tiles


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


def with_gradients(attend, states, layout):
    result = attend(*states, layout, 0.3)
    weights = torch.linspace(-1, 1, result.numel(), device=result.device).view(result.shape)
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
            torch.randn(1, tokens, heads, 8, device=device).transpose(1, 2).requires_grad_()
            for heads in (4, *[rng.choice([1, 2, 4])] * 2)
        ]
        found, expected = (with_gradients(each, states, layout) for each in (attend, row_by_row))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
