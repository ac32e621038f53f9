"""Host memory that is reused from step to step, whatever the shapes.

Pinning takes milliseconds, and torch rounds each pinned block up to a power of two. So the arena asks only for slabs of
such sizes, and lets a tensor lie in pieces over several. Nothing is then lost to rounding or to fragmentation.
"""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.offload import link as links

_LARGEST_SLAB = 2**28
_DEFAULT_SHARE = 0.75  # of the machine's memory, for all its ranks together
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Piece(NamedTuple):
    slab: int
    start: int
    stop: int


class Arena:
    """For one device: only its side stream orders the copies that use a piece in turn."""

    def __init__(self, link: links.Link) -> None:
        self.link = link
        self.slabs: list[Any] = []
        self.capacity = self._free_bytes = 0
        self._free: list[Piece] = []
        self._returned: collections.deque[Piece] = collections.deque()  # by finalizers, which must take no lock

    @property
    def in_use(self) -> int:
        self._merge_returned()
        return self.capacity - self._free_bytes

    def take(self, nbytes: int, may_add: int) -> list[Piece] | None:
        """None if it would have to grow by more than `may_add` bytes, or the system has no more."""
        self._merge_returned()
        if nbytes > self._free_bytes + may_add:
            return None
        while (lacking := nbytes - self._free_bytes) > 0:
            size = min(1 << (lacking - 1).bit_length(), _LARGEST_SLAB, 1 << may_add.bit_length() - 1)
            try:
                self.slabs.append(self.link.new_slab(size))
            except (OSError, RuntimeError):
                return None
            self._free.append(Piece(len(self.slabs) - 1, 0, size))
            self.capacity, self._free_bytes, may_add = self.capacity + size, self._free_bytes + size, may_add - size
        pieces, self._free_bytes = [], self._free_bytes - nbytes
        while nbytes:
            slab, start, stop = self._free.pop()
            if stop - start > nbytes:
                self._free.append(Piece(slab, start + nbytes, stop))
            pieces.append(Piece(slab, start, min(stop, start + nbytes)))
            nbytes -= pieces[-1].stop - start
        return pieces

    def give_back(self, pieces: list[Piece]) -> None:
        self._returned.extend(pieces)

    def memory_of(self, pieces: list[Piece]) -> list[Any]:
        with internals.outside_modes():
            return [self.slabs[slab][start:stop] for slab, start, stop in pieces]

    def _merge_returned(self) -> None:
        if not self._returned:
            return
        returned = [self._returned.popleft() for _ in range(len(self._returned))]
        self._free_bytes += sum(stop - start for _, start, stop in returned)
        merged: list[Piece] = []
        for piece in sorted([*self._free, *returned]):
            if merged and (merged[-1].slab, merged[-1].stop) == piece[:2]:
                piece = piece._replace(start=merged.pop().start)
            merged.append(piece)
        self._free = merged


class Host:
    """The host memory of one model's policy. It goes with the policy, and a copy of it starts empty."""

    def __init__(self, budget: int | None = None) -> None:
        self.budget = budget
        self.peak = 0
        self.link_for: Callable[[Tensor], links.Link | None] = _real_link  # a simulation has its own
        self._arenas: dict[links.Link, Arena] = {}
        self._lock = threading.Lock()

    @property
    def limit(self) -> int:
        if self.budget is None:
            return default_budget()
        return self.budget

    @property
    def in_use(self) -> int:
        with self._lock:
            return sum(arena.in_use for arena in self._arenas.values())

    @property
    def capacity(self) -> int:
        return sum(arena.capacity for arena in self._arenas.values())

    def take(self, link: links.Link, nbytes: int) -> tuple[Arena, list[Piece]] | None:
        with self._lock:
            arena = self._arenas.get(link) or self._arenas.setdefault(link, Arena(link))
            must_grow = arena.in_use + nbytes > arena.capacity
            pieces = arena.take(nbytes, max(self.limit - self.capacity, 0) if must_grow else 0)
            self.peak = max(self.peak, sum(arena.in_use for arena in self._arenas.values()))
        return None if pieces is None else (arena, pieces)


def default_budget() -> int:
    """A share of the machine's memory, or the container's, divided among the ranks that torchrun started on it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # it is not there, or reads "max"
            limits.append(int(Path(path).read_text()))
    return int(_DEFAULT_SHARE * min(limits)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _real_link(tensor: Tensor) -> links.Link | None:
    return links.link_for(tensor.device) if internals.has_data(tensor) else None
