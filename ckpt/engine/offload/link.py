"""Copying between a device and the host.

NOTE [One side stream]
All copies of a device run on one stream, in both directions. So a reload comes after that tensor's own offload, and a
block of host memory is written again only after its last reload, with no event for either. A forward only offloads and
a backward only reloads, so a stream for each direction would seldom have both at work.

Device memory is never allocated on the side stream, since the allocator keeps a pool for each stream. Nor is it marked
with `record_stream`, which frees late and at no fixed point. `host_copy.py` holds it until the wait instead.
"""

from __future__ import annotations

import functools
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.undo import Undo


class Link:
    """A CPU's. A copy is done when it returns, and host memory is what torch's allocator does not see."""

    overlaps = False  # copies run beside the compute

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.in_flight: list[weakref.ref[Any]] = []  # the copies whose sources are still held
        self.latest: list[weakref.ref[Any]] = []  # those of the last group of layers, for the next one to prefetch

    def new_slab(self, nbytes: int) -> Any:
        """A row of bytes in host memory. Raises `OSError` or `RuntimeError` if there is none to be had."""
        with torch_modes.outside_modes(), torch.inference_mode(False):
            return torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=torch.uint8)

    def new_row(self, length: int, dtype: torch.dtype) -> Tensor:
        with torch_modes.outside_modes():
            return torch.empty(length, dtype=dtype, device=self.device)

    def copy(self, row: Tensor, pieces: Sequence[Any], to_host: bool) -> Any:
        """Between a row on the device and the pieces that it takes on the host. Returns what `wait` takes."""
        with torch_modes.outside_modes(), torch_modes.kernels_only():
            for part, piece in zip(row.view(torch.uint8).split([*map(len, pieces)]), pieces, strict=True):
                self.move(*((piece, part) if to_host else (part, piece)))

    def move(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=self.overlaps)

    def current_stream(self) -> Any:
        return None

    def wait(self, stream: Any, copy: Any) -> None:
        """What is put on the stream from now on comes after the copy. The host does not wait."""

    def wait_for_all(self) -> None:
        """The same for the current stream, and every copy so far."""


class StreamLink(Link):
    """A CUDA device's."""

    overlaps = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.side = torch.cuda.Stream(device)

    def new_slab(self, nbytes: int) -> Any:
        with torch_modes.outside_modes(), torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, row: Tensor, pieces: Sequence[Any], to_host: bool) -> Any:
        # A kernel may still be making the row, or be using the memory that the allocator has just handed out for it.
        self.side.wait_stream(self.current_stream())
        with Undo() as undo:
            for stream in (torch.cuda.current_stream(), self.current_stream()):  # setting one also sets its device
                undo.callback(torch.cuda.set_stream, stream)
            torch.cuda.set_stream(self.side)
            super().copy(row, pieces, to_host)
        return self.side.record_event()

    def current_stream(self) -> Any:
        """Asked each time, since FSDP and the backward run layers on streams of their choice."""
        return torch.cuda.current_stream(self.device)

    def wait(self, stream: Any, copy: Any) -> None:
        stream.wait_event(copy)

    def wait_for_all(self) -> None:
        self.current_stream().wait_stream(self.side)


@functools.cache
def link_for(device: torch.device) -> Link:
    return StreamLink(device) if device.type == "cuda" else Link(device)
