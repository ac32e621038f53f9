"""Recomputing dropped values during a backward.

A value is recomputed when autograd first asks for it or for something made from it, and freed after its last use. Uses
are counted before anything runs, so no node runs twice in one backward. Recomputing a whole layer at the first request
would be simpler, but `selective` would then peak as high as `full`.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Content, Node, Value
from ckpt.engine.parallel.units import Unit
from ckpt.engine.runtime import outer_modes
from ckpt.engine.runtime.residual import Residual, publish

_BY_ORDER = operator.attrgetter("order")


class Executor:
    """What one backward has recomputed of one group of layers."""

    def __init__(self) -> None:
        self.borrowed: list[Unit] = []  # gathered for the nodes that are running
        self.clear()

    def clear(self) -> None:
        self.group: object = None
        self.unread: set[int] = set()
        self.uses: dict[Value, int] = {}
        self.pending: dict[Node, list[Value]] = {}  # each with those of its products that are needed
        self.recomputed: dict[Value, Content] = {}

    def begin(self, group: object, readers: Iterable[tuple[int, Value]]) -> None:
        """Autograd has moved on to another group, so whatever is left of the last belongs to branches it skipped."""
        self.clear()
        self.group = group
        for reader, value in readers:
            self.unread.add(reader)
            self._expect(value)
        for part in [node for node in self.pending if node.whole is not None]:
            self._merge(part)

    def take(self, reader: int, value: Value, layout: storage.Layout | None, may_write: bool = False) -> Tensor:
        if reader in self.unread:
            self.unread.remove(reader)
        else:  # read again, as a custom Function may
            self._expect(value)
        try:
            if internals.count_modes() or internals.count_function_modes():
                with outer_modes.only_watching():
                    return self._take(value, layout, may_write)
            return self._take(value, layout, may_write)
        except BaseException:
            self.clear()
            raise
        finally:
            while self.borrowed:
                self.borrowed.pop().release()

    def run_alone(self, node: Node) -> Mapping[int, Tensor]:
        """All the products of one node, outside any backward."""
        for value in node.inputs:
            self._expect(value)
        for value in node.inputs:
            self._recompute(value)
        return node.run(self._contents(node, [node]))

    def _take(self, value: Value, layout: storage.Layout | None, may_write: bool) -> Tensor:
        self._recompute(value)
        tensor, found = self.recomputed[value] if value.residual is None else value.residual.fetch()
        self._release(value)
        if layout is None:
            return tensor
        if may_write and any(value in node.inputs for node in self.pending):
            tensor, found = storage.copy_storage(tensor), None
        return tensor if found == layout else storage.view_of(tensor, layout)

    def _expect(self, value: Value) -> None:
        uses, pending, stack = self.uses, self.pending, [value]
        while stack:
            value = stack.pop()
            if value in uses:
                uses[value] += 1
                continue
            uses[value] = 1
            if value.residual is None and (node := value.node) is not None:
                if node in pending:
                    pending[node].append(value)
                else:
                    pending[node] = [value]
                    stack += node.inputs

    def _merge(self, part: Node) -> None:
        """A dropout's mask has a node of its own, which is not needed where the dropout's result is recomputed too."""
        whole = part.whole and part.whole()
        if whole in self.pending:
            for value in self.pending.pop(part):
                value.node = whole
                self.pending[whole].append(value)
            for value in part.inputs:
                self._release(value)

    def _release(self, value: Value) -> None:
        left = self.uses[value] - 1
        if left:
            self.uses[value] = left
        else:
            del self.uses[value]
            self.recomputed.pop(value, None)

    def _recompute(self, value: Value) -> None:
        recomputed, missing, stack = self.recomputed, set(), [value]
        while stack:
            value = stack.pop()
            if value.residual is None and value not in recomputed and (node := value.node) not in missing:
                assert node is not None, "a value is dropped only if all its sources are available"
                missing.add(node)
                stack += node.inputs
        nodes = sorted(missing, key=_BY_ORDER)
        for node in nodes:
            self._run(node, nodes)

    def _run(self, node: Node, batch: Sequence[Node]) -> None:
        products = node.run(self._contents(node, batch))
        for value in self.pending.pop(node):
            tensor = products.get(value.position)
            if tensor is None:
                raise node.mismatch("fewer tensors")
            layout = storage.layout_of(tensor)
            if value.layout is not None and layout != value.layout and not storage.is_equivalent(layout, value.layout):
                raise node.mismatch(f"another shape or layout ({list(tensor.shape)} for {list(value.layout[1])})")
            if value.checksum is not None and not storage.matches(tensor, value.checksum):
                raise node.mismatch("other values")
            self.recomputed[value] = tensor, layout
            if value.rebuilds:
                self._count_rebuild(value, tensor, node.layer)

    def _contents(self, node: Node, batch: Sequence[Node]) -> dict[Value, Content]:
        contents: dict[Value, Content] = {}
        for value in node.inputs:
            if (residual := value.residual) is None:
                contents[value] = self.recomputed[value]
            else:
                if residual.unit is not None and not residual.unit.is_gathered:
                    self._gather(residual.unit, batch[batch.index(node) :])
                contents[value] = residual.fetch()
            self._release(value)
        for value in node.overwrites:
            if value.residual is not None or value.saved or value in self.uses:
                contents[value] = storage.copy_storage(contents[value][0]), None
        return contents

    def _gather(self, unit: Unit, remaining: Sequence[Node]) -> None:
        """A unit that was prefetched for its own backward stays. That costs no more memory, and spares a gather."""
        needed = {value.residual.unit for node in remaining for value in node.inputs if value.residual is not None}
        for finished in [borrowed for borrowed in self.borrowed if borrowed not in needed]:
            self.borrowed.remove(finished)
            finished.release()
        if not unit.is_prefetched:
            self.borrowed.append(unit)
        unit.gather()

    def _count_rebuild(self, value: Value, tensor: Tensor, layer: str) -> None:
        """Nested groups: a layer's input that is recomputed on the way to a later one is saved for those between."""
        value.rebuilds -= 1
        if not value.rebuilds:
            value.residual = Residual(tensor, layer)
            publish([value.residual])


# Each backward owns its executors, so they go when it ends or fails. Threads and streams do not share one, since
# nothing orders their work.
_EXECUTORS: weakref.WeakValueDictionary[tuple[int, int, int], Executor] = weakref.WeakValueDictionary()


def current_executor(device: torch.device) -> Executor | None:
    """None outside a backward."""
    backward = internals.current_backward()
    if backward < 0:
        return None
    key = backward, threading.get_ident(), internals.current_stream(device)
    executor = _EXECUTORS.get(key)
    if executor is None:
        executor = _EXECUTORS[key] = Executor()
        internals.after_backward(executor.clear)
    return executor
