"""One tensor on its way to the host and back.

    compute   ──make──┬────────────┬─free source─ ··· ──allocate──┬────────────┬──use──
                    wait         wait                           wait         wait
    side stream       └──offload───┘                              └───reload───┘

Only the residual that it stands in for holds it, so its host memory is given back when the graph is freed.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ckpt.engine.offload.arena import Arena, Lease


class HostCopy:
    is_reloading = False
    row: Tensor | None = None  # on the device, while a copy may be reading or filling it

    def __init__(self, row: Tensor, arena: Arena, pieces: Lease) -> None:
        """Starts the offload."""
        self.arena, self.pieces, self.link = arena, pieces, arena.link
        self.length, self.dtype = row.numel(), row.dtype
        self.stream: Any = self.link.current_stream()  # the one that gets the row's memory when it is freed
        self.copy = self.link.copy(row, arena.memory_of(pieces), to_host=True)
        self.row = row

    def release(self) -> None:
        """Let go of the source."""
        if self.row is not None and not self.is_reloading:
            self.link.wait(self.stream, self.copy)
            self.row = None

    def prefetch(self) -> None:
        if self.row is None:
            row, self.stream = self.link.new_row(self.length, self.dtype), self.link.current_stream()
            try:
                self.copy = self.link.copy(row, self.arena.memory_of(self.pieces), to_host=False)
                self.row, self.is_reloading = row, True
            except BaseException:  # the copy must not land in the memory of the row's next owner
                self.link.wait_for_all()
                raise

    def fetch(self) -> Tensor:
        """The caller owns the result. The host keeps its copy, for a second backward."""
        self.prefetch()
        row = self.row
        assert row is not None
        self.link.wait(self.link.current_stream(), self.copy)
        self.row, self.is_reloading = None, False
        return row

    def __del__(self) -> None:
        if self.row is not None:  # the backward never asked for it, and the copy must not reach the memory's next owner
            self.link.wait(self.stream, self.copy)
