"""All that is noted while one call of a layer runs: its graph, what autograd saved, and what stood in the way."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from operator import call
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from ckpt.compat import frames, internals
from ckpt.engine.capture.storages import NO_TENSOR, RAW_FILL, UNSEEN_WRITE, Slot, Storages
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import SAVE, Node, Value
from ckpt.engine.parallel.evicted import EVICTED, WeightView
from ckpt.engine.partition.partitioners import Partitioner
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.saved import Group, Saved

COMMUNICATES = "the layer exchanges tensors with other ranks"


class Result(NamedTuple):
    value: Value
    requires_grad: bool


class Intensive(NamedTuple):
    """A compute-intensive call, with all that a rerun needs in order to skip it."""

    function: Any
    occurrence: int  # of that function, in the layer
    result: Any  # with a `Result` in place of each tensor
    arguments: list[tuple[Value, Slot]]
    saves: range
    draw: Draw | None


class Recording:
    intensive: list[Intensive] | None = None  # listed only for a rerun that will skip them
    raw_attention = False  # a fused kernel ran inside a Function, so a rerun could not skip it
    altered = False  # an outer dispatch mode changed a result
    learnt = False  # a new kind of call ran under the dispatch mode
    has_untried = False  # some custom Function or operator has yet to be tried out
    needs_check = False  # it is not checked itself, and met what only a checked call can learn, such as a new Function
    drew_in_graph = False  # see `Draw.is_in_graph`
    needs_operators = False  # something that matters ran outside every torch function
    assigns_data = False  # to a tensor that autograd had saved
    last_unsettled = -1  # the last save that may have been written to after it was made

    def __init__(self, storages: Storages, group: Group, partitioner: Partitioner, paths: dict[int, str]) -> None:
        self.layer, self.graph, self.checked = storages.layer, storages.graph, storages.checked
        self.storages, self.group, self.partitioner, self.paths = storages, group, partitioner, paths
        self.names_values = partitioner.needs_names or self.checked
        self.counts: dict[tuple[str, str], int] = {}  # by submodule and operator
        self.saves: list[weakref.ref[Saved]] = []
        self.dropped: list[Value] = []  # before the layer ended
        self.read_by_tiles: list[Value] = []  # see `tiling/recording.py`
        self.redone: list[Value] = []  # those of compute-intensive nodes that are not saved
        self.draws: list[Draw] = []
        self.evicted: set[int] = set()  # the `id` of each weight that its hooks must bring back
        self.peers: list[tuple[Any, bool]] = []  # each collective's group, and whether a replay may redo it
        self.attention: set[str] = set()  # the fused kernels that ran

    def path(self) -> str:
        return frames.module_path(self.paths) if self.names_values else ""

    def occurrence(self, path: str, label: str, count: int = 1) -> int:
        first = self.counts.get((path, label), 0)
        self.counts[path, label] = first + count
        return first

    def place(self, value: Value, node: Node, own: Tensor) -> None:
        """As the policy has it. One whose node has yet to be tried out is held too, to compare with."""
        if (placement := self.partitioner.place(node, value.name)) is SAVE:
            value.placement = placement
            self.storages.hold(value, own)
        elif node.compute_intensive:
            self.redone.append(value)
        if (verdict := node.traits.verdict) is not None and not verdict.passed:
            self.has_untried = True
            if placement is not SAVE and not self.partitioner.never_recomputes(node):
                self.storages.hold(value, own)

    def forget_saves(self, count: int) -> None:
        """Of a call whose result is thrown away, since it is to run again."""
        del self.saves[len(self.saves) - count :]

    def handles(self) -> list[Saved]:
        """Those that autograd still holds."""
        return [*filter(None, map(call, self.saves))]

    def assign_data(self, tensor: Tensor, data: Tensor) -> None:
        """Autograd holds a saved input as itself, so `tensor.data = ...` reaches the backward. Not so an output.

        A weight stays as itself, since a hook may fill it again ahead of the backward. If it is emptied, the backward
        can only want what it held, so that is recomputed.
        """
        handles = [handle for handle in self.handles() if handle.tensor is tensor]
        handles = [handle for handle in handles if type(handle.wrapping) is not WeightView]
        outputs = list(internals.saved_by(tensor.grad_fn)) if handles and tensor.grad_fn else []
        is_weight = isinstance(tensor, Parameter)
        for handle in handles:
            if any(handle is output for output in outputs) or (is_weight and data.numel() < tensor.numel()):
                handle.tensor = tensor.detach()
        if storage.is_plain(tensor) and (slot := self.storages.find(tensor)) is not None:
            slot.own = NO_TENSOR
        tensor.data = data
        if storage.is_plain(tensor) and (slot := self.storages.find(tensor)) is not None and not slot.external:
            slot.version = max(slot.version, internals.version_of(tensor))  # it brings its own version counter
            slot.own = NO_TENSOR
        for handle in handles:
            self.assigns_data = self.assigns_data or not is_weight
            if handle.tensor is tensor:
                handle.slot = self.storages.slot_of(tensor) if storage.is_plain(tensor) and not is_weight else None

    def evict(self, weight: Tensor) -> None:
        """See NOTE [Evicted weights]."""
        storages = self.storages
        slot = storages.find(weight) if storage.is_plain(weight) and weight.numel() else None
        if slot is not None and (slot.value.node is not None or (storages.has_dropped and slot.value.read)):
            return
        self.evicted.add(id(weight))
        if slot is None:
            return
        for handle in self.handles():
            is_held = handle.value is None and handle.wrapping is None and storage.is_plain(handle.tensor)
            if is_held and (view := WeightView.of(self.layer, weight, handle.tensor)):
                handle.tensor, handle.version = weight, internals.version_of(weight)
                handle.wrapping, handle.slot = view, None
        slot.value.residual = slot.origin = None
        storages.entered = [other for other in storages.entered if other is not slot]
        storages.has_lost, storages.opaque = True, storages.opaque or EVICTED

    def close(self, outputs: Iterable[Tensor]) -> tuple[list[Saved], list[Saved]]:
        """Look for writes that no later read has shown, since a saved tensor means its storage's last content.

        Returns the handles of activations that have yet to be dropped, and those of tensors that are not plain or are
        buffers which the layer wrote to. Any other saved weight or buffer is left as it is.
        """
        storages, checked, version = self.storages, self.checked, internals.counter_of
        activations, others = [], []
        for handle in self.handles():
            if (slot := handle.slot) is None:
                if handle.value is None:
                    others.append(handle)
            elif not slot.resident:
                activations.append(handle)
                if checked or version(handle.tensor) != slot.version or slot.value.blank:
                    self._look_at(slot, handle.tensor)
            elif slot.written:
                others.append(handle)
                self._look_at(slot, handle.tensor)
            else:
                handle.slot = None
        for tensor in outputs:
            if (slot := storages.find(tensor)) is not None and not slot.parameter:
                self._look_at(slot, tensor)
                storages.watch(slot, tensor)
        for value in [value for value in storages.held if checked or not value.resident]:
            residual = value.residual
            if residual is not None and not residual.copied and ((written := residual.was_written()) or checked):
                slot = storages.find(residual.tensor)
                if slot is not None and slot.value is value and written:
                    storages.overwritten(slot, residual.tensor, UNSEEN_WRITE)
                elif slot is not None and slot.value is value:
                    storages.observe(slot, residual.tensor)
        return activations, others

    def _look_at(self, slot: Slot, tensor: Tensor) -> None:
        if self.storages.observe(slot, tensor).blank and slot.value.nbytes:
            self.storages.make_opaque(slot, tensor, RAW_FILL)

    def release(self, handles: Iterable[Saved]) -> None:
        """A saved result holds its autograd node, which holds its handle: a cycle that no collector sees."""
        for handle in handles:
            handle.slot = None
            if (tensor := handle.tensor) is not None and internals.grad_fn_of(tensor) is not None:
                handle.tensor = tensor.detach()
