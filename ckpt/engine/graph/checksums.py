"""Checksums of storages, and comparing tensors with them without making the host wait for each answer."""

from __future__ import annotations

import collections
import ctypes
import itertools
import math
import zlib
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ckpt.compat import torch_modes, torch_tensors
from ckpt.engine.graph.sketch import Sketch, fold, is_near

Checksum = Tensor | int  # a number on a CPU, and elsewhere a short row that stays on the device
_T = TypeVar("_T")

# A storage is laid out as two tables, one from each end, whose columns are summed. Their widths are the first two of
# these primes that do not divide its length, so they line up with no dimension of a tensor, and a row that has moved
# lands in other columns. Both tables' sums together fit one of CUDA's 512-byte blocks.
_WIDTHS = 31, 29, 23, 19, 17, 13, 11, 7, 5, 3
_CRC_LIMIT = 256 * 1024  # above this, torch's sum beats one pass of zlib
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def checksum(tensor: Tensor) -> Checksum | None:
    """Of the tensor's whole storage. None with no data."""
    held = tensor.untyped_storage()
    kind, nbytes = held.device.type, held.nbytes()
    if kind == "meta" or isinstance(tensor, torch_tensors.Dataless):
        return None
    if not nbytes or (kind == "cpu" and nbytes <= _CRC_LIMIT):
        return zlib.crc32(ctypes.string_at(held.data_ptr(), nbytes))
    width = math.gcd(8, nbytes, held.data_ptr())
    count, dtype = nbytes // width, _WORDS[width]
    with torch_modes.kernels_only():
        words = tensor.new_empty(0, dtype=dtype)
        if isinstance(words, torch_tensors.Dataless):  # a simulation, which reads a real tensor that no module owns
            return None
        if count < 4 * _WIDTHS[0]:
            sums = words.set_(held).clone()
        else:
            wide, narrow = itertools.islice(filter(count.__mod__, _WIDTHS), 2)
            rows = _odd(count // narrow)
            first = words.set_(held, 0, (rows, narrow), (narrow, 1)).sum(0, dtype=dtype)
            rows = _odd(count // wide)
            second = words.set_(held, count - rows * wide, (rows, wide), (wide, 1)).sum(0, dtype=dtype)
            sums = torch.cat([first, second])
        return hash(tuple(sums.tolist())) if kind == "cpu" else sums if width == 8 else sums.long()


def _odd(rows: int) -> int:
    """A sign may be a word's top bit, and an even number of changed ones would cancel."""
    return rows - 1 + rows % 2


def checksum_bytes(sizes: list[int], on_cuda: bool) -> int:
    """A bound on what a checked call takes for storages of these sizes: a few blocks each, and one sum's scratch."""
    if not on_cuda:
        return 64 * 1024 * any(size > _CRC_LIMIT for size in sizes)
    largest = max(sizes, default=0)
    # A long sum down columns takes a buffer for partial sums. These shares were read off the allocator.
    scratch = largest // 25 if largest <= 768 * 1024 else min(largest // 3, 5 << 20) + largest // 64
    return 4 * 512 * len(sizes) + scratch


class Comparisons(Generic[_T]):
    """Each is started on the device, and has something that names it. One wait then gives all the answers."""

    def __init__(self) -> None:
        self.failures: list[tuple[int, _T]] = []  # on a CPU they are known at once
        self.started: dict[torch.device, list[tuple[int, _T, Tensor, Tensor | Sketch]]] = collections.defaultdict(list)
        self.count = 0

    def add(self, tensor: Tensor, expected: Checksum | Sketch, about: _T) -> None:
        found = fold(tensor, expected.dtype) if isinstance(expected, Sketch) else checksum(tensor)
        self.count += 1
        if isinstance(found, Tensor) and not isinstance(expected, int) and found.shape == _numbers(expected).shape:
            self.started[found.device].append((self.count, about, found, expected))
        elif found is not None and not (isinstance(found, int) and isinstance(expected, int) and found == expected):
            self.failures.append((self.count, about))

    def failed(self) -> list[_T]:
        """Those that were added since the last call and found a difference, in their order."""
        failures, self.failures = self.failures, []
        while self.started:
            _, started = self.started.popitem()
            with torch_modes.kernels_only():
                now = _joined([found for _, _, found, _ in started])
                then = _joined([_numbers(expected) for _, _, _, expected in started])
                if not (now != then).any():  # the usual case, and the only wait in it
                    continue
                lengths = [found.nbytes // 8 for _, _, found, _ in started]
                pairs = zip(now.cpu().split(lengths), then.cpu().split(lengths), strict=True)
                for (count, about, _, expected), (found, first) in zip(started, pairs, strict=True):
                    if not _agree(first, found, expected):
                        failures.append((count, about))
        return [about for _, about in sorted(failures, key=lambda failure: failure[0])]


def matches(tensor: Tensor, expected: Checksum | Sketch) -> bool:
    """It waits for the device."""
    comparisons = Comparisons[None]()
    comparisons.add(tensor, expected, None)
    return not comparisons.failed()


def _numbers(expected: Tensor | Sketch) -> Tensor:
    return expected.numbers if isinstance(expected, Sketch) else expected


def _joined(rows: list[Tensor]) -> Tensor:
    return torch.cat([row if row.dtype is torch.int64 else row.view(torch.int64) for row in rows])


def _agree(first: Tensor, found: Tensor, expected: Tensor | Sketch) -> bool:
    if torch.equal(first, found):
        return True
    return isinstance(expected, Sketch) and is_near(
        first.view(torch.float32), found.view(torch.float32), expected.tolerance
    )
