"""Putting torch's state for this thread back after an exception, wherever that was raised.

Each `with` in ckpt cleans up after itself, but an interrupt may land in the cleanup. A mode or a saved-tensor hook that
is left on the thread would then break every later step.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from ckpt import undo
from ckpt.compat import torch_autograd, torch_modes

_C: Any = torch._C
_P = ParamSpec("_P")
_R = TypeVar("_R")


def guarded(function: Callable[..., _R], /, *args: Any, **kwargs: Any) -> _R:
    """Call the function. If it raises, the thread is as it was before, and so is all that an `Undo` has listed."""
    depth, hooks, grad_mode = undo.depth(), torch_autograd.outer_saved_hooks(), torch.is_grad_enabled()
    function_modes = torch_modes.function_modes() if torch_modes.count_function_modes() else ()
    modes = _dispatch_modes() if torch_modes.count_modes() else ()
    excluded, functions = _C._dispatch_tls_local_exclude_set(), _C._get_torch_function_state()
    handled, forward_mode = sys.exception(), torch_autograd.outside_function()
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        finish_cleanup(error, depth)
        for _ in range(torch_modes.count_function_modes()):
            torch_modes.pop_function_mode()
        for mode in function_modes:
            torch_modes.push_function_mode(mode)
        for _ in _dispatch_modes():
            torch_modes.pop_mode()
        for mode in modes:
            torch_modes.push_mode(mode)
        while torch_autograd.outer_saved_hooks() not in (hooks, None):
            torch_autograd.pop_saved_hooks()
        for key in _EXCLUDED_BY_US:
            _C._dispatch_tls_set_dispatch_key_excluded(key, excluded.has(key))
        _C._set_torch_function_state(functions)
        torch_autograd.set_grad_mode(grad_mode)
        _C._set_fwd_grad_enabled(forward_mode)  # a guard from inside a custom Function, ending late, leaves it off
        # A cleanup that finds things half done may fail in its turn. The user should still see their Ctrl-C.
        if isinstance(interrupt := error.__context__, KeyboardInterrupt) and interrupt is not handled:
            raise interrupt from None
        raise


def guarding(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`guarded`, as a decorator."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return guarded(function, *args, **kwargs)

    return call


def finish_cleanup(error: BaseException, depth: int) -> None:
    """It is all that a backward needs, since autograd puts the thread's modes back after each node.

    The traceback holds any context manager that was cut short. That would clean up at some later, wrong time.
    """
    for each in _chain(error):
        traceback = each.__traceback__
        while traceback is not None:
            if traceback.tb_frame.f_code.co_name in ("__enter__", "__exit__"):
                with contextlib.suppress(RuntimeError):  # it is still running: this call is made from it
                    traceback.tb_frame.clear()
            traceback = traceback.tb_next
    undo.recover(depth)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _dispatch_modes() -> list[Any]:
    """Fake tensors' and tracers' modes lie apart from the stack, and ckpt leaves them alone."""
    modes = map(_C._get_dispatch_stack_at, range(torch_modes.count_modes()))
    return [mode for mode in modes if not hasattr(mode, "_mode_key")]


_EXCLUDED_BY_US = [
    _C._parse_dispatch_key(name)
    for name in (
        *("Python", "PythonTLSSnapshot", "AutogradFunctionality", "AutogradOther", "ADInplaceOrView"),
        *("AutocastCPU", "AutocastCUDA", "PreDispatch"),
        *("VmapMode", "FuncTorchVmapMode", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
    )
]
