"""Triton's interpreter, made to run beside its compiler, on the device's memory, in bfloat16 and with libdevice."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from ckpt.software_gpu.values.launch import Compute, on_host

try:
    from ml_dtypes import bfloat16
except ImportError:
    raise ImportError("Values for Triton's kernels need ml-dtypes. Install it with: pip install ml-dtypes") from None

_LOCK = threading.RLock()  # the interpreter patches triton.language for the whole process while it runs
_BUILDER = interpreter.interpreter_builder
# A compiled kernel checks no sum for overflow either, and the check takes half of the interpreter's time.
_BUILDER.options = dataclasses.replace(_BUILDER.options, sanitize_overflow=False)
_numpy_dtype, _converted = interpreter._get_np_dtype, interpreter._implicit_cvt
_patch_tensor = interpreter._patch_lang_tensor
_erf = np.vectorize(math.erf, otypes=[np.float64])
# libdevice's functions are known only to the compiler. These are the ones whose name in NumPy is another.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _erf,
    "erfc": lambda x: 1 - _erf(x),
    "nearbyint": np.rint,
    "isfinited": np.isfinite,
    "finitef": np.isfinite,
    "fast_expf": np.exp,
    "fast_dividef": np.divide,
    "div_rn": np.divide,
    "sqrt_rn": np.sqrt,
    "mul_rn": np.multiply,
    "fma": lambda x, y, z: x * y + z,
}


def prepare(
    kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any], note: Callable[[int, int, bool], None]
) -> Compute:
    """`note` is told of each range of addresses that the kernel stores to."""
    arguments = dict(zip(kernel.arg_names, map(on_host, args), strict=False))
    arguments |= {name: on_host(item) for name, item in kwargs.items() if name in kernel.arg_names}
    defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
    grid = tuple(grid(defaults | arguments) if callable(grid) else grid)

    def compute(philox: object) -> None:
        with _LOCK, _interpreting(note), np.errstate(all="ignore"):
            _InPlace(_interpreted(kernel.fn), kernel.arg_names, grid)(**arguments)

    return compute


class _InPlace(interpreter.GridExecutor):  # type: ignore[misc]
    """The arguments are on the host already."""

    def _init_args_hst(self, args: Any, kwargs: Any) -> Any:
        return args, kwargs

    def _restore_args_dev(self, *arguments: Any) -> None:
        pass


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()  # type: ignore[no-any-return]


@contextlib.contextmanager
def _interpreting(note: Callable[[int, int, bool], None]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:

        def call_from_kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
            return _interpreted(function.fn)(*args, **kwargs)

        def storing(real: Callable[..., Any]) -> Callable[..., Any]:
            def store(pointers: Any, values: Any, mask: Any, *options: Any) -> Any:
                if (addresses := pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]).size:
                    first, last = int(addresses.min()), int(addresses.max())
                    note(first, last - first + values.data.itemsize, True)
                return real(pointers, values, mask, *options)

            return store

        def patch_tensor(tensor: Any, scope: Any) -> None:
            """Triton 3.6 takes `int` of an array for a loop's bound, which NumPy refuses from 2.4."""
            _patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        undo.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor))
        # It patches the modules among a function's globals. Triton's own helpers use `core`, and kernels use `tl`.
        undo.callback(interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        undo.enter_context(mock.patch.object(triton.JITFunction, "__call__", call_from_kernel))
        undo.enter_context(mock.patch.object(_BUILDER, "create_masked_store", storing(_BUILDER.create_masked_store)))
        yield


def _as_argument(item: Any) -> Any:
    """The compiler passes a Python float as a float32, whose methods a kernel may call."""
    if isinstance(item, float):
        return tl.tensor(interpreter.TensorHandle(np.array([item], np.float32), tl.float32), tl.float32)
    return _converted(item)


interpreter._implicit_cvt = _as_argument


# --- bfloat16, which the interpreter would store and add as 16-bit integers


def _dtype_with_bfloat16(dtype: Any) -> Any:
    return np.dtype(bfloat16) if dtype.scalar == tl.bfloat16 else _numpy_dtype(dtype)


def _cast(source: Any, dtype: Any) -> Any:
    return interpreter.TensorHandle(source.data.astype(_dtype_with_bfloat16(dtype)), dtype.scalar)


def _dot(a: Any, b: Any, total: Any, *options: Any) -> Any:
    a, b = (_cast(side, tl.float32) if side.dtype == tl.bfloat16 else side for side in (a, b))
    return type(_BUILDER).create_dot(_BUILDER, a, b, total, *options)


def _as_bits(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return item.view(np.uint16) if item.dtype == bfloat16 else item
    return np.dtype(np.uint16) if isinstance(item, np.dtype) and item == bfloat16 else item


class _Memory:
    """The interpreter's C++ part. From Triton 3.9 it takes only NumPy's own dtypes."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def load(self, pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
        return self.real.load(pointers, mask, _as_bits(other), _as_bits(dtype)).view(dtype)

    def store(self, pointers: Any, values: Any, mask: Any) -> Any:
        return self.real.store(pointers, _as_bits(values), mask)


interpreter._get_np_dtype, interpreter._interpreter = _dtype_with_bfloat16, _Memory(interpreter._interpreter)
_BUILDER.cast_impl, _BUILDER.create_dot = _cast, _dot
_BUILDER.get_bf16 = lambda number: interpreter.TensorHandle(np.array([number], bfloat16), tl.bfloat16)


# --- libdevice


def _libdevice_call(name: str, operands: Sequence[Any]) -> Any:
    function = _LIBDEVICE.get(name) or getattr(np, name, None)
    if function is None:
        raise NotImplementedError(f"The software GPU has no values for libdevice's {name}. Use a real card.")
    tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
    like = max(tensors, key=lambda tensor: tensor.handle.data.size)
    data = function(*(tensor.handle.data for tensor in tensors))
    dtype = tl.int1 if data.dtype == bool else tensors[0].dtype
    kind = tl.block_type(dtype, like.shape) if like.type.is_block() else dtype
    return tl.tensor(interpreter.TensorHandle(data.astype(_dtype_with_bfloat16(dtype)), dtype), kind)


# Its functions have empty bodies, and kernels have imported them by name. So each is given a body where it stands.
libdevice._software_gpu_call = _libdevice_call
for _name, _stub in list(vars(libdevice).items()):
    if getattr(_stub, "__module__", None) == libdevice.__name__:
        _stub.__code__ = eval(f"lambda *operands: _software_gpu_call({_name!r}, operands)").__code__
