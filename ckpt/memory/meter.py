"""Reading the real allocator at marked points of a program."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil
import torch

from ckpt.compat import profiling
from ckpt.simulation.targets import find_target

_MARK = "ckpt::mark:"


class Reading(NamedTuple):
    """In bytes above what was allocated when the meter started."""

    allocated: int
    peak: int  # since the mark before


class Meter:
    """`with Meter(device) as mark: ...; mark("name")`. The readings are complete once the block ends."""

    def __init__(self, device: torch.device) -> None:
        self.readings: dict[str, Reading] = {}
        self.baseline: str | None = None  # the mark whose reading the caller takes off the later ones
        self._session = self._profile() if device.type == "cpu" else self._poll(device)

    def __enter__(self) -> Callable[[str], None]:
        return self._session.__enter__()

    def __exit__(self, *error: object) -> bool | None:
        return self._session.__exit__(*error)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _poll(self, device: torch.device) -> Iterator[Callable[[str], None]]:
        allocator = torch.get_device_module(device)
        if not hasattr(allocator, "max_memory_allocated"):
            raise ValueError(f"The allocator of {device} keeps no peak. Measure on a CPU or a CUDA device.")
        start = allocator.memory_allocated(device)

        def mark(name: str) -> None:
            now, peak = allocator.memory_allocated(device), allocator.max_memory_allocated(device)
            self.readings[name] = Reading(now - start, peak - start)
            allocator.reset_peak_memory_stats(device)

        allocator.reset_peak_memory_stats(device)
        yield mark

    @contextlib.contextmanager
    def _profile(self) -> Iterator[Callable[[str], None]]:
        """The CPU allocator keeps no counts, but reports each block to the profiler, kernel scratch included."""
        if profiling.profiler_is_running():
            raise RuntimeError("Measuring on a CPU uses torch's profiler, which is running already. Stop that first.")

        def mark(name: str) -> None:
            with torch.autograd.profiler.record_function(_MARK + name):
                pass

        with _letting_gloo_finish(), profiling.AllocationProfile() as profile:
            yield mark
        blocks: dict[int, int] = {}  # by address, so that freeing a block from before the start counts for nothing
        in_baseline: set[int] = set()
        allocated = peak = 0
        for _, name, address, nbytes in sorted(profiling.profiled_events(profile), key=lambda event: event[0]):
            if name.startswith(_MARK):
                self.readings[name.removeprefix(_MARK)] = Reading(allocated, peak)
                peak = allocated
                if name == f"{_MARK}{self.baseline}":
                    in_baseline = set(blocks)
            elif nbytes:
                # An address that is used again shows a free that the profiler missed. If that block is part of the
                # baseline, the caller subtracts it, so it must not be subtracted here as well.
                before = blocks.pop(address, 0)
                allocated -= 0 if nbytes > 0 and address in in_baseline else before
                in_baseline.discard(address)
                if nbytes > 0:
                    blocks[address] = nbytes
                    allocated += nbytes
                    peak = max(peak, allocated)


@contextlib.contextmanager
def _letting_gloo_finish() -> Iterator[None]:
    """Run this thread as SCHED_BATCH, so that it does not preempt gloo's threads when it wakes.

    The profiler misses a free on one of those threads, so they must drop their reference to a tensor before this one.
    """
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    with contextlib.ExitStack() as undo:
        if sys.platform == "linux" and in_group and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def capacity_of(device: torch.device) -> int | None:
    """The bytes that a device of this machine has for tensors, or None if that is not known."""
    if device.type == "cuda":
        return find_target(device).usable
    return int(psutil.virtual_memory().total) if device.type == "cpu" else None
