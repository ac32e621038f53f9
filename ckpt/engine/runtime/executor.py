"""Rebuilding dropped values during a backward.

A value is rebuilt when autograd first asks for it or for something made from it, and freed after its last use. Uses are
counted before anything runs, so no node runs twice in one backward. Rebuilding a whole layer at the first request would
be simpler, but `selective` would then peak as high as `full`.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Content, Node, Value
from ckpt.engine.parallel.units import Unit
from ckpt.engine.runtime.outer_modes import OwnMode, Unwatched
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.settings import Settings
from ckpt.errors import RecomputeError

_BY_ORDER = operator.attrgetter("order")


class Executor:
    """What one backward has rebuilt of one group of layers."""

    def __init__(self) -> None:
        self.borrowed: list[Unit] = []  # gathered for the nodes that are running
        self.clear()

    def clear(self) -> None:
        self.owner: object = None
        self.unread: set[int] = set()
        self.uses: dict[Value, int] = {}
        self.pending: set[Node] = set()
        self.rebuilt: dict[Value, Content] = {}
        self.comparing = True
        self.replay: Any = None  # in place of the rest, for a call that followed a routine

    def begin(self, owner: object, readers: Iterable[tuple[int, Value]]) -> None:
        """Autograd has moved on to another group, so whatever is left of the last belongs to branches it skipped."""
        self.clear()
        self.owner = owner
        for reader, value in readers:
            self.unread.add(reader)
            self._expect(value)

    def take(self, reader: int, value: Value, settings: Settings) -> Content:
        if reader in self.unread:
            self.unread.remove(reader)
        else:  # read again, as a custom Function may
            self._expect(value)
        if value not in self.rebuilt:
            try:
                with Unwatched() as modes, settings.restored():
                    watchers = [mode for mode in modes if not isinstance(mode, OwnMode)]
                    nodes = self._missing(value)
                    for node in nodes:
                        self._run(node, watchers, nodes)
            except BaseException:
                self.clear()
                raise
            finally:
                while self.borrowed:
                    self.borrowed.pop().release()
        content = self.rebuilt[value]
        self._release(value)
        return content

    def _expect(self, value: Value) -> None:
        uses, pending, stack = self.uses, self.pending, [value]
        while stack:
            value = stack.pop()
            node = value.node
            if node is not None and value.keep is None:
                uses[value] = uses.get(value, 0) + 1
                if node not in pending and value not in self.rebuilt:
                    pending.add(node)
                    stack.extend(node.inputs)

    def _release(self, value: Value) -> None:
        left = self.uses.get(value)
        if left == 1:
            del self.uses[value]
            self.rebuilt.pop(value, None)
        elif left:
            self.uses[value] = left - 1

    def _missing(self, value: Value) -> list[Node]:
        nodes: set[Node] = set()
        stack = [value]
        while stack:
            value = stack.pop()
            node = value.node
            if node is not None and value.keep is None and node not in nodes and value not in self.rebuilt:
                nodes.add(node)
                stack.extend(node.inputs)
        return sorted(nodes, key=_BY_ORDER)

    def _run(self, node: Node, watchers: Sequence[Any], batch: Sequence[Node]) -> None:
        contents: dict[Value, Content] = {}
        for value in node.inputs:
            if value.keep is not None:
                if (unit := value.keep.unit) is not None and not unit.is_gathered:
                    self._gather(unit, batch[batch.index(node) :])
                contents[value] = value.keep.fetch(), None
                if value in self.uses:  # it has only just been kept
                    self._release(value)
            elif value.node is not None:
                contents[value] = self.rebuilt[value]
                self._release(value)
            else:
                raise lost(node.layer)
        for value in node.overwrites:
            if value.keep is not None or value.saved or value in self.uses:  # rule 3
                contents[value] = storage.copy_storage(contents[value][0]), None
        results = node.run(contents, watchers)
        self.pending.discard(node)
        for position, ref in node.outputs:
            made = ref()
            if made is not None and made in self.uses and made not in self.rebuilt:
                self._check(node, made, results[position])
                self.rebuilt[made] = results[position], made.layout
                if made.rebuilds:
                    self._count_rebuild(made, results[position], node.layer)

    def _gather(self, unit: Unit, remaining: Sequence[Node]) -> None:
        """A unit that was prefetched for its own backward stays. That costs no more memory, and spares a gather."""
        needed = {value.keep.unit for node in remaining for value in node.inputs if value.keep is not None}
        for finished in [borrowed for borrowed in self.borrowed if borrowed not in needed]:
            self.borrowed.remove(finished)
            finished.release()
        if not unit.is_prefetched:
            self.borrowed.append(unit)
        unit.gather()

    def _count_rebuild(self, value: Value, tensor: Tensor, layer: str) -> None:
        """Nested groups: a layer's input that is rebuilt on the way to a later one is kept for the layers between."""
        value.rebuilds -= 1
        if not value.rebuilds:
            value.keep = Residual(tensor, layer)
            value.keep.seal()

    def _check(self, node: Node, value: Value, tensor: Tensor) -> None:
        if value.layout is not None and storage.layout_of(tensor) != value.layout:
            raise node.mismatch(f"another shape or layout ({list(tensor.shape)} for {list(value.layout[1])})")
        if self.comparing and value.fingerprint is not None and not storage.matches(tensor, value.fingerprint):
            if node.repeats_exactly:
                raise node.mismatch("other values")
            self.comparing = False  # two plain runs differ from here on too


# Each backward owns its workspaces, so they go when it ends or fails. Threads and streams do not share one, since
# nothing orders their work.
_WORKSPACES: weakref.WeakValueDictionary[tuple[int, int, int], Executor] = weakref.WeakValueDictionary()


def current_workspace(stream: int) -> Executor | None:
    """None outside a backward."""
    backward = internals.current_backward()
    if backward < 0:
        return None
    key = backward, threading.get_ident(), stream
    workspace = _WORKSPACES.get(key)
    if workspace is None:
        workspace = _WORKSPACES[key] = Executor()
        internals.after_backward(workspace.clear)
    return workspace


def lost(layer: str) -> RecomputeError:
    return RecomputeError(
        f"{layer}: a kernel that the tape cannot see overwrote a tensor that is needed for recomputing. The layer is "
        "checked on every call from now on, so run the step again; check='always' does that from the start."
    )
