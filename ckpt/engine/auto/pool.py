"""The values that `auto` holds on a device and could still drop, for all the models there."""

from __future__ import annotations

import functools
import heapq
import itertools
import weakref
from collections.abc import Callable

import torch

from ckpt.engine.graph.values import Value


class Pool:
    """The value that spares least work for its bytes goes first, and among equals the oldest.

    That suits the backward, which frees the last layers' values first and then needs room for gradients.
    """

    def __init__(self) -> None:
        self.heap: list[tuple[int, int, weakref.ref[Value], Callable[[int], None]]] = []
        self.order = itertools.count()

    def add(self, value: Value, rank: int, on_drop: Callable[[int], None]) -> None:
        heapq.heappush(self.heap, (rank, next(self.order), weakref.ref(value), on_drop))

    def drop(self, nbytes: float) -> bool:
        """About this many bytes. False if there was nothing left."""
        dropped = False
        while nbytes > 0 and self.heap:
            _, _, ref, on_drop = heapq.heappop(self.heap)
            if (value := ref()) is not None and value.residual is not None:
                value.residual, dropped = None, True
                nbytes -= value.nbytes
                on_drop(value.nbytes)
        return dropped

    def forget_freed(self) -> None:
        self.heap = sorted(entry for entry in self.heap if entry[2]() is not None)


@functools.cache
def pool_for(device: torch.device) -> Pool:
    return Pool()
