"""What a kernel allocates for itself beside its results, by formula. No mode can see it, yet it may set the peak.

The CPU's figures follow ATen's kernels and are tested against the profiler. Most of CUDA's are in `cuda_scratch`.
Where a matmul or attention goes through oneDNN, `onednn_scratch` takes over.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ckpt.compat import backends
from ckpt.engine.graph.op_info import OpInfo
from ckpt.simulation import cuda_scratch, lstm
from ckpt.simulation.roofline import Extent, extents_in
from ckpt.simulation.targets import Target

_HALVES = (torch.float16, torch.bfloat16)
# For scalars, shapes and the like.
SUNDRIES = 128
# These make their tensor arguments contiguous, on any device.
_COPY_STRIDED = frozenset(
    f"aten::{name}"
    for name in (
        "native_layer_norm", "native_layer_norm_backward", "native_group_norm", "native_group_norm_backward",
        "_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data", "_log_softmax_backward_data",
        "nll_loss_forward", "embedding", "embedding_dense_backward", "_fused_rms_norm", "_fused_rms_norm_backward",
        "tril", "triu",
    )
)  # fmt: skip
# These write straight into their results, as pointwise operators do. In-place forms go by the same name.
_NEED_NONE = frozenset(
    (
        "_to_copy", "copy", "fill", "zero", "cat", "stack", "repeat", "flip", "constant_pad_nd", "_unsafe_view",
        "index", "index_select", "index_put", "_index_put_impl", "index_add", "index_copy", "gather", "scatter",
        "scatter_add", "masked_fill", "slice_backward", "select_backward", "nll_loss_backward", "mse_loss_backward",
        "sum", "mean", "prod", "cumsum", "all", "any", "max", "min", "amax", "amin", "argmax", "argmin", "var",
        "linalg_vector_norm", "topk", "histc", "bincount", "nonzero", "floor_divide", "bernoulli", "uniform", "normal",
        "native_dropout", "native_dropout_backward", "gelu", "gelu_backward", "_grouped_mm", "mv", "addmv", "dot",
    )
)  # fmt: skip
_NEED_NONE_FAMILIES = ("new_", "_foreach_", "_fused_adam", "_fused_sgd", "_scaled_dot_product_")
_CUDNN_ASSUMPTION = (
    "cuDNN chooses a convolution's workspace at run time. It is taken to be a channels-last copy of each tensor."
)

Rule = Callable[..., int]  # of the results, and then the operator's own arguments


def inside(target: Target, info: OpInfo, args: Any, kwargs: dict[str, Any], results: Sequence[Extent]) -> int:
    name = info.name.removeprefix("aten::")
    inputs = extents_in([args, kwargs])
    nbytes = sum(x.nbytes for x in inputs if not _is_contiguous(x)) if info.name in _COPY_STRIDED else 0
    if rule := _rule_for(target, name):
        nbytes += rule(results, *args, **kwargs)
    if target.is_cuda:
        return nbytes + cuda_scratch.blas_workspace(target, info, inputs)
    if torch.Tag.pointwise in info.op.tags and results:
        nbytes += _promotion(name, inputs, results[0], bool(info.writes))
    return nbytes + SUNDRIES * bool(inputs and not info.allocates)


def assumption(target: Target, info: OpInfo, inputs: Sequence[Extent]) -> str:
    """What a report has to say of this kernel's scratch, if anything."""
    name = info.name.removeprefix("aten::").removesuffix("_")
    if name.startswith("mkldnn_rnn_layer"):
        return lstm.ASSUMPTION
    if target.is_cuda and name in ("convolution", "convolution_backward"):
        return _CUDNN_ASSUMPTION
    has_formula = _rule_for(target, name) is not None or f"aten::{name}" in _COPY_STRIDED
    needs_none = name in _NEED_NONE or name.startswith(_NEED_NONE_FAMILIES) or name.endswith("_like")
    if has_formula or needs_none or torch.Tag.pointwise in info.op.tags or not inputs:
        return ""
    return f"The scratch of {name} is not known and is taken to be zero, so the peak may be too low."


def _rule_for(target: Target, name: str) -> Rule | None:
    if target.is_cuda and name in cuda_scratch.RULES:
        return functools.partial(cuda_scratch.RULES[name], target)
    return (_CUDA if target.is_cuda else _CPU).get(name) or _ANY.get(name)


def _is_contiguous(x: Extent) -> bool:
    expected = 1
    for size, step in zip(reversed(x.shape), reversed(x.stride), strict=True):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True


def _promotion(name: str, inputs: Sequence[Extent], result: Extent, in_place: bool) -> int:
    """A CPU kernel does not cast as it reads: each operand of another type is copied first."""
    if name in ("where", "masked_fill", "masked_fill_", "native_dropout_backward"):
        inputs = [x for x in inputs if x.dtype is not torch.bool]
    if not inputs or name in ("clone", "copy_"):
        return 0
    common = functools.reduce(torch.promote_types, [x.dtype for x in inputs if x.shape] or [inputs[0].dtype])
    if result.dtype is not torch.bool and not in_place:
        common = result.dtype
    copies = [x for x in inputs if x.dtype is not common] + [result] * (in_place and result.dtype is not common)
    return sum(x.numel for x in copies) * common.itemsize


def _matmul(results: Sequence[Extent], *args: Any, **kwargs: Any) -> int:
    """BLAS takes rows or columns that lie together. Any other operand is copied."""

    def suits(x: Extent) -> bool:
        (rows, columns), (down, across) = x.shape[-2:], x.stride[-2:]
        return (across == 1 and down >= columns) or (down == 1 and across >= rows) or x.numel == 1

    return sum(x.nbytes for x in extents_in(args)[-2:] if not suits(x))


def _matmul_by_batch(results: Sequence[Extent], *args: Any, **kwargs: Any) -> int:
    """One matrix at a time, unless oneDNN takes the whole batch."""
    at_once = backends.uses_onednn(results[0].dtype)
    return _matmul(results, *args) // (1 if at_once else max(results[0].shape[0], 1))


def _temporaries(count: int) -> Rule:
    return lambda results, x, *args, **kwargs: count * x.nbytes + sum(r.nbytes for r in results if r.numel < x.numel)


def _elementwise_loss(results: Sequence[Extent], x: Extent, *args: Any, **kwargs: Any) -> int:
    return x.nbytes + (4 * x.numel if x.dtype in _HALVES else 0)


def _safe_softmax(results: Sequence[Extent], x: Extent, *args: Any, **kwargs: Any) -> int:
    """A softmax, then a mask of the rows that are all -inf. It fills those in place."""
    return x.numel + x.numel // max(x.shape[-1], 1) if x.shape else 0


def _roll(results: Sequence[Extent], x: Extent, shifts: list[int], dims: Sequence[int] = ()) -> int:
    return x.nbytes * min(max(len(dims) - 1, 0), 2)


def _cast_first(results: Sequence[Extent], x: Extent, *args: Any, **kwargs: Any) -> int:
    return x.numel * results[0].dtype.itemsize if x.dtype is not results[0].dtype else 0


def _sum(results: Sequence[Extent], x: Extent, *args: Any, **kwargs: Any) -> int:
    """With several threads, each has a sum of its own."""
    return _cast_first(results, x) + 8 * torch.get_num_threads()


def _mean(results: Sequence[Extent], x: Extent, *args: Any, **kwargs: Any) -> int:
    return 4 * (x.numel + results[0].numel) if results[0].dtype in _HALVES else _sum(results, x)


def _attention_tile(query: Extent, key: Extent) -> tuple[int, int]:
    rows = query.shape[2]
    return min(rows, 256 if rows >= 768 else 64 if rows >= 192 else 32), min(key.shape[2], 512)


def _cpu_attention(results: Sequence[Extent], query: Extent, key: Extent, *args: Any, **kwargs: Any) -> int:
    rows, columns = _attention_tile(query, key)
    narrow = 2 * rows * (columns + 1) if query.dtype in _HALVES else 0
    return torch.get_num_threads() * (max(query.dtype.itemsize, 4) * rows * (columns + 2 + query.shape[3]) + narrow)


def _cpu_attention_backward(
    results: Sequence[Extent], grad: Extent, query: Extent, key: Extent, *a: Any, **k: Any
) -> int:
    rows, columns = _attention_tile(query, key)
    narrow = 4 * rows * columns if query.dtype in _HALVES else 0
    by_token = Extent(grad.dtype, *((x[0], x[2], x[1], x[3]) for x in (grad.shape, grad.stride)))
    copy = 0 if _is_contiguous(by_token) else grad.nbytes
    return copy + torch.get_num_threads() * (max(query.dtype.itemsize, 4) * rows * (2 * columns + 1) + narrow)


def _layer_norm_backward(results: Sequence[Extent], grad: Extent, x: Extent, shape: list[int], *args: Any) -> int:
    return 2 * torch.get_num_threads() * math.prod(shape) * x.dtype.itemsize


def _scatter_add(results: Sequence[Extent], x: Extent, *args: Any, **kwargs: Any) -> int:
    return 4 * x.numel if x.dtype in _HALVES else 0


def _gather(results: Sequence[Extent], x: Extent, *args: Any, **kwargs: Any) -> int:
    return _scatter_add(results, results[0])


def _sort(results: Sequence[Extent], x: Extent, *args: Any, **kwargs: Any) -> int:
    return 8 * x.numel


def _convolution(results: Sequence[Extent], *args: Any) -> int:
    """A bound: oneDNN copies operands and results into its own layout, and the fallback unfolds the input."""
    tensors = extents_in(args)
    x, weight = tensors[-2:] if isinstance(args[-1], list) else tensors[:2]
    output = tensors[0] if isinstance(args[-1], list) else results[0]
    unfolded = output.nbytes // output.shape[1] * math.prod(weight.shape[1:])
    return max(x.nbytes + weight.nbytes, unfolded) + output.nbytes * (1 + isinstance(args[-1], list))


def _cudnn_convolution(results: Sequence[Extent], *args: Any) -> int:
    """Tensor cores read channels last, so cuDNN transposes the input, the weight and the output in its workspace."""
    tensors, backward = extents_in(args), isinstance(args[-1], list)
    output, x, weight = tensors[:3] if backward else (results[0], *tensors[:2])
    if (args[-2] if backward else args[-1]) == x.shape[1] > 1:  # depthwise, for which torch has kernels of its own
        return 0
    channels_last = not (_is_contiguous(x) and _is_contiguous(weight)) and 1 in (x.stride[1], weight.stride[1])
    return 0 if channels_last else x.nbytes + weight.nbytes + output.nbytes


def _flash_attn_backward(results: Sequence[Extent], grad: Extent, query: Extent, key: Extent, *a: Any, **k: Any) -> int:
    """The query's gradient in float32, and one for each head of grouped keys and values. Heads come after tokens."""
    return 4 * query.numel + (2 * query.nbytes * key.shape[-3] // query.shape[-3]) * (key.shape[-2] != query.shape[-2])


_ANY: dict[str, Rule] = {
    **{
        f"{package}::_flash_attn_{kind}{direction}": rule
        for package, kind in (("flash_attn", ""), ("flash_attn", "varlen_"), ("flash_attn_3", ""))
        for direction, rule in (("forward", lambda *args, **kwargs: 0), ("backward", _flash_attn_backward))
    },
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _matmul),
    "_safe_softmax": _safe_softmax,
    "roll": _roll,
    "mkldnn_rnn_layer": lstm.scratch,
    "mkldnn_rnn_layer_backward": lstm.scratch,
}
_CPU: dict[str, Rule] = {
    **dict.fromkeys(("cumsum", "cumprod", "prod", "linalg_vector_norm"), _cast_first),
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    **dict.fromkeys(("scatter_add", "scatter_add_"), _scatter_add),
    "gather": _gather,
    "sort": _sort,
    "sum": _sum,
    "mean": _mean,
    "native_layer_norm_backward": _layer_norm_backward,
    "bmm": _matmul_by_batch,
    "baddbmm": _matmul_by_batch,
    "cat": lambda results, parts, *args: sum(_cast_first(results, x) for x in parts),
    "gelu_backward": lambda results, grad, *args, **kwargs: 0 if _is_contiguous(grad) else grad.nbytes,
    **dict.fromkeys(("native_dropout", "native_dropout_backward", "logsumexp"), _temporaries(1)),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss"), _elementwise_loss),
    "binary_cross_entropy_with_logits": _temporaries(2),
    "_scaled_dot_product_flash_attention_for_cpu": _cpu_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _cpu_attention_backward,
}
_CUDA: dict[str, Rule] = dict.fromkeys(("convolution", "convolution_backward"), _cudnn_convolution)
