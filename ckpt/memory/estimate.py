"""`ckpt.estimate`: a step's memory on a target, with nothing allocated."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn

from ckpt.compat.thread_state import guarding
from ckpt.memory.isolated_step import StepFunction, require_step
from ckpt.memory.measure import main_device
from ckpt.memory.optimizers import MakeOptimizer, optimizer_maker
from ckpt.memory.report import Estimate
from ckpt.memory.summary import report_on
from ckpt.memory.tracer import Job, Tracer
from ckpt.memory.zero_settings import Config, Zero, zero_from
from ckpt.policy import Policy
from ckpt.simulation.targets import Description, find_target


@guarding
def estimate(
    model: nn.Module,
    step: StepFunction,
    *,
    policy: Policy | str | None = None,
    target: Description | None = None,
    optimizer: MakeOptimizer | str | None = None,
    accumulate: bool = False,
    layers: Any = None,
    attention: str | None = None,
    fsdp: int = 1,
    zero_stage: int | None = None,
    ranks: int | None = None,
    deepspeed: Config | None = None,
) -> Estimate:
    """Predict what `measure` would report on a target. The model may be real, meta or fake, and is left as it was.

    Args:
        policy: by default the model's own.
        target: a name such as "h100" or "cpu", or a mapping or JSON file that describes one. By default the model's
            device, and the CPU for a meta model.
        layers: as for `apply`.
        attention: "fused" or "unfused", in place of the kernel that SDPA would choose on the target.
        fsdp: the number of ranks that FSDP2 shards each layer over. The figures are for one of them.
        zero_stage: 1, 2 or 3, for DeepSpeed's ZeRO over `ranks` ranks. The figures are for one of them.
        deepspeed: DeepSpeed's config, as a mapping or a JSON file, for ZeRO's stage and the sizes of its buckets.

    `step`, `optimizer` and `accumulate` are as for `measure`.
    """
    chosen = None if policy is None else Policy.parse(policy)
    zero = zero_for(model, zero_stage, ranks, deepspeed)
    tracer = Tracer(job_for(model, step, target, optimizer, accumulate, layers, attention, fsdp, zero))
    return report_on(tracer, tracer.plain if chosen == "none" else tracer.trace(chosen))


def job_for(
    model: nn.Module,
    step: StepFunction,
    target: Description | None,
    optimizer: MakeOptimizer | str | None,
    accumulate: bool,
    layers: Any,
    attention: str | None,
    fsdp: int,
    zero: Zero | None = None,
) -> Job:
    require_step(model, step)
    device = find_target(main_device(model) if target is None else target)
    job = Job(model, step, device, optimizer_maker(optimizer), accumulate, attention, layers, fsdp, zero=zero)
    return dataclasses.replace(job, names_optimizer=optimizer is not None)


def zero_for(model: nn.Module, stage: int | None, ranks: int | None, config: Config | None) -> Zero | None:
    settings = getattr(model, "config", None)
    text = getattr(settings, "text_config", None)
    hidden = getattr(settings, "hidden_size", None) or getattr(text, "hidden_size", None)
    return zero_from(stage, ranks, config, hidden)
