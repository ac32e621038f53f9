"""What autograd holds in place of a saved tensor, and the group of layers that it belongs to."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter, call
from threading import get_ident
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ckpt.compat import torch_autograd, torch_modes, torch_tensors
from ckpt.compat.thread_state import guarded
from ckpt.engine.graph import storage
from ckpt.engine.runtime.executor import Executor, Readers, executor_for
from ckpt.engine.runtime.tape import Tape
from ckpt.errors import RecomputeError

_version, _current_backward = torch_tensors.counter_of, torch_autograd.current_backward
_TAPE_OF, _VALUE_OF = attrgetter("tape"), attrgetter("value")


class Group:
    """Consecutive layer calls that are recomputed from one input. Only its dropped tensors keep it alive."""

    length = 0
    device: torch.device | None = None  # if it has streams
    stream: Callable[[], int | None] = type(None)  # reads the current one
    handover: Any = None  # the last layer's outputs, while another layer may join
    before_backward: Sequence[Callable[[], None]] = ()

    def __init__(self) -> None:
        self.saved: list[ref[Saved]] = []  # among them, all that were dropped

    def run_on(self, device: torch.device) -> None:
        self.device, self.stream = device, torch_tensors.stream_reader(device)

    def readers(self) -> Readers:
        """The dropped tensors that autograd still holds."""
        readers: Readers = {}
        dropped = [saved for saved in filter(None, map(call, self.saved)) if saved.group is self]
        for tape, run in itertools.groupby(dropped, _TAPE_OF):
            handles = [*run]
            readers.setdefault(tape, {}).update(zip(map(id, handles), map(_VALUE_OF, handles)))  # noqa: B905
        return readers

    def begin(self) -> Executor:
        executor = executor_for(self.device)
        if executor.group is not self:
            self.handover = None
            executor.begin(self, self.readers())
            for callback in self.before_backward:
                callback()
        return executor


class Saved:
    """It holds the tensor at first. Once it is dropped, it names a value of a tape and a layout instead."""

    # `Recorder.pack` sets these, since a constructor would cost as much as all the rest of it.
    tensor: Any
    version: int
    layer: str
    slot: Any = None  # while its layer runs, if the tensor is plain
    wrapping: Any = None  # a `Wrapping` where `tensor` is a DTensor's local one, or a `WeightView` where it was evicted
    by_function = False  # a custom Function's backward may write over what it is given
    # These are set when it is dropped.
    group: Group | None = None
    tape: Tape
    value: int
    layout: storage.Layout | None = None  # unless it is the value's own tensor
    sources: object  # it keeps alive the residuals that the value is recomputed from

    def drop(self, group: Group, tape: Tape, value: int, layout: storage.Layout | None, sources: object = None) -> None:
        """One that was modified stays, so that the backward fails as it does with no checkpointing."""
        if _version(self.tensor) == self.version:
            self.tensor, self.layout, self.sources = None, layout, sources
            self.tape, self.value, self.group = tape, value, group
            group.saved.append(ref(self))

    @torch_modes.never_compiled
    def unpack(self) -> Tensor:
        if (group := self.group) is not None:
            # A replay serves one group, in one backward, on one thread and stream.
            context = group, _current_backward(), get_ident(), group.stream()
            if (replay := self.tape.replay()) is None or replay.context != context:
                executor = guarded(group.begin)  # outside a backward, only this variable holds it
                replay = executor.replay_of(self.tape)
                replay.context, self.tape.replay = context, ref(replay)
            tensor: Tensor = replay.take(id(self), self.value, self.by_function)
            if self.layout is not None:
                tensor = storage.view_of(tensor, self.layout)
        elif _version(tensor := self.tensor) != self.version:
            raise self._modified(tensor)
        if self.wrapping is None:
            return tensor
        if not self.wrapping.is_intact():
            raise self._modified(self.wrapping.counter)
        return self.wrapping.around(tensor)  # type: ignore[no-any-return]

    def _modified(self, tensor: Tensor) -> RecomputeError:
        shape = "" if tensor.is_nested else f" of shape {list(tensor.shape)}"
        return RecomputeError(
            f"{self.layer}: a tensor{shape} that is needed for the gradient has been modified by an inplace "
            "operation since it was saved. This fails with no checkpointing too. Make the change on a clone, "
            "or after the backward."
        )
