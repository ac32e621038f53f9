"""Recomputing dropped values during a backward.

A value is recomputed when autograd first asks for it or for something made from it, and freed after its last use. Uses
are counted before anything runs, so no node runs twice in one backward. Recomputing a whole layer at the first request
would be simpler, but `selective` would then peak as high as `full`.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Mapping, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Node, Value
from ckpt.engine.parallel.units import Unit
from ckpt.engine.runtime import outer_modes
from ckpt.engine.runtime.pending_residuals import publish
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.settings import Settings

_BY_ORDER, _WHOLE = operator.attrgetter("order"), operator.attrgetter("whole")


class Executor:
    """What one backward has recomputed of one group of layers."""

    def __init__(self, device: torch.device | None = None) -> None:
        """Threads and streams do not share one, since nothing orders their work. A CPU is given as None."""
        self.device, self.backward, self.thread = device, internals.current_backward(), get_ident()
        self.stream = device and internals.current_stream(device)
        self.borrowed: list[Unit] = []  # gathered for the nodes that are running
        self.clear()

    def clear(self) -> None:
        self.group: object = None
        self.unread: dict[int, Value] = {}  # by the `id` of the saved tensor that will ask for it
        self.uses: dict[Value, int] = {}
        self.pending: dict[Node, list[Value]] = {}  # each with those of its products that are needed
        self.batch: dict[Node, list[Value]] = {}  # those of them that are to run for the value that is asked for now
        self.recomputed: dict[Value, Tensor] = {}

    def is_current(self) -> bool:
        if self.backward != internals.current_backward() or self.thread != get_ident():
            return False
        return self.device is None or self.stream == internals.current_stream(self.device)

    def begin(self, group: object, readers: dict[int, Value]) -> None:
        """Autograd has moved on to another group, so whatever is left of the last belongs to branches it skipped."""
        self.clear()
        if self.device is not None:  # or to branches that ran on another stream, where no later group may come
            for other in list(_EXECUTORS.values()):
                if other.group is not group and (other.backward, other.thread) == (self.backward, self.thread):
                    other.clear()
        self.group, self.unread = group, readers
        self._expect(list(readers.values()))
        for part in sorted(filter(_WHOLE, self.pending), key=_BY_ORDER):
            self._merge(part)

    def take(self, reader: int, value: Value, may_write: bool = False) -> Tensor:
        """The value's own tensor. A reader that `may_write` gets a copy if some node has yet to read it."""
        if self.unread.pop(reader, None) is None:  # read again, as a custom Function may
            self._expect([value])
        recomputed = self.recomputed
        if value not in recomputed and value.residual is None:
            self._recompute([value])
        if left := self.uses.pop(value) - 1:
            self.uses[value] = left
        tensor = recomputed.get(value) if left else recomputed.pop(value, None)
        if tensor is None:
            tensor = self._fetch(value)
        if may_write and left and any(value in node.inputs for node in self.pending):
            return storage.copy_storage(tensor)
        return tensor

    def run_ahead(self, node: Node) -> None:
        """Now, and not when autograd first asks for one of its products."""
        self._recompute(list(self.pending.get(node, ())))

    def run_alone(self, node: Node) -> Mapping[int, Tensor]:
        """All the products of one node, outside any backward."""
        self._expect(list(node.inputs))
        self._recompute(list(node.inputs))
        moved = node.traits.settings.apply()
        try:
            return node.run(self._protected(node, self._read(node.inputs)))
        finally:
            Settings.revert(moved)

    def _expect(self, values: list[Value]) -> None:
        uses, pending = self.uses, self.pending
        for value in values:  # the list grows on the way
            if value in uses:
                uses[value] += 1
                continue
            uses[value] = 1
            if (node := value.node) is not None and value.residual is None:
                if node in pending:
                    pending[node].append(value)
                else:
                    pending[node] = [value]
                    values += node.inputs

    def _merge(self, part: Node) -> None:
        """A dropout's mask has a node of its own, which is not needed where the dropout's result is recomputed too."""
        whole = part.whole() if part.whole else None
        if whole is not None and whole in self.pending:
            for value in self.pending.pop(part):
                value.node = whole
                self.pending[whole].append(value)
            for value in part.inputs:
                self.uses[value] -= 1
                if not self.uses[value]:
                    del self.uses[value]

    def _recompute(self, values: list[Value]) -> None:
        pending, batch = self.pending, {}
        for value in values:  # the list grows on the way
            if (node := value.node) in pending and value not in self.recomputed:
                batch[node] = pending.pop(node)
                values += node.inputs
        self.batch, nodes = batch, sorted(batch, key=_BY_ORDER) if len(batch) > 1 else [*batch]
        try:
            if internals.count_modes() or internals.count_function_modes():
                with outer_modes.only_watching():
                    self._run_all(nodes)
            else:
                self._run_all(nodes)
        except BaseException:
            self.clear()
            raise
        finally:
            while self.borrowed:
                self.borrowed.pop().release()

    def _run_all(self, nodes: Sequence[Node]) -> None:
        recomputed, batch = self.recomputed, self.batch
        applied = covered = None
        moved: Any = ()
        try:
            for node in nodes:
                if (settings := node.traits.settings) is not covered and settings is not applied:
                    if moved:
                        Settings.revert(moved)
                    applied, covered, moved = settings, settings.without_autocast, settings.apply()
                if node.overwrites:
                    products = node.run(self._protected(node, self._read(node.inputs)))
                else:
                    products = node.run(self._read(node.inputs))
                for value in batch.pop(node):
                    recomputed[value] = products.get(value.position)  # type: ignore[assignment]
                    if value.layout is not None or value.rebuilds or value.position:
                        self._look_at(node, value)
                del products
        finally:
            if moved:
                Settings.revert(moved)

    def _read(self, values: list[Value]) -> list[Tensor]:
        """It counts as one use of each. The last use of a recomputed value frees it."""
        uses, recomputed, tensors = self.uses, self.recomputed, []
        for value in values:
            if left := uses.pop(value) - 1:
                uses[value] = left
            if value in recomputed:
                tensors.append(recomputed[value] if left else recomputed.pop(value))
            else:
                if (unit := value.residual.unit) is not None and not unit.is_gathered:
                    self._gather(unit)
                tensors.append(self._fetch(value))
        return tensors

    def _fetch(self, value: Value) -> Tensor:
        """A node may run on another stream than the one that allocated its input. Autograd orders the two, but the
        allocator would hand the memory on as soon as the residual is freed, while the node's kernel still waits.
        """
        residual = value.residual
        tensor: Tensor = residual.fetch()
        if self.device is not None and (residual.copied or not value.resident) and tensor.device == self.device:
            stream = torch.cuda.current_stream(self.device)
            if residual.made_on is not None and residual.made_on != stream:
                stream.wait_stream(residual.made_on)
            with internals.outside_modes():
                tensor.record_stream(stream)
        if residual.packed is not None and value in self.uses:  # unpacking is a copy, so it is done once
            self.recomputed[value] = tensor
        return tensor

    def _protected(self, node: Node, tensors: list[Tensor]) -> list[Tensor]:
        """With a copy in place of each input that the node overwrites and something else needs."""
        for value in node.overwrites:
            if value.residual is not None or value.saved or value in self.uses:
                copy = storage.copy_storage(tensors[node.inputs.index(value)])
                tensors = [copy if source is value else t for source, t in zip(node.inputs, tensors, strict=True)]
        return tensors

    def _gather(self, unit: Unit) -> None:
        """A unit that was prefetched for its own backward stays. That costs no more memory, and spares a gather."""
        needed = {value.residual.unit for node in self.batch for value in node.inputs if value.residual is not None}
        for finished in [borrowed for borrowed in self.borrowed if borrowed not in needed]:
            self.borrowed.remove(finished)
            finished.release()
        if not unit.is_prefetched:
            self.borrowed.append(unit)
        unit.gather()

    def _look_at(self, node: Node, value: Value) -> None:
        tensor: Tensor | None = self.recomputed[value]
        if tensor is None:
            raise node.mismatch("fewer tensors")
        if (expected := value.layout) is not None and not storage.is_equivalent(storage.layout_of(tensor), expected):
            raise node.mismatch(f"another shape or layout ({list(tensor.shape)} for {list(expected[1])})")
        if value.expected is not None and not storage.matches(tensor, value.expected):
            raise node.mismatch("other values")
        if value.rebuilds:  # nested groups: an input that is recomputed on the way to a later one is saved in time
            value.rebuilds -= 1
            if not value.rebuilds:
                value.residual = Residual(tensor, node.layer)
                value.residual.made_on = self.device and torch.cuda.current_stream(self.device)
                publish([value.residual])


# Each backward owns its executors, so they go when it ends or fails.
_EXECUTORS: weakref.WeakValueDictionary[Any, Executor] = weakref.WeakValueDictionary()


def executor_for(device: torch.device | None) -> Executor:
    """By backward, thread and stream. Outside a backward, each request gets one of its own."""
    if (backward := internals.current_backward()) < 0:
        return Executor(device)
    key = backward, get_ident(), device, device and internals.current_stream(device)
    executor = _EXECUTORS.get(key)
    if executor is None:
        executor = _EXECUTORS[key] = Executor(device)
        internals.after_backward(executor.clear)
    return executor
