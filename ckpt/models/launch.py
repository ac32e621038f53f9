"""A Megatron run: its model, its batch and its parallelism. The defaults are Megatron's."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ckpt.models import limits


@dataclass(frozen=True)
class Launch:
    layers: int
    hidden: int
    heads: int
    seq: int
    batch: int = 1
    groups: int = 0  # of keys and values; by default one for each head
    head_size: int = 0
    ffn: int = 0
    vocabulary: int = 50257
    vocabulary_multiple: int = 128
    positions: int = 0  # rows of the table of learned positions, if there is one
    rotary: bool = False
    gated: bool = False
    rms_norm: bool = False
    bias: bool = True
    qkv_bias: bool = False
    tied: bool = True
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    dtype: torch.dtype = torch.float32
    fused: bool = True
    tensor_parallel: int = 1
    sequence_parallel: bool = False
    stages: int = 1
    chunks: int = 1  # of layers, on each stage
    micro_batches: int | None = None  # in a step; by default enough to fill the pipeline

    def __post_init__(self) -> None:
        for what, size, limit in (
            ("--num-layers", self.layers, limits.LAYERS),
            ("--num-attention-heads", self.heads, limits.HEADS),
            ("--hidden-size", self.hidden, limits.WIDTH),
            ("--ffn-hidden-size", self.ffn, limits.WIDTH),
            ("--kv-channels x heads", self.head_size * self.heads, limits.WIDTH),
            ("The padded vocabulary", self.padded_vocabulary, limits.WIDTH),
            ("--max-position-embeddings", self.positions, limits.WIDTH),
        ):
            limits.require_within(what, size, limit)
        limits.require_traceable(self.layers, self.heads, self.batch, self.seq)
        if not self.head_size and self.hidden % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the hidden size {self.hidden}. Change one of the two.")
        usual_ffn = 8 * self.hidden // 3 // 64 * 64 if self.gated else 4 * self.hidden
        for name, default in (("groups", self.heads), ("head_size", self.hidden // self.heads), ("ffn", usual_ffn)):
            object.__setattr__(self, name, getattr(self, name) or default)
        ranks = f"{self.tensor_parallel} tensor-parallel ranks"
        for count, parts, total, whole in (
            (self.groups, f"{self.groups} query groups", self.heads, "{} heads"),
            (self.tensor_parallel, ranks, self.heads, "{} heads"),
            (self.tensor_parallel, ranks, self.groups, "{} query groups"),
            (self.tensor_parallel, ranks, self.ffn, "the MLP's width {}"),
            (self.tensor_parallel if self.sequence_parallel else 1, ranks, self.seq, "the sequence length {}"),
            (self.stages * self.chunks, f"{self.stages * self.chunks} pipeline stages", self.layers, "{} layers"),
        ):
            if total % count:
                raise ValueError(f"{parts} do not divide {whole.format(total)}. Change one of the two.")

    @property
    def padded_vocabulary(self) -> int:
        multiple = self.vocabulary_multiple * self.tensor_parallel
        return -(-self.vocabulary // multiple) * multiple

    def in_flight(self, stage: int) -> int:
        """How many forwards of one chunk a stage holds at most under 1F1B, interleaved if it has several chunks."""
        after = self.stages - 1 - stage
        warm_up = after if self.chunks == 1 else 2 * after + (self.chunks - 1) * self.stages
        return min(warm_up + 1, self.chunks * (self.micro_batches or warm_up + 1))
