"""What each kind of layer holds in a step, from a pass over tensors with shapes and no values.

The pass is over a prime number of tokens. Whether a tensor's size divides by it, or by its square,
then tells how that tensor grows, so that one pass serves every micro-batch. A recurrent layer pads
rows to whole chunks, so a second and longer pass tells what it holds for each of those.
"""

import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.parametrize import register_parametrization
from transformers import AttentionInterface, PreTrainedModel

from ftmagic.engine.fastpath.fused import ALLOCATING, fuse_norms, fuse_swiglu
from ftmagic.engine.fastpath.lora import fusable_layers, fused_forward
from ftmagic.host import internals
from ftmagic.models.architecture import Architecture, architecture_of, is_fused_experts
from ftmagic.models.device import DTYPES
from ftmagic.models.experts import unpack_by_layer
from ftmagic.records.costs import LayerCost, Technique, Terms
from ftmagic.records.model import Model, Precision, Quantization

_TOKENS, _MORE_TOKENS = 251, 509
_FEW_TOKENS = (17, 29, 31, 37)
_PACKED = "ftmagic_traced_rows"
_DispatchMode: Any = internals.dispatch_mode_class()

Sizes = tuple[int, int, int]
Call = tuple[Any, Any]


def with_layer_costs(
    model: Model,
    empty: PreTrainedModel,
    precision: Precision,
    quantization: Quantization,
    techniques: Collection[Technique],
) -> Model:
    """`empty` has no weights, and is used up. There are no costs where shapes depend on values."""
    costs, kinds, dtype = list[LayerCost](), list[int](), DTYPES[precision]
    with suppress(Exception):
        parts = architecture_of(empty)
        shapes = [[(name, p.shape) for name, p in each.named_parameters()] for each in parts.layers]
        firsts = sorted({shapes.index(each) for each in shapes})
        # Where the embeddings are trained, they and all that is added to them stay in fp32.
        trains_embeddings = any(each.requires_grad for each in parts.embeddings.parameters())
        stream = torch.float32 if trains_embeddings else dtype
        if "packing" in techniques:
            parts.language.set_attn_implementation(_PACKED)
        packs_experts = quantization == "4bit" and model.quantizes_experts
        for first in firsts:
            lengths = _lengths(parts.layers[first], model.chunk)
            try:
                calls = {each: _what_it_is_given(parts, first, stream, each) for each in lengths}
                layer = parts.layers[first]
                costs.append(_cost(layer, calls, dtype, techniques, packs_experts, model.chunk))
            except Exception:
                costs.append(costs[0])  # as for a layer that reads an earlier one's keys
        kinds = [firsts.index(shapes.index(each)) for each in shapes]
    return model.model_copy(update={"layer_costs": costs if kinds else [], "layer_kinds": kinds})


def _cost(
    layer: torch.nn.Module,
    calls: dict[int, Call],
    dtype: torch.dtype,
    techniques: Collection[Technique],
    packs_experts: bool,
    chunk: int,
) -> LayerCost:
    if "fused_norms" in techniques:  # a CPU has no such kernel, but layer norm keeps as much
        fuse_norms(layer, torch.nn.functional.layer_norm)
    if "fused_swiglu" in techniques:
        fuse_swiglu(layer, ALLOCATING)
    with internals.fake_tensors():
        _give_values(layer, dtype, torch.empty)
        for each in fusable_layers(layer) if "fused_lora" in techniques else ():
            each.forward = partial(fused_forward, each)
        if packs_experts:
            _as_if_packed(layer)
        passes = [_step(layer.train(), *call, dtype) for call in calls.values()]
    (kept, peaks), attends = passes[0], "Attention" in str(layer)
    if len(passes) == 1:
        return LayerCost(kept=_terms(kept), peaks=list(map(_terms, peaks)), attends=attends)
    chunks = [-(-tokens // chunk) for tokens in calls]
    highest = [
        max(moments, key=lambda sizes: _terms(sizes).at(tokens, tokens))
        for tokens, (_, moments) in zip(calls, passes, strict=True)
    ]
    kept_by_chunk = _by_chunk([each for each, _ in passes], chunks)
    return LayerCost(kept=kept_by_chunk, peaks=[_by_chunk(highest, chunks)], attends=attends)


def _by_chunk(sizes: list[Sizes], chunks: list[int]) -> Terms:
    each = max(sizes[1][0] - sizes[0][0], 0) // max(chunks[1] - chunks[0], 1)
    fixed = max(sizes[0][0] - each * chunks[0], 0)
    return _terms(sizes[0]).model_copy(update={"fixed": fixed, "per_chunk": each})


def _lengths(layer: torch.nn.Module, chunk: int) -> list[int]:
    """A recurrent layer without chunks takes a step for each token, so its passes are short."""
    if not any(isinstance(each, torch.nn.Conv1d) for each in layer.modules()):
        return [_TOKENS]
    sizes = {size for each in layer.parameters() for size in each.shape}
    primes = (_TOKENS, _MORE_TOKENS) if chunk > 1 else _FEW_TOKENS
    return [prime for prime in primes if all(size % prime for size in sizes)][:2]


class _Unpacking(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.clone()


def _as_if_packed(layer: torch.nn.Module) -> None:
    for module in list(layer.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if is_fused_experts(module, weight):
                register_parametrization(module, name, _Unpacking(), unsafe=True)
    unpack_by_layer([layer])


def _attend(
    module: object, query: Any, key: Any, value: Any, *_: object, dropout: float = 0, **__: object
) -> Any:
    """Holds what the attention of packed rows does, whatever the model's own would."""
    query, key = query.to(value.dtype), key.to(value.dtype)
    result = scaled_dot_product_attention(query, key, value, None, dropout, True, enable_gqa=True)
    return result.transpose(1, 2).contiguous(), None


AttentionInterface.register(_PACKED, _attend)


class _Reached(Exception):
    pass


def _what_it_is_given(parts: Architecture, index: int, dtype: torch.dtype, tokens: int) -> Call:
    """The layers before it, and the embeddings, are passed by."""

    def reach(module: object, arguments: object, options: object) -> None:
        raise _Reached(arguments, options)

    layers = {module for each in parts.layers for module in each.modules()}
    for module in (each for each in parts.language.modules() if each not in layers):
        _give_values(
            module,
            dtype,
            lambda shape, dtype: torch.zeros((), dtype=dtype).expand(shape),
            deep=False,
        )
        if isinstance(module, torch.nn.Embedding):
            vars(module)["forward"] = partial(_zero_vectors, module.embedding_dim, dtype)
    for earlier in parts.layers[:index]:
        earlier.forward = lambda hidden_states, *_, **__: hidden_states
    ids = torch.ones(1, tokens, dtype=torch.long)
    try:
        with (
            parts.layers[index].register_forward_pre_hook(reach, with_kwargs=True),
            torch.no_grad(),
        ):
            # Given no mask, transformers 4 takes the row for a packed one, and makes a mask.
            parts.decoder(input_ids=ids, attention_mask=ids, use_cache=False)
    except _Reached as reached:
        return reached.args[0], reached.args[1]
    raise LookupError


def _zero_vectors(
    width: int, dtype: torch.dtype, ids: torch.Tensor, *_: object, **__: object
) -> torch.Tensor:
    return torch.zeros(*ids.shape, width, dtype=dtype)


def _give_values(
    top: torch.nn.Module, dtype: torch.dtype, make: Callable[..., torch.Tensor], deep: bool = True
) -> None:
    for module in top.modules() if deep else [top]:
        for name, old in list(module.named_parameters(recurse=False)):
            values = make(old.shape, dtype=torch.float32 if old.requires_grad else dtype)
            setattr(module, name, torch.nn.Parameter(values, old.requires_grad))


def _step(
    layer: torch.nn.Module, arguments: Any, options: Any, dtype: torch.dtype
) -> tuple[Sizes, list[Sizes]]:
    first = torch.empty(arguments[0].shape, dtype=arguments[0].dtype, requires_grad=True)
    with _LiveBytes(first.shape[1]) as counter:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            result = layer(first.clone(), *arguments[1:], **options)
        # The result is the next layer's to keep.
        loss = (result[0] if isinstance(result, tuple) else result).sum()
        del result
        kept = counter.live
        upstream = torch.empty_like(first)  # what the sum's gradient would take, were it whole
        loss.backward()
        del upstream
    moments = counter.moments
    outdone = {a for a in moments for b in moments if a != b and all(map(int.__le__, a, b))}
    return kept, sorted(moments - outdone)


def _terms(sizes: Sizes) -> Terms:
    return Terms(fixed=sizes[0], per_token=sizes[1], per_pair=sizes[2])


class _LiveBytes(_DispatchMode):
    """Bytes that are alive, by the power of the number of tokens that they grow with."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens
        self._live = [0, 0, 0]
        self.moments: set[Sizes] = set()

    @property
    def live(self) -> Sizes:
        return self._live[0], self._live[1], self._live[2]

    def __torch_dispatch__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ == "_grouped_mm.default":  # whose fake version takes only bf16
            groups = args[2].shape if args[1].dim() == 2 else ()  # in a weight's gradient
            result = args[0].new_empty(*groups, len(args[0]), args[1].shape[-1])
        else:
            result = function(*args, **(kwargs or {}))
        if not internals.returns_an_alias(function) and "view" not in function.__name__:
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, torch.Tensor) and (size := tensor.untyped_storage().nbytes()):
                    power = sum(size % self._tokens**power == 0 for power in (1, 2))
                    self._add(power, size // self._tokens**power)
                    weakref.finalize(
                        tensor.untyped_storage(), self._add, power, -(size // self._tokens**power)
                    )
            self.moments.add(self.live)
        return result

    def _add(self, power: int, size: int) -> None:
        self._live[power] += size
