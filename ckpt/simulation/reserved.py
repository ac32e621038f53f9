"""What CUDA's caching allocator would reserve for an allocation log's blocks, with its default settings and one stream.

It takes the smallest free piece that fits, splits it if the rest is of use, and merges neighbours when they are freed.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckpt.engine.graph.op_info import MATMULS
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


class _Allocator:
    def __init__(self, last_tick: int) -> None:
        self.last_tick = last_tick  # what dies later, such as the weights, dies only because the simulation ends
        self.pools = _Pool(512), _Pool(_MIB + 1)  # for sizes up to 1 MiB, and above
        self.pieces: dict[Block, tuple[int, int]] = {}

    def play(self, blocks: Iterable[Block], until: int = NEVER) -> None:
        """Allocates them in their order, and frees those that die by the tick `until`."""
        until = min(until, self.last_tick)
        taken = [block for block in blocks if block.nbytes and block.born <= until]
        events = [(block.born, False, index) for index, block in enumerate(taken)]
        events += [(block.died, True, index) for index, block in enumerate(taken) if block.died <= until]
        for _, is_freed, index in sorted(events):
            block = taken[index]
            pool = self.pools[block.nbytes > _MIB]
            if is_freed:
                pool.give(*self.pieces.pop(block))
            else:
                self.pieces[block] = pool.take(block.nbytes)

    def free(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block in self.pieces:
                self.pools[block.nbytes > _MIB].give(*self.pieces.pop(block))


class Ticks(NamedTuple):
    """Where a step's parts begin in the log."""

    start: int
    backward: int
    optimizer: int
    end: int


def reserved_for(blocks: Sequence[Block], first: Ticks, steady: Ticks) -> int:
    """After three training steps, on a card with room to spare. A full one gives back its cache before it fails.

    The log's first step has no real backward. So the steady step's is played in its place, as the optimizer's state
    must land among the holes that a real backward leaves. That order moves the result by up to 5%.
    """

    def born(start: int, stop: int = NEVER) -> list[Block]:
        return [block for block in blocks if start <= block.born < stop]

    allocator, forward, step = _Allocator(steady.end - 1), born(first.start, first.backward), born(steady.start)
    workspaces = [block for block in born(0, first.start) if block.role == "workspaces"]
    allocator.play(block for block in born(0, first.start) if block not in workspaces)
    allocator.play([*forward, *_one_threads(workspaces, forward)], until=first.backward)
    allocator.free(forward)
    accumulated = [block for block in born(first.start, first.optimizer) if block.died >= steady.end]
    allocator.play(accumulated)
    allocator.play([*step, *_one_threads(workspaces, born(steady.backward))], until=steady.optimizer)
    allocator.play(born(first.optimizer, steady.start))
    for _ in range(2):
        allocator.free(step)
        allocator.play(step)
    return sum(pool.reserved for pool in allocator.pools)


def _one_threads(workspaces: Sequence[Block], blocks: Sequence[Block]) -> list[Block]:
    """The forward's thread and the backward's each take cuBLAS's workspace at their first matmul, and never free it.

    It is cut from a cached segment, which is then too small for the tensors that it was made for.
    """
    ticks = [block.born for block in blocks if block.op in MATMULS]
    return [Block(both.nbytes // 2, min(ticks), both.op, (), both.dtype) for both in workspaces if ticks]
