"""The way into `auto`: one controller for each model, which hands each call to that of the device it runs on."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ckpt.compat import backends, torch_autograd, torch_modes
from ckpt.engine.auto.compiled import Variant, Variants
from ckpt.engine.auto.device_controller import DeviceController
from ckpt.engine.auto.gauge import Gauge, gauge_for
from ckpt.engine.auto.loss import Loss
from ckpt.engine.auto.memory import Memory
from ckpt.engine.auto.run import ForwardPass
from ckpt.engine.call import inputs_of
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.layer import Layer, Stack
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.small_loss.tensors import can_watch


class Figures(NamedTuple):
    """For `Status`. The budget and the peak are those of the fullest device."""

    budget: int
    peak: int
    peak_is_measured: bool
    recomputed: float
    full_recomputes: float
    small_losses: int


class Controller:
    """A copy of it learns anew."""

    def __init__(self, limit: int | float | None) -> None:
        self.limit = limit  # for each device
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the model, or at least its layers
        self.gauge_for: Callable[[torch.device], Gauge] = gauge_for  # an estimate brings its own
        self.devices: dict[torch.device, DeviceController] = {}
        self._current: DeviceController | None = None  # of the last layer that ran
        self.has_run_uncompiled = False  # some layer has, since a variant was last chosen
        self._largest_arguments: dict[int, list[int]] = {}  # of the model, in elements; by their number
        self._variants: Variants | None = None

    def leave(self) -> None:
        """The policy is taken off, so other models need leave no room for this one."""
        for device in self.devices.values():
            device.leave()

    def figures(self) -> Figures | None:
        """None before the first step."""
        if not (devices := [device for device in self.devices.values() if device.memory.budget is not None]):
            return None
        memory = max((device.memory for device in devices), key=lambda memory: memory.peak() / (memory.usable or 1))
        work, recomputed, full = map(sum, zip(*(dataclasses.astuple(device.work) for device in devices), strict=True))
        small = sum(device.head.small_losses for device in devices)
        shares = recomputed / (work or 1), full / (work or 1)
        return Figures(memory.usable, memory.peak(), bool(memory.measured), *shares, small)

    def last_loss(self) -> Loss:
        return next((run.loss for device in self.devices.values() if (run := device.last) and run.logits), Loss.USUAL)

    def run(
        self, layer: Layer, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, broken: bool
    ) -> Any:
        if (device := self._current) is None or (run := device.run_with(layer)) is None:
            with torch_modes.no_torch_function(), Unwatched():
                device, run = self._begin(layer, module, inputs_of(args, kwargs))
            if run is None:
                return forward(*args, **kwargs)
        return device.run(run, layer, module, forward, args, kwargs, broken)

    def _begin(
        self, layer: Layer, module: nn.Module, inputs: list[torch.Tensor]
    ) -> tuple[DeviceController, ForwardPass | None]:
        """With no run if the step is a roomy one."""
        layer.stack.next_roomy_layer, self.has_run_uncompiled = None, True
        if len(self.devices) == 1 and self._current and self._current.is_roomy(layer, module, inputs):
            layer.stack.next_roomy_layer = layer.index + 1
            return self._current, None
        place = _accelerator_of(module) or (inputs[0].device if inputs else torch.device("cpu"))
        self.modules.add(module)
        self._current = device = self.devices.get(place) or self._add(place)
        return device, device.begin(layer, module, inputs, _layers_beside(layer, place))

    def before_inference(self, layer: Layer, args: Any, kwargs: Any) -> None:
        for device in self.devices.values():
            device.before_inference(layer, args, kwargs)

    @property
    def awaits_head(self) -> bool:
        """False in a roomy step, so that the head need not ask."""
        return any(map(DeviceController.run_at_head, self.devices.values()))

    def choose_loss(self, head: nn.Module, hidden: torch.Tensor, may_chunk: bool = False) -> Loss | None:
        """The head is about to be called. None if that is no part of a forward through the layers."""
        with torch_modes.no_torch_function(), Unwatched():
            if (
                (device := self._at(head)) is None
                or (run := device.run_at_head()) is None
                or not torch.is_grad_enabled()
            ):
                return None
            return device.head.choose(run, hidden, head.out_features, may_chunk)  # type: ignore[arg-type]

    def after_model(self, outputs: Any) -> None:
        """A head that is no module, such as `F.linear` on the embedding, shows only in what the model returns."""
        if (device := self._current) is None or (run := device.run_at_head()) is None or run.logits:
            return
        with torch_modes.no_torch_function(), Unwatched():
            returned = tensors_in(outputs)
            has_loss = any(tensor.requires_grad and not tensor.ndim for tensor in returned)  # so it comes too late
            for logits in () if has_loss else filter(can_watch, returned):
                is_wider = logits.shape[:-1] == run.batch.shape[:-1] and logits.shape[-1] > run.batch.shape[-1]
                if is_wider and logits.requires_grad and logits.device == run.device:
                    device.head.choose(run, logits, logits.shape[-1], may_chunk=False)
                    device.head.after_logits(run, logits)
                    break

    def after_logits(self, head: nn.Module, logits: object) -> None:
        with torch_modes.no_torch_function():
            if (device := self._at(head)) is None or torch_autograd.current_backward() >= 0:
                return
            if not torch.is_grad_enabled():
                device.head.after_logits_without_gradients(logits)
            elif (run := device.run_at_head()) is not None:
                run.forecast.logits_bytes = logits.nbytes / run.batch.elements if can_watch(logits) else 0
                device.head.after_logits(run, logits)

    def note_arguments(self, args: Any, kwargs: Any) -> None:
        """Of a model with several stacks. An encoder's own input does not tell that the decoder's will be long."""
        with torch_modes.no_torch_function():
            sizes = [tensor.numel() for tensor in inputs_of(args, kwargs)]
        largest = self._largest_arguments.setdefault(len(sizes), sizes)
        growth = max([1, *(size / max(most, 1) for size, most in zip(sizes, largest, strict=True))])
        largest[:] = map(max, sizes, largest)
        for device in self.devices.values():
            device.memory.arguments_growth = growth

    def choose_variant(self, model: nn.Module, stacks: Sequence[Stack], args: Any, kwargs: Any) -> Variant | None:
        """The model is about to be called. None if there is no one allocator."""
        self.has_run_uncompiled = False
        if self._variants is None:
            places = {_accelerator_of(module()) for stack in stacks for module in stack.modules.values()}
            if len(places) != 1 or (place := places.pop()) is None or self.gauge_for(place).counters() is None:
                return None
            self._variants = Variants((self.devices.get(place) or self._add(place)).memory)
        with torch_modes.no_torch_function():
            return self._variants.choose(inputs_of(args, kwargs), (model.training, backends.autocast_state()))

    def after_variant(self, stacks: Sequence[Stack], outputs: Any) -> bool:
        """Whether the layers ran compiled."""
        if self._variants is None or self.has_run_uncompiled:
            return False
        with torch_modes.no_torch_function():
            variant = self._variants.after_forward(stacks, outputs)
        if variant is not None:  # a trace does not tell what share the compiler leaves out, so `full`'s is taken as all
            next(iter(self.devices.values())).work.add(1, variant is Variant.FULL, 1)
        return variant is not None

    def _at(self, head: nn.Module) -> DeviceController | None:
        place = _accelerator_of(head)
        return self._current if place is None else self.devices.get(place)

    def _add(self, place: torch.device) -> DeviceController:
        memory, controller = Memory(self.limit, self.gauge_for(place), self.modules), weakref.ref(self)

        def runs_elsewhere() -> list[ForwardPass]:
            others = each.devices.items() if (each := controller()) else ()
            return [run for at, other in others if at != place for run in other.memory.gauge.pool.latest()]

        return self.devices.setdefault(place, DeviceController(memory, runs_elsewhere))


def _accelerator_of(module: nn.Module | None) -> torch.device | None:
    """Where it runs, if its weights tell. Its input may yet be on the card before, until a hook has moved it."""
    weight = None if module is None else next(module.parameters(), None)
    return None if weight is None or weight.is_cpu or weight.is_meta else weight.device


def _layers_beside(layer: Layer, device: torch.device) -> range:
    """The places in the stack of this layer and of those around it on the same device."""
    stack = layer.stack

    def is_here(index: int) -> bool:
        module = stack.modules[index]() if index in stack.modules else None
        return index in stack.states and _accelerator_of(module) in (None, device)

    start = stop = layer.index
    while is_here(start - 1):
        start -= 1
    while is_here(stop + 1):
        stop += 1
    return range(start, stop + 1)
