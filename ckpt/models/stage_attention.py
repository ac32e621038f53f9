"""Attention in a Megatron stage. Tensors are by token, batch, head and channel."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpt.models.launch import Latent, Launch
from ckpt.models.stage_linear import ColumnLinear, Linear, NormedLinear, RowLinear, gather, norm
from ckpt.models.transformer import dropout


class _FusedSoftmax(torch.autograd.Function):
    """Its backward works in place."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        ctx.save_for_backward(weights := scores.softmax(-1))
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.mul_(ctx.saved_tensors[0])


class _Core(nn.Module):
    """What both kinds of attention share: all that follows the projections to queries, keys and values."""

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.launch = launch

    def _add_projection(self, value_size: int) -> None:
        self.linear_proj = RowLinear(self.launch, self.launch.heads * value_size)
        self.linear_proj.saves_fp8 = self.launch.fp8 is not None and self.launch.fp8.copies_context

    def _rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        """Fused, it makes one tensor and saves none."""
        return x * angles if self.launch.fused_rotary else x * angles.cos() + x * angles.sin()

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        context = (self._unfused if self.launch.attention == "unfused" else self._fused)(q, k, v)
        return self.linear_proj(context.permute(2, 0, 1, 3).flatten(2).contiguous())  # type: ignore[no-any-return]

    def _fused(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        launch = self.launch
        if launch.attention == "flash":  # it takes the batch first, so its output is copied too
            q, k, v = (tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in (q, k, v))
        elif launch.context_parallel > 1:
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        # Under context parallelism the other ranks' keys and values pass through. Only one rank's worth is saved.
        passing = [gather(tensor.detach(), launch.context_parallel) for tensor in (k, v)]
        batch = q.shape[1]
        if launch.latent and launch.attention == "cudnn":  # SDPA's kernel for these heads would put the batch first
            q, k, v = (tensor.flatten(1, 2).unsqueeze(1) for tensor in (q, k, v))
        q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))
        context = F.scaled_dot_product_attention(
            q, k, v, dropout_p=launch.attention_dropout, is_causal=True, enable_gqa=q.shape[1] > k.shape[1]
        )
        del passing
        context = context.view(batch, -1, *context.shape[2:])
        return context.clone() if launch.exchanges_heads else context

    def _unfused(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, repeats = q.shape[1], q.shape[2] // k.shape[2]
        if repeats > 1:
            k, v = k.repeat_interleave(repeats, 2), v.repeat_interleave(repeats, 2)
        q, k, v = (tensor.flatten(1, 2).transpose(0, 1) for tensor in (q, k, v))
        scores = torch.bmm(q, k.mT)
        if self.launch.float32_softmax:
            weights = scores.float().softmax(-1).to(scores.dtype)
        else:
            weights = _FusedSoftmax.apply(scores)
        weights = dropout(weights, self.launch.attention_dropout, self.training)
        return torch.bmm(weights, v).view(batch, -1, *q.shape[1:2], v.shape[-1])


class Attention(_Core):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        width = (launch.heads + 2 * launch.groups) * launch.head_size
        first = NormedLinear if launch.fused_norms else ColumnLinear
        self.linear_qkv = first(launch, launch.hidden, width, launch.bias or launch.qkv_bias)
        if launch.qk_norm:
            self.q_layernorm, self.k_layernorm = norm(launch, launch.head_size), norm(launch, launch.head_size)
        self._add_projection(launch.head_size)

    def forward(self, x: Tensor, angles: Tensor | None) -> Tensor:
        launch, size = self.launch, self.launch.head_size
        repeats = launch.heads // max(launch.groups, launch.tensor_parallel)
        mixed = self.linear_qkv(x)
        if launch.groups < launch.tensor_parallel:  # the ranks that share a group each get all its keys and values
            mixed = mixed.repeat(1, 1, launch.tensor_parallel)[..., : (repeats + 2) * size].contiguous()
        q, k, v = mixed.unflatten(-1, (-1, (repeats + 2) * size)).split([repeats * size, size, size], -1)
        del mixed
        q = q.reshape(*q.shape[:2], -1, size)
        if launch.qk_norm:
            q, k = self.q_layernorm(q.contiguous()), self.k_layernorm(k.contiguous())
        if angles is not None:
            q, k = self._rotate(q, angles), self._rotate(k, angles)
        # Transformer Engine takes views of one tensor only where all three have the same shape.
        if launch.transformer_engine and (angles is not None or repeats > 1 or launch.qk_norm):
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return self._attend(q, k, v)


class LatentAttention(_Core):
    def __init__(self, launch: Launch, latent: Latent) -> None:
        super().__init__(launch)
        self.latent = latent
        hidden, queries = launch.hidden, launch.heads * (latent.head_size + latent.rotary_size)
        if latent.query_rank:
            self.linear_q_down_proj = Linear(launch, hidden, latent.query_rank, bias=False)  # whole on every rank
            self.q_layernorm = norm(launch, latent.query_rank) if launch.qk_norm else nn.Identity()
            self.linear_q_up_proj = ColumnLinear(launch, latent.query_rank, queries, bias=False)
        else:
            self.linear_q_proj = ColumnLinear(launch, hidden, queries, bias=False)
        self.linear_kv_down_proj = Linear(launch, hidden, latent.key_rank + latent.rotary_size, bias=False)
        self.kv_layernorm = norm(launch, latent.key_rank) if launch.qk_norm else nn.Identity()
        keys_and_values = launch.heads * (latent.head_size + latent.value_size)
        self.linear_kv_up_proj = ColumnLinear(launch, latent.key_rank, keys_and_values, bias=False)
        self._add_projection(latent.value_size)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        return self._attend(*self._project(x, angles))

    def _project(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        latent, heads = self.latent, self.launch.heads // self.launch.tensor_parallel
        compressed, k_rotary = self.linear_kv_down_proj(x).split([latent.key_rank, latent.rotary_size], -1)
        k_rotary = gather(k_rotary, self.launch.sequence_ranks).unsqueeze(2)
        if latent.query_rank:
            q = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(x)))
        else:
            q = self.linear_q_proj(x)
        q, q_rotary = q.unflatten(-1, (heads, -1)).split([latent.head_size, latent.rotary_size], -1)
        kv = self.linear_kv_up_proj(self.kv_layernorm(compressed.contiguous())).unflatten(-1, (heads, -1))
        k, v = kv.split([latent.head_size, latent.value_size], -1)
        q = torch.cat([q, self._rotate(q_rotary, angles)], -1)
        k = torch.cat([k, self._rotate(k_rotary, angles).expand(-1, -1, heads, -1)], -1)
        return q, k, v.contiguous()
