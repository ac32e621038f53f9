"""torch's private API for recording allocations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C: Any = torch._C


def profiler_is_running() -> bool:
    return bool(_C._autograd._profiler_enabled())


class AllocationProfile(torch.autograd.profiler.profile):
    """Records allocations and `record_function` marks. Operators are left out, which saves a third of the time."""

    def __init__(self) -> None:
        super().__init__(profile_memory=True, use_kineto=True)

    def _start_trace(self) -> None:
        start: Any = _C._autograd._enable_profiler
        torch.autograd.profiler._run_on_profiler_start()
        scopes = {_C._profiler.RecordScope.USER_SCOPE}
        start(self.config(), self.kineto_activities, scopes)  # type: ignore[no-untyped-call]


def profiled_events(profile: Any) -> Iterator[tuple[int, str, int, int]]:
    """Time, name, address and bytes of each event. Bytes are negative for a free, and 0 for anything but CPU memory."""
    pending = list(profile.kineto_results.experimental_event_tree())
    while pending:
        event = pending.pop()
        pending.extend(event.children)
        fields = event.extra_fields
        if isinstance(fields, _C._profiler._ExtraFields_Allocation) and fields.device.type == "cpu":
            yield event.start_time_ns, event.name, fields.ptr, fields.alloc_size
        else:
            yield event.start_time_ns, event.name, 0, 0


stop_recording_operators: Callable[[], None] = functools.partial(_C._autograd._enable_record_function, False)


def allocations_of(function: Callable[[], None]) -> list[int]:
    """Bytes, negative for a free. The legacy profiler belongs to one thread, so it can run beside any other's."""
    kinds = _C._profiler
    config = kinds.ProfilerConfig(
        kinds.ProfilerState.CPU, False, True, False, False, False, kinds._ExperimentalConfig()
    )
    _C._autograd._enable_profiler_legacy(config)
    try:
        function()
    finally:
        threads = _C._autograd._disable_profiler_legacy()
    return [event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc"]
