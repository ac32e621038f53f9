"""One call of one layer, written down: each operator as a node, and each saved tensor as a handle."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.capture.slots import Slot, Slots
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import Kind, OpInfo, argument, written_places
from ckpt.engine.graph.values import Blank, Name, OpNode, Read, Reads, Value, results_of, wait_for_all
from ckpt.engine.parallel.wrappers import local_of
from ckpt.engine.partition.partitioners import Choice
from ckpt.engine.runtime import outer_modes, randomness
from ckpt.engine.runtime.saved import Group, Saved, SavedWrapper
from ckpt.engine.runtime.settings import Settings

SUBCLASS = "a tensor is sparse, nested, quantized or of a subclass"
_RAW_FILL = "a tensor from `empty` is filled by a kernel that the tape cannot see"
_CHEAP = Kind.CHEAP


class Tape:
    def __init__(self, slots: Slots, group: Group, choice: Choice, seen: set[tuple[str, OpInfo]]) -> None:
        self.slots = slots
        self.layer = slots.layer
        self.group = group
        self.choice = choice
        self.seen = seen
        self.settings = Settings()
        self.nodes: list[OpNode] = []
        self.counts: dict[tuple[str, OpInfo], int] = {}
        self.saved: list[tuple[weakref.ref[Saved], Slot | None]] = []
        self.originals: list[tuple[weakref.ref[Tensor], int]] = []  # of each, with autograd's count of nodes then
        self.attention: set[str] = set()
        self.raw_attention = False  # a fused kernel ran with no operator, so a rerun could not be handed its result
        self.reads_values = False  # what ran may depend on what a tensor holds
        self.altered = False  # an outer dispatch mode changed a result
        self.peers: list[tuple[Any, bool]] = []  # each collective's group, and whether a replay may redo it
        self.draws: list[randomness.Draw] = []
        # Called with each dear operator's name, node and result, for a rerun that will not redo them.
        self.on_dear: Callable[[Name, OpNode, Any], None] | None = None

    def record(
        self, info: OpInfo, args: Any, kwargs: dict[str, Any], path: str, doubt: str | None, modes: Sequence[Any]
    ) -> Any:
        """Run an operator and note it. With a `doubt` it is not replayable; an empty one gives no cause to rerun."""
        key = path, info
        occurrence = self.counts[key] = self.counts.get(key, -1) + 1
        node = OpNode(self.layer, path, info, args, kwargs)
        targets = self._targets(node, args, kwargs) if info.writes else ()
        # A value that would be copied only to be overwritten in the same way again is better kept afterwards.
        superseded = [slot.value for slot, _ in targets if self._can_supersede(slot.value, info)] if targets else ()
        doubt = self._read_arguments(node, doubt, targets, superseded)
        for slot, tensor in targets:
            self.slots.before_write(slot, tensor)

        if info.kind is not _CHEAP:
            self._price(node)
        if info.random or modes:
            result, repeatable = self._call_with_care(node, args, kwargs, modes)
            doubt = doubt if repeatable else doubt or ""
        else:
            result = info.call(*args, **kwargs)

        results = results_of(result, node.writes, args, kwargs)
        if info.never_replayed or (info.copies and _leaves_device(args, results[0])):
            doubt = doubt or ""
        self._note_results(node, results, occurrence, doubt, targets, bool(superseded))
        if node.compute_intensive and self.on_dear is not None and doubt is None:
            self.on_dear((path, info, occurrence, 0), node, result)
        return result

    def pack(self, tensor: Tensor) -> Saved:
        if type(tensor) is Tensor or (local := local_of(tensor)) is tensor:
            saved = Saved(tensor, self.group, self.layer, self.settings)
        else:
            self.slots.meet_wrappers([tensor])
            saved, tensor = SavedWrapper(tensor, self.group, self.layer, self.settings), local
        self.saved.append((weakref.ref(saved), self._note_saved(saved, tensor)))
        self.originals.append((weakref.ref(tensor), internals.nodes_created()))
        return saved

    def data_assigned(self, tensor: Tensor) -> None:
        """Autograd holds a saved input as itself, so `tensor.data = ...` reaches the backward. Not so an output."""
        for index, (original, nodes) in enumerate(self.originals):
            held_as_itself = original() is tensor and internals.saved_as_input(tensor, nodes)
            if held_as_itself and (saved := self.saved[index][0]()) is not None:
                saved.point_at(tensor)
                self.saved[index] = weakref.ref(saved), self._note_saved(saved, tensor)

    def _note_saved(self, saved: Saved, tensor: Tensor) -> Slot | None:
        slot = None
        if saved.layout is not None:
            slot = self.slots.slot_of(tensor)
            slot.saved = True
            value = self.slots.observe(slot, tensor)
            if not (slot.argument and value is slot.first) and self.choice.keeps_saved(value):
                value.wanted = True
            if value.wanted or value.blank or self.slots.careful:
                self.slots.hold(slot, tensor)
            elif not slot.external:
                saved.drop(value)
        return slot

    def close(self, outputs: Sequence[Tensor]) -> None:
        """Settle what each saved tensor means: the last content of its storage (rule 4)."""
        slots = self.slots
        for tensor in outputs:
            if (slot := slots.find(tensor)) is not None and slots.observe(slot, tensor).blank:
                slots.distrust(slot, tensor, _RAW_FILL)
        for slot in list(slots.by_storage.values()):
            value = slot.value
            window = slot.pin if value.keep is None else value.keep.window()
            if window is None or (value.fingerprint is None and not slot.saved):
                continue
            if value.fingerprint is not None:
                value = slots.observe(slot, window)
            if slot.saved:
                if value.blank and value.nbytes:
                    slots.distrust(slot, window, _RAW_FILL)
                slots.hold(slot, window)
        for slot in slots.entered:
            # Too large to have been copied on entry, so a rerun is right only if nothing wrote to it.
            origin, expected = slot.origin, slot.first.fingerprint
            if origin and not origin.copied and expected is not None and not storage.matches(origin.window(), expected):
                slots.rerunnable = False

    def _targets(self, node: OpNode, args: Any, kwargs: dict[str, Any]) -> list[tuple[Slot, Tensor]]:
        node.writes = written_places(node.info, args, kwargs)
        targets = []
        for tensor in storage.tensors_in([argument(place, args, kwargs) for place in node.writes]):
            if storage.is_plain(tensor):
                slot = self.slots.slot_of(tensor)
                self.slots.observe(slot, tensor)
                targets.append((slot, tensor))
            elif tensor.grad_fn is None and not tensor.requires_grad and self.slots.rerunnable:
                self.slots.rerunnable = node.info.fills  # it may be a buffer, which a rerun would advance again
        return targets

    def _can_supersede(self, value: Value, info: OpInfo) -> bool:
        return value.wanted and not value.read and not info.makes_tensors and self.on_dear is None

    def _read_arguments(
        self, node: OpNode, doubt: str | None, targets: Sequence[tuple[Slot, Tensor]], superseded: Sequence[Value]
    ) -> str | None:
        """Put placeholders in the node where the call has tensors. Returns the doubt, if the tensors raise one."""
        info, slots = node.info, self.slots
        replayable = doubt is None

        def read(tensor: Tensor) -> Read | None:
            nonlocal doubt
            if not storage.is_plain(tensor):
                doubt = doubt or SUBCLASS
                return None
            slot = slots.slot_of(tensor)
            value = slots.observe(slot, tensor)
            if value.blank and value.nbytes and not _only_stored_to(node, slot, tensor, targets):
                slots.distrust(slot, tensor, _RAW_FILL)
                value = slot.value
            if slot.exposed is not None:
                doubt = doubt or slot.exposed
            elif replayable and value not in superseded:
                value.read = True
                if value.wanted or value.keep is not None:
                    slots.hold(slot, tensor)
            node.inputs.append(value)
            return Read(value, storage.layout_of(tensor))

        for place in info.tensors:
            item = argument(place, node.args, node.kwargs)
            if isinstance(item, Tensor):
                if place == 0 and (info.reads_shape_only or info.has_addend) and _stand_in(node, item):
                    continue
                item = read(item)
            elif isinstance(item, list | tuple):
                item = Reads(read(entry) if isinstance(entry, Tensor) else entry for entry in item)
            else:
                continue
            if isinstance(place, str):
                node.kwargs[place] = item
            else:
                node.args[place] = item
        return doubt

    def _price(self, node: OpNode) -> None:
        info = node.info
        if info.attention:
            self.attention.add(info.attention)
        if info.kind is Kind.MATMUL:
            node.compute_intensive = any(value.weight for value in node.inputs[-2:])
        else:
            node.compute_intensive = info.kind in (Kind.ATTENTION, Kind.INTENSIVE)
        if info.kind is Kind.INTENSIVE:  # layers switch cuDNN and oneDNN around convolutions and recurrent kernels
            node.grad, node.settings = torch.is_grad_enabled(), Settings()
        elif info.kind is Kind.MATMUL and (now := Settings()).values != self.settings.values:
            node.settings = now
        elif info.functional:  # with settings, a node is replayed on the path that waits for the result
            node.settings = Settings(())

    def _call_with_care(
        self, node: OpNode, args: Any, kwargs: dict[str, Any], modes: Sequence[Any]
    ) -> tuple[Any, bool]:
        """The result, and whether a replay would give it again."""
        info = node.info
        repeatable = True

        def call(args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal repeatable
            if not modes:
                return info.call(*args, **kwargs)
            result, altered = outer_modes.call_through(modes, info, args, kwargs)
            if altered:
                self.altered, repeatable = True, False
            return result

        if info.random:
            if (generator := randomness.generator_of(info, args, kwargs)) is not None:
                node.draw = randomness.Draw(info, generator)
                self.draws.append(node.draw)
                return node.draw.first(call, args, kwargs), repeatable
            repeatable = self.slots.rerunnable = False
        return call(args, kwargs), repeatable

    def _note_results(
        self,
        node: OpNode,
        results: Sequence[Tensor],
        occurrence: int,
        doubt: str | None,
        targets: Sequence[tuple[Slot, Tensor]],
        superseded: bool,
    ) -> None:
        info, slots = node.info, self.slots
        if doubt is None and not all(map(storage.is_plain, results)):
            doubt = SUBCLASS
        if doubt:
            slots.doubt = slots.doubt or doubt
        if doubt is None:
            self.nodes.append(node)
        weight = doubt is None and all(value.weight for value in node.inputs)
        check = doubt is None and (slots.checked or (node.path, info) not in self.seen)
        unwritten = {id(slot) for slot, _ in targets} if targets else None
        if unwritten:
            node.overwrites = list({slot.value: None for slot, _ in targets})
        for position, tensor in enumerate(results):
            if doubt is not None and not storage.is_plain(tensor):
                continue
            slot = slots.find(tensor)
            if slot is not None and not (unwritten and id(slot) in unwritten):
                continue  # a view that the schema does not declare
            value = Value(tensor.untyped_storage().nbytes())
            value.weight = weight
            if doubt is not None:
                value.doubt = doubt
            elif not (info.decides and not tensor.is_floating_point()):
                value.node = _mask_node(node, results[0], value) if info.masks and position else node
                value.name = node.path, info, occurrence, position
                value.wanted = superseded or self.choice.keeps_result(node, value.name)
                value.blank = info.allocates
                node.outputs.append((position, weakref.ref(value)))
            if slot is None:
                value.layout = storage.layout_of(tensor)
                slots.add(tensor, value)
            else:
                assert unwritten is not None
                unwritten.remove(id(slot))
                slots.replace(slot, tensor, value)
            if check:
                if info.functional:
                    wait_for_all(tensor)
                value.fingerprint = storage.checksum(tensor)
                value.defined = _is_defined(node, tensor, position)
            else:
                value.defined = doubt is not None


def _stand_in(node: OpNode, tensor: Tensor) -> bool:
    """Replace a first argument whose content is not read, so that replaying this node does not need it."""
    if not storage.is_plain(tensor):
        return False
    if node.info.reads_shape_only:
        node.args[0] = Blank(tensor, "meta")
        node.kwargs["device"] = node.kwargs.get("device") or tensor.device
        return True
    if node.kwargs.get("beta", 1) == 0 and not node.writes:
        node.args[0] = Blank(tensor, tensor.device)
        return True
    return False


def _mask_node(node: OpNode, result: Tensor, mask: Value) -> OpNode:
    """Draws a dropout mask alone, which spares a layer's last matmul a replay."""
    source = node.args[0]
    twin = OpNode(node.layer, node.path, node.info, node.args, node.kwargs)
    twin.args[0] = blank = Blank(result, result.device)
    blank.layout = source.layout  # CUDA's kernel orders its draws by the input's layout and alignment
    twin.draw = node.draw
    twin.outputs.append((1, weakref.ref(mask)))
    return twin


def _only_stored_to(node: OpNode, slot: Slot, tensor: Tensor, targets: Sequence[tuple[Slot, Tensor]]) -> bool:
    return (node.info.fills or node.info.fills_part) and any(tensor is target for _, target in targets)


def _is_defined(node: OpNode, tensor: Tensor, position: int) -> bool:
    """Whether every byte of the storage is a function of the inputs. Kernels pad their lesser results with anything."""
    covers = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
    if node.info.allocates or (position > 0 and not node.info.decides) or not (covers or node.writes):
        return False
    replaced = node.overwrites if node.info.fills and covers else ()
    return all(value.defined for value in node.inputs if value not in replaced)


def _leaves_device(args: Any, result: Tensor) -> bool:
    """A copy to the host may be asynchronous, and is never replayed (rule 10)."""
    return result.is_cpu and any(isinstance(item, Tensor) and not item.is_cpu for item in args)
