"""SDPA's three fused kernels, on tensors of [batch, head, token, width], and flash attention of a packed batch.

As the real ones do, the backward takes its probabilities from the saved log-sum-exp, and its dropout mask from the
saved seed and offset. So a fault in any saved tensor reaches the gradients.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt.software_gpu.values.launch import Philox
from ckpt.software_gpu.values.operators import Formula

_PADDED_TO = 32  # the efficient kernel's log-sum-exp is padded to a multiple of this many tokens


class Attention:
    """One call. `aligns_ends` is flash attention's causal mask, whose diagonal ends at the last key."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        philox: Philox | None,
        attn_bias: Tensor | None = None,
        aligns_ends: bool = False,
        **unused: Any,
    ) -> None:
        self.groups, self.query = key.shape[1], query
        self.key, self.value = (t.repeat_interleave(query.shape[1] // self.groups, 1) for t in (key, value))
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        self.scores = self.scale * query @ self.key.mT + (0 if attn_bias is None else attn_bias)
        if is_causal:
            rows, columns = self.scores.shape[-2:]
            future = query.new_ones(rows, columns, dtype=torch.bool).triu(1 + aligns_ends * (columns - rows))
            self.scores.masked_fill_(future, -math.inf)
        self.kept: Tensor | float = 1.0
        if dropout_p and philox:
            draws = self.scores.new_empty(self.scores.shape).uniform_(generator=philox.cpu_generator())
            self.kept = (draws >= dropout_p) / (1 - dropout_p)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp. A row that is all masked gives zeros."""
        log_sum = self.scores.logsumexp(-1).nan_to_num(nan=math.nan, posinf=math.inf, neginf=0)
        return (self._probabilities(log_sum) * self.kept) @ self.value, log_sum

    def backward(self, gradient: Tensor, out: Tensor, log_sum: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the query, the key, the value and the bias."""
        probabilities = self._probabilities(log_sum.flatten(2)[..., : self.query.shape[2]])
        of_scores = probabilities * (gradient @ self.value.mT * self.kept - (gradient * out).sum(-1, keepdim=True))
        by_head = self.scale * of_scores.mT @ self.query, (probabilities * self.kept).mT @ gradient
        of_key, of_value = (part.unflatten(1, (self.groups, -1)).sum(2) for part in by_head)
        return self.scale * of_scores @ self.key, of_key, of_value, of_scores

    def _probabilities(self, log_sum: Tensor) -> Tensor:
        return (self.scores - log_sum[..., None]).exp()


def _saved(philox: Philox, dropout_p: float) -> Tensor:
    return torch.tensor(philox if dropout_p else (0, 0), dtype=torch.int64, device="cpu")


def _flash(philox: Philox, **call: Any) -> Any:
    out, log_sum = Attention(philox=philox, aligns_ends=True, **call).forward()
    return out, log_sum, None, None, None, None, _saved(philox, call["dropout_p"]).view(torch.uint64)


def _efficient(philox: Philox, **call: Any) -> Any:
    out, log_sum = Attention(philox=philox, **call).forward()
    return out, F.pad(log_sum, (0, -log_sum.shape[-1] % _PADDED_TO)), *_saved(philox, call["dropout_p"])


def _cudnn(philox: Philox, **call: Any) -> Any:
    out, log_sum = Attention(philox=philox, **call).forward()
    return out, log_sum, None, None, None, None, *_saved(philox, call["dropout_p"])


def _backward(out: Tensor, logsumexp: Tensor, philox_seed: Tensor, philox_offset: Tensor, **call: Any) -> Any:
    philox = None
    if call["dropout_p"]:  # flash attention has both numbers in the first tensor
        philox = Philox(*[n for t in (philox_seed, philox_offset) for n in t.view(torch.int64).flatten().tolist()][:2])
    gradient = call["grad_out"] if "grad_out" in call else call["grad_out_"]
    return Attention(philox=philox, **call).backward(gradient, out, logsumexp)


def _sequences(call: dict[str, Any]) -> Iterator[tuple[slice, Attention]]:
    """Of a packed batch, whose tensors are [token, head, width]: each one's queries' rows, and its own call."""
    window = call["window_size_left"], 0 if call["is_causal"] else call["window_size_right"]
    limited = window[0] not in (None, -1) or window[1] not in (None, -1, 0)
    extras = (call.get(name) is not None for name in ("seqused_k", "alibi_slopes", "block_table"))
    if call["cum_seq_q"] is None or call["dropout_p"] or limited or any(extras):
        raise NotImplementedError("The software GPU has values for plain packed attention only. Use --values none.")
    ends = (itertools.starmap(slice, itertools.pairwise(call[name].tolist())) for name in ("cum_seq_q", "cum_seq_k"))
    for rows, columns in zip(*ends, strict=True):
        query, key, value = map(_by_head, (call["query"][rows], call["key"][columns], call["value"][columns]))
        yield rows, Attention(query, key, value, 0, window[1] == 0, call["scale"], None, aligns_ends=True)


def _by_head(packed: Tensor) -> Tensor:
    return packed.transpose(0, 1)[None]


def _repacked(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat(list(parts), 2)[0].transpose(0, 1)


def _packed(**call: Any) -> Any:
    outs, log_sums = zip(*(attention.forward() for _, attention in _sequences(call)), strict=True)
    return _repacked(outs), torch.cat(log_sums, 2)[0]


def _packed_backward(grad_out: Tensor, out: Tensor, logsumexp: Tensor, **call: Any) -> Any:
    each = [
        attention.backward(_by_head(grad_out[rows]), _by_head(out[rows]), logsumexp[None, :, rows])[:3]
        for rows, attention in _sequences(call)
    ]
    return tuple(map(_repacked, zip(*each, strict=True)))


BY_OPERATOR: dict[str, Formula] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_flash_attention_forward": _packed,
    "_flash_attention_backward": _packed_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_flash_attention_backward": lambda **call: _backward(aligns_ends=True, **call),
    "_scaled_dot_product_efficient_attention_backward": _backward,
    "_scaled_dot_product_cudnn_attention_backward": _backward,
}
