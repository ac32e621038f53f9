"""Which value each storage holds right now, while a layer runs.

This is where writes are accounted for, both those that operators declare and those that the tape cannot see (rule 9).
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Value
from ckpt.engine.parallel.wrappers import local_of
from ckpt.engine.runtime.residual import Residual, copy_for_earlier_forwards
from ckpt.engine.runtime.saved import follow_write

# Up to this size, copying a buffer or a weight in case a raw kernel writes to it costs little.
SMALL_BUFFER = 256 * 1024
UNSEEN_WRITE = "a tensor changed with no operator to account for it"
_SHARED_MEMORY = "a tensor's memory is shared through DLPack"


class Slot:
    __slots__ = (
        "argument", "exposed", "external", "first", "origin", "overwritten", "parameter",
        "pin", "ref", "saved", "spare", "value", "version",
    )  # fmt: skip

    def __init__(self, held: torch.UntypedStorage, value: Value, version: int | None) -> None:
        self.ref = weakref.ref(held)  # weak, and checked on lookup, since addresses are reused
        self.value = self.first = value
        self.version = version  # the highest that the writes seen so far explain
        self.external = False  # it was there before the layer's group began
        self.argument = False
        self.parameter = False
        self.saved = False
        self.exposed: str | None = None  # a raw pointer to it is about, so it may change at any time
        self.pin: Tensor | None = None  # holds it after a write, if autograd or a rerun will want it
        # For a rerun: its content on entry, and whether that has been, or may have been, written over.
        self.origin: Residual | None = None
        self.overwritten = False
        self.spare: Tensor | None = None


class Slots:
    def __init__(self, layer: str, careful: bool, checked: bool, rerunnable: bool) -> None:
        self.layer = layer
        self.careful = careful  # every saved tensor is held until the layer ends, so losing a value is harmless
        self.checked = checked
        self.rerunnable = rerunnable
        self.by_storage: dict[int, Slot] = {}
        self.entered: list[Slot] = []  # those that the layer did not allocate
        self.values: list[Value] = []  # sources come first
        self.spares: dict[int, Tensor] = {}
        self.wrappers: dict[int, Tensor] = {}  # around storages from outside; they alone know a parameter for one
        self.doubt: str | None = None
        self.unseen_write = False
        self.reshaped = False  # some tensor, in place
        self.continues = False  # the start of the call was not on this tape, and may keep what it sees as inputs
        self.first_node = internals.nodes_created()
        self.compiled_function = -1  # autograd's count of nodes during the last one; all its inputs are arguments

    def find(self, tensor: Tensor) -> Slot | None:
        held = tensor.untyped_storage()
        slot = self.by_storage.get(id(held))
        return slot if slot is not None and slot.ref() is held else None

    def value_in(self, held: torch.UntypedStorage | None) -> Value | None:
        slot = self.by_storage.get(id(held))
        return slot.value if slot is not None and held is not None and slot.ref() is held else None

    def slot_of(self, tensor: Tensor) -> Slot:
        slot = self.find(tensor)
        if slot is not None:
            return slot
        if self.doubt is not None and self._was_allocated_unseen(tensor):
            return self.add_unseen(tensor, self.doubt)
        return self.enter(tensor, argument=False)

    def _was_allocated_unseen(self, tensor: Tensor) -> bool:
        """Compiled code and NumPy allocate with no operator. Taken for inputs, their results would all be kept."""
        now = internals.nodes_created()
        if now == self.compiled_function:
            return not storage.is_parameter(tensor)
        return self.first_node <= internals.node_number(tensor) < now

    def add_unseen(self, tensor: Tensor, why: str) -> Slot:
        value = Value(tensor.untyped_storage().nbytes())
        value.doubt = why
        return self.add(tensor, value)

    def add(self, tensor: Tensor, value: Value) -> Slot:
        held = tensor.untyped_storage()
        slot = self.by_storage[id(held)] = Slot(held, value, internals.version_of(tensor))
        self.values.append(value)
        return slot

    def enter(self, tensor: Tensor, argument: bool, handed_over: Value | None = None) -> Slot:
        """Meet a tensor that the layer did not make."""
        held = tensor.untyped_storage()
        slot = self.add(tensor, handed_over or Value(held.nbytes()))
        self.entered.append(slot)
        slot.external = handed_over is None
        slot.parameter = storage.is_parameter(self.wrappers.get(id(held), tensor))
        slot.argument = argument and not slot.parameter
        slot.value.weight = not slot.argument
        slot.spare = self.spares.pop(id(held), None)
        if not slot.argument:
            slot.version = None  # tensors in a flat buffer count their versions apart
        if self.rerunnable and slot.external:
            slot.origin = Residual(tensor, self.layer)
            if self.checked and not slot.parameter:
                slot.value.fingerprint = storage.checksum(tensor)
        if not (argument or slot.parameter or held.resizable()):
            self._doubt_overlaps(slot, tensor)
        return slot

    def meet_wrappers(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (local := local_of(tensor)) is not tensor and self.find(local) is None:
                self.wrappers.setdefault(id(local.untyped_storage()), tensor)

    def set_aside(self, tensors: Iterable[Tensor]) -> None:
        """Copy tensors now, since a raw kernel can overwrite them before the tape hears of it."""
        for tensor in tensors:
            self.spares[id(tensor.untyped_storage())] = storage.copy_storage(tensor)

    def observe(self, slot: Slot, tensor: Tensor, settled: bool = True) -> Value:
        """The value that `tensor` shows, after looking for unseen writes. Unless `settled`, a raw kernel is at work."""
        value = slot.value
        if slot.version is not None and (version := internals.version_of(tensor)) > slot.version:
            slot.version = version
            self.distrust(slot, tensor, UNSEEN_WRITE, happened=True)
        elif value.fingerprint is not None and not storage.matches(tensor, value.fingerprint):
            self.unseen_write = self.unseen_write or (settled and value.doubt is None)
            self.distrust(slot, tensor, UNSEEN_WRITE, happened=True)
        value = slot.value
        if self.checked and settled and value.fingerprint is None and not slot.parameter and slot.exposed is None:
            value.fingerprint = storage.checksum(tensor)
        if slot.origin is not None:
            slot.origin.watch(tensor)
        return value

    def hold(self, slot: Slot, tensor: Tensor) -> None:
        value = slot.value
        if value.keep is not None:
            value.keep.watch(tensor)
        elif slot.origin is not None and value is slot.first:
            value.keep = slot.origin
        else:
            value.keep = Residual(tensor, self.layer)

    def before_write(self, slot: Slot, tensor: Tensor) -> None:
        """Copy whatever still needs the content that an operator is about to overwrite (rule 3)."""
        value = slot.value
        if slot.argument:
            follow_write(tensor)
        if slot.external:
            copy_for_earlier_forwards(tensor.untyped_storage())
        if slot.origin is not None:
            slot.origin.copy(slot.spare)
        if value.keep is not None and value.read:
            value.keep.copy()
        else:
            value.keep = None
        _expect_new_version(slot, tensor)

    def before_reshape(self, tensor: Tensor) -> None:
        """The content stays, but the version counter could no longer vouch for it."""
        slot = self.slot_of(tensor)
        slot.overwritten = self.reshaped = True
        for keep in (slot.origin, slot.value.keep):
            if keep is not None:
                keep.copy()
        if slot.external:
            copy_for_earlier_forwards(tensor.untyped_storage())
        _expect_new_version(slot, tensor)

    def replace(self, slot: Slot, tensor: Tensor, value: Value) -> None:
        slot.value = value
        slot.overwritten = True
        self.values.append(value)
        if slot.saved or slot.origin is not None:
            slot.pin = tensor

    def distrust(self, slot: Slot, tensor: Tensor, why: str, happened: bool = False) -> None:
        """A raw kernel has written to this storage, or may be about to. From here on it can only be kept."""
        self.doubt = self.doubt or why or None
        old = slot.value
        if slot.parameter:  # every kernel is handed weights; copying them would cost more than is saved
            return
        if self.continues and slot.external and not happened:
            copy_for_earlier_forwards(tensor.untyped_storage())
        if old.doubt is not None and not old.read:
            old.doubt = old.doubt or why
            old.fingerprint = None
            return
        if slot.origin is not None:
            if slot.spare is not None:
                slot.origin.copy(slot.spare)
            elif happened and not slot.origin.copied:
                self.rerunnable = False
        if old.keep is not None and not old.keep.copied:
            if self.careful or happened or not old.read:
                old.keep = None
            else:
                old.keep.copy()
        value = Value(old.nbytes)
        value.doubt, value.weight = why, old.weight and old.node is None
        self.replace(slot, tensor, value)

    def expose(self, tensor: Tensor, why: str) -> None:
        """A pointer is taken outside any Function. Nothing has been written through it yet."""
        slot = self.slot_of(tensor)
        self.observe(slot, tensor)
        slot.parameter = slot.parameter and slot.value.nbytes > SMALL_BUFFER
        if slot.external and not (slot.parameter or slot.argument):
            copy_for_earlier_forwards(tensor.untyped_storage())
            if slot.origin is not None:
                slot.origin.copy(slot.spare)
        self.distrust(slot, tensor, why)
        if not slot.parameter:
            slot.exposed = why

    def _doubt_overlaps(self, slot: Slot, tensor: Tensor) -> None:
        """`to_dlpack` goes unseen, but a tensor that comes back from it lies inside a storage that is known."""
        if tensor.untyped_storage().device.type == "meta":
            return
        address = tensor.untyped_storage().data_ptr()
        for other in list(self.by_storage.values()):
            held = other.ref()
            if other is not slot and held is not None and 0 <= address - held.data_ptr() < held.nbytes():
                self.entered.remove(slot)  # it is no input, so a rerun has nothing to restore
                slot.exposed, slot.origin = _SHARED_MEMORY, None
                self.expose(storage.bytes_in(held, tensor), _SHARED_MEMORY)
                return


def _expect_new_version(slot: Slot, tensor: Tensor) -> None:
    if slot.version is not None:
        slot.version = max(slot.version, internals.version_of(tensor)) + 1
