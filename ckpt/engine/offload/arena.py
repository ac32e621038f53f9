"""Host memory that is reused from step to step, whatever the shapes.

Pinning takes milliseconds, and torch rounds each pinned block up to a power of two. So the arena asks only for slabs of
such sizes, and lets a tensor lie in pieces over several. Nothing is then lost to rounding or to fragmentation.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ckpt.compat import torch_modes, torch_tensors
from ckpt.engine.offload import link as links
from ckpt.engine.offload.host_limit import default_budget
from ckpt.undo import Undo

_LARGEST_SLAB = 2**28


class Piece(NamedTuple):
    slab: int
    start: int
    stop: int


class Lease(list[Piece]):
    """The pieces of one tensor. They are in use for as long as this object lives."""


class Arena:
    """For one device: only its side stream orders the copies that use a piece in turn.

    The list of free pieces follows from the slabs and the leases. It is worked out again whenever a lease has ended or
    a change was cut short, so no interrupt can leave it wrong.
    """

    def __init__(self, link: links.Link) -> None:
        self.link = link
        self.slabs: list[tuple[Any, int]] = []  # each with its bytes
        self._leases: list[weakref.ref[Lease]] = []
        self._free: list[Piece] = []
        self._free_bytes = 0
        self._changes: list[object] = []  # since the free list was worked out; a finalizer adds to it with no lock

    @property
    def capacity(self) -> int:
        return sum(size for _, size in self.slabs)

    @property
    def in_use(self) -> int:
        self._find_free()
        return self.capacity - self._free_bytes

    def take(self, nbytes: int, may_add: int) -> Lease | None:
        """None if it would have to grow by more than `may_add` bytes, or the system has no more."""
        self._find_free()
        if nbytes > self._free_bytes + may_add:
            return None
        self._changes.append(self)
        while (lacking := nbytes - self._free_bytes) > 0:
            size = min(1 << (lacking - 1).bit_length(), _LARGEST_SLAB, 1 << may_add.bit_length() - 1)
            try:
                self.slabs.append((self.link.new_slab(size), size))
            except (OSError, RuntimeError):
                return None
            self._free.append(Piece(len(self.slabs) - 1, 0, size))
            self._free_bytes, may_add = self._free_bytes + size, may_add - size
        lease, self._free_bytes = Lease(), self._free_bytes - nbytes
        while nbytes:
            slab, start, stop = self._free.pop()
            if stop - start > nbytes:
                self._free.append(Piece(slab, start + nbytes, stop))
            lease.append(Piece(slab, start, min(stop, start + nbytes)))
            nbytes -= lease[-1].stop - start
        self._leases.append(weakref.ref(lease, self._changes.append))
        self._changes.remove(self)
        return lease

    def memory_of(self, pieces: list[Piece]) -> list[Any]:
        with torch_modes.outside_modes():
            return [self.slabs[slab][0][start:stop] for slab, start, stop in pieces]

    def _find_free(self) -> None:
        if not (seen := len(self._changes)):
            return
        self._leases = [lease for lease in self._leases if lease() is not None]
        ends = [Piece(slab, size, size) for slab, (_, size) in enumerate(self.slabs)]
        free, last = [], Piece(-1, 0, 0)
        for piece in sorted([*ends, *(piece for lease in self._leases for piece in lease() or ())]):
            if (start := last.stop if last.slab == piece.slab else 0) < piece.start:
                free.append(Piece(piece.slab, start, piece.start))
            last = piece
        self._free, self._free_bytes = free, sum(stop - start for _, start, stop in free)
        del self._changes[:seen]


class Host:
    """The host memory of one model's policy. It goes with the policy, and a copy of it starts empty."""

    def __init__(self, budget: int | None = None) -> None:
        self.budget = budget
        self.peak = 0
        self.link_for: Callable[[Tensor], links.Link | None] = _real_link  # a simulation has its own
        self._arenas: dict[links.Link, Arena] = {}
        self._lock = threading.RLock()

    @property
    def limit(self) -> int:
        if self.budget is None:
            return default_budget()
        return self.budget

    @property
    def in_use(self) -> int:
        with Undo() as undo:
            undo.hold(self._lock)
            return sum(arena.in_use for arena in self._arenas.values())

    @property
    def capacity(self) -> int:
        return sum(arena.capacity for arena in self._arenas.values())

    def take(self, link: links.Link, nbytes: int) -> tuple[Arena, Lease] | None:
        with Undo() as undo:
            undo.hold(self._lock)
            arena = self._arenas.get(link) or self._arenas.setdefault(link, Arena(link))
            must_grow = arena.in_use + nbytes > arena.capacity
            pieces = arena.take(nbytes, max(self.limit - self.capacity, 0) if must_grow else 0)
            self.peak = max(self.peak, sum(arena.in_use for arena in self._arenas.values()))
        return None if pieces is None else (arena, pieces)


def _real_link(tensor: Tensor) -> links.Link | None:
    return links.link_for(tensor.device) if torch_tensors.has_data(tensor) else None
