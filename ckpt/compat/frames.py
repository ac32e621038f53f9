"""Every look at a stack frame. `self_check.py` tries each of them on the torch that is installed.

Hooks could tell which module runs, but they would show on the model. Nothing but its frames tells that a custom
autograd Function runs: `Function.apply` goes past every mode, and patching it would reach the whole process.
"""

from __future__ import annotations

import dis
import inspect
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ckpt.compat import torch_autograd, torch_modes

MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
FUNCTION_APPLY: CodeType | None = getattr(torch.autograd.Function.apply, "__code__", None)  # C++ from torch 2.14

_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_FSDP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_FSDP_MOVES = frozenset({"unshard", "wait_for_unshard", "reshard"})


_WAITING = frozenset({"threading", "queue", "selectors", "concurrent", "multiprocessing"})


def call_layer(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Its frame marks where a layer's call stack begins."""
    return forward(*args, **kwargs)


_LAYER_ENTRY = call_layer.__code__


def _frames_in_layer() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _LAYER_ENTRY:
        yield frame
        frame = frame.f_back


def module_path(paths: dict[int, str], skipped: int = 0) -> str:
    """The innermost running submodule of the layer that `paths` has, by its `id`, beyond `skipped` frames."""
    frame: FrameType | None = sys._getframe(skipped + 1)
    while frame is not None and (code := frame.f_code) is not _LAYER_ENTRY:
        if code is MODULE_CALL and (path := paths.get(id(frame.f_locals["self"]))) is not None:
            return path
        frame = frame.f_back
    return ""


def module_or_marker(paths: dict[int, str], marker: CodeType, until: CodeType) -> str | None:
    """The innermost running module that `paths` has, or None if the function `marker` is met before one."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not until:
        if code is marker:
            return None
        if code is MODULE_CALL and paths and (path := paths.get(id(frame.f_locals["self"]))) is not None:
            return path
        frame = frame.f_back
    return ""


def calling_package() -> str:
    """The Python module whose code called into ckpt."""
    names = (frame.f_globals.get("__name__", "") for frame in _frames_in_layer())
    return next((name for name in names if not name.startswith("ckpt.")), "")


def is_inside(function_name: str) -> bool:
    return any(frame.f_code.co_name == function_name for frame in _frames_in_layer())


def is_called_by_dtensor() -> bool:
    return any(f.f_globals.get("__name__", "").startswith("torch.distributed.tensor.") for f in _frames_in_layer())


def is_moving_weights(other_hooks: frozenset[str]) -> bool:
    """Whether FSDP2, or a function with one of these names, is at work inside the layer."""
    return any(
        (name := f.f_code.co_name) in other_hooks or (name in _FSDP_MOVES and f.f_globals["__name__"] == _FSDP_MODULE)
        for f in _frames_in_layer()
    )


def backward_roots() -> list[Any]:
    """The autograd nodes that the running backwards began at. On an accelerator another thread has made the call."""
    roots, tops = [], sys._current_frames()
    for top in tops.values():
        frame: FrameType | None = top
        while frame is not None:
            roots += roots_given_to(frame)
            frame = frame.f_back
    tops.clear()  # it has this very frame, which would hold it in turn
    del top
    return roots


def roots_given_to(frame: FrameType) -> list[Any]:
    """There are none unless it is the frame that runs a backward."""
    given = frame.f_locals["t_outputs"] if frame.f_code is _RUN_BACKWARD else ()
    with torch_modes.no_torch_function():
        return [getattr(root, "node", None) or root.grad_fn for root in given]


def is_compilers_wrapper(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("torch._compile", "torch._dynamo.eval_frame")


def other_threads_are_at_work() -> bool:
    """Not daemons, such as a progress bar's or a logger's, nor those that wait, such as an idle pool's."""
    if threading.active_count() == 1:
        return False
    others = [t.ident for t in threading.enumerate() if not t.daemon and t is not threading.current_thread()]
    tops = sys._current_frames() if others else {}
    modules = [tops[other].f_globals.get("__name__", "") for other in others if other in tops]
    tops.clear()  # it has this very frame, which would hold it in turn
    return any(module.partition(".")[0] not in _WAITING for module in modules)


# --- Custom Functions. Up to torch 2.13 the frame of `Function.apply` tells all. Later, the Function's methods tell.


class FunctionCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: object  # the same object for as long as this call runs
    rebound: bool = False  # its code may have given some parameter another value than the one that it was called with


# For each code that has been met: the Functions that it is a method of, or None.
_OWNERS: weakref.WeakKeyDictionary[CodeType, weakref.WeakSet[type] | None] = weakref.WeakKeyDictionary()
# The same by `id`, since hashing a code reads all of it: the code itself, its owners and its first rebinding.
_BY_ID: dict[int, tuple[CodeType, weakref.WeakSet[type] | None, float]] = {}
_MOST_CODES = 4096


def running_functions() -> list[FunctionCall]:
    """Outermost first. One frame gives several if Functions share a decorator and no context says which one runs."""
    calls: list[FunctionCall] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not _LAYER_ENTRY:
        if FUNCTION_APPLY is None:
            _, owners, rebinding = _BY_ID.get(id(code)) or _look_up(code)
            if owners is not None:  # no other frame's locals are read, as that would hold on to them
                calls += _calls_by_method(frame, owners, rebound=rebinding < frame.f_lasti)
        elif code is FUNCTION_APPLY:
            variables = frame.f_locals
            calls.append(FunctionCall(variables["cls"], variables["args"], variables["kwargs"], frame))
        frame = frame.f_back
    return calls[::-1]


def _look_up(code: CodeType) -> tuple[CodeType, weakref.WeakSet[type] | None, float]:
    if code not in _OWNERS:
        _list_methods()
    if len(_BY_ID) >= _MOST_CODES:
        _BY_ID.clear()
    owners = _OWNERS.setdefault(code, None)
    _BY_ID[id(code)] = known = code, owners, math.inf if owners is None else _first_rebinding(code)
    return known


def _calls_by_method(frame: FrameType, owners: weakref.WeakSet[type], rebound: bool) -> list[FunctionCall]:
    args, kwargs = _arguments(frame)
    if args and (function := torch_autograd.function_of(args[0])) is not None:
        return [FunctionCall(function, args[1:], kwargs, frame, rebound)]
    if not owners:  # a factory's earlier Functions are gone
        _list_methods()
    return [FunctionCall(function, args, kwargs, frame, rebound) for function in owners if _has_no_context(function)]


def _first_rebinding(code: CodeType) -> float:
    """The offset of the first instruction that stores to one of the parameters."""
    parameters = set(code.co_varnames[: code.co_argcount])
    for instruction in dis.get_instructions(code):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if instruction.opname.startswith(("STORE_FAST", "STORE_DEREF")) and not parameters.isdisjoint(names):
            return instruction.offset
    return math.inf


def _list_methods() -> None:
    _BY_ID.clear()
    for function in _descendants(torch.autograd.Function):
        for method in (function.forward, function.setup_context):
            for form in filter(inspect.isfunction, (method, inspect.unwrap(method))):
                if (owners := _OWNERS.get(form.__code__)) is None:
                    owners = _OWNERS[form.__code__] = weakref.WeakSet()
                owners.add(function)


def _descendants(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)


def _has_no_context(function: Any) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def _arguments(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    code, values = frame.f_code, frame.f_locals
    if not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return (*map(values.get, code.co_varnames[: code.co_argcount]),), {}
    names, rest, keywords = inspect.getargs(code)
    positional = names[: frame.f_code.co_argcount]
    return (*map(values.get, positional), *(values.get(rest or "") or ())), dict(values.get(keywords or "") or {})
