"""What the host code of CUDA's kernels allocates beside their results. The tests hold it to the software GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ckpt.engine.graph.op_info import Kind, OpInfo
from ckpt.simulation.roofline import Extent
from ckpt.simulation.targets import Target

_FLOAT, _INDEX = 4, 8  # bytes
_WARP, _BLOCK = 32, 512  # threads


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _round_up(count: int, size: int) -> int:
    return _ceil(count, size) * size


def _power_of_two_within(count: int, limit: int) -> int:
    return min(1 << max(count, 1).bit_length() - 1, limit)


def _sum(target: Target, results: Sequence[Extent], x: Extent, dims: Any = None, *args: Any, **kwargs: Any) -> int:
    """A sum down the columns, as for a bias's gradient, is shared among many blocks. See `setReduceConfig`.

    Each gets room for far more partial sums than it makes, which comes to over 100 MiB for a few thousand tokens.
    """
    result = results[0]
    is_cast = x.dtype is not result.dtype and not (x.dtype.is_floating_point and result.dtype is torch.float32)
    cast = x.numel * result.dtype.itemsize * is_cast
    summed = {dim % len(x.shape) for dim in dims} if isinstance(dims, list) and dims and x.shape else None
    by_stride = sorted((stride, dim) for dim, stride in enumerate(x.stride) if x.shape[dim] > 1)
    if not (summed and by_stride and x.numel) or by_stride[0][1] in summed:
        return cast  # along the rows each block has one partial sum
    vector = math.gcd(4, x.shape[by_stride[0][1]]) if by_stride[0][0] == 1 else 1
    columns, rows, threads = result.numel // vector, x.numel // result.numel, _BLOCK // vector
    height = _power_of_two_within(rows, threads // _power_of_two_within(columns, _WARP))
    width = _power_of_two_within(columns, threads // height)
    wanted, across = target.processors * (target.threads_per_processor // (width * height)), _ceil(columns, width)
    each = _ceil(rows, height)  # numbers for a thread to add
    blocks = (
        max(min(_ceil(wanted, across), _ceil(each, 16)), _ceil(each, 256)) if each >= 256 and across <= wanted else 1
    )
    return cast + (blocks > 1) * max(result.dtype.itemsize, _FLOAT) * result.numel * blocks * width * vector


def _sort(target: Target, results: Sequence[Extent], x: Extent, *args: Any, **kwargs: Any) -> int:
    """Rows of up to 4096 are sorted in place. A longer one takes its positions, and a second buffer for both."""
    return x.numel * (2 * _INDEX + x.dtype.itemsize) if max(x.shape, default=0) > 4096 else 0


def _embedding_backward(
    target: Target, results: Sequence[Extent], grad: Extent, indices: Extent, rows: int, *args: Any
) -> int:
    """Above 3072 tokens it sorts them, and sums each row's gradients ten at a time, in float32."""
    partial_sums = indices.numel // 10 + min(indices.numel, rows)
    return (indices.numel > 3072) * (partial_sums * _FLOAT * grad.shape[-1] + 6 * indices.nbytes)


# --- The backward of attention. Each sums the query's gradient in float32, and first gives grouped keys and values a
# gradient for every head.


def _for_every_head(query: Extent, key: Extent) -> int:
    return 2 * key.nbytes * query.shape[1] // key.shape[1] if key.shape[1] != query.shape[1] else 0


def _flash_backward(
    target: Target, results: Sequence[Extent], grad: Extent, query: Extent, key: Extent, *args: Any, **kwargs: Any
) -> int:
    batch, heads, tokens, width = query.shape
    rows, width = batch * heads * _round_up(tokens, 128), _round_up(width, 32) if width <= 192 else 256
    sums = _ceil(target.processors, batch * heads) if torch.are_deterministic_algorithms_enabled() else 1
    return _FLOAT * rows * (1 + sums * width) + _for_every_head(query, key)


def _efficient_backward(
    target: Target, results: Sequence[Extent], grad: Extent, query: Extent, key: Extent, *args: Any, **kwargs: Any
) -> int:
    """It works on whole blocks of queries by widths, so narrow heads take several times their own size."""
    batch, heads, tokens, width = query.shape
    is_half, is_large = query.dtype.itemsize == 2, target.has_large_processors
    tall = width > 64 and is_large
    down, across = (128, 128) if tall and is_half and width <= 128 else (128, 64) if tall else (64, 64)
    blocks = _ceil(tokens, down) * _ceil(width, across) * (16 + _FLOAT * down * across)
    return batch * heads * (blocks + _FLOAT * tokens) + _for_every_head(query, key)


def _cudnn_backward(
    target: Target, results: Sequence[Extent], grad: Extent, query: Extent, key: Extent, *args: Any, **kwargs: Any
) -> int:
    """cuDNN's workspace is known only on a card. It is taken to hold what the other two kernels need."""
    return _FLOAT * (query.numel + query.numel // query.shape[-1]) + _for_every_head(query, key)


# Of the target, the results, and then the operator's own arguments.
RULES: dict[str, Callable[..., int]] = {
    "sum": _sum,
    "sort": _sort,
    "embedding_dense_backward": _embedding_backward,
    "_softmax_backward_data": lambda target, results, grad, *args: grad.nbytes,  # the product of gradient and output
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}


def blas_workspace(target: Target, info: OpInfo, inputs: Sequence[Extent]) -> int:
    """A product with a bias goes to cuBLASLt, whose own is 1 MiB."""
    if info.kind is not Kind.MATMUL and info.name != "aten::dot":
        return 0
    has_bias = info.name == "aten::addmm" and len(inputs[0].shape) == 1
    return min(target.matmul_workspace, 2**20) if has_bias else target.matmul_workspace
