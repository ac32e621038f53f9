"""torch's private API for what intercepts a call: function and dispatch modes, dispatch keys and tracers."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])

push_mode: Callable[[TorchDispatchMode], None] = _C._push_on_torch_dispatch_stack
push_function_mode: Callable[[torch.overrides.TorchFunctionMode], None] = _C._push_on_torch_function_stack
pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
count_modes: Callable[[], int] = _C._len_torch_dispatch_stack
count_function_modes: Callable[[], int] = _C._len_torch_function_stack
no_dispatch: Callable[[], Any] = _C._DisableTorchDispatch
no_torch_function: Callable[[], Any] = _C.DisableTorchFunction
no_subclass_functions: Callable[[], Any] = _C.DisableTorchFunctionSubclass


def pop_mode() -> TorchDispatchMode:
    return _C._pop_torch_dispatch_stack(None)  # type: ignore[no-any-return]


def user_modes() -> list[TorchDispatchMode]:
    """Active dispatch modes, outermost first, without those that stand in for the kernels (fake tensors)."""
    modes = (_C._get_dispatch_stack_at(index) for index in range(count_modes()))
    return [mode for mode in modes if not (hasattr(mode, "_mode_key") or hasattr(mode, "replaces_kernels"))]


@contextlib.contextmanager
def mode_inserted(mode: TorchDispatchMode, above: int) -> Iterator[None]:
    """On the dispatch stack, with only the `above` outermost of the user's modes below it."""
    inner = [pop_mode() for _ in user_modes()[above:]]
    for each in (mode, *reversed(inner)):
        push_mode(each)
    try:
        yield
    finally:
        for _ in range(len(inner) + 1):
            pop_mode()
        for each in reversed(inner):
            push_mode(each)


class only_function_modes:
    """These, in place of those on the stack. Unlike `no_torch_function`, it leaves subclasses their own behaviour."""

    __slots__ = ("before", "modes")

    def __init__(self, modes: Sequence[Any] = ()) -> None:
        self.modes = modes

    def __enter__(self) -> list[Any]:
        self.before = [pop_function_mode() for _ in range(count_function_modes())][::-1]
        for mode in self.modes:
            push_function_mode(mode)
        return self.before

    def __exit__(self, *error: object) -> None:
        for _ in self.modes:
            pop_function_mode()
        for mode in self.before:
            push_function_mode(mode)


def under_function_modes(modes: Sequence[Any], function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        for mode in modes:
            push_function_mode(mode)
        try:
            return function(*args, **kwargs)
        finally:
            for _ in modes:
                pop_function_mode()

    return call if modes else function


def is_repeatable(mode: Any) -> bool:
    """Whether a function mode does the same to a call each time. `torch.device` and a simulation's do."""
    return hasattr(mode, "replaces_kernels") or type(mode).__module__ == "torch.utils._device"


@functools.cache
def without_overrides(function: Any) -> Callable[..., Any]:
    """A function mode is off while a function that it was handed runs. This copy of one does not hand itself over."""
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


class outside_modes(only_function_modes):
    """No function mode, dispatch mode or autocast."""

    __slots__ = ("guards",)

    def __enter__(self) -> list[Any]:
        self.guards = no_dispatch(), _C._DisableAutocast()
        for guard in self.guards:
            guard.__enter__()
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        for guard in reversed(self.guards):
            guard.__exit__(None, None, None)


def same_state(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Of two generators. They are real tensors, even in a simulation."""
    with no_dispatch(), no_torch_function():
        return torch.equal(one, other)


class Mode(TorchDispatchMode):
    """Pushed with `push_mode`, since `with` sets process-wide flags that two threads would leave wrong."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        pass  # the base class only prepares those flags

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # else a compiled function inside a layer would run eagerly, and round differently

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does the same with no cost per call


def never_compiled(function: _F) -> _F:
    """Keep Dynamo out of a function and its callees, without importing Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_compiled() -> bool:
    """Whether Dynamo has met any function in this process."""
    converter = sys.modules.get("torch._dynamo.convert_frame")
    return converter is not None and bool(converter.input_codes.seen)


def at_compile_time(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo: called while tracing, and not in the graph."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _keys(*names: str) -> Any:
    return functools.reduce(operator.or_, (_C.DispatchKeySet(_C._parse_dispatch_key(name)) for name in names))


_BATCHING = _keys("VmapMode", "FuncTorchVmapMode", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode")
_OLD_VMAP = _keys("VmapMode")
_AUTOGRAD = _keys("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
with _C._PreserveDispatchKeyGuard(), _C._DisableAutocast():
    _ABOVE_KERNELS = _C._dispatch_tls_local_exclude_set() | _AUTOGRAD | _BATCHING


def kernels_only() -> Any:
    """Operators go straight to their kernels, with no autograd, autocast or vmap."""
    return _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)


def views_tracked(on: bool) -> Any:
    """Inside a dispatch mode they are not, and there `detach` gives an alias with a version counter of its own."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, not on)


def any_batched(gradients: Iterable[torch.Tensor | None]) -> bool:
    """As `is_grads_batched` makes them."""
    return in_functorch() or any(_C._functorch.is_legacy_batchedtensor(item) for item in gradients if item is not None)


def outside_vmap() -> Any:
    """Leaves a vmap around the backward. With none there, a vmap inside the layer must keep working."""
    return _C._ExcludeDispatchKeyGuard(_BATCHING if in_functorch() else _OLD_VMAP)


in_functorch: Callable[[], bool] = _C._are_functorch_transforms_active


def under_transform() -> bool:
    """Inside `torch.func` or forward-mode AD, where tensors carry more than their storage."""
    return bool(
        _C._are_functorch_transforms_active()
        or not _C._autograd._saved_tensors_hooks_is_enabled()
        or torch.autograd.forward_ad._current_level >= 0
    )


def being_traced() -> bool:
    """Inside `torch.jit.trace`, `make_fx` or non-strict export."""
    keys = _C._TorchDispatchModeKey
    tracers = _C._get_dispatch_mode(keys.PROXY) or _C._get_dispatch_mode(keys.FUNCTIONAL)
    return bool(tracers or _C._is_tracing() or torch.compiler.is_exporting())
