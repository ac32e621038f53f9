"""Searching for the change of flags that would make a run fit. Each change is traced before the next is added.

Changes that keep the training and the devices the same come first, then LoRA and more GPUs, then a shorter sequence.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckpt.cli.megatron_launch import replicas
from ckpt.cli.workload import Workload, failures_in_one_line
from ckpt.engine.auto.loss import SPARED_BYTES
from ckpt.memory.summary import Summary
from ckpt.memory.tracer import Tracer
from ckpt.policy import Policy

_MOST_TRACES = 12
_LEAST_IMPROVEMENT = 0.995  # a change is taken if it brings the peak below this share
# The share of the limit that states (weights, gradients, optimizer) should take at most: unsharded, and sharded.
_STATES_ALONE, _STATES_SHARDED = 0.85, 0.4
_NF4_BYTES = 0.7  # for each weight, with the scales and the embeddings
_RANK, _ONE_NODE = 16, 8
_OPTIONS = "offload", "tile"  # settings that are options of the policy, not flags

Settings = dict[str, Any]  # flags by their names in Python, and the policy's options


class Candidate(NamedTuple):
    settings: Settings
    policy: Policy
    work: Workload
    summary: Summary  # of the rank that needs most

    @property
    def peak(self) -> int:
        return self.summary.figures.highest_peak

    @property
    def flags(self) -> str:
        def spell(name: str, value: Any) -> str:
            if name == "dtype":
                return "--bf16" if value == "bfloat16" else "--fp16"
            return f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")

        return " ".join(spell(name, value) for name, value in self.settings.items() if value and name not in _OPTIONS)


def find(work: Workload, limit: int, policy: Policy, summary: Summary | None = None) -> Candidate | None:
    """Add changes to `policy` until the peak is at most `limit`, or return None. `summary` spares the first trace."""
    start = now = Candidate({}, policy, work, summary or _summary_of_largest_rank(work, policy))
    if (exact := _with_small_loss(start, limit)) is not None:
        return exact
    tried: list[Settings] = []
    taken: list[tuple[Settings, int]] = []  # each with the bytes that it saved
    while now.peak > limit:
        change = next((change for change in _candidates(now, limit) if change not in tried), None)
        if change is None or len(tried) == _MOST_TRACES:
            return None
        tried.append(change)
        then = _with(start, now, now.settings | change)
        if then is not None and (then.peak < _LEAST_IMPROVEMENT * now.peak or then.peak <= limit):
            taken.append((change, now.peak - then.peak))
            now = then
    for step in reversed(taken[:-1]):  # the last change may have left room to take back an earlier one
        if step[1] <= limit - now.peak:
            rest = [other for other in taken if other is not step]
            then = _with(start, now, {name: value for change, _ in rest for name, value in change.items()})
            if then is not None and then.peak <= limit:
                now, taken = then, rest
    return now


def _with_small_loss(start: Candidate, limit: int) -> Candidate | None:
    """Under `auto`, if that is enough. It changes no result, so it comes before any flag."""
    work, summary = start.work, start.summary
    if work.hub_run is None or summary.logits is None or work.args.spec.program == "trl":
        return None
    in_head = summary.timeline.place_of_peak == "the head and the loss"
    if not (in_head and 0 < start.peak - limit <= SPARED_BYTES * summary.logits[0].numel()):
        return None
    found = Candidate({}, policy := Policy("auto"), work, _summary_of_largest_rank(work, policy))
    return found if found.peak <= limit else None


def _with(start: Candidate, now: Candidate, settings: Settings) -> Candidate | None:
    """`start` with these settings, or None if the model cannot take them. It reuses `now`'s model where it can."""
    options: Settings = {name: True for name in _OPTIONS if name in settings}
    wanted = {name: getattr(start.work.args, name, None) for name in now.settings} | settings
    changed = {name: value for name, value in wanted.items() if now.settings.get(name, ...) != value}
    try:
        with failures_in_one_line():
            work = now.work.changed({name: value for name, value in changed.items() if name not in _OPTIONS})
            policy = dataclasses.replace(start.policy, **options)
            return Candidate(settings, policy, work, _summary_of_largest_rank(work, policy))
    except ValueError:
        return None


def _summary_of_largest_rank(work: Workload, policy: Policy) -> Summary:
    jobs = work.jobs(work.args.micro_batch_size or 1)
    traces = ((job, Tracer(job, skips_layers=True).trace(policy)) for job in jobs)
    return Summary.of(*max(traces, key=lambda pair: pair[1].timeline.peak))


def _candidates(now: Candidate, limit: int) -> Iterator[Settings]:
    work, run, timeline, held = now.work, now.work.hub_run, now.summary.timeline, now.summary.figures
    states = held.parameters + held.gradients + held.optimizer
    if work.lacks_bfloat16:  # and so has no fused attention
        yield {"autocast": "float16"} if work.args.autocast else {"dtype": "float16"}
    elif run and not (run.hub.stated_dtype or run.hub.quantization or work.args.dtype or run.autocast):
        yield {"dtype": "bfloat16" if (work.target.capability or 8) >= 8 else "float16"}
    is_plain_adamw = run is not None and work.args.optimizer in (None, "adamw")
    if is_plain_adamw and timeline.place_of_peak == "the optimizer's step" and states < limit:
        yield {"optimizer": "fused-adamw"}
    if timeline.floor > limit and states > _STATES_SHARDED * limit:
        yield from _for_states(now, states, limit)
    yield from _for_activations(now, states, limit)
    if states > _STATES_SHARDED * limit:
        yield from _for_states(now, states, limit)
    if states < limit and work.seq > 1:
        yield {"seq_length": max(work.seq // _power_of_two((now.peak - states) / (limit - states)), 1)}
    yield from _for_states(now, states, limit)


def _for_states(now: Candidate, states: int, limit: int) -> Iterator[Settings]:
    work, args = now.work, now.work.args
    times = _power_of_two(states / (_STATES_SHARDED * limit))
    if work.zero is not None:
        yield {"zero_stage": 3} if work.zero.stage < 3 else {"data_parallel_size": work.zero.ranks * times}
        yield {"zero_stage": 3, "data_parallel_size": work.zero.ranks * times}
        yield {"lora_rank": args.lora_rank or _RANK}
    elif args.fsdp > 1:
        yield {"fsdp": args.fsdp * times}
    elif work.hub_run is None:
        if not args.use_distributed_optimizer and (replicas(args) or _ONE_NODE) > 1:
            yield {"use_distributed_optimizer": True, "data_parallel_size": replicas(args) or _ONE_NODE}
        split, stages = args.tensor_model_parallel_size or 1, args.pipeline_model_parallel_size or 1

        def with_replicas(more: int) -> dict[str, Any]:
            """The same GPUs make fewer replicas, and more are added only once there is a single one."""
            return {"data_parallel_size": max(ranks // more, 1)} if (ranks := replicas(args)) else {}

        if split < _ONE_NODE:
            wider = min(split * times, _ONE_NODE)
            yield {"tensor_model_parallel_size": wider, **with_replicas(wider // split)}
        yield from ({"pipeline_model_parallel_size": stages * more, **with_replicas(more)} for more in (times, 2))
    else:
        weights, adapters = now.summary.figures.parameters, {} if args.lora_rank else {"lora_rank": _RANK}
        if adapters and weights < _STATES_ALONE * limit:
            yield adapters
        is_whole = not (work.hub_run.quantized or work.hub_run.hub.quantization)
        if is_whole and _NF4_BYTES * weights / work.hub_run.hub.dtype.itemsize < _STATES_ALONE * limit:
            yield {"load_in_4bit": True, **adapters}
        if work.hub_run.quantized == "int8":  # FSDP2 cannot shard these
            yield from [{"load_in_4bit": True, "load_in_8bit": False}] * args.load_in_8bit
            return
        timeline = now.summary.timeline
        if states / times + timeline.activations + timeline.most_in_a_layer > _STATES_ALONE * limit:  # FSDP alone fails
            yield {"fsdp": times, "offload": True}
        yield {"fsdp": times}


def _for_activations(now: Candidate, states: int, limit: int) -> Iterator[Settings]:
    work, policy, timeline = now.work, now.policy, now.summary.timeline
    has_chunks = work.args.chunk_loss or work.args.spec.program == "trl"
    if work.hub_run and not has_chunks and timeline.place_of_peak == "the head and the loss":
        yield {"chunk_loss": True}
    if (batch := work.args.micro_batch_size or 1) > 1:
        yield {"micro_batch_size": max(min(batch * (limit - states) // max(now.peak - states, 1), batch - 1), 1)}
    if work.hub_run is not None:  # Megatron has no +offload or +tile
        yield from [{"offload": True}] * (not policy.offload)
        if now.summary.setup.is_long:
            yield from [{"tile": True}] * (not policy.tile)
            if not (policy.tile and policy.offload and work.args.chunk_loss):  # each alone may only move the peak
                yield {"tile": True, "offload": True, "chunk_loss": True}


def _power_of_two(least: float) -> int:
    return 1 << max(math.ceil(math.log2(max(least, 1))), 1)
