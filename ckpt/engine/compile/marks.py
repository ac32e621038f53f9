"""Marks for the compiler's partitioner: which operators of a traced layer the backward runs again.

torch's selective checkpoint asks about one operator at a time, and so cannot tell a weight's product from attention's,
or find an attention core. Here the traced layer becomes the engine's own kind of graph, and is partitioned alike.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, fx

from ckpt.compat import compiler
from ckpt.engine.graph.op_info import OP_INFO, Kind, OpInfo
from ckpt.engine.graph.values import Graph, Node, Traits, Value
from ckpt.engine.partition.partitioners import cheapest_to_save
from ckpt.engine.partition.parts import nodes_in
from ckpt.engine.parts import Parts

_HANDED_OVER = (
    "ckpt_handed_over"  # on a layer's output: the nodes to recompute if it is dropped, and the group's length
)
_MASK_PADDING = 16  # attention pads a mask's rows to a multiple of at most this
_EFFECTS = ("higher_order::with_effects", "higher_order::print")


class _Operator(Node):
    """Only the compiler runs it."""

    def __init__(self, inputs: list[Value], path: str, info: OpInfo) -> None:
        super().__init__(inputs, Traits(kind=info.kind, softmax=info.softmax, sums=info.sums), path)
        self.info = info
        self.made: list[Value] = []


class TracedLayer:
    """One call of a layer in a graph of operators. There a value is never written to, and is known by its node."""

    def __init__(
        self, name: str, paths: Mapping[fx.Node, str], weights: Collection[fx.Node], overwritten: Collection[fx.Node]
    ) -> None:
        """`paths` has the layer's nodes in order. `weights` and `overwritten` are among their inputs."""
        self.name, self.weights = name, weights
        self.graph = Graph()
        self.values: dict[fx.Node, Value] = {}  # a view has that of its base
        self.inputs: list[fx.Node] = []
        self.operators: dict[_Operator, list[fx.Node]] = {}  # with the nodes that pick its results or view them
        self.unrepeatable: set[_Operator] = set()
        self.keeps_draws = False  # against the policy
        self._stuck_draws: set[_Operator] = set()
        self._recomputed: set[_Operator] = set()
        self._picked_from: dict[fx.Node, _Operator] = {}
        for node, path in paths.items():
            self._add(node, path)
        self._protect([_base(node) for node in overwritten])
        if paths and (draw := compiler.shield_seeds(next(iter(paths)).graph)) is not None:
            self._keep_draw(draw)

    def _keep_draw(self, draw: fx.Node) -> None:
        """Of a dropout, only the mask is then needed."""
        masks = [user for user in draw.users if getattr(compiler.result_of(user), "dtype", None) is torch.bool]
        self.unrepeatable.update(op for op, nodes in self.operators.items() if nodes[0] in (draw, *masks))

    def _protect(self, overwritten: list[fx.Node]) -> None:
        """The forward ends by writing to the graph's own inputs, so the backward cannot start from them."""
        stale = set(self._values_of(node for node in overwritten if node.op == "placeholder"))
        self.unrepeatable.update(op for op in self.operators if stale.intersection(op.inputs))
        for node in overwritten:
            if node.op != "placeholder" and _HANDED_OVER not in node.meta:  # such as the compiler's copy of an input
                compiler.set_recomputed(node, False)

    def sizes(self, saved: Collection[fx.Node]) -> tuple[int, int, bool, bool]:
        """For `TracedSizes`."""
        made = {value for value in self._values_of(saved) if value.node is not None}
        costly = (op for op in self.operators if op.compute_intensive or op.info.kind is Kind.FOREIGN)
        communicates = any(op.info.kind is Kind.COLLECTIVE for op in self.operators)
        shapes = (compiler.shape_of(result) for node in saved if isinstance(result := compiler.result_of(node), Tensor))
        has_pairs = any(len(shape) > 2 and abs(shape[-1] - shape[-2]) < _MASK_PADDING for shape in shapes)
        nbytes = sum(value.nbytes for value in made), sum(value.nbytes for op in costly for value in op.made)
        return *nbytes, communicates, has_pairs

    def recompute_all(self) -> None:
        self._mark(recomputed=self.operators)

    def recompute_parts(self, parts: Parts) -> None:
        """The rest is left to the compiler, as it is with no policy."""
        named = {op for op in nodes_in(parts, self.graph) if isinstance(op, _Operator)}
        self._mark(recomputed={op for op in named if op.info.kind is not Kind.COLLECTIVE}, among=named)

    def recompute_cheap(self, saved: Iterable[fx.Node]) -> None:
        barred = {
            op for op in self.operators if op.compute_intensive or op.info.kind in (Kind.COLLECTIVE, Kind.FOREIGN)
        }
        barred |= self.unrepeatable
        needed = dict.fromkeys(self._values_of(saved))
        held = {v for v in self.graph.values if v.node is None or v.node in barred or v.node.traits.sums or v in needed}
        kept = {value.node for value in cheapest_to_save(self.graph, needed, held, barred)}
        self._mark(
            recomputed=(self.operators.keys() - barred - kept)
            | {op for op in self._stuck_draws if not op.compute_intensive}
        )

    def recompute_all_but(self, listed: Iterable[fx.Node], saved: Iterable[fx.Node]) -> None:
        """The partitioner keeps all of an operator's results that are needed, or none.

        So one is not kept for a lesser result, such as a norm's statistics, if that would keep its main result too.
        """
        kept = {op for op in self.operators if op.info.kind is Kind.COLLECTIVE}
        wanted, needed = set(self._values_of(listed)), set(self._values_of(saved))
        for op in self.operators:
            if results := wanted.intersection(op.made):
                main = op.made[0]
                if main in results or (op.info.masks and main not in needed):
                    kept.add(op)
        self._mark(recomputed=self.operators.keys() - kept)

    def join_group(self, limit: float) -> int:
        """Drop the inputs that earlier layers can rebuild, unless their group is full. Returns the group's length."""
        length = 0
        for node in self.inputs:
            makers, earlier = node.meta.get(_HANDED_OVER, ((), limit))
            if earlier < limit:
                length = max(length, earlier)
                for maker in makers:
                    compiler.set_recomputed(maker, True)
        return length + 1

    def keep_outputs(self, outputs: Iterable[fx.Node], length: int) -> None:
        """Else whatever reads them would be recomputed from this layer's input, and so on down the stack."""
        for op in {value.node for value in self._values_of(outputs)}:
            if isinstance(op, _Operator) and op in self._recomputed:
                for node in self.operators[op]:
                    compiler.set_recomputed(node, False)
                    node.meta[_HANDED_OVER] = self.operators[op], length

    def _mark(self, recomputed: Collection[_Operator], among: Iterable[_Operator] | None = None) -> None:
        self.keeps_draws = not self._stuck_draws.isdisjoint(recomputed)
        self._recomputed = set(recomputed) - self.unrepeatable
        for op in self.operators if among is None else among:
            for node in self.operators[op]:
                compiler.set_recomputed(node, op in self._recomputed)

    def _values_of(self, nodes: Iterable[fx.Node]) -> list[Value]:
        return [value for node in nodes if (value := self._value_of(node)) is not None]

    def _value_of(self, node: fx.Node) -> Value | None:
        if node not in self.values and isinstance(result := compiler.result_of(node), Tensor):
            self.inputs.append(node)
            if (base := _viewed(node)) is not None and (value := self._value_of(base)) is not None:
                self.values[node] = value
            else:
                self.values[node] = Value(compiler.bytes_of(result))
                self.values[node].weight = node in self.weights
                self.graph.values.append(self.values[node])
        return self.values.get(node)

    def _add(self, node: fx.Node, path: str) -> None:
        if (base := _viewed(node)) is not None:
            if (value := self._value_of(base)) is not None:
                self.values[node] = value
                if isinstance(value.node, _Operator):
                    self.operators[value.node].append(node)
        elif node.target is operator.getitem:
            if (maker := self._picked_from.get(node.all_input_nodes[0])) is not None:
                self._add_result(node, maker)
        elif (op := compiler.operator_of(node)) is not None and OP_INFO[op].kind is not Kind.VIEW:
            self._add_result(node, self._operator(node, OP_INFO[op], path))

    def _operator(self, node: fx.Node, info: OpInfo, path: str) -> _Operator:
        original = compiler.decomposed_from(node)
        if original is not None and OP_INFO[original].softmax:
            info = OP_INFO[original]
        op = _Operator(self._values_of(node.all_input_nodes), path, info)
        self.graph.nodes.append(op)
        if info.kind is Kind.MATMUL:
            # A weight may come as a buffer, or from before a graph break. Attention's products are always batched.
            op.compute_intensive = "bmm" not in info.name or any(value.weight for value in op.inputs[-2:])
        else:
            op.compute_intensive = info.attention is not None or info.kind is Kind.INTENSIVE
        # Fused another way, the backward's copy of a routing decision could break a tie another way.
        if info.decides or info.never_replayed or info.name in _EFFECTS or not compiler.pin_dtype(node):
            self.unrepeatable.add(op)
        elif torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            if not compiler.will_be_partitioned(node.graph):  # nothing else can repeat a draw
                self.unrepeatable.add(op)
            elif compiler.misplaces_generator_state(node):
                self.unrepeatable.add(op)
                self._stuck_draws.add(op)
        self.operators[op] = []
        return op

    def _add_result(self, node: fx.Node, op: _Operator) -> None:
        self.operators[op].append(node)
        if isinstance(result := compiler.result_of(node), Tensor):
            value = self.values[node] = Value(compiler.bytes_of(result), op)
            value.weight = all(source.weight for source in op.inputs)
            op.made.append(value)
            self.graph.values.append(value)
        else:
            self._picked_from[node] = op


def _viewed(node: fx.Node) -> fx.Node | None:
    """The node that this is a view of, or one of several views of."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    op = compiler.operator_of(source)
    is_view = op is not None and OP_INFO[op].kind is Kind.VIEW and _has_tensor(source)
    return node.all_input_nodes[0] if is_view and node.all_input_nodes else None


def _base(node: fx.Node) -> fx.Node:
    while (viewed := _viewed(node)) is not None:
        node = viewed
    return node


def _has_tensor(node: fx.Node) -> bool:
    result = compiler.result_of(node)
    return isinstance(result, Tensor) or (isinstance(result, list | tuple) and len(result) > 0)
