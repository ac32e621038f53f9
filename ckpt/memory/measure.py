"""`ckpt.measure`: a step's memory, from the real allocator."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
import weakref
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ckpt.attach.forward import hosts_in
from ckpt.compat import torch_tensors
from ckpt.compat.thread_state import guarding
from ckpt.integrations import bitsandbytes
from ckpt.memory import findings
from ckpt.memory.isolated_step import IsolatedStep, StepFunction
from ckpt.memory.layer_hooks import LayerHooks, stacks_of
from ckpt.memory.meter import Meter, capacity_of
from ckpt.memory.optimizers import MakeOptimizer, gradients_of, optimizer_maker, state_of
from ckpt.memory.policy_state import PolicyState
from ckpt.memory.reads import Reads
from ckpt.memory.remedies import RunTraits, weights_of
from ckpt.memory.report import Report
from ckpt.memory.survey import Survey
from ckpt.memory.timeline import Mark, Phase, Timeline
from ckpt.simulation.targets import CUDA_BLOCK


@guarding
def measure(
    model: nn.Module, step: StepFunction, *, optimizer: MakeOptimizer | str | None = None, accumulate: bool = False
) -> Report:
    """Run two training steps and report the memory of the second. The model and the generators end as they began.

    Args:
        step: runs the forward and returns the loss, as in `lambda model: model(**batch).loss`.
        optimizer: a function from parameters to an optimizer, or a name from `torch.optim` such as "adamw".
        accumulate: start the step with all gradients allocated, as in gradient accumulation.
    """
    make_optimizer = optimizer_maker(optimizer)
    isolated = IsolatedStep(model, step)
    device = main_device(model)
    meter = Meter(device)
    marks: list[Mark] = []
    reads = Reads()

    def mark(place: Mark) -> None:
        read(str(len(marks)))
        marks.append(place)

    hooks = LayerHooks(model, [layer for stack in stacks_of(model) for layer in stack], mark)
    gc.collect()  # older garbage, if freed during the step, would hide some of its bytes
    with isolated.running(), hooks.hooked(), meter as read:
        stepper = make_optimizer([p for p in model.parameters() if p.requires_grad]) if make_optimizer else None
        older = weakref.WeakSet(hooks.stored())
        for is_warm_up in (True, False):
            for leaf in () if accumulate else isolated.leaves:
                leaf.grad = None
            state = _bytes_on(device, state_of(stepper))
            owned = [*state_of(stepper), *_weights_of(model), *model.buffers(), *gradients_of(isolated.leaves)]
            stored = {held for held in hooks.stored() if held.device == device and held not in older}
            others = _rounded(device, {*reads.storages} - _storages_of(owned) - stored)
            resident = _bytes_on(device, owned) + sum(held.nbytes() for held in stored) + others
            del owned, stored
            meter.baseline = str(first := len(marks))
            for host in hosts_in(model):
                host.peak = host.in_use
            mark(Mark("start"))
            with reads if is_warm_up else contextlib.nullcontext():
                loss = isolated.forward()
                mark(Mark("forward"))
                hooks.note_losses([loss])
                spared = Survey([loss]).spared
                loss.backward()
            del loss
            mark(Mark("optimizer"))
            if stepper is not None:
                stepper.step()
            mark(Mark("end"))
        gradients = _bytes_on(device, gradients_of(model.parameters()))

    readings = list(meter.readings.values())[first:]
    offset = resident - readings[0].allocated
    pairs = zip(marks[first:-1], itertools.pairwise(readings), strict=True)
    phases = [Phase(at, now.allocated + offset, then.peak + offset) for at, (now, then) in pairs]
    timeline = Timeline(phases, hooks.names)
    attached = PolicyState.of(model)
    report = Report(
        policy=attached.policy,
        peak=timeline.peak,
        activations=timeline.activations,
        parameters=_bytes_on(device, _weights_of(model)),
        gradients=gradients,
        optimizer=state,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        layers=attached.layers,
        reserved=torch.cuda.memory_reserved(device) if device.type == "cuda" else None,
        host=attached.host,
        others=others,
    )
    is_sharded = any(hasattr(weight, "device_mesh") for weight in model.parameters())
    setup = RunTraits(hooks.one_sequence, is_sharded, hooks.is_long, weights_of(model), hooks.is_cross_entropy)
    baseline, limit = _baseline(timeline, spared), capacity_of(device)
    evidence = findings.Evidence(report, timeline, baseline, attached.notices, hooks.logits, hooks.cache, limit, setup)
    return dataclasses.replace(report, findings=findings.find(evidence))


def _baseline(timeline: Timeline, spared: Mapping[str, int]) -> findings.Baseline:
    """The figures with no policy, from adding back what the policy dropped. A real run with none might not fit."""
    held: dict[int, int] = {}
    peak = 0
    for phase in timeline.phases:
        event, layer = phase.mark
        if event == "exit":
            held[layer] = spared.get(timeline.names[layer], 0)
        elif event == "backward":
            held.pop(layer, None)
        elif event == "optimizer":
            held.clear()
        peak = max(peak, phase.peak + sum(held.values()))
    return findings.Baseline(timeline.activations + sum(spared.values()), peak)


def _weights_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *bitsandbytes.scales_of(model)]


def _bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    """Each storage counts once, however many tensors share it, and in the allocator's whole blocks."""
    return _rounded(device, _storages_of(tensors))


def _storages_of(tensors: Iterable[Tensor]) -> set[torch.UntypedStorage]:
    parts = (inner for tensor in tensors for inner in torch_tensors.inner_tensors(tensor))
    return {part.untyped_storage() for part in parts if part.layout is torch.strided}


def _rounded(device: torch.device, storages: Iterable[torch.UntypedStorage]) -> int:
    block = CUDA_BLOCK if device.type == "cuda" else 1
    return sum(-(-held.nbytes() // block) * block for held in storages if held.device == device)


def main_device(model: nn.Module) -> torch.device:
    """The accelerator that holds most of the model, or else the CPU."""
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_cpu}
    return max(devices, key=lambda device: _bytes_on(device, model.parameters()), default=torch.device("cpu"))
