"""The part of a step that lies outside the layers: embeddings, the head, and a loss that may be outside the model.

No hook of ours runs there, but it leaves nodes on the autograd graph, and each knows the size of its results. So the
graph is read once the backward has begun. The count is an upper bound: it takes every result to be kept.
"""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ckpt.compat import torch_autograd
from ckpt.compat.autograd_graph import nodes_behind

_Size = tuple[int, Sequence[int]]  # the bytes of all of a node's results, and the shape of the first
_DECLARED = "ckpt: bytes"
_VIEWS = (
    "Alias", "AsStrided", "Expand", "Permute", "ReshapeAlias", "Select", "Slice", "Split", "Squeeze", "TBackward",
    "Transpose", "Unbind", "UnsafeView", "Unsqueeze", "View", "BackwardHook", "_WithHistory",
)  # fmt: skip
# The backward of these makes its gradient in one kernel. Others, such as that of `pow`, go by way of temporaries.
_IN_ONE_KERNEL = (
    *_VIEWS, "Add", "Bmm", "Clone", "Div", "Gather", "Gelu", "LogSoftmax", "Mean", "Mm", "Mul", "Native", "Neg",
    "NllLoss", "Softmax", "Sub", "Sum", "Tanh", "ToCopy",
)  # fmt: skip


class Outside(NamedTuple):
    """In bytes, around one run through a stack."""

    before: int = 0  # made ahead of its layers, or between them
    after: int = 0
    largest: int = 0  # of the results after it
    weight: int = 0  # the largest weight, or cast of one, that gets a gradient there
    pairs: int = 0  # how many results have a size for each pair of tokens, as a contrastive loss's do
    unseen: int = 0  # in the backward beside two gradients, and on a CPU outside the graph: see `cpu_meter.py`
    casts: int = 0  # likewise, of weights

    @property
    def need(self) -> int:
        """All the results after the stack, and two gradients of the largest."""
        return self.after + 2 * (self.largest + self.weight) + self.unseen + self.casts

    def scaled(self, growth: float) -> Outside:
        before, after, largest, unseen = (math.ceil(nbytes * growth) for nbytes in (*self[:3], self.unseen))
        return self._replace(before=before, after=after, largest=largest, unseen=unseen)


def declare(result: Tensor, first_node: int, nbytes: int) -> None:
    """The nodes from `first_node` up to this result never hold more than a few tensors of `nbytes` at once."""
    if result.grad_fn is not None:
        result.grad_fn.metadata[_DECLARED] = first_node, nbytes  # type: ignore[index]


def survey(
    roots: Iterable[Any], runs: Sequence[Sequence[range]], shapes: Sequence[Sequence[int]]
) -> dict[int, Outside]:
    """`runs` has, in order, the numbers of each layer's nodes, and `shapes` their inputs'.

    The result is for the runs that this graph reaches.
    """
    spans = sorted((span.start, span.stop, index) for index, run in enumerate(runs) for span in run)
    reached, others = set(), []
    for number, node in _numbered_nodes(roots):
        _, stop, index = spans[max(bisect.bisect_left(spans, (number + 1,)) - 1, 0)]
        if spans[0][0] <= number < stop:
            reached.add(index)
        else:
            others.append((number, node))
    found: dict[int, collections.Counter[str]] = {index: collections.Counter() for index in sorted(reached)}
    for number, (nbytes, shape), is_view, is_weight in _results(others) if found else ():
        index = max((index for index in found if runs[index][0].start <= number), default=min(found))
        counts, place = found[index], "after" if number >= runs[index][-1].stop else "before"
        if is_weight:
            counts["weight"] = max(counts["weight"], nbytes)
        else:
            counts["pairs"] += has_pairs(shape, shapes[index])
            counts[place] += 0 if is_view else nbytes
            counts["largest"] = max(counts["largest"], nbytes if place == "after" else 0)
    for index, counts in found.items():
        end = min((runs[later][0].start for later in found if later > index), default=math.inf)
        after = [node for number, node in others if runs[index][-1].stop <= number < end]
        counts["unseen"] = _more_in_backward(after, counts["largest"])
    return {index: Outside(**counts) for index, counts in found.items()}


def has_pairs(shape: Sequence[int], given: Sequence[int]) -> bool:
    """Whether a tensor has an element for each pair of the tokens of a stack's input, which has the `given` shape."""
    sizes = *given[:-1], math.prod(given[:-1])
    return any(size > 1 and shape.count(size) > max(given.count(size), 1) for size in sizes)


def need_after(roots: Iterable[Any], first: int) -> int:
    """A survey's `need`, told quickly: only nodes from the number `first` on are looked at."""
    after = largest = weight = 0
    for _, (nbytes, _), is_view, is_weight in _results(nodes := _numbered_nodes(roots, first)):
        if is_weight:
            weight = max(weight, nbytes)
        else:
            after, largest = after + (0 if is_view else nbytes), max(largest, nbytes)
    return Outside(0, after, largest, weight).need + _more_in_backward([node for _, node in nodes], largest)


def _more_in_backward(nodes: list[Any], largest: int) -> int:
    """Beside two gradients of the largest result: a temporary, and the gradient of a result that has a second use."""
    sizes = {node: nbytes for node in nodes if largest <= 2 * (nbytes := _size_of(node)[0]) <= 2 * largest}
    uses = [(node, source) for node in nodes for source, _ in node.next_functions if source in sizes]
    counts = collections.Counter(source for _, source in uses)
    waiting = max((sizes[source] for source, count in counts.items() if count > 1), default=0)
    slow = (
        source
        for node, source in uses
        if not (node.name().startswith(_IN_ONE_KERNEL) or torch_autograd.function_of(node))
    )
    return waiting + max(3 * max(map(sizes.__getitem__, slow), default=0) - 2 * largest, 0)


def activations_and_weights(roots: Iterable[Any]) -> Iterable[tuple[int, list[Tensor]]]:
    """For each node, in the forward's order: the bytes of the activations that it makes, and the leaves it reads."""
    nodes = _numbered_nodes(roots)
    made = {number: size[0] for number, size, is_view, is_weight in _results(nodes) if not (is_view or is_weight)}
    for number, node in nodes:
        yield made.get(number, 0), [source.variable for source, _ in node.next_functions if hasattr(source, "variable")]


def _numbered_nodes(roots: Iterable[Any], first: int = 0) -> list[tuple[int, Any]]:
    """Without the leaves, and with sources first."""
    numbered = ((torch_autograd.number_of(node), node) for node in nodes_behind(roots, first) if node.next_functions)
    return sorted(numbered, key=lambda pair: pair[0])


def _results(nodes: list[tuple[int, Any]]) -> Iterable[tuple[int, _Size, bool, bool]]:
    """Each node's number and size, and whether it makes only a view, and only another form of a weight."""
    declared = [(*found, number) for number, node in nodes if (found := node.metadata.get(_DECLARED))]
    weights: set[Any] = set()
    for _, nbytes, last in declared:
        yield from [(last, (nbytes, ()), False, False)] * 2
    for number, node in nodes:
        sources = [source for source, _ in node.next_functions if source is not None]
        is_view, leaves = node.name().startswith(_VIEWS), [leaf for leaf in sources if not leaf.next_functions]
        yield from ((number, _size_of(leaf), False, True) for leaf in leaves)
        is_weight = (is_view or node.name().startswith("ToCopy")) and weights.union(leaves).issuperset(sources)
        if is_weight:
            weights.add(node)
        if is_weight or not any(first <= number <= last for first, _, last in declared):
            yield number, _size_of(node), is_view, is_weight


def _size_of(node: Any) -> _Size:
    results = torch_autograd.results_of_node(node)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in results), results[0][0] if results else ()
