"""All that is noted while one call of a layer runs: its graph, what autograd saved, and what stood in the way."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ckpt.compat import frames, internals
from ckpt.engine.capture.storages import RAW_FILL, UNSEEN_WRITE, Slot, Storages
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Node, Value
from ckpt.engine.parallel.wrappers import local_of
from ckpt.engine.partition.partitioners import Partitioner
from ckpt.engine.runtime.call_node import Read
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.saved import Group, Saved, SavedWrapper
from ckpt.plans import ValueName

SUBCLASS = "a tensor is sparse, nested, quantized or of a subclass"
COMMUNICATES = "the layer exchanges tensors with other ranks"


class Save:
    """One tensor that autograd saved."""

    __slots__ = ("handle", "nodes", "original", "slot", "value")

    def __init__(self, handle: Saved, tensor: Tensor) -> None:
        self.handle, self.original = weakref.ref(handle), weakref.ref(tensor)
        self.nodes = internals.nodes_created()
        self.slot: Slot | None = None  # stays None for a tensor that is not plain
        self.value: Value | None = None  # what it held when it was saved, if that is known

    def lies_in(self, slot: Slot) -> None:
        self.slot, self.value = slot, slot.value


class Intensive(NamedTuple):
    """A compute-intensive call, with all that a rerun needs in order to skip it."""

    function: Any
    occurrence: int  # of that function, in the layer
    result: Any  # with a `Read` in place of each tensor
    arguments: list[tuple[Read, Slot]]
    saves: range
    draw: Draw | None


class Recording:
    def __init__(self, storages: Storages, group: Group, partitioner: Partitioner, paths: dict[int, str]) -> None:
        self.layer, self.graph, self.checked = storages.layer, storages.graph, storages.checked
        self.storages, self.group, self.partitioner, self.paths = storages, group, partitioner, paths
        self.names_values = partitioner.needs_names or self.checked
        self.counts: dict[tuple[str, str], int] = {}  # by submodule and operator
        self.saves: list[Save] = []
        self.draws: list[Draw] = []
        self.peers: list[tuple[Any, bool]] = []  # each collective's group, and whether a replay may redo it
        self.attention: set[str] = set()  # the fused kernels that ran
        self.intensive: list[Intensive] | None = None  # listed only for a rerun that will skip them
        self.raw_attention = False  # a fused kernel ran inside a Function, so a rerun could not skip it
        self.unordered = False  # some kernel added in no fixed order
        self.altered = False  # an outer dispatch mode changed a result
        self.learnt = False  # a new kind of call ran under the dispatch mode
        self.met_new_function = False  # on a call that is not checked, where it cannot be learnt
        self.needs_operators = False  # something that matters ran outside every torch function

    def path(self) -> str:
        return frames.module_path(self.paths) if self.names_values else ""

    def occurrence(self, path: str, label: str, count: int = 1) -> int:
        first = self.counts.get((path, label), 0)
        self.counts[path, label] = first + count
        return first

    def product(self, node: Node, position: int, tensor: Tensor, name: ValueName | None) -> Value:
        """A value that `node` made, placed as the policy has it."""
        value = Value(tensor.untyped_storage().nbytes(), node, position, storage.layout_of(tensor))
        value.name = name
        self.place(value, node)
        return value

    def place(self, value: Value, node: Node) -> None:
        value.place(self.partitioner.place(node, value.name))
        if node.verdict is not None and node.verdict.passed is None and not self.partitioner.never_recomputes(node):
            value.held = True  # to compare with, when the node is tried out

    def save(self, tensor: Tensor) -> tuple[Saved, Save, Tensor]:
        """The handle for autograd, the note of it, and the tensor that kernels work on."""
        if type(tensor) is Tensor or (local := local_of(tensor)) is tensor:
            handle = Saved(tensor, self.group, self.layer)
        else:
            self.storages.meet_wrappers([tensor])
            handle, tensor = SavedWrapper(tensor, self.group, self.layer), local
        self.saves.append(save := Save(handle, tensor))
        return handle, save, tensor

    def data_assigned(self, tensor: Tensor) -> None:
        """Autograd holds a saved input as itself, so `tensor.data = ...` reaches the backward. Not so an output."""
        for save in self.saves:
            handle = save.handle() if save.original() is tensor else None
            if handle is not None and handle.value is None and internals.saved_as_input(tensor, save.nodes):
                version, moved = handle.version, internals.version_of(handle.tensor)
                handle.point_at(tensor)
                handle.version = internals.version_of(handle.tensor) - (moved - version)
                save.slot = self.storages.slot_of(tensor) if storage.is_plain(tensor) else None  # and not its `value`

    def handles(self) -> Iterator[tuple[int, Saved, Slot | None]]:
        """Those that autograd still holds, each with its place among all that were made."""
        for position, save in enumerate(self.saves):
            if (handle := save.handle()) is not None:
                yield position, handle, save.slot

    def close(self, outputs: Iterable[Tensor]) -> dict[Value, Tensor]:
        """The saved values, each with a view of it. A saved tensor means its storage's last content in the layer."""
        storages = self.storages
        saved = {slot: handle.tensor for _, handle, slot in self.handles() if slot and handle.value is None}
        returned = {slot: tensor for tensor in outputs if (slot := storages.find(tensor)) is not None}
        for slot, tensor in (*saved.items(), *returned.items()):
            if slot.parameter and not slot.written:
                continue
            if storages.observe(slot, tensor).blank and slot.value.nbytes:
                storages.make_opaque(slot, tensor, RAW_FILL)
            storages.hold(slot.value, tensor, None)
        for slot in list(storages.slots.values()):
            if (residual := slot.value.residual) is not None and not residual.copied:
                if residual.was_written():
                    storages.overwritten(slot, residual.tensor, UNSEEN_WRITE)
                elif self.checked and slot not in saved:
                    storages.observe(slot, residual.tensor)
        return {slot.value: tensor for slot, tensor in saved.items() if slot.argument or not slot.external}
