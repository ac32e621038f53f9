"""What CUDA's caching allocator would reserve for an allocation log's blocks, with its default settings and one stream.

It takes the smallest free piece that fits, splits it if the rest is of use, and merges neighbours when they are freed.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from ckpt.simulation.allocation_log import NEVER, Block

_MIB = 2**20


class _Pool:
    def __init__(self, least_rest: int) -> None:
        self.least_rest = least_rest
        self.reserved = 0
        self.next_address = 0
        self.free: list[tuple[int, int]] = []  # size and address, sorted
        self.starting: dict[int, int] = {}  # the size of the free piece that starts at an address
        self.ending: dict[int, int] = {}

    def take(self, nbytes: int) -> tuple[int, int]:
        index = bisect.bisect_left(self.free, (nbytes, 0))
        if index < len(self.free):
            size, address = self.free[index]
            self._unlist(size, address)
        else:
            size, address = _segment_for(nbytes), self.next_address
            self.reserved += size
            self.next_address += size + 1  # the gap keeps segments from merging
        if size - nbytes < self.least_rest:
            return size, address
        self._list(size - nbytes, address + nbytes)
        return nbytes, address

    def give(self, size: int, address: int) -> None:
        if after := self.starting.get(address + size):
            self._unlist(after, address + size)
            size += after
        if before := self.ending.get(address):
            self._unlist(before, address - before)
            size, address = size + before, address - before
        self._list(size, address)

    def _list(self, size: int, address: int) -> None:
        bisect.insort(self.free, (size, address))
        self.starting[address] = self.ending[address + size] = size

    def _unlist(self, size: int, address: int) -> None:
        del self.free[bisect.bisect_left(self.free, (size, address))]
        del self.starting[address], self.ending[address + size]


def _segment_for(nbytes: int) -> int:
    if nbytes <= _MIB:
        return 2 * _MIB
    return 20 * _MIB if nbytes < 10 * _MIB else -(-nbytes // (2 * _MIB)) * 2 * _MIB


def reserved_for(blocks: Sequence[Block]) -> int:
    """On a card with room to spare. A full one gives its cached segments back before it fails."""
    small, large = _Pool(512), _Pool(_MIB + 1)
    events = [(block.born, False, index) for index, block in enumerate(blocks) if block.nbytes]
    events += [(blocks[index].died, True, index) for _, _, index in events if blocks[index].died != NEVER]
    pieces: dict[int, tuple[int, int]] = {}
    for _, freed, index in sorted(events):
        pool = small if blocks[index].nbytes <= _MIB else large
        if freed:
            pool.give(*pieces.pop(index))
        else:
            pieces[index] = pool.take(blocks[index].nbytes)
    return small.reserved + large.reserved
