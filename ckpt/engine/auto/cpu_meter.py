"""On a CPU: the memory after a stack's last layer that the autograd graph does not show.

That is a teacher under `no_grad`, the inside of a custom Function, a head with a backward of its own, and autocast's
copies of frozen weights. A CPU's allocator has no counters, so the tensors themselves are looked at, wherever Python
calls a tensor's method or returns from a function.

Python's profile hook tells of those moments. A torch mode would see more, but it changes which kernels run, and
cannot be taken off the thread from inside the backward. torch's profiler would keep the user from starting one.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import backends, frames, torch_autograd, torch_modes, torch_tensors
from ckpt.engine.auto import head_memory
from ckpt.engine.auto.head_memory import Outside
from ckpt.engine.graph import storage
from ckpt.engine.small_loss.tensors import Watched

_MOST_EVENTS = 500_000  # enough for a teacher of 200 layers; the backward may never come
_TEMPORARIES = 2  # as large as the largest tensor: those inside a kernel, or between the operators of an expression
_KINDS_OF_CODE = inspect.CO_OPTIMIZED | inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OTHER_CLASSES = nn.Parameter, torch_tensors.Dataless
_MODULE_ATTRIBUTE = nn.Module.__getattr__.__code__


class _Storages:
    """Adds up those that are alive."""

    def __init__(self) -> None:
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self.total = self.peak = self.largest = 0

    def __contains__(self, held: torch.UntypedStorage) -> bool:
        return weakref.ref(held) in self._sizes

    def set(self, held: torch.UntypedStorage, nbytes: int) -> None:
        self.total += nbytes - self._sizes.get(weakref.ref(held), 0)
        self._sizes[weakref.ref(held, self._forget)] = nbytes
        self.peak, self.largest = max(self.peak, self.total), max(self.largest, nbytes)

    def _forget(self, key: weakref.ref[torch.UntypedStorage]) -> None:
        self.total -= self._sizes.pop(key, 0)

    @property
    def need(self) -> int:
        return self.peak + _TEMPORARIES * self.largest


class CpuMeter:
    def __init__(
        self, shape: Sequence[int], counted: Iterable[torch.UntypedStorage], is_wanted: Callable[[], object]
    ) -> None:
        """With the shape of the stack's input, and what is counted already. It stops once `is_wanted()` is false."""
        self._shape, self._is_wanted, self._first_node = shape, is_wanted, torch_autograd.nodes_created()
        self._is_running, self._events = True, 0
        # A tensor with a gradient is in some graph, though not always in the loss's. So there are two sums.
        self._all, self._without_gradients = _Storages(), _Storages()
        for held in counted:
            self._leave_out(held)
        self._held = self._casts = self._pairs = 0
        self._of_graphs = 0  # the most that the graph of any backward has needed

    def start(self) -> None:
        if sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def stop(self) -> None:
        if self._is_running:
            self._is_running, self._held = False, self._without_gradients.total
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    @property
    def total(self) -> int:
        return self._casts + max(self._of_graphs + self._without_gradients.need, self._all.need)

    def added_to(self, found: Outside) -> Outside:
        """What is still held when the layers' backward begins may have been there before their forward too."""
        most = max(max(self._of_graphs, found.need) + self._without_gradients.need, self._all.need)
        unseen, pairs = found.unseen + most - found.need - self._held, found.pairs + self._pairs
        return found._replace(before=found.before + self._held, unseen=unseen, casts=self._casts, pairs=pairs)

    @torch_modes.never_compiled
    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        self._events += 1
        if not (self._is_running and self._is_wanted()) or self._events > _MOST_EVENTS:
            self.stop()
        elif event in ("return", "c_call", "call"):
            try:
                self._look_at(frame, event, argument)
            except Exception:  # it would be raised at any line of the user's program
                self.stop()

    def _look_at(self, frame: FrameType, event: str, argument: Any) -> None:
        items: list[Any]
        if event == "call":
            if (roots := frames.roots_given_to(frame)) and torch_autograd.current_backward() < 0:
                self._of_graphs = max(self._of_graphs, head_memory.need_after(roots, self._first_node))
            return
        if event == "c_call":
            items = [getattr(argument, "__self__", None)]
        else:
            items = [argument, *frame.f_locals.values()] if _can_read_variables(frame) else [argument]
        is_state = frame.f_code is _MODULE_ATTRIBUTE
        if (tensors := [*filter(_is_readable, items)]) and (is_state or not _is_ignored(frame)):
            with torch_modes.no_torch_function():
                for tensor in () if torch_modes.being_traced() else tensors:
                    self._count(tensor, is_state)

    def _count(self, tensor: Tensor, is_state: bool) -> None:
        held = tensor.untyped_storage()
        if is_state or storage.is_parameter(tensor):
            self._casts += _lasting_cast_of(tensor) if is_state and held not in self._all else 0
            self._leave_out(held)
        elif held not in self._all and 2 * tensor.nbytes > held.nbytes():  # not a batch that is cut from a dataset
            self._all.set(held, held.nbytes())
            self._without_gradients.set(held, 0 if tensor.requires_grad else held.nbytes())
            self._pairs += head_memory.has_pairs(tensor.shape, self._shape)
        elif tensor.requires_grad:  # a Function's result has no gradient until the Function has returned
            self._without_gradients.set(held, 0)

    def _leave_out(self, held: torch.UntypedStorage) -> None:
        self._all.set(held, 0)
        self._without_gradients.set(held, 0)


def _is_readable(item: Any) -> bool:
    """A tensor of another class may be only half made, and one inside `torch.func` has no storage."""
    if (kind := type(item)) is not Tensor and kind is not Watched and not issubclass(kind, _OTHER_CLASSES):
        return False
    with torch_modes.no_torch_function():
        return storage.is_plain(item) and torch_tensors.has_storage(item) and item.is_cpu


def _can_read_variables(frame: FrameType) -> bool:
    """Before Python 3.13, `f_locals` is a copy, which the frame keeps and which is written back after the hook.

    That would hold a generator's tensors, change what `locals()` has returned, and undo another thread's write to a
    closure's variable.
    """
    code = frame.f_code
    is_shared = code.co_freevars or code.co_cellvars or "locals" in code.co_names or "vars" in code.co_names
    return code.co_flags & _KINDS_OF_CODE == inspect.CO_OPTIMIZED and (sys.version_info >= (3, 13) or not is_shared)


def _is_ignored(frame: FrameType | None) -> bool:
    """Whether it runs for ckpt, whose losses say what their chunks take, or for a dispatch mode.

    A mode has each result before autograd does, so all would seem to lie outside the graph.
    """
    if frame is not None and frames.is_compilers_wrapper(frame):  # one stands around each mode
        return True
    while frame is not None and frame.f_code.co_name != "__torch_dispatch__":
        if (package := str(frame.f_globals.get("__name__")).partition(".")[0]) not in ("torch", "functools"):
            return package == "ckpt"
        frame = frame.f_back
    return frame is not None


def _lasting_cast_of(weight: Tensor) -> int:
    """Autograd saves that of a frozen weight, and autocast caches that of a trainable one even under `no_grad`."""
    dtype = backends.autocast_dtype("cpu")
    is_cast = dtype is not None and weight.dtype is torch.float32 and weight.ndim > 1
    return (
        weight.numel() * dtype.itemsize if dtype and is_cast and weight.requires_grad != torch.is_grad_enabled() else 0
    )
