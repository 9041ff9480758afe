"""A CUDA device for Python code, computed on the CPU: `pytest -m gpu --simulate T4`.

Tensors that are moved to it say that they are on `cuda:0`, so ftmagic and its libraries take their
CUDA branches. As on a real one, they cannot meet CPU tensors or become arrays, autocast follows
CUDA's lists, and memory can run out. The kernels are the CPU's, so it shows nothing of CUDA's own.
"""

import os
import weakref
from contextlib import nullcontext
from functools import partial, wraps
from types import SimpleNamespace

import torch
from torch.autograd.functional import vjp
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils import _device, checkpoint

from ftmagic.engine.fastpath.fused import Kernels
from ftmagic.host import operators
from ftmagic.models.libraries import import_bitsandbytes
from ftmagic.preflight.planning.cards import card_named
from tests.support.plain_attention import PlainKernel

GPU = torch.device("cuda", 0)

# From "CUDA op-specific behavior" in torch's manual of autocast.
_IN_16_BITS = {
    *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
}
_IN_FP32 = {
    *("softmax", "log_softmax", "logsumexp", "softplus", "sum", "cumsum", "prod", "cumprod"),
    *("exp", "expm1", "log", "log1p", "pow", "__pow__", "rsqrt", "reciprocal", "norm"),
    *("layer_norm", "group_norm", "cross_entropy", "nll_loss"),
}
_ACROSS_DEVICES = {
    *("copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "new_tensor"),
    *("view_as", "expand_as", "reshape_as", "backward", "grad"),
}
_INDEXING = {"__getitem__", "__setitem__"}
_ASKED_OF_A_TENSOR = {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}


class Memory:
    def __init__(self, total):
        self.total = self.limit = total
        self.used = self.peak = 0

    def take(self, tensor):
        storage = _storage_of(tensor)
        if self.used + storage.nbytes() > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        storage.is_on_the_gpu = True
        self._add(storage.nbytes())
        weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)


def _storage_of(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # transformers 4 makes masks by `vmap`
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _tensors_in(tree):
    """Those that have values."""
    if isinstance(tree, torch.Tensor):
        return [tree] if _storage_of(tree).device.type == "cpu" else []
    if isinstance(tree, (tuple, list, dict)):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return []


def _is_on_the_gpu(tensor):
    return hasattr(_storage_of(tensor), "is_on_the_gpu")


def _is_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class SimulatedGpu(TorchFunctionMode):
    """Within a call of torch the mode is off, and every tensor is on the CPU."""

    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        name = function.__self__.__name__ if name == "__get__" else name
        if name == "_parse_to":
            arguments = [self._device_of(each) or each for each in arguments[:1]] + [*arguments[1:]]
            return function(*arguments, **options)
        inputs = _tensors_in((arguments, options))
        on_the_gpu = list(map(_is_on_the_gpu, inputs))
        if name in _ASKED_OF_A_TENSOR and any(on_the_gpu):
            return _ASKED_OF_A_TENSOR[name]
        if name in ("numpy", "__array__") and any(on_the_gpu):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if name == "pin_memory":
            return arguments[0].clone()
        options.pop("pin_memory", None)
        if name in ("to", "cuda", "cpu", "type_as") and inputs[:1] and inputs[0] is arguments[0]:
            return self._moved(name, *arguments, **options)

        asked = options.get("device")
        if asked is None and function in _device._device_constructors():
            asked = _device.CURRENT_DEVICE
        goes_there = any(on_the_gpu) if asked is None else _is_cuda(asked)
        if asked is not None and goes_there:
            options["device"] = "cpu"
        if goes_there and options.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if any(on_the_gpu):
            self._refuse_two_devices(name, inputs, on_the_gpu)
            arguments = self._as_cuda_takes(name, arguments, options)
        result = function(*arguments, **options)
        if name == "as_tensor" and inputs and on_the_gpu[0] != goes_there:
            result = result.clone()
        if goes_there:
            given = {_storage_of(each) for each in inputs}
            self.place(each for each in _tensors_in(result) if _storage_of(each) not in given)
        return result

    def place(self, tensors):
        for tensor in tensors:
            if not _is_on_the_gpu(tensor):
                self.memory.take(tensor)

    def _device_of(self, value):
        if isinstance(value, torch.Tensor):
            return GPU if _is_on_the_gpu(value) else value.device
        return None

    def _moved(self, name, tensor, *arguments, copy=False, **options):
        device, dtype = {"cuda": GPU, "cpu": torch.device("cpu")}.get(name), None
        for each in (*arguments, *options.values()) if device is None else ():
            if isinstance(each, torch.Tensor):
                device, dtype = self._device_of(each), each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif type(each) in (str, int, torch.device):
                device = each
        to = partial(torch.Tensor.to, tensor, dtype=dtype)  # a subclass's has called this
        if str(device) == "meta":
            return to(device="meta")
        goes_there = _is_on_the_gpu(tensor) if device is None else _is_cuda(device)
        result = to(copy=copy or goes_there != _is_on_the_gpu(tensor))
        self.place([result] if goes_there else [])
        return result

    def _refuse_two_devices(self, name, inputs, on_the_gpu):
        if name in _ACROSS_DEVICES or (name in _INDEXING and on_the_gpu[0]):
            return
        if any(each.dim() and not there for each, there in zip(inputs, on_the_gpu, strict=True)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but `{name}` got cuda:0 and cpu!"
            )

    def _as_cuda_takes(self, name, arguments, options):
        dtype = options.pop("out_dtype", None)
        if name == "histc":
            return arguments[0].float(), *arguments[1:]
        if not dtype and torch.is_autocast_enabled("cuda") and "out" not in options:
            if name in _IN_16_BITS:
                dtype = torch.get_autocast_dtype("cuda")
            elif name in _IN_FP32 and not options.get("dtype"):
                dtype = torch.float32
        if not dtype:
            return arguments

        def cast(value):
            is_cast = isinstance(value, torch.Tensor) and value.is_floating_point()
            return value.to(dtype) if is_cast and value.dtype != torch.float64 else value

        options.update({key: cast(value) for key, value in options.items()})
        return list(map(cast, arguments))


def _swiglu(gate, up):
    return (torch.nn.functional.silu(gate.float()) * up).to(gate.dtype)


SWIGLU = Kernels(_swiglu, lambda above, *inputs: vjp(_swiglu, inputs, above)[1])


def simulate(name):
    """For the rest of this process, which must not have asked torch for its devices yet."""
    card = card_named(name)
    import_bitsandbytes()  # whose CUDA backend would need the real thing
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # a mode holds in one thread
    mode = SimulatedGpu(Memory(card.total_bytes))
    _answer_for_the_card(card, mode.memory)
    _replace_kernels(card)
    _follow_into_the_backward_pass(mode)
    mode.__enter__()


def _answer_for_the_card(card, memory):
    from transformers.utils import import_utils

    def limit_to(share, device=None):
        memory.limit = share * memory.total

    # No more than torch 2.6 tells, which is what Databricks 16.4 has.
    major, minor = card.capability
    properties = SimpleNamespace(
        name=card.name, major=major, minor=minor, total_memory=memory.total
    )
    constants = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,  # as on a T4, which emulates it
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_device_index": 0,
        "current_accelerator": torch.device("cuda"),
        "current_stream": SimpleNamespace(is_capturing=bool),
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
        "get_arch_list": ["sm_70", "sm_75", "sm_80", "sm_86", "sm_90"],
        **dict.fromkeys(("set_device", "empty_cache", "synchronize", "_lazy_init")),
        **dict.fromkeys(("manual_seed", "manual_seed_all")),
    }
    answers = {name: lambda *_, value=value, **__: value for name, value in constants.items()}
    answers |= {
        "mem_get_info": lambda *_: (memory.total - memory.used, memory.total),
        "memory_allocated": lambda *_: memory.used,
        "memory_reserved": lambda *_: memory.used,
        "max_memory_allocated": lambda *_: memory.peak,
        "reset_peak_memory_stats": lambda *_: setattr(memory, "peak", memory.used),
        "set_per_process_memory_fraction": limit_to,
        # The CPU's generator draws for both.
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
    }
    for name, answer in answers.items():
        for module in (torch.cuda, torch.cuda.random, torch.accelerator):
            setattr(module, name, answer)
    torch.cuda.device = type("device", (nullcontext,), {})
    torch.version.cuda = torch.version.cuda or "12.8"
    for each in vars(import_utils).values():
        getattr(each, "cache_clear", bool)()


def _replace_kernels(card):
    import trl.trainer.utils

    def kernel(function):
        """It is one call of torch, as far as the mode sees."""

        @wraps(function)
        def call(*arguments, **options):
            return handle_torch_function(function, arguments, *arguments, **options)

        return call

    operators.elementwise_kernel = lambda source, outputs: kernel(SWIGLU[outputs - 1])
    for real, pads in ((operators.FlashAttention, False), (operators.EfficientAttention, True)):
        plain = PlainKernel(pads)
        real.forward, real.backward = kernel(plain.forward), kernel(plain.backward)
    cuda = torch.backends.cuda
    cuda.SDPAParams = lambda query, *_: query
    cuda.can_use_efficient_attention = lambda query: True
    cuda.can_use_flash_attention = lambda query: card.capability >= (8, 0) and query.itemsize == 2
    # With Triton, TRL's head gets only the labelled tokens.
    trl.trainer.utils._use_triton = _is_cuda


def _follow_into_the_backward_pass(mode):
    def run_backward(usual, *arguments, **options):
        with mode:
            return usual(*arguments, **options)

    def apply(node, *gradients, usual=torch.autograd.function.BackwardCFunction.apply):
        with torch._C.DisableTorchFunction():  # autograd made them where the mode does not see
            mode.place(_tensors_in(gradients))
        return usual(node, *gradients)

    torch.autograd._engine_run_backward = partial(run_backward, torch.autograd._engine_run_backward)
    torch.autograd.function.BackwardCFunction.apply = apply
    # A checkpoint compares what is saved within a call with what is recomputed outside one.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda it: (it.shape, it.dtype)
