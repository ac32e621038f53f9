"""Walking autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from ckpt.compat import torch_autograd


def nodes_behind(roots: Iterable[Any], since: int = 0, stops_at: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Each node that a backward from these tensors or nodes would reach, once.

    With `since`, it stops at the nodes that were made before `torch_autograd.nodes_created()` gave that count. It gives
    the nodes that `stops_at` picks, and goes no further from them.
    """
    pending: list[Any] = [root.grad_fn if isinstance(root, Tensor) else root for root in roots]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen and (not since or torch_autograd.number_of(node) >= since):
            seen.add(node)
            pending += () if stops_at and stops_at(node) else [source for source, _ in node.next_functions]
            yield node
