"""`ckpt.verify`: the user's own step, with and without the policy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ckpt import _torch
from ckpt.attach.forward import layer_of, suspended
from ckpt.engine.rerun import is_recomputing
from ckpt.engine.storage import tensors_in
from ckpt.errors import RecomputeError
from ckpt.memory.trial import Step, Trial

# Where and what, in the order in which the step produces them.
Outcome = dict[tuple[str, str], Tensor]

# Where plain runs differ among themselves, a recomputed one may differ this many times as much.
_SPREADS = 4
# A kernel that adds in no fixed order can give the same sum twice by chance.
_EXTRA_PLAIN_RUNS = 4


def verify(model: nn.Module, step: Step) -> None:
    """Raise `RecomputeError` at the first tensor that the model's policy changes. It leaves no trace.

    Compares the layers' outputs, the loss, every gradient, the buffers, the numbers that modules hold and the
    generators. The step also runs with no checkpointing, so give it a batch that fits that way.
    """
    compare_with_plain(model, step)


def compare_with_plain(model: nn.Module, step: Step) -> bool:
    """True if all is bit-identical; False if it differs, but by no more than two plain runs do."""
    trial = Trial(model, step)
    layers = {name: module for name, module in model.named_modules() if layer_of(module) is not None}

    def plain_run() -> Outcome:
        with suspended(model):
            return _run(trial, layers)

    plain = plain_run()
    spread = _Spread(plain)
    spread.widen(plain_run())
    identical = True
    for _ in ("first step", "steady step"):
        outcome = _run(trial, layers)
        for _ in range(_EXTRA_PLAIN_RUNS):
            if spread.first_excess(outcome) is not None:
                spread.widen(plain_run())
        if (excess := spread.first_excess(outcome)) is not None:
            raise RecomputeError(
                f"{excess} If the layer has custom kernels or depends on global state, try check='always' or "
                "engine='replay', or leave it out with layers=."
            )
        identical = identical and all(_distance(plain[key], outcome[key]) == 0 for key in plain)
    return identical


class _Spread:
    """How far plain runs lie from the first."""

    def __init__(self, plain: Outcome) -> None:
        self.plain = plain
        self.distances = dict.fromkeys(plain, 0.0)

    def widen(self, again: Outcome) -> None:
        loss = "the model", "loss"
        if again.keys() != self.plain.keys() or _distance(self.plain[loss], again[loss]) > 1e-3 * _norm(again[loss]):
            raise ValueError(
                "Two runs of the step differ with no checkpointing at all, so there is nothing to compare with. "
                "Make the step use the same batch each time."
            )
        for key, tensor in again.items():
            self.distances[key] = max(self.distances[key], _distance(self.plain[key], tensor))

    def first_excess(self, outcome: Outcome) -> str | None:
        noisy = False
        for (place, what), expected in self.plain.items():
            if (place, what) not in outcome:
                return f"{place}: the {what} is missing under the policy."
            allowed = self.distances[place, what]
            noisy = noisy or allowed > 0
            if noisy and expected.is_floating_point():  # what follows an unordered sum may be off by a rounding
                allowed = max(allowed, torch.finfo(expected.dtype).eps * _norm(expected))
            if (distance := _distance(expected, outcome[place, what])) > _SPREADS * allowed:
                return (
                    f"{place}: the {what} differs from the run with no checkpointing, by {distance:.3g} in a norm of "
                    f"{_norm(expected):.3g}; plain runs differ by {self.distances[place, what]:.3g}."
                )
        extra = next((key for key in outcome if key not in self.plain), None)
        return None if extra is None else f"{extra[0]}: the {extra[1]} exists only under the policy."


def _norm(tensor: Tensor) -> float:
    return float((tensor if tensor.is_complex() else tensor.double()).nan_to_num(0, 0, 0).norm())


def _distance(one: Tensor, other: Tensor) -> float:
    if one.shape != other.shape or one.dtype != other.dtype:
        return float("inf")
    if torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8)):
        return 0.0
    one, other = (tensor if tensor.is_complex() else tensor.double() for tensor in (one, other))
    if not torch.equal(one.isfinite(), other.isfinite()):
        return float("inf")
    return _norm(one - other)


def _run(trial: Trial, layers: dict[str, nn.Module]) -> Outcome:
    outcome: Outcome = {}
    model = trial.model

    def note(place: str, what: str, tensor: Tensor) -> None:
        local = _torch.inner_tensors(tensor.detach())[0]
        dense = local.to_dense().resolve_conj().to("cpu", copy=True, memory_format=torch.contiguous_format)
        while (place, what) in outcome:
            what += ", again"
        outcome[place, what] = dense

    def owner(name: str) -> str:
        return next((layer for layer in layers if not layer or name.startswith(f"{layer}.")), "") or "the model"

    def note_outputs(place: str) -> Callable[..., None]:
        def hook(module: nn.Module, args: Any, outputs: Any) -> None:
            if not is_recomputing():
                for index, tensor in enumerate(tensors_in(outputs)):
                    note(place, f"output {index}", tensor)

        return hook

    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    with trial.running(), contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(note_outputs(name or "the model")))
        loss = trial.forward()
        note("the model", "loss", loss)
        loss.backward()
        # The backward goes from the last layer to the first, and a wrong gradient spoils those below it.
        for leaf in [*reversed(names), *(leaf for leaf in trial.leaves if leaf not in names)]:
            if leaf.grad is not None:
                name = names.get(leaf, f"an input of shape {list(leaf.shape)}")
                note(owner(name), f"gradient of {name}", leaf.grad)
        for name, buffer in model.named_buffers():
            note(owner(name), f"buffer {name}", buffer)
        for path, module in model.named_modules():
            for attribute, value in vars(module).items():
                if type(value) in (int, float):
                    name = f"{path}.{attribute}".lstrip(".")
                    note(owner(name), f"attribute {name}", torch.tensor(float(value), dtype=torch.float64))
        for generator, _ in trial.generators.copies.values():
            note("the model", f"state of a {generator.device} generator", generator.get_state())
    return outcome
