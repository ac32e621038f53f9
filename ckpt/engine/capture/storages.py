"""Which value each storage holds right now, while a layer runs.

Tensors are known by their storage, so a view needs no record. This is also where writes are accounted for, both those
that a call announces and those that only a version counter or a checksum gives away.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from ckpt.compat import torch_autograd, torch_tensors
from ckpt.engine.graph import checksums, storage
from ckpt.engine.graph.op_info import custom_kernels_may_differ
from ckpt.engine.graph.opaque import SHARED_MEMORY, UNSEEN_MAKER, UNSEEN_WRITE, Opaque
from ckpt.engine.graph.sketch import tolerance_for
from ckpt.engine.graph.storage import SMALL_BUFFER
from ckpt.engine.parallel.wrappers import local_of
from ckpt.engine.runtime.checks import Digests
from ckpt.engine.runtime.handover import Output
from ckpt.engine.runtime.pending_residuals import copy_for_earlier_forwards
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.tape import Tape

NO_TENSOR: Callable[[], Tensor | None] = type(None)  # calling it gives None, as a dead reference does


class Slot:
    """One storage."""

    value: int
    version: int  # the highest that the writes seen so far explain
    # The value's own tensor, unless reading it needs care. While that has this version, a read needs no other look.
    own: Callable[[], Tensor | None] = NO_TENSOR
    written = False
    exposed: Opaque | None = None  # a raw pointer to it is about, so it may change at any time
    # For a storage that the layer did not allocate:
    first: int | None = None
    external = False  # it was there before the layer's group began
    argument = resident = parameter = False
    origin: Residual | None = None  # its content on entry, for a rerun
    spare: Tensor | None = None  # a copy made on entry, since a raw kernel can overwrite it with no notice
    pin: Tensor | None = None  # set once it is written to, so that a rerun can rewind it

    def layout_of(self, tensor: Tensor) -> storage.Layout | None:
        """None for the value's own tensor."""
        return None if self.own() is tensor else storage.layout_of(tensor)


class _WeightSlot(Slot):
    external = resident = parameter = True


# A tensor that a call made or wrote to, with its slot and its storage.
Fresh = tuple[Tensor, Slot, torch.UntypedStorage]


class _Read(NamedTuple):
    """One that a checked call compares with the value's checksum."""

    slot: Slot
    value: int
    first_reader: int  # the first node that would have got the changed content
    tensor: ref[Tensor]
    storage: ref[torch.UntypedStorage]


class Storages:
    compares_at_once = False  # on a GPU too, for a layer that is known to write with no operator
    rerun_reason: str | None = None  # that of the first opaque value that a rerun could make
    caught_write = False  # only a checksum showed it
    met_unseen_maker = False
    met_unordered = False  # a kernel that adds in no fixed order
    needed_spare = False
    has_dropped = False  # some saved tensors already, so what they are recomputed from must not be lost

    def __init__(self, tape: Tape, checked: bool, rerunnable: bool) -> None:
        self.layer, self.tape, self.digests = tape.layer, tape, Digests()
        self.checked = checked  # every value gets a checksum, which is compared at each read
        self.comparisons: checksums.Comparisons[_Read] = checksums.Comparisons()
        self._changed_before: dict[int, int] = {}  # for each value that failed one, the first node that it misled
        self.rerunnable = rerunnable  # all that the layer was given is still to be had as it was
        # A dead reference equals no other, so a storage at a reused address is not mistaken for an earlier one.
        self.slots: dict[ref[torch.UntypedStorage], Slot] = {}
        self.entered: list[Slot] = []  # those that the layer did not allocate
        self.blank: set[int] = set()  # the values that are fresh from `empty`
        self.read_elsewhere: set[int] = set()  # values that something will read which is no node of the tape yet
        self.in_doubt: set[int] = set()  # see `determinism_check.settle_doubts`
        self.wrappers: dict[int, Tensor] = {}  # around storages from outside; they alone know a parameter for one
        self.uncounted: list[Residual] = []  # made of a write that had yet to move the version counter
        self.set_to_themselves: list[Tensor] = []  # see NOTE [Set to itself]
        self._unmoved: list[int] = []  # the versions that the last of those had
        self.first_node = torch_autograd.nodes_created()

    def find(self, tensor: Tensor) -> Slot | None:
        return self.slots.get(ref(tensor.untyped_storage()))

    def slot_of(self, tensor: Tensor) -> Slot:
        """A tensor from nowhere was either there before the layer, or made by TorchScript or an extension."""
        slot = self.find(tensor)
        if slot is not None:
            return slot
        if self.first_node <= torch_autograd.node_number(tensor) < torch_autograd.nodes_created():
            self.met_unseen_maker = True
            return self.add(tensor, self.opaque_value(tensor, UNSEEN_MAKER))
        return self.enter(tensor, argument=False)

    def note_opaque(self, why: Opaque, value: int | None = None) -> None:
        """With no `value`, it is of a tensor that the tape does not follow."""
        if value is not None:
            self.tape.opaque[value] = why
        if why.rerun_helps:
            self.rerun_reason = self.rerun_reason or why.reason

    def opaque_value(self, tensor: Tensor, why: Opaque) -> int:
        self.note_opaque(why, value := self.tape.add_source(tensor.untyped_storage().nbytes()))
        if self.checked and (self.met_unordered or custom_kernels_may_differ(tensor.is_cpu)):
            self.digests[value].tolerance = tolerance_for(tensor.dtype)  # nothing is known of the kernel that made it
        self.hold(value, tensor)
        return value

    def hold(self, value: int, own: Tensor) -> None:
        self.tape.residuals[value] = Residual(own, self.layer)

    def residual_of(self, slot: Slot) -> Residual | None:
        return self.tape.residuals.get(slot.value)

    def is_read(self, value: int) -> bool:
        return value in self.read_elsewhere or self.tape.is_read(value)

    def add(self, tensor: Tensor, value: int) -> Slot:
        slot = self.slots[ref(tensor.untyped_storage())] = Slot()
        slot.value, slot.version = value, torch_tensors.version_of(tensor)
        if not (self.checked or tensor.is_inference()):
            slot.own = ref(tensor)
        return slot

    def enter(self, tensor: Tensor, argument: bool) -> Slot:
        """Meet a tensor that was there before the layer's group began."""
        tape, residual = self.tape, Residual(tensor, self.layer)
        slot = self.slots[ref(residual.held)] = Slot()
        slot.value = slot.first = value = tape.add_source(residual.nbytes)
        slot.origin = tape.residuals[value] = residual
        slot.version, slot.external = residual.version, True
        self.entered.append(slot)
        if type(tensor) is Parameter or storage.is_parameter(self.wrappers.get(id(residual.held), tensor)):
            slot.parameter = slot.resident = residual.resident = True
            tape.weights.add(value)
        elif argument:
            slot.argument = True
        else:
            slot.resident = residual.resident = True
            tape.weights.add(value)
            if not residual.held.resizable():
                self._expose_overlaps(slot, tensor)
        if self.checked:
            self.observe(slot, tensor)
        elif not (slot.exposed or tensor.is_inference()):
            slot.own = ref(tensor)
        return slot

    def enter_weight(self, weight: Parameter) -> Slot:
        """`enter`, quicker."""
        if self.checked or weight.is_inference():
            return self.enter(weight, argument=False)
        tape, residual = self.tape, Residual(weight, self.layer)
        slot = self.slots[ref(residual.held)] = _WeightSlot()
        slot.value = slot.first = value = tape.add_source(residual.nbytes)
        slot.origin = tape.residuals[value] = residual
        slot.version, slot.own, residual.resident = residual.version, ref(weight), True
        tape.weights.add(value)
        self.entered.append(slot)
        return slot

    def enter_handed_over(self, tensor: Tensor, output: Output) -> None:
        """Meet an input that the layers before can recompute."""
        value = self.tape.add_source(tensor.untyped_storage().nbytes())
        self.tape.earlier_outputs[value], self.tape.earlier_listing[value] = output.source, ref(output.source)
        self.digests[value] = output.digest
        self.entered.append(slot := self.add(tensor, value))
        slot.first, slot.argument, slot.own = value, True, NO_TENSOR

    def meet_wrappers(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) is not Tensor and (local := local_of(tensor)) is not tensor and self.find(local) is None:
                self.wrappers.setdefault(id(local.untyped_storage()), tensor)

    def observe(self, slot: Slot, tensor: Tensor) -> int:
        """The value that `tensor` shows, after looking for writes that nothing announced."""
        if self.version_moved(slot, tensor):
            self.overwritten(slot, tensor, UNSEEN_WRITE)
        elif self.checked:
            self._compare(slot, tensor, len(self.tape.entries))
            if self.compares_at_once or self.comparisons.failures:
                self.find_unseen_writes()
            if (digest := self.digests[slot.value]).checksum is None and not slot.parameter and slot.exposed is None:
                digest.checksum = checksums.checksum(tensor)
        return slot.value

    def watch(self, slot: Slot, tensor: Tensor) -> None:
        """A held value is read through a tensor that may count its versions apart."""
        residual = self.residual_of(slot)
        if residual is not None and ((own := slot.own()) is None or storage.owner_of(tensor) is not own):
            residual.watch(tensor)

    def version_moved(self, slot: Slot, tensor: Tensor) -> bool:
        if slot.resident:  # tensors in a flat buffer count their versions apart
            return (residual := self.residual_of(slot)) is not None and residual.was_written()
        return torch_tensors.version_of(tensor) > slot.version

    def content_changed(self, slot: Slot, tensor: Tensor, node: int, must_know: bool) -> bool:
        """Since that node began. Unless the caller `must_know`, a GPU's answer is left for `find_unseen_writes`."""
        if not self.checked or (expected := self.digests[slot.value].checksum) is None:
            return False
        if must_know or self.compares_at_once or tensor.is_cpu:
            return not checksums.matches(tensor, expected)
        self._compare(slot, tensor, node)
        return False

    def _compare(self, slot: Slot, tensor: Tensor, first_reader: int) -> None:
        if (expected := self.digests[slot.value].checksum) is not None:
            read = _Read(slot, slot.value, first_reader, ref(tensor), ref(tensor.untyped_storage()))
            self.comparisons.add(tensor, expected, read)

    def find_unseen_writes(self) -> None:
        """Read the answers to the comparisons so far. On a GPU that is put off, as it makes the host wait."""
        for slot, value, first_reader, tensor_ref, storage_ref in self.comparisons.failed():
            self.caught_write = True
            self._changed_before.setdefault(value, first_reader)
            if slot.value == value and (held := storage_ref()) is not None:
                tensor = tensor_ref()
                self.overwritten(slot, storage.bytes_in(held) if tensor is None else tensor, UNSEEN_WRITE)

    def forget_misled_calls(self) -> None:
        """Those that read a changed tensor before that was known name its old value, and so cannot be redone."""
        tape, is_misled = self.tape, False
        for product in range(min(self._changed_before.values(), default=len(tape.entries)), len(tape.entries)):
            if (node := tape.maker_of(product)) is None:
                continue
            if any(self._changed_before.get(value, math.inf) <= node for value in tape.inputs_of(node)):
                tape.forget_maker(product)
                self.note_opaque(UNSEEN_WRITE, product)
                is_misled = True
            if is_misled:  # nothing is known of the kernel that wrote, so a rerun may differ from here on
                self.digests[product].waive()

    def before_write(self, slot: Slot, tensor: Tensor, needs_old: bool) -> bool:
        """Copy whatever still needs the content that is about to be overwritten.

        True if a value that was to be saved is given up instead, since saving what is written over it will do.
        """
        if self.checked and slot.value in self.tape.residuals:  # or a copy might be taken of what was spoiled
            self.find_unseen_writes()
        value, tape = slot.value, self.tape
        if slot.external:
            copy_for_earlier_forwards(tensor.untyped_storage())
        if (residual := tape.residuals.get(value)) is None:
            return False
        if needs_old or (self.rerunnable and slot.external and value == slot.first) or self.is_read(value):
            residual.copy(slot.spare if value == slot.first else None)
            return False
        was_to_be_saved = value not in tape.temporary
        self.give_up(value)
        return was_to_be_saved

    def give_up(self, value: int) -> None:
        """Its residual no longer has its content."""
        self.tape.residuals.pop(value, None)
        self.tape.temporary.discard(value)
        self.tape.has_lost = True

    def before_reshape(self, slot: Slot, tensor: Tensor) -> None:
        """The content stays, but the version counter can no longer vouch for it."""
        self.before_write(slot, tensor, needs_old=True)
        slot.written, slot.own = True, NO_TENSOR
        slot.version = max(slot.version, torch_tensors.version_of(tensor)) + 1

    def after_unseen_write(self, slot: Slot, certain: bool = True) -> None:
        """The content is gone, or may be. A value that was to be saved is lost, unless there is a spare."""
        value, tape, residual = slot.value, self.tape, self.residual_of(slot)
        if residual is None or residual.copied:
            return
        original = slot.external and value == slot.first
        self.needed_spare = self.needed_spare or (original and (slot.argument or slot.spare is not None))
        depended_on = self.has_dropped and self.is_read(value)
        if original and slot.spare is not None:
            residual.copy(slot.spare)
        elif depended_on and tape.maker_of(value) is None and not certain:
            residual.copy()
        elif depended_on and value in tape.temporary and not certain:
            residual.copy()
            self.in_doubt.add(value)
        else:
            if not (depended_on or value in tape.temporary):
                tape.forget_maker(value)
            self.give_up(value)
            if original and self.rerunnable:
                # An argument gets a spare on the next call. Nothing else does, so that is taken to be as it was.
                if not (certain or slot.argument):
                    residual.copy()
                self.rerunnable = residual.copied

    def replace(self, slot: Slot, tensor: Tensor, value: int, uncounted_writes: int = 0) -> None:
        """Below autograd a write is seen before it moves the version counter."""
        slot.value, slot.written, slot.own = value, True, NO_TENSOR
        if (residual := self.residual_of(slot)) is not None:
            residual.resident = slot.resident
            self.uncounted += [residual] if uncounted_writes else ()
        slot.version = max(slot.version, torch_tensors.version_of(tensor) + uncounted_writes)
        if slot.external and self.rerunnable and slot.pin is None:
            slot.pin = tensor.detach()

    def count_writes(self) -> None:
        """Call it once the operators that were seen so far have returned to autograd."""
        for residual in self.uncounted:
            residual.version = torch_tensors.version_of(residual.tensor)
        self.uncounted.clear()
        if self._unmoved:
            torch_tensors.set_versions(self.set_to_themselves[-1:], [self._unmoved.pop()])

    def note_set_to_itself(self, weight: Tensor) -> None:
        """NOTE [Set to itself]
        `register_parametrization` calls `weight.set_(weight)`, and PEFT registers one in each forward of adapted
        experts. That changes only the version counter, which is put back. As a write, it would cost a copy of them.
        """
        self.set_to_themselves.append(weight)
        self._unmoved.append(torch_tensors.version_of(weight))

    def overwritten(self, slot: Slot, tensor: Tensor, why: Opaque) -> None:
        """Something that cannot be repeated has written to this storage."""
        self.after_unseen_write(slot)
        self.make_opaque(slot, tensor, why)

    def make_opaque(self, slot: Slot, tensor: Tensor, why: Opaque) -> None:
        """From here on the storage's content can only be saved."""
        value = self.opaque_value(tensor, why)
        if slot.external and slot.value in self.tape.weights:
            self.tape.weights.add(value)
        self.replace(slot, tensor, value)

    def expose(self, tensor: Tensor, why: Opaque, lasting: bool = True) -> None:
        """A raw kernel may be about to write to it. If `lasting`, a pointer was taken, and so it may at any time."""
        slot = self.slot_of(tensor)
        is_trusted = slot.parameter and self.tape.sizes[slot.value] > SMALL_BUFFER
        if slot.exposed is None and not is_trusted:
            self.observe(slot, tensor)
            self.before_write(slot, tensor, needs_old=False)
            self.make_opaque(slot, tensor, why)
            slot.exposed = why if lasting else None

    def _expose_overlaps(self, slot: Slot, tensor: Tensor) -> None:
        """`to_dlpack` goes unseen, but a tensor that comes back from it lies inside a storage that is known."""
        if not torch_tensors.has_data(tensor):
            return
        address = tensor.untyped_storage().data_ptr()
        for known, other in list(self.slots.items()):
            held = known()
            if other is not slot and held is not None and 0 <= address - held.data_ptr() < held.nbytes():
                self.entered.remove(slot)  # it is no input, so a rerun has nothing to restore
                slot.external, slot.exposed = False, SHARED_MEMORY
                self.expose(storage.bytes_in(held), SHARED_MEMORY)
                return
