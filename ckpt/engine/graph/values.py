"""The graph of one layer call: values, the nodes that make them, and where each value is placed.

Links point only from a value towards its sources, so reference counts free the graph as the backward goes.
"""

from __future__ import annotations

import enum
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import Kind
from ckpt.engine.graph.sketch import Sketch, tolerance_for
from ckpt.engine.graph.storage import Checksum, Layout
from ckpt.errors import RecomputeError
from ckpt.plans import ValueName

# A node's products are numbered: its results from 0, and from these the tensors that it saved or wrote to.
SAVES, ARGUMENTS = 1 << 20, 1 << 21

next_in_order = itertools.count().__next__


class Placement(enum.Enum):
    SAVE = "held from the forward to the backward"
    RECOMPUTE = "made again by its node"


SAVE, RECOMPUTE = Placement.SAVE, Placement.RECOMPUTE  # Python 3.11 is slow to look up a member


class Value:
    """The content of a storage between two writes. A view is no value of its own, only a layout on one.

    Its *own tensor* is the one that its node returned, or that the layer was first given. Once its layer has ended it
    has a residual, or a node that can make it again, or it is lost and nothing needs it.
    """

    name: ValueName | None = None
    residual: Any = None  # a `runtime.residual.Residual`
    placement = Placement.RECOMPUTE
    read = False  # some node reads it
    saved = False  # autograd saved it
    weight = False  # it owes nothing to the layer's arguments
    resident = False  # it is a weight or a buffer itself, and so is there anyway
    blank = False  # fresh from `empty`
    opaque: str | None = None  # why no node can make it, if running the whole layer again could
    # These four are set on a checked call. See NOTE [Checksums and sketches].
    comparable = True  # no uninitialised byte had a part in it, as a kernel's padding would be
    tolerance = 0.0  # above zero if a kernel that adds in no fixed order may have had a part in it
    checksum: Checksum | None = None  # shows a write while its layer runs
    expected: Checksum | Sketch | None = None  # what a recomputed tensor is compared with
    position = 0  # among its node's products
    layout: Layout | None = None  # of its own tensor, on a call that looks closely
    rebuilds = 0  # under nested groups, it is saved once it has been recomputed this many times

    def __init__(self, nbytes: int, node: Node | None = None) -> None:
        self.nbytes, self.node, self.placement = nbytes, node, SAVE if node is None else RECOMPUTE

    @property
    def available(self) -> bool:
        return self.residual is not None or self.node is not None

    def prepare_check(self, tensor: Tensor, sources: Sequence[Value], comparable: bool, unordered: bool) -> None:
        """The two flags are of the kernel that has just made `tensor` from `sources`."""
        self.comparable = comparable and all(source.comparable for source in sources)
        self.tolerance = max((source.tolerance for source in sources), default=0.0)
        if self.tolerance or unordered:
            self.tolerance = max(self.tolerance, tolerance_for(tensor.dtype))
        self.checksum = storage.checksum(tensor)
        if self.comparable:
            self.expected = storage.sketch(tensor, self.tolerance) if self.tolerance else self.checksum


class Verdict:
    """Whether code that is not torch's own gave the same bytes when it was called again. None until it is tried."""

    passed: bool | None = None
    unordered = False  # the two results differed by rounding alone, as sums in no fixed order do

    def reason_to_save(self, name: str) -> str:
        """Empty where running the whole layer again would do no better."""
        if self.passed is None:
            return f"{name} has not been tried out"
        return "" if self.unordered else f"{name} gives other results when it is called again"


@dataclass(kw_only=True, eq=False)
class Traits:
    """What nodes of one kind have in common."""

    label: str = ""
    kind: Kind = Kind.CHEAP
    softmax: bool = False
    sums: bool = False
    attention_core: bool = False  # unfused attention in one call, up to its last product
    verdict: Verdict | None = None
    settings: Any = None  # the `runtime.settings.Settings` that it runs under


class Node:
    """Something that can run again: a torch call, an operator, a custom Function or a whole layer."""

    path = ""  # of the submodule that ran it; this and the next are set only where values get names
    compute_intensive = False
    overwrites: Sequence[Value] = ()  # `run` may write to these inputs, and gets copies of those that others need
    whole: weakref.ref[Node] | None = None  # for a part of a call: the node that makes the same products and more

    def __init__(self, layer: str, inputs: list[Value], traits: Traits) -> None:
        self.layer, self.inputs, self.traits = layer, inputs, traits
        self.order = next_in_order()

    def run(self, tensors: list[Tensor]) -> Mapping[int, Tensor]:
        """From its inputs' own tensors to its products by position, with no autograd history."""
        raise NotImplementedError

    def mismatch(self, difference: str) -> RecomputeError:
        site = f"{self.traits.label} in {self.path}" if self.path else self.traits.label
        return RecomputeError(
            f"{self.layer}: replaying {site} gave {difference} than in the forward. A weight or an input "
            "was probably changed through .data or a raw pointer in between; make that change after the backward."
        )


class Graph:
    """Both lists have sources first. The recorder, the planner and the compiler all describe a layer with one."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.nodes: list[Node] = []

    def products(self) -> dict[Node, list[Value]]:
        made: dict[Node, list[Value]] = {node: [] for node in self.nodes}
        for value in self.values:
            if value.node in made:
                made[value.node].append(value)
        return made

    def needed_for(self, roots: Iterable[Value]) -> set[Value]:
        """These, and what recomputing them reads. It does not follow a value into an earlier layer."""
        needed = set(roots)
        for value in reversed(self.values):
            if value in needed and (node := value.node) is not None:
                needed.update(node.inputs)
        return needed


def reachable(values: Iterable[Value]) -> set[Value]:
    """These, and all that recomputing them reads, through any number of layers."""
    found: set[Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending.extend(value.node.inputs if value.node is not None else ())
    return found
