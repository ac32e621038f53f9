"""The memory of oneDNN's LSTM. torch's shape rule gives it an empty workspace, yet that is most of what it saves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckpt.simulation.roofline import Extent

ASSUMPTION = (
    "An LSTM's workspace is taken to be that of oneDNN on a CPU, whatever the target, and its scratch a rough bound."
)
_PAGE = 4096
_SMALL_BUFFERS = 2**16


def workspace_bytes(x: Extent, hidden: int) -> int:
    """The gates and outputs of each time step, and the states and their gradients on both sides of the layer."""
    steps, rows, width = x.shape
    size, states = x.dtype.itemsize, 2 * (steps + 1) * rows
    parts = (
        *(steps * rows * _row_bytes(count, size) for count in (4 * hidden, hidden)),
        *(states * _row_bytes(max(width, hidden), itemsize) for itemsize in (size, size, 4)),
        *[states * hidden * 4] * 2,
    )
    return sum(-(-part // _PAGE) * _PAGE for part in parts)


def scratch(results: Sequence[Extent], x: Extent, input_weight: Extent, hidden_weight: Extent, *args: Any) -> int:
    """Gates and states in float32, and copies of the weights and their gradients in oneDNN's layout."""
    (steps, rows, width), hidden = x.shape, hidden_weight.shape[1]
    per_token = _row_bytes(4 * hidden, 4) + _row_bytes(max(width, hidden), 4)
    return steps * rows * per_token + 3 * 4 * (input_weight.numel + hidden_weight.numel) + _SMALL_BUFFERS


def _row_bytes(count: int, itemsize: int) -> int:
    """Whole cache lines, and one more where the elements would be a multiple of 256."""
    nbytes = -(-count * itemsize // 64) * 64
    return nbytes + 64 * (nbytes // itemsize % 256 == 0)
