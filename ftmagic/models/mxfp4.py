"""MXFP4 as gpt-oss is published: 4-bit floats, and a power of two for each 32 of an output's.

transformers trains such weights only in 16 bits. Packed again, they keep every published value.
"""

import torch

_BLOCK, _BIAS = 32, 127
_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_VALUES = torch.cat([_SIZES, -_SIZES])


class Mxfp4(torch.nn.Module):
    """A parametrization that unpacks a weight of experts by inputs by outputs."""

    exponents: torch.Tensor
    pairs: torch.Tensor

    def __init__(self, exponents: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("exponents", exponents, persistent=False)
        pairs = torch.cartesian_prod(_VALUES, _VALUES)  # the two values in each byte
        self.register_buffer("pairs", pairs.to(exponents.device, dtype), persistent=False)

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        weight = self.pairs.new_empty(*self.exponents.shape[:-1], _BLOCK)
        # An expert at a time, since the indices take as much room as the result.
        for own, codes, exponents in zip(weight, packed, self.exponents, strict=True):
            values = torch.nn.functional.embedding(codes.int(), self.pairs).flatten(-2)
            torch.mul(values, (exponents.float() - _BIAS).exp2_().to(own.dtype), out=own)
        return weight.flatten(-2).mT


def pack_mxfp4(weight: torch.Tensor) -> tuple[torch.Tensor, Mxfp4]:
    codes, exponents, sizes = [], [], _SIZES.to(weight.device)
    for expert in weight:
        blocks = expert.T.float().unflatten(1, (-1, _BLOCK))
        largest = blocks.abs().amax(-1, keepdim=True)
        # The nudge keeps a rounded logarithm from lifting an exact power of two to the next.
        exponent = ((largest / sizes[-1]).log2() - 0.01).ceil().clamp(min=-_BIAS + 1)
        nearest = torch.bucketize(
            (blocks.abs() / exponent.exp2()).contiguous(), (sizes[1:] + sizes[:-1]) / 2
        )
        nearest += len(sizes) * (blocks < 0)
        codes.append((nearest[..., ::2] * len(_VALUES) + nearest[..., 1::2]).byte())
        exponents.append((exponent + _BIAS).byte())
    return torch.stack(codes), Mxfp4(torch.stack(exponents), weight.dtype)
