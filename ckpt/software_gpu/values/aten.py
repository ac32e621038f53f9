"""Values for torch's own operators."""

from __future__ import annotations

import atexit
import ctypes
import functools
import re
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import dispatcher
from ckpt.software_gpu.values import attention, formulas, operators
from ckpt.software_gpu.values.launch import Launch, has_values, is_inside_a_kernel, on_host, tensors_in

_FORMULAS = formulas.BY_OPERATOR | attention.BY_OPERATOR
# These launch no kernel, or only through other operators.
_LEFT_ALONE = re.compile(
    r"aten::(resize_|set_|view|view_as_(real|complex)|as_strided|_reshape_alias|unfold|record_stream|is_set_to"
    r"|_local_scalar_dense|_fused_sdp_choice|_use_\w+|_efficientzerotensor|_cudnn_init_dropout_state)(\..*)?"
    r"|aten::pow.Tensor_Tensor_out"  # `2 ** x` hands it a kind of tensor that torch cannot pass to Python
)
_ALLOCATE = ("aten::empty.memory_format", "aten::empty_strided")
# The host code of these reads what their kernels computed, to size the result or to check an argument.
_SIZED_BY_VALUES = re.compile(
    r"aten::(nonzero|_?unique\w*|masked_select|bincount|repeat_interleave|segment_reduce|equal)(\.Tensor|\.out)?"
)


def install(module: ModuleType) -> None:
    # `copy_` reaches its CUDA kernels with no entry of its own in the dispatcher.
    names = [*dispatcher.cuda_operators("aten"), "aten::copy_"]
    operators.wrap((name for name in names if not (_LEFT_ALONE.fullmatch(name) or name in _ALLOCATE)), _operator_for)
    operators.wrap(_ALLOCATE, lambda name, real: functools.partial(_allocate_zeros, real), settings=["small"])
    atexit.register(_wait_for_autograd)


def _wait_for_autograd() -> None:
    """Its thread for the device frees a finished backward's Python objects a moment after `backward` returns.

    If Python has begun to shut down by then, the process aborts. With a card the host is seldom so short of cores.
    """
    if torch.cuda.is_initialized():
        time.sleep(0.1)


def _operator_for(name: str, real: Callable[..., Any]) -> operators.Operator:
    return (_SizedByValues if _SIZED_BY_VALUES.fullmatch(name) else operators.Operator)(name, real, _FORMULAS)


def _allocate_zeros(real: Callable[..., Tensor], keys: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """With small values, another package's kernel may leave this unfilled. It then holds zeros and not leftovers."""
    tensor = real(keys, *args, **kwargs)
    if tensor.numel() and has_values(tensor) and tensor.is_contiguous():
        ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)
    return tensor


class _SizedByValues(operators.Operator):
    """The CPU computes it first, in place of the host code, so the scratch that a card would take is missing."""

    def __call__(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (out := kwargs.get("out")) is not None:
            result = self.op.overloadpacket(*args)
            return out.resize_(result.shape).copy_(result)
        reads = tensors_in([*args, *kwargs.values()])
        device = self._device(reads)
        if kwargs.get("output_size") is not None:  # `repeat_interleave` then reads nothing back
            return super().__call__(keys, args, kwargs)
        with Launch(self.name, device) as launch:
            torch.cuda.current_stream(device).synchronize()
        launch.finish([] if is_inside_a_kernel() else reads, [], lambda: lambda philox: None)
        with dispatcher.bare_kernels():
            if self.packet == "equal" and not all(map(has_values, reads)):
                return args[0].shape == args[1].shape
            values = self.op(*on_host(args), **{name: on_host(item) for name, item in kwargs.items()})
            if isinstance(values, tuple):
                return tuple(_uploaded(value, device) for value in values)
            return _uploaded(values, device) if isinstance(values, Tensor) else values


def _uploaded(value: Tensor, device: int) -> Tensor:
    with Launch("a result that is sized by values", device) as launch:
        result = torch.empty_like(value, device=device)
    launch.finish([], [result], lambda: lambda philox: on_host(result).copy_(value))
    return result
