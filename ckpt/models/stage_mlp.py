"""The MLP of a Megatron stage, dense or as a mixture of experts."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpt.models.launch import Experts, Launch
from ckpt.models.stage_linear import ColumnLinear, Linear, NormedLinear, RowLinear, gather, scatter


class _FusedGate(torch.autograd.Function):
    """It saves only its input. For experts it also scales each row by the router's probability."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, probabilities: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, probabilities)
        return torch.mul(*x.chunk(2, -1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, probabilities = ctx.saved_tensors
        for_x = x.unflatten(-1, (2, -1)).mul(grad.unsqueeze(-2)).flatten(-2)
        return for_x, None if probabilities is None else torch.zeros_like(probabilities)


def _activate(launch: Launch, x: Tensor, probabilities: Tensor | None = None) -> Tensor:
    if launch.gated and launch.fused_gate:
        return _FusedGate.apply(x, probabilities)  # type: ignore[no-any-return]
    if launch.gated:
        gate, linear = x.chunk(2, -1)
        x = F.silu(gate) * (linear + 0.0)  # Megatron adds an offset, so this half is saved as a copy
    else:
        x = F.gelu(x)  # squared ReLU is compiled, and also saves only its input
    return x if probabilities is None else (x * probabilities).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, launch: Launch, width: int, normed: bool = False) -> None:
        super().__init__()
        self.launch = launch
        first = NormedLinear if normed else ColumnLinear
        self.linear_fc1 = first(launch, launch.hidden, width * (1 + launch.gated), launch.bias)
        self.linear_fc2 = RowLinear(launch, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_fc2(_activate(self.launch, self.linear_fc1(x)))  # type: ignore[no-any-return]


class LocalExperts(nn.Module):
    """Run one by one or as a grouped GEMM, they save the same tensors."""

    def __init__(self, launch: Launch, experts: Experts) -> None:
        super().__init__()
        self.launch, width = launch, experts.ffn // experts.tensor_parallel
        self.linear_fc1 = Linear(launch, launch.hidden, width * (1 + launch.gated), launch.bias, experts=experts.local)
        self.linear_fc2 = Linear(launch, width, launch.hidden, launch.bias, experts=experts.local)

    def forward(self, rows: Tensor, probabilities: Tensor) -> Tensor:
        return self.linear_fc2(_activate(self.launch, self.linear_fc1(rows), probabilities))  # type: ignore[no-any-return]


class Mixture(nn.Module):
    """Routing is even, so each index is only a row of zeros of the right length."""

    def __init__(self, launch: Launch, experts: Experts) -> None:
        super().__init__()
        self.launch, self.layout = launch, experts
        self.router = nn.Linear(launch.hidden, experts.count, launch.bias)
        self.experts = LocalExperts(launch, experts)
        self.shared_experts = MLP(launch, experts.shared_ffn) if experts.shared_ffn else None
        self.shared_ranks = launch.sequence_ranks if experts.shared_overlap else 1
        if self.shared_experts is not None and experts.shared_overlap:
            self.shared_experts.linear_fc1.ranks = 1
        self.shared_gate = nn.Linear(launch.hidden, 1, bias=False) if experts.shared_gate else None

    def forward(self, x: Tensor) -> Tensor:
        shared = None if self.shared_experts is None else self.shared_experts(gather(x, self.shared_ranks))
        if shared is not None and self.shared_gate is not None:
            shared = shared * self.shared_gate(x).sigmoid()
        routed = self._route(x.flatten(0, 1)).view(x.shape)
        return routed if shared is None else routed + shared

    def _route(self, tokens: Tensor) -> Tensor:
        layout = self.layout
        rows = layout.local * layout.rows(len(tokens))
        dtype = getattr(torch, layout.router_precision) if layout.router_precision else tokens.dtype
        scores = self.router(tokens).float().softmax(-1).to(dtype)
        probabilities = scores.flatten().index_select(0, _zeros(rows)).view(layout.local, -1, 1)
        index = _zeros(rows if layout.gathers else rows // layout.tensor_parallel)
        sent = tokens.index_select(0, index)
        if layout.gathers:  # each rank adds its experts' results into a tensor of all ranks' tokens
            results = self.experts(sent.unflatten(0, (layout.local, -1)), probabilities).flatten(0, 1)
            summed = self._unpermute(results, index, len(tokens) * layout.ranks)
            return scatter(summed.to(scores.dtype), layout.ranks).to(tokens.dtype) if layout.ranks > 1 else summed
        received = gather(self._exchange(sent), layout.tensor_parallel)
        results = self.experts(self._sort(received).unflatten(0, (layout.local, -1)), probabilities).flatten(0, 1)
        returned = self._exchange(scatter(self._sort(results), layout.tensor_parallel))
        return self._unpermute(returned, index, len(tokens))

    def _exchange(self, rows: Tensor) -> Tensor:
        return rows.clone() if self.layout.parallel > 1 else rows

    def _sort(self, rows: Tensor) -> Tensor:
        """Between the order of ranks and that of experts."""
        return rows.clone() if self.layout.local > 1 else rows

    def _unpermute(self, rows: Tensor, index: Tensor, tokens: int) -> Tensor:
        summed = rows.new_zeros(tokens, rows.shape[1])
        if self.launch.deterministic and not self.layout.fused_permute:  # unlike the other, this saves `rows`
            return summed.index_add_(0, index, rows)
        return summed.scatter_add_(0, index.unsqueeze(1).expand_as(rows), rows)


def _zeros(length: int) -> Tensor:
    return torch.zeros(length, dtype=torch.int64)
