"""The jobs of a Megatron run: one for each pipeline stage that may need the most memory, with its optimizer."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
from collections.abc import Sequence

import torch

from ckpt.cli.megatron_flags import MOMENTS, UNMODELLED_OPTIMIZERS
from ckpt.cli.megatron_launch import launch_from, replicas
from ckpt.memory.optimizers import optimizer_maker
from ckpt.memory.tracer import Job
from ckpt.models import limits, pipeline, stage
from ckpt.models.launch import Launch
from ckpt.models.mixed_precision import MixedPrecision, StateLayout
from ckpt.simulation.targets import Target
from ckpt.sizes import format_bytes

_ASSUMED_REPLICAS = 8
_BYTES = {None: 4, "fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}
# Transformer Engine has a workspace for each stream, and a buffer for each collective that it overlaps.
_GROUPED_GEMM_STREAMS, _OVERLAP_STREAMS, _OVERLAP_BUFFERS = 4, 3, 12
_LARGE_MASK = 2**30


def jobs(args: argparse.Namespace, batch: int, target: Target, given_notes: Sequence[str]) -> list[Job]:
    notes = list(given_notes)
    launch = launch_from(args, batch, target, notes)
    layout = _state_layout(args, launch, notes)
    if layout is None:  # torch's optimizers have no `main_grad` to add into
        launch = dataclasses.replace(launch, fused_accumulation=False)
    if launch.stages * launch.tensor_parallel > 1 or launch.experts:
        notes.append(f"The whole model has {stage.count_parameters(launch):,} parameters. The figures are for one GPU.")
    if launch.mask and (mask := launch.batch * launch.local_seq * launch.seq) >= _LARGE_MASK:
        notes.append(
            f"Megatron's data loader makes a mask of {format_bytes(mask)}, which Transformer Engine does not need. "
            "--no-create-attention-mask-in-dataloader saves it."
        )
    found = []
    for index in _stages(args, launch):
        model, step = stage.build(launch, index)
        names = [name for name, _ in model.named_parameters()]
        own = layout and functools.partial(MixedPrecision, names=names, layout=layout)
        in_flight = len(pipeline.held(launch, index))
        found.append(
            Job(
                model,
                step,
                _with_workspaces(target, launch, index),
                own or optimizer_maker(args.optimizer),
                accumulate=args.accumulate or launch.stages > 1,
                attention="fused",
                layers=stage.TransformerLayer,
                fsdp=args.fsdp,
                in_flight=in_flight,
                tensor_parallel=launch.tensor_parallel,
                assumptions=(*notes, *_stage_note(args, index, launch.stages, in_flight)),
                is_megatron=True,
            )
        )
    return found


def _stages(args: argparse.Namespace, launch: Launch) -> list[int]:
    if (args.pipeline_stage or 0) >= launch.stages:
        raise ValueError(f"--pipeline-stage counts from 0 to {launch.stages - 1} here, not {args.pipeline_stage}.")
    asked = pipeline.fullest_stages(launch) if args.pipeline_stage is None else [args.pipeline_stage]
    stages = [index for index in asked if any(launch.depths[index])]
    if not stages:
        raise ValueError(f"Pipeline stage {asked[0]} has no layers to recompute. Choose another --pipeline-stage.")
    if stages != asked:
        args.spec.unmodelled.append("a pipeline stage with no layers")
    return stages


def _stage_note(args: argparse.Namespace, index: int, stages: int, in_flight: int) -> Sequence[str]:
    if stages == 1:
        return ()
    which = {0: "the first", stages - 1: "the last"}.get(index, f"stage {index}")
    held = f"holds {in_flight} forward{'s' * (in_flight > 1)}"
    chosen = "needs most" if args.pipeline_stage is None else "is shown"
    return (f"Of {stages} pipeline stages under 1F1B {which} {chosen}, and {held}.",)


def _with_workspaces(target: Target, launch: Launch, index: int) -> Target:
    """Transformer Engine has workspaces of its own, and torch takes none until it runs a matmul itself."""
    if target.capability is None:
        return target
    grouped = launch.transformer_engine and launch.experts is not None and launch.experts.grouped
    count = (launch.transformer_engine or launch.experts is not None) + _GROUPED_GEMM_STREAMS * grouped
    context = target.context
    if launch.overlaps_tensor_parallel:  # the buffers lie outside torch's allocator
        count += _OVERLAP_STREAMS - 1
        context += _OVERLAP_BUFFERS * launch.local_seq * launch.batch * launch.hidden * launch.dtype.itemsize
    each = 32 * 2**20 + 1024 if target.capability >= 9 else 4 * 2**20
    torch_multiplies = index == launch.stages - 1 or launch.attention == "unfused" or not launch.transformer_engine
    workspace = count * each + (target.workspace or target.matmul_workspace) * torch_multiplies
    return dataclasses.replace(target, context=context, workspace=workspace, matmul_workspace=0)


def _state_layout(args: argparse.Namespace, launch: Launch, notes: list[str]) -> StateLayout | None:
    """The bytes for each weight in Megatron's optimizer, or None if --optimizer names one from `torch.optim`."""
    name = args.optimizer or "adam"
    if name in UNMODELLED_OPTIMIZERS:
        args.spec.unmodelled.append(f"--optimizer {name}")
        name = "adam"
    if name not in MOMENTS:
        if args.use_distributed_optimizer:
            raise ValueError(f"--use-distributed-optimizer shards Megatron's {', '.join(MOMENTS)}. Use --fsdp N.")
        return None
    aware = args.use_precision_aware_optimizer
    if launch.dtype is torch.float16:
        gradient = torch.float32 if args.accumulate_allreduce_grads_in_fp32 else launch.dtype
    else:
        gradient = launch.dtype if args.grad_reduce_in_bf16 or args.main_grads_dtype == "bf16" else torch.float32
    master = 0 if launch.dtype is torch.float32 else 4
    in_step = 4 * (gradient is not torch.float32)
    matrix_moments, moments = (4 * count for count in MOMENTS[name])
    if aware:
        # Beside a bfloat16 weight, the float32 one is stored as its other 16 bits. Scaled states are widened to step.
        master = min(master, 2 if launch.dtype is torch.bfloat16 else 4, _BYTES[args.main_params_dtype])
        matrix_moments = moments = _BYTES[args.exp_avg_dtype] + _BYTES[args.exp_avg_sq_dtype]
        states = args.main_params_dtype, args.exp_avg_dtype, args.exp_avg_sq_dtype
        in_step = 4 * sum(dtype in ("fp16", "fp8") for dtype in states)
    ranks = expert_ranks = 1
    if (args.use_distributed_optimizer or name == "dist_muon") and args.fsdp == 1:
        ranks, expert_ranks = _optimizer_ranks(args, launch, notes)
    return StateLayout(gradient, master, moments, matrix_moments, in_step, ranks, expert_ranks)


def _optimizer_ranks(args: argparse.Namespace, launch: Launch, notes: list[str]) -> tuple[int, int]:
    """How many ranks the distributed optimizer shards over: for the dense weights, and for the experts."""
    each, expert_group = launch.tensor_parallel * launch.context_parallel, launch.experts.ranks if launch.experts else 1
    least = expert_group // math.gcd(expert_group, each)
    count = replicas(args)
    if args.data_parallel_size and args.data_parallel_size % least:
        raise ValueError(f"These experts need a --data-parallel-size that is a multiple of {least}, not {count}.")
    if count is None or count % least:
        most = args.global_batch_size // launch.batch if args.global_batch_size else _ASSUMED_REPLICAS
        count = max(min(_ASSUMED_REPLICAS, most) // least, 1) * least
        notes.append(f"The distributed optimizer is taken to shard over {count} ranks. Set --data-parallel-size.")
    limits.require_within("The data-parallel size", count, limits.RANKS)
    instances = args.num_distributed_optimizer_instances or 1
    return max(count * launch.context_parallel // instances, 1), max(count * each // expert_group // instances, 1)
