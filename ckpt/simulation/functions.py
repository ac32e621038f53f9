"""The function mode of a simulation. It runs above autograd, where torch chooses operators by the device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.engine.graph.storage import tensors_in
from ckpt.simulation import attention, autocast, raw_kernels
from ckpt.simulation.kernels import Kernels
from ckpt.simulation.repeats import Repeats
from ckpt.simulation.simulated_tensor import SimulatedTensor

_aten = torch.ops.aten
_CPU = torch.device("cpu")
_UNCHANGED = frozenset({SimulatedTensor, int, float, bool, type(None), torch.dtype, torch.Size, slice})
_SAME_FORMAT = {"memory_format": torch.preserve_format}
_HALVES = (torch.float16, torch.bfloat16)


class Functions(torch.overrides.TorchFunctionMode):
    """Simulates the tensors that a step closes over, and puts the target's operators in place of the CPU's."""

    replaces_kernels = True

    def __init__(self, kernels: Kernels, attention: str | None) -> None:
        self.kernels, self.target, self.attention = kernels, kernels.outcomes.target, attention
        self.loops = Repeats(kernels.log, self.target)  # see `tiling/loops.py`
        self.replaced: dict[Any, Callable[..., Any]] = {
            F.scaled_dot_product_attention: self._attend,
            F.multi_head_attention_forward: self._look_inside(F.multi_head_attention_forward),
            F.one_hot: _one_hot,
            torch.tensor: functools.partial(_from_values, torch.tensor),
            torch.as_tensor: functools.partial(_from_values, torch.as_tensor),
            Tensor.to: _to,
            Tensor.cuda: _stay,
            Tensor.data_ptr: raw_kernels.pointer_of,
            Tensor.pin_memory: _stay,
            Tensor.backward: _refuse_backward,
            Tensor.tolist: SimulatedTensor.tolist,
            Tensor.numpy: SimulatedTensor.numpy,
            Tensor.__repr__: SimulatedTensor.__repr__,
            Tensor.__format__: _format,
        }
        if self.target.is_cuda:
            self.replaced |= {F.dropout: _dropout, torch.dropout: _dropout, F.cross_entropy: _cross_entropy}
            self.replaced |= {F.rms_norm: _rms_norm, torch.rms_norm: _rms_norm}

    @torch_modes.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernels = self.kernels
        if kernels.in_optimizer and args and type(args[0]) is SimulatedTensor:  # it does these for every weight
            if func is Tensor.item and args[0].is_floating_point():
                return 1.0
            if func is torch.zeros_like and kwargs == _SAME_FORMAT:
                return kernels.new_like(args[0], zeroed=True)
        if not _UNCHANGED.issuperset(map(type, args)):
            args = kernels.simulate_all(args)
        kwargs = dict(kernels.simulate_all(kwargs)) if kwargs else {}
        if kwargs.get("device") is not None:
            kwargs["device"] = _CPU
        if kernels.is_cuda and torch.is_autocast_enabled("cpu"):
            name = getattr(func, "__name__", "")
            if name in autocast.UNTOUCHED:
                with torch.autocast("cpu", enabled=False):
                    return func(*args, **kwargs)
            if name in autocast.LOWERED or (name in autocast.WIDENED and kwargs.get("dtype") is None):
                dtype = torch.get_autocast_dtype("cpu") if name in autocast.LOWERED else torch.float32
                args = autocast.cast(args, dtype)
                kwargs = {key: autocast.cast(item, dtype) for key, item in kwargs.items()}
            elif name in autocast.ACCUMULATED and args[0].dtype in _HALVES:
                kwargs["dtype"] = kwargs.get("dtype") or torch.float32
        return self.replaced.get(func, func)(*args, **kwargs)

    def _attend(self, *args: Any, **kwargs: Any) -> Tensor:
        call = attention.SdpaArguments(*args, **kwargs)
        if not torch.is_autocast_enabled("cpu"):
            return attention.attend(self.target, self.attention, call)
        call = attention.SdpaArguments(*(autocast.cast(item, torch.get_autocast_dtype("cpu")) for item in call))
        with torch.autocast("cpu", enabled=False):
            return attention.attend(self.target, self.attention, call)

    def _look_inside(self, function: Any) -> Callable[..., Any]:
        copy = torch_modes.without_overrides(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return copy(*args, **kwargs)

        return call


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """As torch does for a plain tensor. For a subclass it compares and casts, which would shift later casts' names."""
    classes = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    return torch.zeros(*tensor.shape, classes, dtype=torch.long, device=_CPU).scatter_(-1, tensor.unsqueeze(-1), 1)


def _from_values(make: Callable[..., Tensor], data: Any, *args: Any, **kwargs: Any) -> Tensor:
    """torch would read the tensors in a list through their pointers."""

    def numbers(item: Any) -> Any:
        if type(item) in (list, tuple):
            return [numbers(entry) for entry in item]
        return item.item() if isinstance(item, Tensor) else item

    inside = tensors_in(data) if type(data) in (list, tuple) else []
    if inside and not args:
        kwargs["dtype"] = kwargs.get("dtype") or functools.reduce(torch.promote_types, [t.dtype for t in inside])
    return make(numbers(data) if inside else data, *args, **kwargs)


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], str | int | torch.device):
        args = (_CPU, *args[1:])
    return tensor.to(*args, **kwargs)


def _stay(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor


def _format(tensor: Tensor, spec: str) -> str:
    return format(tensor.tolist(), spec) if tensor.dim() == 0 else SimulatedTensor.__repr__(tensor)  # type: ignore[arg-type]


def _refuse_backward(*args: Any, **kwargs: Any) -> None:
    raise ValueError("The step ran a backward. It should only run the forward and return the loss.")


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True) -> Tensor:
    """CUDA's fused kernel keeps a mask of one byte."""
    if training and train and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return F.dropout(input, p, training and train, inplace)


def _cross_entropy(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """CUDA's autocast widens the log-softmax, where the CPU's widens the logits."""
    if not torch.is_autocast_enabled("cpu") or target.is_floating_point() or kwargs.pop("label_smoothing", 0):
        return F.cross_entropy(input, target, *args, **kwargs)
    return F.nll_loss(input.log_softmax(min(input.dim() - 1, 1)).float(), target, *args, **kwargs)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if weight is not None and weight.dtype is not input.dtype:
        return F.rms_norm(input, normalized_shape, weight, eps)
    return _FusedRmsNorm.apply(input, list(normalized_shape), weight, eps)  # type: ignore[no-any-return]


class _FusedRmsNorm(torch.autograd.Function):
    """On CPU tensors autograd would take the operator apart, and save what its parts save."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
        with torch_modes.kernels_only():
            output, rstd = _aten._fused_rms_norm.default(x, shape, weight, eps)
        ctx.save_for_backward(x, rstd, weight)
        ctx.shape = shape
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, rstd, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        with torch_modes.kernels_only():
            for_x, for_weight = _aten._fused_rms_norm_backward.default(grad, x, ctx.shape, rstd, weight, wanted)
        return for_x, None, for_weight, None
