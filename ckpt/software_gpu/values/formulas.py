"""Operators with no CPU kernel, or with one that takes or returns something else than CUDA's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt.software_gpu.values.launch import Philox
from ckpt.software_gpu.values.operators import Formula

_aten = torch.ops.aten


def _dropout(input: Tensor, p: float, train: bool | None, philox: Philox) -> tuple[Tensor, Tensor]:
    """As on a card, it draws in the order of memory, and the offset counts the numbers that each thread has drawn."""
    p = 0.0 if train is False else p
    card, kept = torch.cuda.get_device_properties(), torch.empty_like(input, dtype=torch.bool)
    threads = card.multi_processor_count * card.max_threads_per_multi_processor
    for number, part in enumerate(kept.as_strided([kept.numel()], [1]).split(4 * threads)):
        generator = philox._replace(offset=philox.offset + 4 * number).cpu_generator()
        part.copy_(torch.rand(len(part), generator=generator, dtype=torch.float32, device="cpu") >= p)
    return input * kept * (0 if p == 1 else 1 / (1 - p)), kept


def _convolution(
    self: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int | None = None,
    bias: Tensor | None = None,
    output_padding: Sequence[int] | None = None,
    **switches: Any,
) -> Tensor:
    """Only the transposed kernel has an `output_padding`, and only the depthwise ones have no `groups`."""
    transposed, extra = output_padding is not None, output_padding or [0] * len(stride)
    return torch.convolution(self, weight, bias, stride, padding, dilation, transposed, extra, groups or self.shape[1])


def _batch_norm(exponential_average_factor: float, epsilon: float, **arguments: Any) -> Any:
    return _aten.native_batch_norm(**arguments, momentum=exponential_average_factor, eps=epsilon)


def _batch_norm_backward(
    input: Tensor, grad_output: Tensor, save_var: Tensor, epsilon: float, reserveSpace: Tensor, **arguments: Any
) -> Any:
    """cuDNN's `save_var` is the inverse of the deviation."""
    options = {"train": True, "eps": epsilon, "output_mask": [True] * 3}
    return _aten.native_batch_norm_backward(grad_output, input, save_invstd=save_var, **arguments, **options)


def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, **options: Any) -> tuple[Tensor, ...]:
    output, _, *rest = torch.ops.aten._embedding_bag(weight, indices, offsets, **options)
    bags = torch.bucketize(torch.arange(len(indices), dtype=offsets.dtype), offsets, right=True) - 1
    return output, bags, *rest


def _rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Any:
    mean_square = input.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    scale = (mean_square + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return input * scale * (1 if weight is None else weight), scale


def _rms_norm_backward(
    grad_out: Tensor, input: Tensor, normalized_shape: Sequence[int], rstd: Tensor, weight: Tensor | None, **masks: Any
) -> Any:
    normed, scaled = input * rstd, grad_out * (1 if weight is None else weight)
    along = (scaled * normed).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    return rstd * (scaled - normed * along), (grad_out * normed).reshape(-1, *normalized_shape).sum(0)


def _with_wider_result(function: Formula) -> Formula:
    """A matmul with `out_dtype`. Its 16-bit arguments are widened anyway."""
    return lambda out_dtype, self, **arguments: function(self, **arguments)


def _with_narrower_result(operator: Formula) -> Formula:
    """The backward of a softmax that took float16 and gave float32."""
    return lambda grad_output, output, dim, input_dtype: operator(grad_output, output, dim, output.dtype)


BY_OPERATOR: dict[str, Formula] = {
    "_softmax_backward_data": _with_narrower_result(_aten._softmax_backward_data),
    "_log_softmax_backward_data": _with_narrower_result(_aten._log_softmax_backward_data),
    "native_dropout": _dropout,
    "_fused_dropout": lambda self, p, philox, **unused: _dropout(self, 1 - p, True, philox),
    **dict.fromkeys(
        ("cudnn_convolution", "cudnn_convolution_transpose", "_conv_depthwise2d", "conv_depthwise3d"), _convolution
    ),
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    # When it sums, a CPU leaves out which bag each index is in. CUDA's backward reads that.
    "_embedding_bag": _embedding_bag,
    "histc": lambda self, **bounds: torch.histc(self.double(), **bounds),  # CUDA's takes integers too
    # CUDA's keeps no buffer for the backward.
    "log_sigmoid_forward": lambda self: F.logsigmoid(self),
    "log_sigmoid_backward": lambda grad_output, self, buffer: grad_output * torch.sigmoid(-self),
    **{
        f"{name}.{overload}": _with_wider_result(getattr(torch, name))
        for name in ("mm", "bmm", "addmm", "baddbmm")
        for overload in ("dtype", "dtype_out")
    },
}
