"""The parts of an estimate that are read off a trace: what one layer keeps and why, and memory over the step."""

from __future__ import annotations

import collections

import numpy as np

from ckpt.engine.graph.op_info import DECIDES, MATMULS
from ckpt.integrations import attention
from ckpt.memory.report import Kept
from ckpt.memory.trace import Trace
from ckpt.simulation.allocation_log import Block

_POINTS = 400


def listing(trace: Trace) -> tuple[Kept, ...]:
    """The tensors that a typical layer keeps: the first layer whose total is the most common one."""
    totals = {layer: sum(block.nbytes for block in blocks) for layer, blocks in sorted(trace.kept.items())}
    if not totals:
        return ()
    usual = collections.Counter(totals.values()).most_common(1)[0][0]
    layer = next(layer for layer, total in totals.items() if total == usual)
    name = trace.timeline.names[layer]
    recomputed = any(report.name == name for report in trace.attached.layers)
    inputs = set(trace.inputs)
    blocks = trace.kept[layer]
    repeats = [block.born for block in blocks if block in inputs][1:]  # a pipeline stage calls it again
    return tuple(
        Kept(
            name if block in inputs else block.path,
            "input" if block in inputs else block.op.removeprefix("aten::"),
            tuple(block.shape),
            str(block.dtype).removeprefix("torch."),
            block.nbytes,
            _why(block, trace.saved_for.get(block), block in inputs, recomputed),
        )
        for block in blocks
        if not repeats or block.born < repeats[0]
    )


def _why(block: Block, saved_for: str | None, is_input: bool, recomputed: bool) -> str:
    if saved_for is None:
        return "held by the program, as in a cache"
    if recomputed and is_input:
        return "recomputing starts from it"
    if recomputed and attention.fused_operator(block.op):
        return "fused attention is dear to redo"
    if recomputed and (block.op in MATMULS or block.op == "aten::_grouped_mm"):
        return "a matmul is dear to redo"
    if recomputed and block.op in DECIDES:
        return "a choice of indices is never redone"
    if saved_for:
        return f"saved for {saved_for.rpartition('::')[2]}"
    return "smaller than what it was made from"


def timeline(trace: Trace) -> dict[str, tuple[float, ...]]:
    """Bytes by category, over a `time` from 0 to 1. Each point is its interval's maximum, so the peak shows."""
    total = trace.allocated[trace.start :]
    runs = np.array_split(np.arange(len(total)), min(_POINTS, len(total)))
    points = [int(run[total[run].argmax()]) for run in runs]
    elapsed = np.cumsum(trace.log.seconds[trace.start : trace.end + 1])
    series = {name: tuple(values[points].tolist()) for name, values in trace.by_category.items() if values.any()}
    return {"time": tuple((elapsed[points] / elapsed[-1]).round(5).tolist()), **series}
