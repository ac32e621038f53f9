"""The size and kind of a built-in model."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Shape:
    arch: str  # gpt or llama
    layers: int
    hidden: int
    heads: int
    seq: int
    batch: int
    groups: int = 0  # of keys and values; by default one for each head
    ffn: int = 0  # by default 4h for a GPT and 3.5h for a Llama
    dtype: torch.dtype = torch.float32
    dropout: float = 0.0  # on the residual branches and, where the kernel can, on attention
    attention: str = "unfused"

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", self.groups or self.heads)
        object.__setattr__(self, "ffn", self.ffn or (4 * self.hidden if self.arch == "gpt" else 7 * self.hidden // 2))
        if self.hidden % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the hidden size {self.hidden}. Change one of the two.")
        if self.heads % self.groups:
            raise ValueError(f"{self.groups} query groups do not divide {self.heads} heads. Change one of the two.")
        if self.arch == "llama" and self.head_size % 2:
            raise ValueError(f"Rotary embeddings need an even head size, not {self.head_size}. Change the heads.")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"Dropout is at least 0 and below 1, not {self.dropout}.")

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def kv_width(self) -> int:
        return self.groups * self.head_size

    @property
    def weights(self) -> int:
        """The number of matrix entries in the stack."""
        mlp = (2 if self.arch == "gpt" else 3) * self.ffn
        return self.layers * self.hidden * (2 * self.hidden + 2 * self.kv_width + mlp)
