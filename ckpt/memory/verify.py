"""`ckpt.verify`: the user's own step, with and without the policy."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.attach.forward import layer_of, suspended
from ckpt.compat import internals
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.runtime.function_node import is_recomputing
from ckpt.errors import RecomputeError
from ckpt.memory.trial import Step, Trial, require_step

# Where and what. An outcome has them in the order in which the step produces them.
Key = tuple[str, str]
Outcome = dict[Key, Tensor]
_LOSS = "the model", "loss"

# Where plain runs differ among themselves, a recomputed one may differ this many times as much.
_SPREADS = 4
# A kernel that adds in no fixed order can give the same sum twice by chance.
_EXTRA_PLAIN_RUNS = 4


def verify(model: nn.Module, step: Step) -> None:
    """Raise `RecomputeError` at the first tensor that the model's policy changes. It leaves no trace.

    Compares the layers' outputs, the loss, every gradient, the buffers, the numbers that modules hold and the
    generators. The step also runs with no checkpointing, so give it a batch that fits that way.
    """
    require_step(model, step)
    Plain(model, step, [name for name, module in model.named_modules() if layer_of(module) is not None]).compare()


class Plain:
    """What a step gives with no policy, and how far its runs lie apart. The outputs of `layers` are part of it."""

    def __init__(self, model: nn.Module, step: Step, layers: Sequence[str]) -> None:
        self.model, self.step, self.layers = model, step, layers
        trial = Trial(model, step)
        self.generators = trial.generators
        with suspended(model):
            outcome = _run(trial, layers)
        self.norms = {key: _norm(tensor) for key, tensor in outcome.items()}
        self.outcome = {key: outcome.pop(key).cpu() for key in list(outcome)}
        self.spread = dict.fromkeys(self.outcome, 0.0)
        self._widen(trial)

    def compare(self) -> bool:
        """Run under the model's policy. True if all is bit-identical, False if it is within the spread, else raises."""
        trial, identical = Trial(self.model, self.step), True
        trial.generators = self.generators  # other steps may have drawn from them since
        for _ in ("first step", "steady step"):
            distances = self._distances(trial)
            for _ in range(_EXTRA_PLAIN_RUNS):
                if self._first_excess(distances) is not None:
                    self._widen(trial)
            if (excess := self._first_excess(distances)) is not None:
                raise RecomputeError(
                    f"{excess} If the layer has custom kernels or depends on global state, try check='always' or "
                    "engine='replay', or leave it out with layers=."
                )
            identical = identical and not any(distances.values())
        return identical

    def _distances(self, trial: Trial) -> dict[Key, float]:
        """Infinite for what only one of the runs has."""
        outcome = _run(trial, self.layers)
        distances = dict.fromkeys([*self.outcome, *outcome], math.inf)
        for key in outcome.keys() & self.outcome.keys():
            distances[key] = _distance(self.outcome[key].to(outcome[key].device), outcome[key])
        return distances

    def _widen(self, trial: Trial) -> None:
        with suspended(self.model):
            distances = self._distances(trial)
        if distances.keys() != self.spread.keys() or distances[_LOSS] > 1e-3 * self.norms[_LOSS]:
            raise ValueError(
                f"Two runs of the step differ with no checkpointing at all (by {distances[_LOSS]:.3g} in a loss of "
                f"{self.norms[_LOSS]:.3g}), so there is nothing to compare with. Use the same batch each time."
            )
        self.spread = {key: max(spread, distances[key]) for key, spread in self.spread.items()}

    def _first_excess(self, distances: dict[Key, float]) -> str | None:
        noisy = False
        for key, distance in distances.items():
            place, what = key
            if key not in self.outcome:
                return f"{place}: the {what} exists only under the policy."
            allowed, dtype = self.spread[key], self.outcome[key].dtype
            noisy = noisy or allowed > 0
            if noisy and dtype.is_floating_point:  # what follows an unordered sum may be off by a rounding
                allowed = max(allowed, torch.finfo(dtype).eps * self.norms[key])
            if distance > _SPREADS * allowed:
                return (
                    f"{place}: the {what} differs from the run with no checkpointing, by {distance:.3g} in a norm of "
                    f"{self.norms[key]:.3g}; plain runs differ by {self.spread[key]:.3g}."
                )
        return None


def _norm(tensor: Tensor) -> float:
    return float((tensor if tensor.is_complex() else tensor.double()).nan_to_num(0, 0, 0).norm())


def _distance(one: Tensor, other: Tensor) -> float:
    if one.shape != other.shape or one.dtype != other.dtype:
        return math.inf
    if torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8)):
        return 0.0
    one, other = (tensor if tensor.is_complex() else tensor.double() for tensor in (one, other))
    if not torch.equal(one.isfinite(), other.isfinite()):
        return math.inf
    return _norm(one - other)


def _run(trial: Trial, layers: Sequence[str]) -> Outcome:
    outcome: Outcome = {}
    model = trial.model

    def note(place: str, what: str, tensor: Tensor) -> None:
        local = internals.inner_tensors(tensor.detach())[0]
        dense = local.to_dense().resolve_conj().clone(memory_format=torch.contiguous_format)
        while (place, what) in outcome:
            what += ", again"
        outcome[place, what] = dense

    def owner(name: str) -> str:
        return next((layer for layer in layers if not layer or name.startswith(f"{layer}.")), "") or "the model"

    def note_outputs(place: str) -> Callable[..., None]:
        def hook(module: nn.Module, args: Any, outputs: Any) -> None:
            if not is_recomputing() and not torch.compiler.is_compiling():  # compiled code may predate the hook
                for index, tensor in enumerate(tensors_in(outputs)):
                    note(place, f"output {index}", tensor)

        return hook

    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    with trial.running(), contextlib.ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(note_outputs(name or "the model")))
        loss = trial.forward()
        note(*_LOSS, loss)
        loss.backward()
        # The backward goes from the last layer to the first, and a wrong gradient spoils those below it.
        for leaf in [*reversed(names), *(leaf for leaf in trial.leaves if leaf not in names)]:
            if leaf.grad is not None:
                name = names.get(leaf, f"an input of shape {list(leaf.shape)}")
                note(owner(name), f"gradient of {name}", leaf.grad)
                leaf.grad = None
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
