"""The scratch of the CPU kernels that use oneDNN, found by running each distinct call once, on zeros.

oneDNN picks a kernel, and with it the buffers, by the processor's instructions and caches, the shapes and the number
of threads. No formula follows that.
"""

from __future__ import annotations

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ckpt.compat import backends, profiling, torch_ops
from ckpt.engine.graph.op_info import OpInfo
from ckpt.simulation.roofline import Extent, extents_in

_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
_MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "addbmm", "mv", "addmv")
_MEASURED = frozenset((_ATTENTION, f"{_ATTENTION}_backward", *(f"aten::{name}" for name in _MATMULS)))
# The largest call that is run. Counts and not a clock, so that an estimate is the same each time.
MOST_FLOPS, MOST_BYTES = 2**32, 64 * 2**20
# For the blocks that one thread packs, which are sized to stay in its cache.
_PER_THREAD = 2 * 2**20

ASSUMPTION = (
    "Where a matmul or an attention is too large to try on this processor, its scratch is an upper bound, "
    "so the peak may be too high."
)


def applies(info: OpInfo, args: Any) -> bool:
    return info.name in _MEASURED and backends.uses_onednn(args[0].dtype)


def scratch_of(info: OpInfo, args: Any, kwargs: dict[str, Any], result: Any, flops: int) -> int | None:
    """The scratch bytes of a call that has an Extent in place of each tensor. None if it cannot be run here."""
    if flops > MOST_FLOPS or sum(max(x.nbytes, _span(x)) for x in extents_in([args, kwargs, result])) > MOST_BYTES:
        return None
    settings = tuple(get() for get, _ in backends.KERNEL_SETTINGS)
    return _measure(info.op, tuple(args), tuple(kwargs.items()), torch.get_num_threads(), settings)


def bound(info: OpInfo, args: Any, result: Any) -> int:
    """An upper bound on the scratch beyond scratch.py's formula: packed operands, and a matmul's float32 sums."""
    if info.name.startswith(_ATTENTION):
        packed = sum(x.nbytes for x in args[1:3]) if info.name == _ATTENTION else 0
    else:
        sums = sum(x.numel for x in extents_in(result) or args[:1])
        packed = sum(x.nbytes for x in extents_in(args)[-2:]) + 4 * sums
    return packed + torch.get_num_threads() * _PER_THREAD


def _span(x: Extent) -> int:
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride, strict=True))
    return (last + 1) * x.dtype.itemsize if x.numel else 0


@functools.lru_cache(maxsize=4096)
def _measure(op: torch_ops.Operator, args: Any, kwargs: Any, threads: int, settings: Any) -> int | None:
    """In a thread of its own, which has none of the caller's modes, and which the caller's profiler does not see."""
    with ThreadPoolExecutor(1, "ckpt-onednn-scratch") as pool:
        return pool.submit(_run, op, args, dict(kwargs), threads).result()


def _run(op: torch_ops.Operator, args: Any, kwargs: dict[str, Any], threads: int) -> int | None:
    if torch.get_num_threads() != threads:  # the caller's alone was limited, and to set it would change everyone's
        return None
    profiling.stop_recording_operators()
    given, options = [_zeros(item) for item in args], {key: _zeros(item) for key, item in kwargs.items()}
    returned: list[int] = []

    def call() -> None:  # the results must be freed while the profiler runs, or the allocator goes on counting them
        results = op(*given, **options)
        for tensor in results if isinstance(results, tuple) else (results,):
            if not any(tensor is item for item in (*given, *options.values())):
                returned.append(tensor.untyped_storage().nbytes())

    try:
        changes = profiling.allocations_of(call)
    except RuntimeError:  # the kernel refuses what its shape rule let through
        return None
    return max(max(itertools.accumulate(changes), default=0) - sum(returned), 0)


def _zeros(item: Any) -> Any:
    if not isinstance(item, Extent):
        return item
    return torch.zeros(_span(item) // item.dtype.itemsize, dtype=item.dtype).as_strided(item.shape, item.stride)
