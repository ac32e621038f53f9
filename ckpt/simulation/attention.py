"""SDPA as a target runs it. The choice of kernel follows `sdp_utils.cpp` in the torch that is installed."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt.simulation.targets import Target

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
# The first release with each rule.
_CUDNN_DROPOUT_IN_SIXTEENTHS = (2, 12)
_CUDNN_LARGE_HEADS = (2, 14)
_EFFICIENT_GROUPED_KEYS = (2, 14)


def _since(release: tuple[int, int]) -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) >= release


class SdpaArguments(NamedTuple):
    """The arguments of `F.scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self[:3])


def choose(capability: float, call: SdpaArguments) -> str:
    """cudnn, flash, efficient or math: the first that takes the call, and that `sdpa_kernel` has not switched off."""
    query, key, value, mask = call[:4]
    if any(tensor.dim() != 4 or tensor.stride(-1) != 1 or len(tensor) != len(query) for tensor in call[:3]):
        return "math"
    if mask is not None and mask.stride(-1) != 1:  # as a relative position bias is laid out
        return "math"
    head, value_head, half = query.shape[-1], value.shape[-1], query.dtype in _HALVES
    cuda = torch.backends.cuda
    usable = {
        "cudnn": cuda.cudnn_sdp_enabled()
        and half
        and capability >= 8
        and _cudnn_takes_heads(capability, head, value_head)
        and not (_since(_CUDNN_DROPOUT_IN_SIXTEENTHS) and 16 * call.dropout_p % 1)
        and head % 8 == value_head % 8 == 0
        and key.shape[2] > 1
        and not (mask is not None and mask.requires_grad)
        and not torch.are_deterministic_algorithms_enabled(),
        "flash": cuda.flash_sdp_enabled()
        and half
        and capability >= 8
        and mask is None
        and head == value_head <= 256
        and not (call.is_causal and query.shape[2] != key.shape[2])
        and not _too_little_shared_memory(capability, call),
        "efficient": cuda.mem_efficient_sdp_enabled()
        and query.dtype in (torch.float16, torch.float32, *([torch.bfloat16] if capability >= 8 else []))
        and head % _alignment(capability, half) == value_head % _alignment(capability, half) == 0
        and key.shape[1] == value.shape[1]
        and (query.shape[1] == key.shape[1] or _since(_EFFICIENT_GROUPED_KEYS)),
        "math": cuda.math_sdp_enabled(),
    }
    order = ("cudnn", "flash", "efficient") if int(capability) in (9, 10) else ("flash", "efficient", "math", "cudnn")
    return next((kernel for kernel in order if usable[kernel]), "math")


def _cudnn_takes_heads(capability: float, head: int, value_head: int) -> bool:
    large = _since(_CUDNN_LARGE_HEADS) and int(capability) in (9, 10)
    return max(head, value_head) <= 128 or (large and (head, value_head) in ((192, 128), (256, 256)))


def _too_little_shared_memory(capability: float, call: SdpaArguments) -> bool:
    """For flash attention's backward on large heads, on consumer cards."""
    head = call.query.shape[-1]
    consumer = 8.6 <= capability <= 8.9 or capability >= 12
    return consumer and call.needs_gradient and (192 < head <= 224 or (head > 224 and call.dropout_p > 0))


def _alignment(capability: float, half: bool) -> int:
    return 8 if half and capability >= 7 else 4 if capability >= 8 else 1


def attend(target: Target, override: str | None, call: SdpaArguments) -> Tensor:
    """`override` is fused, unfused or None."""
    if target.capability is None and override is None:
        return F.scaled_dot_product_attention(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)
    kernel = "math" if override == "unfused" or target.capability is None else choose(target.capability, call)
    if kernel == "math" and override == "fused" and call.query.dim() == 4:
        kernel = "cpu" if target.capability is None else "flash" if call.attn_mask is None else "cudnn"
    query, key, value, mask = call[:4]
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype))
    options = call.dropout_p, call.is_causal
    if kernel == "math":
        return _unfused(call._replace(attn_mask=mask), target.is_cuda)
    if kernel == "cpu":
        results = _aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask)
    elif kernel == "flash":
        padding = -query.shape[-1] % 8
        operands = (F.pad(tensor, (0, padding)) if padding else tensor for tensor in call[:3])
        results = _aten._scaled_dot_product_flash_attention(*operands, *options)
    elif kernel == "cudnn":
        results = _aten._scaled_dot_product_cudnn_attention(query, key, value, mask, True, *options)
    else:
        if mask is not None:
            if padding := -mask.shape[-1] % 8:
                mask = F.pad(mask, (0, padding))[..., :-padding]
            mask = mask.expand(*query.shape[:3], key.shape[2])
        if key.shape[1] != query.shape[1]:  # views, so that the keys are saved as they are, on any torch
            key, value = (tensor[:, :1].expand(-1, query.shape[1], -1, -1) for tensor in (key, value))
        results = _aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, *options)
    output: Tensor = results[0]
    return output if output.shape[-1] == value.shape[-1] else output[..., : value.shape[-1]]


def _unfused(call: SdpaArguments, one_byte_mask: bool) -> Tensor:
    """torch's fallback works in float32, and returns the weights too. Values do not matter here, only tensors."""
    query, key, value = (tensor.float() if tensor.dtype in _HALVES else tensor for tensor in call[:3])
    mask = call.attn_mask
    query = query * 0.5
    if call.is_causal:
        mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype))
    if call.enable_gqa and (repeats := query.shape[-3] // key.shape[-3]) > 1:
        key, value = (tensor.repeat_interleave(repeats, -3) for tensor in (key, value))
    weights = query @ (key.mT * 0.5)
    if mask is not None:
        weights = weights + mask
    weights = _aten._safe_softmax(weights, -1)
    if (p := call.dropout_p) > 0:
        weights = torch.native_dropout(weights, p, True)[0] if one_byte_mask else torch.dropout(weights, p, True)
    return ((weights @ value).to(call.query.dtype), weights.to(call.query.dtype))[0]
