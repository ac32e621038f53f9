"""SDPA mixes tokens, but treats each head alone. So it runs a group of heads at a time.

Each group's queries, keys and values are tensors of their own, straight from the tiled projections and RoPE, and the
results are joined only inside the tiles that read them. So in the backward each group's gradients take the place of
what it saved, and the kernel's scratch is one group's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt.engine.tiling.calls import Calls, is_ordinary
from ckpt.engine.tiling.functions import WHOLE
from ckpt.engine.tiling.terms import Axis

_MOST_GROUPS = 8
_MASK_ALIGNMENT = 8  # CUDA's kernels pad any other mask, and would save a copy for each group


def attend(
    calls: Calls,
    run: Callable[..., Any],
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`run(function, *args)` makes a call whole, as the layer would."""
    tensors, tokens = (query, key, value), calls.tokens
    if not all(map(is_ordinary, (*tensors, query if attn_mask is None else attn_mask))):
        return WHOLE
    if any(tensor.dim() != 4 for tensor in tensors) or query.shape[0] * query.shape[2] < tokens.least:
        return WHOLE
    heads = [query.shape[1], *(tensor.shape[1] for tensor in (key, value) if tensor.shape[1] > 1)]
    groups = max(n for n in range(1, min(_MOST_GROUPS, tokens.tiles) + 1) if not any(count % n for count in heads))
    if attn_mask is not None and not query.is_cpu and attn_mask.shape[-1] % _MASK_ALIGNMENT:
        groups = 1
    if args[0] if args else kwargs.get("dropout_p"):  # groups would draw other masks than the whole call does
        groups = 1
    calls.pending.compute([] if attn_mask is None else [attn_mask])
    parts = [_split(calls, run, t, groups) if t.shape[1] > 1 else [*_split(calls, run, t, 1)] * groups for t in tensors]
    calls.pending.compute([part for each in parts for part in each], apart=True)
    masks = _masks(run, attn_mask, query, groups)
    results = [
        run(F.scaled_dot_product_attention, *group, *args, **kwargs) for group in zip(*parts, masks, strict=True)
    ]
    if groups == 1:
        return results[0]
    # They are joined in the kernel's layout, since a later view, or a dropout's mask, depends on that.
    order = sorted(range(4), key=lambda dim: (-results[0].stride(dim), results[0].shape[dim] == 1))
    results, back = [run(Tensor.permute, result, order) for result in results], [*map(order.index, range(4))]
    dim, length = (0, len(query)) if len(query) == tokens.length != query.shape[2] else (2, query.shape[2])
    along = Axis(back[dim], length, max(min(tokens.tiles, length // 2), 1))
    joined = calls.defer(torch.cat, (results, back[1]), {}, along) if length > 1 else WHOLE
    if joined is WHOLE:
        return run(Tensor.permute, run(torch.cat, results, back[1]), back)
    return calls.defer(Tensor.permute, (joined, back), {})


def _split(calls: Calls, run: Callable[..., Any], tensor: Tensor, groups: int) -> Sequence[Tensor]:
    arguments = tensor, tensor.shape[1] // groups, 1
    parts = calls.defer(Tensor.split, arguments, {})
    if parts is WHOLE:
        calls.pending.compute([tensor])
        parts = run(Tensor.split, *arguments) if groups > 1 else [tensor]
    return parts  # type: ignore[no-any-return]


def _masks(run: Callable[..., Any], mask: Tensor | None, query: Tensor, groups: int) -> Sequence[Tensor | None]:
    """SDPA would convert a mask that all heads share for each group, and save each copy."""
    if mask is None or groups == 1:
        return [mask] * groups
    if mask.dim() > 2 and mask.shape[-3] > 1:
        return run(Tensor.chunk, mask, groups, -3)  # type: ignore[no-any-return]
    device = query.device.type
    lowered = torch.is_autocast_enabled(device) and query.dtype is not torch.float64
    dtype = torch.get_autocast_dtype(device) if lowered else query.dtype
    if mask.dtype is torch.bool:
        return [run(torch.where, mask, 0.0, run(torch.full, (), -torch.inf, dtype=dtype, device=mask.device))] * groups
    return [run(Tensor.to, mask, dtype) if lowered else mask] * groups
