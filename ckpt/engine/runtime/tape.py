"""The record of one call of a layer: flat lists, to which the forward only appends.

NOTE [The tape]
A value is known by its index. `entries` says how each came to be, and `nodes` has what is needed to run it again. For
`y = gelu(linear(x, w))` and then `a, b = y.var_mean(-1)`:

    index  entries  nodes     meaning
    0      ()       None      set aside for a rerun of the whole layer
    1      None     None      x, which no node makes
    2      None     None      w
    3      (1, 2)   linear    a node that reads 1 and 2, and its first result
    4      (3,)     gelu      y
    5      (4,)     var_mean  a
    6      5        None      b, a further product of node 5

`entries` holds no function, size or tensor, so calls that differ only in those share a cached `Schedule`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

from ckpt.engine.graph.checksums import Checksum
from ckpt.engine.graph.opaque import Opaque
from ckpt.engine.graph.sketch import Sketch
from ckpt.engine.graph.storage import Layout
from ckpt.engine.graph.values import Site
from ckpt.engine.runtime.node import TapeNode
from ckpt.engine.runtime.residual import Listing, Residual
from ckpt.engine.runtime.variables import Variables
from ckpt.engine.schedule.requests import Entry
from ckpt.engine.schedule.schedule import Schedule, Structure
from ckpt.plans import ValueName

NO_RESULT = -1  # the size of a node's entry that stands for no value
_next_in_order = itertools.count().__next__


class EarlierOutput:
    """A layer's output that the next layer need not keep as its input, since it can be recomputed from this tape."""

    rebuilds = 0  # under nested groups, it gets a residual once it has been recomputed this many times
    residual: Residual | None = None

    def __init__(self, tape: Tape, value: int) -> None:
        self.tape, self.value, self.sources = tape, value, tape.sources_of(value)


class Tape:
    schedule: Schedule | None = None  # set when the layer ends
    replay: Callable[[], Any] = type(None)  # a weak reference to the last `executor.Replay` of it
    variables: Variables = ()  # as they were at the layer's end
    has_lost = False  # some value may have neither a residual nor a node

    def __init__(self, layer: str, droppable: bool = False) -> None:
        self.layer, self.droppable, self.order = layer, droppable, _next_in_order()
        self.entries: list[Entry] = [()]
        self.nodes: list[Any] = [None]
        self.sizes = [NO_RESULT]  # in bytes
        self.positions: dict[int, int] = {}  # of each value among its node's products, unless it is the first result
        self.parts: list[int] = []  # nodes that run only a part of a call; the next node runs more of it
        self.other_makers: dict[int, int | None] = {}  # values that their own entry is not to make again
        self.opaque: dict[int, Opaque] = {}  # why no node can make a value
        # While the layer runs, the tape holds these. From then on, the dropped tensors that need them do.
        self.residuals: dict[int, Residual] = {}
        self.earlier_outputs: dict[int, EarlierOutput] = {}
        self.temporary: set[int] = set()  # those residuals that are only to last until the layer ends
        self.listing = Listing()  # weak references to the residuals,
        self.earlier_listing: dict[int, ref[EarlierOutput]] = {}  # and to the earlier outputs
        # The rest is noted only for some values: those that a partitioner may save, or that are to be compared.
        self.weights: set[int] = set()  # they are computed only from parameters and buffers
        self.names: dict[int, ValueName] = {}
        self.sites: dict[int, Site] = {}  # of nodes
        self.layouts: dict[int, Layout] = {}
        self.expected: dict[int, Checksum | Sketch] = {}

    @staticmethod
    def holding(residual: Residual) -> Tape:
        """One whose only value, 1, is this residual's."""
        tape = Tape(residual.layer)
        tape.listing[tape.add_source(residual.nbytes)] = ref(residual)
        tape.schedule = Schedule(tape.structure([1])._replace(held=(1,)))
        return tape

    def add_source(self, nbytes: int, entry: int | None = None) -> int:
        """A value that no node makes, or else a further product of the node `entry`."""
        self.entries.append(entry)
        self.nodes.append(None)
        self.sizes.append(nbytes)
        return len(self.sizes) - 1

    def add_node(self, node: TapeNode, inputs: Iterable[int]) -> int:
        self.entries.append(tuple(inputs))
        self.nodes.append(node)
        self.sizes.append(NO_RESULT)
        return len(self.sizes) - 1

    def add_product(self, node: int, position: int, nbytes: int) -> int:
        if not position and node == len(self.sizes) - 1 and self.sizes[node] == NO_RESULT:
            self.sizes[node] = nbytes
            return node
        self.positions[value := self.add_source(nbytes, node)] = position
        return value

    def inputs_of(self, node: int) -> tuple[int, ...]:
        return self.entries[node]  # type: ignore[return-value]

    def maker_of(self, value: int) -> int | None:
        """Whether or not that node's inputs are still to be had. A schedule knows that too."""
        if value in self.other_makers:
            return self.other_makers[value]
        entry = self.entries[value]
        return value if type(entry) is tuple else entry  # type: ignore[return-value]

    def has_source(self, value: int) -> bool:
        return value in self.residuals or value in self.earlier_outputs or self.maker_of(value) is not None

    def residual_of(self, value: int) -> Residual | None:
        """After the layer's end."""
        return self.listing[value]() if value in self.listing else None

    def is_read(self, value: int) -> bool:
        return any(type(entry) is tuple and value in entry for entry in self.entries[value + 1 :])

    def forget_maker(self, value: int) -> None:
        """From now on it can only be saved."""
        self.other_makers[value] = None
        self.temporary.discard(value)
        self.has_lost = self.has_lost or value not in self.residuals

    def structure(self, wanted: Iterable[int], holdable: Iterable[int] = ()) -> Structure:
        held = tuple(itertools.filterfalse(self.temporary.__contains__, self.residuals))
        return Structure(
            tuple(self.entries),
            tuple(self.parts),
            tuple(self.other_makers.items()),
            held,
            tuple(self.earlier_outputs),
            (*self.temporary, *holdable),
            frozenset(wanted),
            self.droppable,
        )

    def sources_of(self, value: int) -> object:
        """For a dropped tensor to hold: the residuals that this value is recomputed from."""
        assert self.schedule is not None
        return self.schedule.sources_of[value](self.all_sources())

    def all_sources(self) -> dict[int, Any]:
        return self.residuals | self.earlier_outputs if self.earlier_outputs else self.residuals

    def seal(self) -> None:
        """The layer has ended, and each dropped tensor holds its sources."""
        assert self.schedule is not None
        self.residuals, self.earlier_outputs, nodes = {}, {}, self.nodes
        for index in self.schedule.unused_nodes:
            nodes[index] = None
