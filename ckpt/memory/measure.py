"""`ckpt.measure`: a step's memory, from the real allocator."""

from __future__ import annotations

import collections
import gc
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ckpt import _torch
from ckpt.attach.forward import layer_of
from ckpt.engine.layer import Layer
from ckpt.engine.storage import tensors_in
from ckpt.errors import suggest
from ckpt.memory.meter import Meter
from ckpt.memory.report import Finding, LayerReport, Report
from ckpt.memory.trial import Step, Trial
from ckpt.policy import Policy

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def measure(
    model: nn.Module, step: Step, *, optimizer: MakeOptimizer | str | None = None, accumulate: bool = False
) -> Report:
    """Run two training steps and report the memory of the second. The model and the generators end as they began.

    Args:
        step: runs the forward and returns the loss, as in `lambda model: model(**batch).loss`.
        optimizer: a function from parameters to an optimizer, or a name from `torch.optim` such as "adamw".
        accumulate: start the step with all gradients allocated, as in gradient accumulation.
    """
    make_optimizer = _optimizer_maker(optimizer)
    trial = Trial(model, step)
    device = _main_device(model)
    meter = Meter(device)
    gc.collect()  # older garbage, if freed during the step, would hide some of its bytes
    with trial.running(), meter as mark:
        stepper = make_optimizer([p for p in model.parameters() if p.requires_grad]) if make_optimizer else None
        for _ in ("warm-up", "steady"):
            for leaf in () if accumulate else trial.leaves:
                leaf.grad = None
            state = _bytes_on(device, tensors_in(list(stepper.state.values()))) if stepper else 0
            resident = state + _bytes_on(device, [*model.parameters(), *model.buffers(), *_gradients(trial.leaves)])
            mark("start")
            loss = trial.forward()
            mark("forward")
            loss.backward()
            del loss
            if stepper is not None:
                stepper.step()
            mark("end")
        gradients = _bytes_on(device, _gradients(model.parameters()))
    start, forward, end = (meter.readings[name] for name in ("start", "forward", "end"))
    layers = [layer for module in model.modules() if (layer := layer_of(module)) is not None]
    policies = collections.Counter(layer.stack.policy for layer in layers)
    notices = {code: message for layer in layers for code, message in layer.stack.notices.given.items()}
    if layers and not any(layer.experience.seen for layer in layers) and not notices:
        notices["not-recorded"] = (
            "No layer under the policy was called with gradients flowing, so nothing was recomputed. The layers may "
            "be frozen, run under no_grad, or compiled; otherwise point at the right ones with layers=."
        )
    return Report(
        policy=policies.most_common(1)[0][0] if policies else Policy(),
        peak=resident + max(forward.peak, end.peak) - start.allocated,
        activations=forward.allocated - start.allocated,
        parameters=_bytes_on(device, model.parameters()),
        gradients=gradients,
        optimizer=state,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        findings=tuple(Finding(code, message) for code, message in notices.items()),
        layers=tuple(map(_describe, layers)),
    )


def _describe(layer: Layer) -> LayerReport:
    known = layer.experience
    return LayerReport(layer.name, known.engine, known.why, ", ".join(sorted(known.attention)))


def _optimizer_maker(optimizer: MakeOptimizer | str | None) -> MakeOptimizer | None:
    if optimizer is None or callable(optimizer):
        return optimizer
    if not isinstance(optimizer, str):
        raise TypeError(
            "optimizer= takes a name, or a function that makes an optimizer, so that yours is left alone: "
            "optimizer=lambda parameters: torch.optim.AdamW(parameters)."
        )
    classes = {
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and name not in ("Optimizer", "LBFGS")  # LBFGS needs a closure
    }
    name = optimizer.strip().lower()
    if name != "none" and name not in classes:
        raise ValueError(f"Unknown optimizer {optimizer!r}.{suggest(name, classes)} Use one of {', '.join(classes)}.")
    return classes.get(name)


def _gradients(leaves: Iterable[Tensor]) -> list[Tensor]:
    return [leaf.grad for leaf in leaves if leaf.grad is not None]


def _bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    """Each storage counts once, however many tensors share it."""
    parts = (inner for tensor in tensors for inner in _torch.inner_tensors(tensor) if inner.device == device)
    storages = {part.untyped_storage() for part in parts if part.layout is torch.strided}
    return sum(storage.nbytes() for storage in storages)


def _main_device(model: nn.Module) -> torch.device:
    """The accelerator that holds most of the model, or else the CPU."""
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_cpu}
    return max(devices, key=lambda device: _bytes_on(device, model.parameters()), default=torch.device("cpu"))
