"""What CUDA's attention kernels compute, in plain torch and a sequence at a time."""

from itertools import pairwise

import torch
from torch.nn.functional import pad


def _wide(*tensors):
    return [each.to(torch.promote_types(each.dtype, torch.float32)) for each in tensors]


class PlainKernel:
    """`pads` chooses the layout of the log-sum-exp, in which the two kernels differ."""

    def __init__(self, pads):
        self.pads = pads

    def scores(self, query, key, starts, key_starts, is_causal, scale, window):
        for own, seen in zip(
            *(pairwise(each.tolist()) for each in (starts, key_starts)), strict=True
        ):
            keys = key[slice(*seen)].repeat_interleave(query.shape[1] // key.shape[1], 1)
            scores = torch.einsum("qhd,khd->hqk", query[slice(*own)], keys) * scale
            every = torch.ones(scores.shape[1:], dtype=torch.bool)
            is_hidden = (every.triu(1) & is_causal) | every.tril(-(window or len(every)))
            yield slice(*own), slice(*seen), scores.masked_fill(is_hidden, -torch.inf)

    def forward(self, query, key, value, starts, key_starts, longest, _, *others, window=None):
        dtype, (query, key, value) = query.dtype, _wide(query, key, value)
        value = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
        parts = list(self.scores(query, key, starts, key_starts, *others, window))
        result = torch.cat(
            [torch.einsum("hqk,khd->qhd", s.softmax(2), value[k]) for _, k, s in parts]
        )
        sums = [scores.logsumexp(2) for *_, scores in parts]
        padded = torch.stack([pad(each, (0, longest - each.shape[1])) for each in sums])
        return result.to(dtype), padded if self.pads else torch.cat(sums, 1), None

    @torch.enable_grad()
    def backward(self, above, query, key, value, result, sums, *others, window=None):
        starts, key_starts, _, _, is_causal, _, scale = others
        inputs = [each.detach().requires_grad_() for each in (query, key, value)]
        above, result, query, key, value = _wide(above, result, *inputs)
        value, total = value.repeat_interleave(query.shape[1] // key.shape[1], 1), 0
        parts = self.scores(query, key, starts, key_starts, is_causal, scale, window)
        for index, (own, seen, scores) in enumerate(parts):
            known = sums[index, :, : scores.shape[1]] if self.pads else sums[:, own]
            gains = torch.einsum("qhd,khd->hqk", above[own], value[seen])
            gains = gains - (above[own] * result[own]).sum(2).T[..., None]
            total += ((scores - known[..., None]).exp() * gains).sum()
        return torch.autograd.grad(total, inputs)
