"""A layer as a graph of objects, for the code that chooses what to save: partitioners, `auto` and the planner.

A steady step builds none. The recorder writes a tape, and `runtime/tape_graph.py` turns that into a graph on demand.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt.engine.graph.op_info import Kind
from ckpt.engine.graph.opaque import ERRATIC, Opaque
from ckpt.engine.graph.storage import Layout
from ckpt.plans import ValueName

# A node's products are numbered: its results from 0, and from these the tensors that it saved or wrote to.
SAVES, ARGUMENTS = 1 << 20, 1 << 21


class Placement(enum.Enum):
    SAVE = "held from the forward to the backward"
    RECOMPUTE = "made again by its node"


SAVE, RECOMPUTE = Placement.SAVE, Placement.RECOMPUTE  # Python 3.11 is slow to look up a member


class Verdict:
    """Whether code that is not torch's own gave the same bytes when it was called again. None until it is tried."""

    passed: bool | None = None
    unordered = False  # the two results differed by rounding alone, as sums in no fixed order do

    def reason_to_save(self, name: str) -> Opaque:
        if self.passed is None:
            return Opaque(f"{name} has not been tried out")
        return ERRATIC if self.unordered else Opaque(f"{name} gives other results when it is called again")


@dataclass(kw_only=True, eq=False)
class Traits:
    """What nodes of one kind have in common."""

    label: str = ""
    kind: Kind = Kind.CHEAP
    softmax: bool = False
    sums: bool = False
    attention_core: bool = False  # unfused attention in one call, up to its last product
    is_simple: bool = False  # it makes one tensor from its inputs, with no write, blank, draw or grad mode
    verdict: Verdict | None = None
    settings: Any = None  # the `runtime.settings.Settings` that it runs under


class Site:
    """What a partitioner is told of a node while the layer is still running."""

    def __init__(self, traits: Traits, path: str = "", compute_intensive: bool = False) -> None:
        self.traits, self.compute_intensive = traits, compute_intensive
        self.path = path  # of the submodule that ran it


class Node(Site):
    """Something that can run again: a torch call, an operator, a custom Function or a whole layer."""

    index = 0  # on its tape
    whole: Node | None = None  # for a part of a call: the node that makes the same products and more
    views: Mapping[int, Layout] | None = None  # by place, for the inputs that it reads through a view

    def __init__(self, inputs: list[Value], traits: Traits, path: str = "", compute_intensive: bool = False) -> None:
        super().__init__(traits, path, compute_intensive)
        self.inputs = inputs


class Value:
    """The content of a storage between two writes. A view is no value of its own, only a layout on one.

    Its *own tensor* is the one that its node returned, or that the layer was first given.
    """

    index = 0  # on its tape
    position = 0  # among its node's products
    name: ValueName | None = None
    layout: Layout | None = None  # of its own tensor, where that was noted
    held = False  # it has a residual
    weight = False  # it is computed only from parameters and buffers
    opaque = False  # the layer made it, with code that no node can repeat

    def __init__(self, nbytes: int, node: Node | None = None) -> None:
        self.nbytes, self.node = nbytes, node


class Graph:
    """Both lists have sources first. A tape and the compiler's graph of a layer are both described with one."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.nodes: list[Node] = []

    def products(self) -> dict[Node, list[Value]]:
        made: dict[Node, list[Value]] = {node: [] for node in self.nodes}
        for value in self.values:
            if value.node in made:
                made[value.node].append(value)
        return made

    def values_at(self, indices: Iterable[int]) -> set[Value]:
        chosen = set(indices)
        return {value for value in self.values if value.index in chosen}

    def needed_for(self, roots: Iterable[Value]) -> set[Value]:
        """These, and what recomputing them reads."""
        needed = set(roots)
        for value in reversed(self.values):
            if value in needed and (node := value.node) is not None:
                needed.update(node.inputs)
        return needed
