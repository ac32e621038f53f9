"""Which operators on a tape belong to the parts that `selective:NAME` names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt.engine.graph.op_info import Kind
from ckpt.engine.graph.values import OpNode, Value


@dataclass(frozen=True)
class Parts:
    """The named parts of one layer, as paths of its submodules."""

    core: bool = False  # the attention core, which is found on the tape
    modules: tuple[str, ...] = ()
    between_matmuls: tuple[str, ...] = ()  # only what is cheap in these
    spans: tuple[tuple[str, str], ...] = ()  # all that runs from one submodule to another
    feeding: tuple[str, ...] = ()  # these, and the cheap operators that follow them

    def __or__(self, other: Parts) -> Parts:
        return Parts(
            self.core or other.core,
            self.modules + other.modules,
            self.between_matmuls + other.between_matmuls,
            self.spans + other.spans,
            self.feeding + other.feeding,
        )

    def cover(self, path: str) -> bool:
        return _inside(path, self.modules)

    def select(self, nodes: Sequence[OpNode]) -> set[OpNode]:
        chosen = {node for node in nodes if self.cover(node.path)}
        chosen.update(node for node in nodes if not node.compute_intensive and _inside(node.path, self.between_matmuls))
        for first, last in self.spans:
            ends = [index for index, node in enumerate(nodes) if _inside(node.path, (first, last))]
            chosen.update(nodes[ends[0] : ends[-1] + 1] if ends else ())
        fed: set[object] = set()
        for node in nodes:
            follows = node.info.kind is Kind.CHEAP and any(value.node in fed for value in node.inputs)
            if follows or _inside(node.path, self.feeding):
                fed.add(node)
                chosen.add(node)
        if self.core:
            chosen.update(attention_cores(nodes))
        return {node for node in chosen if node.info.kind is not Kind.ATTENTION}


def attention_cores(nodes: Sequence[OpNode]) -> set[OpNode]:
    """The operators of unfused attention: from a product of activations, through a softmax, up to the next product.

    The cheap operators that lay out, cast or scale the operands count too, so that a float32 copy of the keys is not
    kept in place of the keys.
    """
    scores: dict[Value, int] = {}  # where the product that a value comes from stands
    weights: dict[Value, int] = {}  # the same, past a softmax
    cores: set[OpNode] = set()
    for index, node in enumerate(nodes):
        made = node.made()
        past_softmax = [weights[value] for value in node.inputs if value in weights]
        if node.info.kind is Kind.MATMUL and not node.compute_intensive:
            if past_softmax:
                cores.update(inner for inner in nodes[max(past_softmax) : index] if not inner.compute_intensive)
                _add_feeders(cores, [*nodes[max(past_softmax)].inputs, *node.inputs])
            else:
                scores.update(dict.fromkeys(made, index))
        elif node.info.kind is Kind.CHEAP:
            if past_softmax:
                weights.update(dict.fromkeys(made, max(past_softmax)))
            elif starts := [scores[value] for value in node.inputs if value in scores]:
                (weights if node.info.softmax else scores).update(dict.fromkeys(made, max(starts)))
    return cores


def _add_feeders(cores: set[OpNode], operands: list[Value]) -> None:
    while operands:
        node = operands.pop().node
        if isinstance(node, OpNode) and node.info.kind is Kind.CHEAP and len(node.inputs) == 1 and node not in cores:
            cores.add(node)
            operands.extend(node.inputs)


def _inside(path: str, modules: Sequence[str]) -> bool:
    return any(path == module or path.startswith(module + ".") for module in modules)
