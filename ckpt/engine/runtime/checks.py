"""What a checked call notes of each value, to tell later whether it has changed or was recomputed wrongly."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch import Tensor

from ckpt.engine.graph import checksums
from ckpt.engine.graph.checksums import Checksum
from ckpt.engine.graph.sketch import Sketch, sketch, tolerance_for


class Digest:
    """See NOTE [Checksums and sketches]."""

    comparable = True  # no uninitialised byte had a part in it, as a kernel's padding would be
    tolerance = 0.0  # above zero if a kernel that adds in no fixed order may have had a part in it
    checksum: Checksum | None = None  # shows a write while its layer runs
    expected: Checksum | Sketch | None = None  # what a recomputed tensor is compared with

    def waive(self) -> None:
        """A recomputed tensor may differ from it by any amount."""
        self.tolerance, self.expected = math.inf, None

    def for_next_layer(self) -> Digest:
        other = Digest()
        other.comparable, other.tolerance = self.comparable, self.tolerance
        return other


class Digests(dict[int, Digest]):
    """By value."""

    def __missing__(self, value: int) -> Digest:
        return self.setdefault(value, Digest())

    def take(self, value: int, tensor: Tensor, sources: Iterable[int], comparable: bool, unordered: bool) -> Digest:
        """The two flags are of the kernel that has just made `tensor` from `sources`."""
        digest, before = self[value], [self[source] for source in sources]
        digest.comparable = comparable and all(source.comparable for source in before)
        digest.tolerance = max((source.tolerance for source in before), default=0.0)
        if digest.tolerance or unordered:
            digest.tolerance = max(digest.tolerance, tolerance_for(tensor.dtype))
        digest.checksum = checksums.checksum(tensor)
        if digest.comparable:
            digest.expected = sketch(tensor, digest.tolerance) if digest.tolerance else digest.checksum
        return digest
