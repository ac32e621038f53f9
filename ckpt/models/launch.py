"""A Megatron run: its model, its batch and its parallelism. The defaults are Megatron's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckpt.models import limits

if TYPE_CHECKING:
    import torch

GATED = ("swiglu", "quick-geglu")


@dataclass(frozen=True)
class Experts:
    count: int
    layers: tuple[bool, ...]  # for each layer, whether it has experts in place of an MLP
    ffn: int
    top_k: int = 2
    shared_ffn: int = 0
    shared_gate: bool = False
    shared_overlap: bool = False  # Megatron then gathers the shared expert's input itself, so all of that is saved
    grouped: bool = False  # one grouped GEMM runs all of a rank's experts
    gathers: bool = True  # every rank gets every token, where an all-to-all would send it only its own
    fused_permute: bool = False
    router_precision: str | None = None
    load: float = 1.0  # the rows that an expert gets, over its even share
    parallel: int = 1
    tensor_parallel: int = 1

    @property
    def local(self) -> int:
        return self.count // self.parallel

    @property
    def ranks(self) -> int:
        """That hold one copy of a layer's experts between them."""
        return self.parallel * self.tensor_parallel

    def rows(self, tokens: int) -> int:
        """For each of a rank's experts, if every rank routes this many tokens evenly."""
        return math.ceil(tokens * self.top_k * self.load / self.count * self.ranks)


@dataclass(frozen=True)
class Latent:
    """Multi-latent attention. With no `query_rank`, queries come straight from the input."""

    query_rank: int = 0
    key_rank: int = 32
    head_size: int = 128
    rotary_size: int = 64
    value_size: int = 128


@dataclass(frozen=True)
class Fp8:
    weight_copies: int  # of one byte each, beside the parameters
    copies_context: bool  # attention's projection saves its own input, and not the one that attention saves


@dataclass(frozen=True)
class Launch:
    layers: int
    hidden: int
    heads: int
    seq: int
    vocabulary: int  # padded
    depths: tuple[tuple[int, ...], ...]  # the layers in each chunk of each pipeline stage
    batch: int = 1
    groups: int = 0  # of keys and values; by default one for each head
    head_size: int = 0
    ffn: int = 0
    positions: int = 0  # rows of the table of learned positions, if there is one
    rotary: bool = False
    activation: str = "gelu"  # or squared-relu, or one of GATED
    rms_norm: bool = False
    qk_norm: bool = False
    bias: bool = True
    qkv_bias: bool = False
    tied: bool = True
    experts: Experts | None = None
    latent: Latent | None = None
    predictions: int = 0  # the extra layers of multi-token prediction
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    precision: str = "float32"
    fp8: Fp8 | None = None
    transformer_engine: bool = True
    fused_norms: bool = False  # a norm that feeds only one linear layer is part of it
    attention: str = "cudnn"  # or flash, or unfused
    float32_softmax: bool = False
    fused_gate: bool = True
    fused_rotary: bool = True
    fused_accumulation: bool = True
    fused_loss: str | None = None  # native, which is compiled, or te
    deterministic: bool = False
    mask: bool = True  # the data loader makes one, whether or not attention reads it
    tensor_parallel: int = 1
    sequence_parallel: bool = False
    overlaps_tensor_parallel: bool = False  # its collectives run beside the matmuls, through buffers of their own
    context_parallel: int = 1
    exchanges_heads: bool = False  # context parallelism by all-to-all
    micro_batches: int | None = None  # in a step; by default enough to fill the pipeline
    micro_batch_group: int | None = None  # that go through one chunk before the next; by default one for each stage
    deferred_logits: int | None = None  # micro-batches whose head waits for its weight's gradient; 0 is all of them

    def __post_init__(self) -> None:
        limits.require_within("--num-attention-heads", self.heads, limits.HEADS)
        limits.require_traceable(self.layers, self.heads, self.batch, self.seq)
        if not (self.head_size or self.latent) and self.hidden % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the hidden size {self.hidden}. Change one of the two.")
        for name, default in (("groups", self.heads), ("head_size", self.hidden // self.heads)):
            object.__setattr__(self, name, getattr(self, name) or default)
        for what, size in self._widths():
            limits.require_within(what, size, limits.WIDTH)
        for count, parts, total, whole in self._splits():
            if total % count:
                raise ValueError(f"{count} {parts} do not divide {whole.format(total)}. Change one of the two.")

    def _widths(self) -> list[tuple[str, int]]:
        widths = [
            ("--hidden-size", self.hidden),
            ("--ffn-hidden-size", self.ffn),
            ("--kv-channels x heads", self.head_size * self.heads),
            ("The padded vocabulary", self.vocabulary),
            ("--max-position-embeddings", self.positions),
        ]
        if experts := self.experts:
            widths += [("--moe-ffn-hidden-size", experts.ffn), ("The shared expert's width", experts.shared_ffn)]
        if latent := self.latent:
            widths.append(("A rank of latent attention", max(latent.query_rank, latent.key_rank)))
            sizes = latent.head_size + latent.rotary_size + latent.value_size
            widths.append(("Latent attention's head sizes x heads", sizes * self.heads))
        return widths

    def _splits(self) -> list[tuple[int, str, int, str]]:
        """Each is a number of parts with their name, and what they have to divide with its name."""
        tensor = self.tensor_parallel, "tensor-parallel ranks"
        groups = self.groups, "query groups"
        splits = [
            (*groups, self.heads, "{} heads"),
            (*tensor, self.heads, "{} heads"),
            (*tensor, self.groups, "{} query groups")
            if self.tensor_parallel <= self.groups
            else (*groups, self.tensor_parallel, "{} tensor-parallel ranks"),
            (*tensor, self.ffn, "the MLP's width {}"),
            (*tensor, self.vocabulary, "the padded vocabulary {}"),
        ]
        if self.context_parallel > 1:
            pieces = "pieces, two for each context-parallel rank,"
            splits.append((2 * self.context_parallel, pieces, self.seq, "the sequence length {}"))
        if self.sequence_parallel:
            splits.append((*tensor, self.local_seq, "the sequence length {}"))
        if experts := self.experts:
            splits += [
                (experts.parallel, "expert-parallel ranks", experts.count, "{} experts"),
                (experts.tensor_parallel, "expert-tensor-parallel ranks", experts.ffn, "an expert's width {}"),
                (*tensor, experts.shared_ffn, "the shared expert's width {}"),
            ]
        return splits

    @property
    def dtype(self) -> torch.dtype:
        import torch  # only now, so that a command refuses a wrong shape at once

        return getattr(torch, self.precision)  # type: ignore[no-any-return]

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    @property
    def stages(self) -> int:
        return len(self.depths)

    @property
    def local_seq(self) -> int:
        """What attention and the MLP see on one rank."""
        return self.seq // self.context_parallel

    @property
    def sequence_ranks(self) -> int:
        """That split the tokens further, between attention and the MLP."""
        return self.tensor_parallel if self.sequence_parallel else 1

    def is_routed(self, layer: int) -> bool:
        return self.experts is not None and self.experts.layers[layer]
