"""Kernels that are no torch operators, and take pointers.

A Triton kernel allocates nothing: the Python around it makes its results. So a simulation skips the launch, which is
enough for Liger. Any other such kernel would be handed a tensor with no memory, and is refused before it can read it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import dataless, torch_autograd
from ckpt.engine.graph.storage import tensors_in
from ckpt.undo import Undo

_LOCK, _THREAD = threading.RLock(), threading.local()
# How torch words it when C++ asks for the memory of a tensor that has none.
_NO_DATA = ("data is not allocated", "Cannot access data pointer")


class UntraceableKernel(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f'{name} cannot be traced, as it needs a tensor\'s real memory. Train with ckpt.apply(model, "auto"), '
            "which needs no estimate, or run ckpt.measure on the device."
        )


@contextlib.contextmanager
def skipping_triton() -> Iterator[None]:
    """In this thread, for a while. `kernel[grid]` is how every kind of Triton kernel is launched."""
    interface = getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", None)
    if interface is None:
        yield
        return
    with Undo() as undo:
        undo.hold(_LOCK)
        original, thread = interface.__getitem__, threading.get_ident()

        def launcher(kernel: Any, grid: Any) -> Any:
            return _skip_launch if threading.get_ident() == thread else original(kernel, grid)

        undo.callback(setattr, interface, "__getitem__", original)
        interface.__getitem__ = launcher
        yield


def _skip_launch(*args: Any, **kwargs: Any) -> None:
    """It still takes the pointers, since from that the engine learns what a kernel may write to."""
    _THREAD.launching = True
    try:
        for tensor in tensors_in([args, kwargs]):
            tensor.data_ptr()
    finally:
        _THREAD.launching = False


def pointer_of(tensor: Tensor) -> int:
    """It is null, so a custom Function that followed it would crash the process."""
    in_function = (
        not torch_autograd.outside_function() or torch_autograd.function_of(dataless.current_node()) is not None
    )
    if in_function and not getattr(_THREAD, "launching", False) and not torch.is_grad_enabled():
        raise RuntimeError(_NO_DATA[1])
    return 0


@contextlib.contextmanager
def naming_untraceable() -> Iterator[None]:
    """Whatever a custom Function raises for want of memory or of a GPU becomes one line with its name."""
    try:
        yield
    except UntraceableKernel:
        raise
    except Exception as error:
        name, text = _function_in(error), str(error)
        lacks_device = name is not None and any(word in text.lower() for word in ("cuda", "driver", "gpu", "device"))
        if lacks_device or any(words in text for words in _NO_DATA):
            raise UntraceableKernel(name or "A kernel of this model") from error
        raise


def _function_in(error: BaseException) -> str | None:
    """The innermost custom Function, not the engine's own, whose forward or backward raised it."""
    found, entry = None, error.__traceback__
    while entry is not None:
        code, module = entry.tb_frame.f_code, entry.tb_frame.f_globals.get("__name__", "")
        context = entry.tb_frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if isinstance(context, torch.autograd.function.FunctionCtx) and not module.startswith(("ckpt.", "torch.")):
            found = f"The kernel of {getattr(torch_autograd.function_of(context), '__name__', code.co_qualname)}"
        entry = entry.tb_next
    return found
