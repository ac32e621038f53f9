"""The jobs that the flags of `ckpt estimate` and `ckpt plan` describe."""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckpt.cli import megatron_flags, megatron_jobs, workload_flags
from ckpt.cli.hub_run import HubRun
from ckpt.cli.megatron_launch import replicas
from ckpt.memory.estimate import zero_for
from ckpt.memory.optimizers import optimizer_maker
from ckpt.memory.tracer import Job
from ckpt.memory.zero_settings import Zero, read_config, section
from ckpt.models import limits
from ckpt.simulation.targets import find_target

# With other values of these, a Transformers model is built in the same way.
_SAME_MODEL = frozenset(("micro_batch_size", "seq_length", "accumulate", "optimizer", "fsdp", "data_parallel_size"))


class Workload:
    def __init__(self, args: argparse.Namespace, hub_run: HubRun | None = None) -> None:
        """`hub_run` is the model, if it has been built."""
        self.args, self.target = args, find_target(args.target)
        self.deepspeed = read_config(args.deepspeed if args.model else None)
        stage = args.zero_stage
        if stage is None:
            stage = section(self.deepspeed, "zero_optimization").get("stage")
        self.zero_stage = stage or None
        if self.zero_stage and args.fsdp > 1:
            raise ValueError("ZeRO and --fsdp are two ways to shard. Give ZeRO's ranks with --data-parallel-size.")
        if self.zero_stage and args.model is not None and replicas(args) is None:
            raise ValueError("ZeRO needs the number of GPUs that it shards over. Add it, as in --data-parallel-size 8.")
        self.hub_run = hub_run or (None if args.model is None else HubRun(args, self.target, bool(self.zero_stage)))
        self.optimizer = None if args.model is None else optimizer_maker(args.optimizer or "adamw")
        self.notes: list[str] = [*args.spec.notes, *(self.hub_run.notes if self.hub_run else ())]
        self.zero = self._zero()

    def changed(self, settings: Mapping[str, Any]) -> Workload:
        args = argparse.Namespace(**{**vars(self.args), "spec": copy.deepcopy(self.args.spec), **settings})
        return Workload(args, self.hub_run if _SAME_MODEL.issuperset(settings) else None)

    def jobs(self, batch: int) -> list[Job]:
        """A job for each rank that may need the most memory, such as the first and last pipeline stages."""
        args, notes, target = self.args, list(self.notes), self.target
        if self.lacks_bfloat16:
            notes.append(f"{target.name} only emulates bfloat16, and has no fused attention for it. Try --fp16.")
        if self.hub_run is None:
            jobs = megatron_jobs.jobs(args, batch, target, notes)
        else:
            self.hub_run.hold_buckets(self._uses_ddp)
            if self._uses_ddp:
                notes.append(
                    "The run is taken to use DDP on several GPUs, whose buckets hold a second copy of the gradients. "
                    "For one GPU, add --data-parallel-size 1."
                )
            options = {"accumulate": self._accumulates(batch), "attention": args.attention, "assumptions": tuple(notes)}
            step = self.hub_run.step(batch, self.seq)
            jobs = [Job(self.hub_run.hub.model, step, target, self.optimizer, fsdp=args.fsdp, **options)]
        return [dataclasses.replace(job, zero=self.zero, unmodelled=tuple(self.unmodelled)) for job in jobs]

    @property
    def lacks_bfloat16(self) -> bool:
        """Whether the run computes in bfloat16 on a card that only emulates it."""
        uses_it = self.hub_run.compute_dtype is torch.bfloat16 if self.hub_run else self.args.dtype == "bfloat16"
        return uses_it and (self.target.capability or 8) < 8

    @property
    def _uses_ddp(self) -> bool:
        """A launcher whose count is not known is taken to start several processes."""
        args = self.args
        if self.zero or args.fsdp > 1:
            return False
        if ranks := replicas(args):
            return ranks > 1
        return any(count not in (None, 1) for count in (args.nproc_per_node, args.nnodes))

    def _accumulates(self, batch: int) -> bool:
        return self.args.accumulate or (self.args.global_batch_size or 0) > batch * (replicas(self.args) or 1)

    @property
    def unmodelled(self) -> list[str]:
        """The settings that could affect memory and are not in the estimate. `jobs()` may add to them."""
        args, found = self.args, list(self.args.spec.unmodelled)
        if self.hub_run is None:
            found += [f"--{name.replace('_', '-')}" for name in workload_flags.FOR_HUB if getattr(args, name)]
        else:
            found += megatron_flags.given(args)
        if self.zero is None and (args.zero_stage or args.deepspeed):
            found.append("--zero-stage" if args.zero_stage else "--deepspeed")
        if self.hub_run and self.hub_run.quantized == "int8" and args.fsdp > 1:
            found.append("8-bit weights under --fsdp, which FSDP2 cannot shard")
        found += self.hub_run.unmodelled if self.hub_run else ()
        return list(dict.fromkeys([*found, *(self.zero.unmodelled if self.zero else ())]))

    @property
    def seq(self) -> int:
        default = self.hub_run.inputs.default_seq if self.hub_run else self.args.max_position_embeddings or 1
        return int(self.args.seq_length or default)

    def longest_sequence(self, batch: int) -> int:
        """The longest sequence that the model has positions for, and that can be traced."""
        hub = self.hub_run.hub if self.hub_run else None
        if self.hub_run is not None and self.hub_run.inputs.classifies_images:
            raise ValueError(f"{self.args.model} reads images, and has no sequence to lengthen. Use --largest-batch.")
        depth = getattr(hub and hub.text, "num_hidden_layers", None) or self.args.num_layers or 1
        heads = getattr(hub and hub.text, "num_attention_heads", None) or self.args.num_attention_heads or 1
        return min(limits.longest_traceable(depth, heads, batch), (hub and hub.learned_positions) or limits.TOKENS)

    def describe(self, batch: int) -> str:
        args = self.args
        if self.hub_run is not None:
            parts = self.hub_run.describe(batch, self.seq)
        else:
            parts = [
                f"GPT of {args.num_layers} layers, hidden {args.hidden_size}",
                f"batch {batch} x {self.seq}",
                args.dtype or "float32",
            ]
        splits = {
            "TP": args.tensor_model_parallel_size,
            "CP": args.context_parallel_size,
            "EP": args.expert_model_parallel_size,
            "PP": args.pipeline_model_parallel_size,
            "FSDP": args.fsdp,
        }
        parts += [f"{name} {ranks}" for name, ranks in splits.items() if (ranks or 1) > 1]
        return ", ".join(parts + ([f"ZeRO-{self.zero.stage} over {self.zero.ranks}"] if self.zero else []))

    def _zero(self) -> Zero | None:
        """None for a Megatron run: its optimizers and pipelines hold gradients in ways that zero.py does not model."""
        args = self.args
        if not self.zero_stage or self.hub_run is None:
            return None
        ranks = replicas(args)
        limits.require_within("ZeRO's number of ranks", ranks or 1, limits.RANKS)
        if not args.deepspeed:
            self.notes.append("ZeRO's buckets have DeepSpeed's default sizes. Name your config with --deepspeed FILE.")
        return zero_for(self.hub_run.hub.base, self.zero_stage, ranks, self.deepspeed)


@contextlib.contextmanager
def failures_in_one_line() -> Iterator[None]:
    """Turn any error into the ValueError that `main` prints, since a bad config can break any line of a forward."""
    try:
        yield
    except ValueError:
        raise
    except Exception as error:
        raise ValueError(f"The model's step fails with these settings: {type(error).__name__}: {error}") from None
