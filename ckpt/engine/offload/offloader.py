"""Offloading for one call of a layer: what moves, and when its copies start and end.

The input is known when the layer starts, so its copy runs beside the layer's own forward. What the layer makes is known
to be kept only at its end, so those copies run beside the next layer. In the backward, each group of layers starts the
reloads of the group before it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt.engine.capture.recording import Recording
from ckpt.engine.extension import Extension
from ckpt.engine.graph import storage
from ckpt.engine.layer import Layer
from ckpt.engine.offload.host_copy import HostCopy
from ckpt.engine.offload.link import Link
from ckpt.engine.result import CallResult
from ckpt.engine.runtime.randomness import is_capturing
from ckpt.engine.runtime.residual import Residual, SavedTensorHooks
from ckpt.engine.runtime.tape import Tape
from ckpt.plans import ValueName
from ckpt.sizes import format_bytes

# A smaller tensor is not worth a copy of its own: in bytes, and as a share of the layer's input.
_LEAST_BYTES, _LEAST_SHARE = 1024, 1 / 256


class Movable(NamedTuple):
    value: int
    nbytes: int
    name: ValueName | None
    is_recomputable: bool


# Given the values that could move, with the layer's input first, it returns those that should.
Choose = Callable[[list[Movable]], list[Movable]]


def least_bytes(input_bytes: int) -> float:
    return max(_LEAST_BYTES, _LEAST_SHARE * input_bytes)


class _OffloadState:
    """Of one stack."""

    def __init__(self) -> None:
        # Those of the last layer that ran, each with its group and with what autograd saved of it.
        self.last_outputs: MutableMapping[torch.UntypedStorage, Any] = {}


class Offloader(Extension):
    """A call that moves nothing still ends the copies before it, and prefetches them."""

    moves_inputs = True
    is_active = is_full = False
    early: HostCopy | None = None  # of the input

    def __init__(self, layer: Layer, choose: Choose | None) -> None:
        """`choose` is `auto`'s, if it wants something moved."""
        self.layer, self.state, self.choose = layer, layer.stack.state_of(_OffloadState), choose
        self.is_fixed = layer.stack.policy.kind not in ("plan", "auto")
        if layer.spec.offloads and not (self.is_fixed and _is_next_in_backward(layer)):
            self.choose = lambda values: [value for value in values if value.name not in layer.spec.stays]
        self.moved: set[int] = set()
        self.started: list[weakref.ref[HostCopy]] = []  # at the layer's end

    def begin(self, recording: Recording, inputs: Sequence[Tensor]) -> None:
        stack, group = self.layer.stack, recording.group
        main = next((tensor for tensor in inputs if tensor.is_floating_point() and tensor.numel()), None)
        if main is None or (link := stack.host.link_for(main)) is None:
            return
        if is_capturing():
            stack.notices.warn(
                "graph-capture",
                f"{self.layer.name}: {stack.policy} moves nothing to the host while a CUDA graph is captured, as a "
                "replay would use host memory that has been handed on. To offload, do not capture.",
            )
            return
        self.link: Link = link
        self.is_active, self.storages, self.tape, self.group = True, recording.storages, recording.tape, group
        self.input, self.least = self.storages.find(main), least_bytes(main.nbytes)
        if not group.length:
            before, link.latest = link.latest, []
            if link.overlaps:
                group.before_backward = [functools.partial(_prefetch, link.latest, before)]
        first = self.input and self.input.first
        if self.choose and link.overlaps and first and self._can_move(first) and not stack.split:
            self.early = self._start(storage.whole(main.detach(), main.dtype))

    def finish(self, result: CallResult) -> CallResult:
        if not self.is_active:
            return result
        moving = self._chosen(value for value in result.kept if value not in result.staying)
        result.drop_to_residuals(moving)
        main = self.storages.find(result.inputs[0])
        for value in moving:
            self._move(value, self.layer.stack.split if main and value == main.first else None)
        self._end_copies()
        self._note_outputs(result)
        return result._replace(moved=self.moved)

    def _chosen(self, kept: Iterable[int]) -> list[int]:
        """An argument that all layers share, such as a mask, stays: moving it would free nothing."""
        main, passed_on = self.input and self.input.first, self.state.last_outputs
        arguments = {slot.first for slot in self.storages.entered}
        tape, recomputable = self.tape, self.tape.schedule.recomputable if self.tape.schedule else ()
        movable = [
            Movable(value, tape.sizes[value], tape.names.get(value), value in recomputable)
            for value in kept
            if self._can_move(value)
            and (value == main or value not in arguments or tape.residuals[value].held in passed_on)
        ]
        movable.sort(key=lambda item: item.value != main)
        return [item.value for item in self.choose(movable)] if self.choose else []

    def _move(self, value: int, split: SavedTensorHooks | None = None) -> None:
        """If the host is full, it stays on the device. With `split`, what moves is this rank's share."""
        residual, early = self.tape.residuals[value], None
        if self.input and value == self.input.first and not (self.input.written or residual.copied):
            early, self.early = self.early, None

        if not (residual.copied or split):
            self._take_over_saves(residual)

        def pack(row: Tensor) -> Any:
            row, *rest = split[0](row) if split else (row,)
            if (copy := early or self._start(row)) is None:
                return row, *rest
            self.moved.add(value)
            self.link.latest.append(weakref.ref(copy))
            if early:
                early.release()
            else:
                self.started.append(weakref.ref(copy))
            return copy, *rest

        residual.pack((pack, _Unpack(split)), checked=split is not None and self.storages.checked)

    def _take_over_saves(self, residual: Residual) -> None:
        """The layer before may have saved its output, which this one has left alone. That would keep it in place."""
        group, saves = self.state.last_outputs.get(residual.held, (type(None), ()))
        for handle in (handle for save in saves if (handle := save()) is not None and handle.group is None):
            residual.watch(handle.tensor)
            handle.drop(group() or self.group, Tape.holding(residual), 1, storage.layout_of(handle.tensor), residual)

    def _end_copies(self) -> None:
        link, layer, stack = self.link, self.layer, self.layer.stack
        ending, link.in_flight = link.in_flight, self.started
        if not link.overlaps or layer.index + 1 not in stack.states:
            ending, link.in_flight = [*ending, *self.started], []
        for ref in ending:
            if (copy := ref()) is not None:
                copy.release()
        self.early = None

    def _note_outputs(self, result: CallResult) -> None:
        layer, stack, state = self.layer, self.layer.stack, self.state
        state.last_outputs = weakref.WeakKeyDictionary()
        for tensor in filter(storage.is_plain, result.outputs):
            slot = self.storages.find(tensor)
            saves = [weakref.ref(handle) for handle in result.undropped if handle.slot is slot]
            state.last_outputs[tensor.untyped_storage()] = weakref.ref(self.group), saves
        if self.moved or self.is_full:
            stack.notices.refuted.add("nothing-movable")
        elif self.is_fixed and layer.index == max(stack.states):
            stack.notices.warn_unless_refuted(
                "nothing-movable",
                f"{layer.name}: {stack.policy} moves nothing to the host. What the layers keep is under "
                f"{format_bytes(_LEAST_BYTES)} a tensor, is shared between layers, or belongs to the last layer, whose "
                "backward comes next. Drop +offload.",
            )

    def _can_move(self, value: int) -> bool:
        """Indices and masks stay, as the program may read them on the host at any moment."""
        residual, nbytes = self.tape.residuals.get(value), self.tape.sizes[value]
        if residual is None or residual.resident or nbytes < self.least or residual.packed is not None:
            return False
        tensor = residual.tensor
        is_number = tensor.is_floating_point() or tensor.is_complex()
        return bool(is_number and tensor.device == self.link.device and nbytes % tensor.itemsize == 0)

    def _start(self, row: Tensor) -> HostCopy | None:
        host = self.layer.stack.host
        assert host is not None
        if (taken := host.take(self.link, row.nbytes)) is not None:
            return HostCopy(row, *taken)
        self.is_full = True
        if host.in_use + row.nbytes > host.limit:
            cause = f"its host budget of {format_bytes(host.limit)} is used up. Raise host_budget="
        else:
            cause = f"the system gave no more than {format_bytes(host.capacity)} of host memory. Free some"
        self.layer.stack.notices.warn(
            "host-full",
            f"{self.layer.name}: {self.layer.stack.policy} leaves tensors on the device, as {cause}, or keep less "
            "with uniform:2+offload.",
        )
        return None


def _prefetch(*groups: Sequence[weakref.ref[HostCopy]]) -> None:
    for ref in (ref for copies in groups for ref in copies):
        if (copy := ref()) is not None:
            copy.prefetch()


class _Unpack:
    def __init__(self, split: SavedTensorHooks | None) -> None:
        self.split = split

    def __call__(self, packed: Any) -> Tensor:
        held, *rest = packed
        row: Tensor = held.fetch() if isinstance(held, HostCopy) else held
        return self.split[1]((row, *rest)) if self.split else row


def _is_next_in_backward(layer: Layer) -> bool:
    """It is in the last of several groups, so what it keeps is needed again almost at once."""
    stack = layer.stack
    last_group = max(stack.states) // stack.group_size
    return stack.policy.kind != "block" and 0 < last_group == layer.index // stack.group_size
