"""Which nodes of a graph belong to the parts that `selective:NAME` names."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt.engine.graph.op_info import Kind
from ckpt.engine.graph.values import Graph, Node, Value
from ckpt.engine.parts import Parts


def covers(parts: Parts, path: str) -> bool:
    return _inside(path, parts.modules)


def nodes_in(parts: Parts, graph: Graph) -> set[Node]:
    nodes = graph.nodes
    chosen = {node for node in nodes if covers(parts, node.path)}
    chosen.update(node for node in nodes if not node.compute_intensive and _inside(node.path, parts.between_matmuls))
    for first, last in parts.spans:
        ends = [index for index, node in enumerate(nodes) if _inside(node.path, (first, last))]
        chosen.update(nodes[ends[0] : ends[-1] + 1] if ends else ())
    fed: set[object] = set()
    for node in nodes:
        follows = node.traits.kind is Kind.CHEAP and any(value.node in fed for value in node.inputs)
        if follows or _inside(node.path, parts.feeding):
            fed.add(node)
            chosen.add(node)
    if parts.core:
        chosen.update(attention_cores(graph))
    return {node for node in chosen if node.traits.kind is not Kind.ATTENTION}


def attention_cores(graph: Graph) -> set[Node]:
    """The nodes of unfused attention: from a product of activations, through a softmax, up to the next product.

    The cheap nodes that lay out, cast or scale the operands count too, so that a float32 copy of the keys is not saved
    in place of the keys.
    """
    scores: dict[Value, int] = {}  # where the product that a value comes from stands
    weights: dict[Value, int] = {}  # the same, past a softmax
    cores: set[Node] = set()
    nodes = graph.nodes
    for index, (node, made) in enumerate(graph.products().items()):
        past_softmax = [weights[value] for value in node.inputs if value in weights]
        if node.traits.attention_core:
            cores.add(node)
            _add_feeders(cores, list(node.inputs))
        elif node.traits.kind is Kind.MATMUL and not node.compute_intensive:
            if past_softmax:
                first = nodes[max(past_softmax)]
                cores.update(inner for inner in nodes[max(past_softmax) : index] if not inner.compute_intensive)
                cores.update(part for part in nodes if part.whole is first)
                _add_feeders(cores, [*first.inputs, *node.inputs])
            else:
                scores.update(dict.fromkeys(made, index))
        elif node.traits.kind is Kind.CHEAP:
            if past_softmax:
                weights.update(dict.fromkeys(made, max(past_softmax)))
            elif starts := [scores[value] for value in node.inputs if value in scores]:
                (weights if node.traits.softmax else scores).update(dict.fromkeys(made, max(starts)))
    return cores


def _add_feeders(cores: set[Node], operands: list[Value]) -> None:
    while operands:
        node = operands.pop().node
        if node is not None and node.traits.kind is Kind.CHEAP and len(node.inputs) == 1 and node not in cores:
            cores.add(node)
            operands.extend(node.inputs)


def _inside(path: str, modules: Sequence[str]) -> bool:
    return any(path == module or path.startswith(module + ".") for module in modules)
