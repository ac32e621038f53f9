"""Megatron's flags for a model's shape and parallelism, and the run that they describe."""

from __future__ import annotations

import argparse
from typing import Any

import torch

from ckpt.cli.shape_flags import positive
from ckpt.models import limits
from ckpt.models.launch import Launch
from ckpt.simulation.targets import Target

_ASSUMED_REPLICAS = 8


def _probability(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < 1:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 to below 1, not {text!r}")


def _words(*choices: str) -> dict[str, Any]:
    return {"type": str.lower, "choices": choices}


_NUMBER: dict[str, Any] = {"type": positive, "metavar": "N"}
_PROBABILITY: dict[str, Any] = {"type": _probability, "metavar": "P"}
_SWITCH: dict[str, Any] = {"action": "store_true"}
_FLAGS = {
    **dict.fromkeys(
        (
            "hidden-size", "num-attention-heads", "num-query-groups", "kv-channels", "ffn-hidden-size", "vocab-size",
            "padded-vocab-size", "make-vocab-size-divisible-by", "max-position-embeddings",
            "tensor-model-parallel-size", "pipeline-model-parallel-size", "num-layers-per-virtual-pipeline-stage",
            "num-virtual-stages-per-pipeline-rank",
        ),
        _NUMBER,
    ),
    **dict.fromkeys(
        (
            "group-query-attention", "swiglu", "disable-bias-linear", "add-qkv-bias",
            "untie-embeddings-and-output-weights", "use-rotary-position-embeddings", "no-position-embedding",
            "use-flash-attn", "sequence-parallel", "use-distributed-optimizer",
        ),
        _SWITCH,
    ),
    **dict.fromkeys(("hidden-dropout", "attention-dropout"), _PROBABILITY),
    "normalization": _words("layernorm", "rmsnorm"),
    "position-embedding-type": _words("learned_absolute", "rope", "yarn", "mrope", "none"),
    "attention-backend": _words("auto", "flash", "fused", "unfused", "local"),
    "transformer-impl": _words("transformer_engine", "local"),
}  # fmt: skip
# These bear only on the number of replicas and of micro-batches, so they may be unexpanded variables.
_LAUNCHER = ("global-batch-size", "nproc-per-node", "nnodes")


def define(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Megatron's flags, in place of --model (with --num-layers)")
    for name, options in _FLAGS.items():
        group.add_argument(f"--{name}", **options)
    group.add_argument("--data-parallel-size", **_NUMBER, help="the ranks that the distributed optimizer shards over")
    for name in _LAUNCHER:
        group.add_argument(f"--{name}", metavar="N", dest=name.replace("-", "_"), type=_count_if_known)


def _count_if_known(text: str) -> int | None:
    return positive(text) if text.lstrip("-").isdecimal() else None


def may_be_unexpanded(flag: str) -> bool:
    return flag.removeprefix("--") in _LAUNCHER


def given(args: argparse.Namespace) -> list[str]:
    return [f"--{name}" for name in _FLAGS if getattr(args, name.replace("-", "_")) not in (None, False)]


def launch_from(args: argparse.Namespace, batch: int, target: Target, notes: list[str]) -> Launch:
    seq = args.seq_length or args.max_position_embeddings
    needed = {
        "num-layers": args.num_layers,
        "hidden-size": args.hidden_size,
        "num-attention-heads": args.num_attention_heads,
    }
    if missing := [f"--{name}" for name, value in {**needed, "seq-length": seq}.items() if value is None]:
        raise ValueError(f"Name a model with --model, or give its shape: {', '.join(missing)} missing.")
    if args.dtype is None:
        notes.append("With no --bf16 or --fp16 the run is in float32, as in Megatron.")
    if args.num_query_groups and not args.group_query_attention:
        notes.append("--num-query-groups is taken at its word. Megatron ignores it without --group-query-attention.")
    dtype = args.dtype or torch.float32
    positions = "rope" if args.use_rotary_position_embeddings else args.position_embedding_type or "learned_absolute"
    learned = positions == "learned_absolute" and not args.no_position_embedding
    tensor_parallel, stages = args.tensor_model_parallel_size or 1, args.pipeline_model_parallel_size or 1
    replicas = _replicas(args)
    return Launch(
        layers=args.num_layers,
        hidden=args.hidden_size,
        heads=args.num_attention_heads,
        seq=seq,
        batch=batch,
        groups=args.num_query_groups or int(args.group_query_attention),
        head_size=args.kv_channels or 0,
        ffn=args.ffn_hidden_size or 0,
        vocabulary=args.padded_vocab_size or args.vocab_size or Launch.vocabulary,
        vocabulary_multiple=1 if args.padded_vocab_size else args.make_vocab_size_divisible_by or 128,
        positions=max(args.max_position_embeddings or 0, seq) if learned else 0,
        rotary=positions in ("rope", "yarn", "mrope"),
        gated=args.swiglu,
        rms_norm=args.normalization == "rmsnorm",
        bias=not args.disable_bias_linear,
        qkv_bias=args.add_qkv_bias,
        tied=not args.untie_embeddings_and_output_weights,
        hidden_dropout=0.1 if args.hidden_dropout is None else args.hidden_dropout,
        attention_dropout=0.1 if args.attention_dropout is None else args.attention_dropout,
        dtype=dtype,
        fused=_is_fused(args, dtype, target, notes),
        tensor_parallel=tensor_parallel,
        sequence_parallel=args.sequence_parallel and tensor_parallel > 1,
        stages=stages,
        chunks=_chunks(args, stages),
        micro_batches=max(args.global_batch_size // (batch * (replicas or 1)), 1) if args.global_batch_size else None,
    )


def optimizer_ranks(args: argparse.Namespace, notes: list[str]) -> int:
    if not args.use_distributed_optimizer or args.fsdp > 1:
        return 1
    if (replicas := _replicas(args)) is None:
        most = (args.global_batch_size or _ASSUMED_REPLICAS * 2**20) // (args.micro_batch_size or 1)
        replicas = max(min(_ASSUMED_REPLICAS, most), 1)
        notes.append(f"The distributed optimizer is taken to shard over {replicas} ranks. Set --data-parallel-size.")
    limits.require_within("The data-parallel size", replicas, limits.RANKS)
    return replicas


def _replicas(args: argparse.Namespace) -> int | None:
    if args.data_parallel_size or args.fsdp > 1 or not (args.nproc_per_node and args.nnodes):
        return args.data_parallel_size or (args.fsdp if args.fsdp > 1 else None)
    ranks, each = (
        args.nproc_per_node * args.nnodes,
        (args.tensor_model_parallel_size or 1) * (args.pipeline_model_parallel_size or 1),
    )
    return int(ranks // each) or None


def _chunks(args: argparse.Namespace, stages: int) -> int:
    if (depth := args.num_layers_per_virtual_pipeline_stage) is None:
        return args.num_virtual_stages_per_pipeline_rank or 1 if stages > 1 else 1
    if args.num_layers % (depth * stages):
        raise ValueError(f"{stages} stages with chunks of {depth} do not divide {args.num_layers} layers. Change one.")
    return int(args.num_layers // (depth * stages)) if stages > 1 else 1


def _is_fused(args: argparse.Namespace, dtype: torch.dtype, target: Target, notes: list[str]) -> bool:
    """Transformer Engine, the default, fuses wherever the card has a kernel."""
    if args.attention is not None:
        return bool(args.attention == "fused")
    if not args.use_flash_attn and "local" in (args.transformer_impl, args.attention_backend):
        return False
    if args.attention_backend == "unfused":
        return False
    if target.capability is None:
        return bool(args.attention_dropout == 0)
    if dtype is torch.float32 or target.capability < 8:
        notes.append("Attention is unfused: Megatron's fused kernels need 16 bits and compute capability 8.0.")
        return False
    return True
