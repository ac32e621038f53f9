"""CUDA's autocast, played by the CPU's. CUDA lowers a few more operators, and widens many more to float32."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import backends
from ckpt.undo import Undo

# From `autocast_mode.h`, under the names that Python calls them by. The losses are on the CPU's list too.
WIDENED = frozenset(
    (
        "acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal", "rsqrt",
        "sinh", "tan", "pow", "__pow__", "__rpow__", "square", "softplus", "layer_norm", "native_layer_norm",
        "rms_norm", "group_norm", "norm", "normalize", "cosine_similarity", "dist", "pdist", "renorm", "logsumexp",
        "interpolate", "softmax", "log_softmax", "softmin", "cumprod", "cumsum", "linalg_vector_norm",
        "linalg_matrix_norm",
    )
)  # fmt: skip
if not backends.has_autocast_rule("aten::rms_norm"):  # older torches leave it alone
    WIDENED -= {"rms_norm"}
LOWERED = frozenset(
    (
        "einsum", "mv", "addmv", "addr", "convolution", "chain_matmul", "linalg_multi_dot",
        "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell",
    )
)  # fmt: skip
# Only the CPU widens these.
UNTOUCHED = frozenset(
    ("pad", "avg_pool3d", "max_pool3d", "adaptive_avg_pool3d", "adaptive_max_pool3d", "max_unpool2d", "max_unpool3d")
)
# These read their input as it is, and return float32.
ACCUMULATED = frozenset(("sum", "prod"))

_LOCK = threading.RLock()


def cast(item: Any, dtype: torch.dtype) -> Any:
    if type(item) in (list, tuple):
        return type(item)(cast(entry, dtype) for entry in item)
    eligible = isinstance(item, Tensor) and item.is_floating_point() and item.dtype is not torch.float64
    return item.to(dtype) if eligible else item


@contextlib.contextmanager
def cuda_means_cpu() -> Iterator[None]:
    """In this thread, for a while. With no GPU, `torch.autocast("cuda")` would switch itself off before a mode knew."""
    with Undo() as undo:
        undo.hold(_LOCK)
        original, thread = torch.autocast.__init__, threading.get_ident()

        @functools.wraps(original)
        def redirected(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
            if device_type == "cuda" and threading.get_ident() == thread:
                device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
            original(self, device_type, dtype, *args, **kwargs)

        def is_enabled(*device: Any, **named: Any) -> bool:
            """With no device it asks about CUDA's, as PEFT does before it casts an adapter's input."""
            means_cpu = not (device or named) and threading.get_ident() == thread
            return bool(query("cpu") if means_cpu else query(*device, **named))

        query: Any = torch.is_autocast_enabled
        undo.callback(setattr, torch.autocast, "__init__", original)
        undo.callback(setattr, torch, "is_autocast_enabled", query)
        torch.autocast.__init__ = redirected  # type: ignore[method-assign]
        torch.is_autocast_enabled = is_enabled
        yield
