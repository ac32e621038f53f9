"""`ckpt.verify`: the user's own step, with and without the policy."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckpt.attach.forward import layer_of, policy_of, renewed, suspended
from ckpt.attach.status import status
from ckpt.compat import distributed, torch_tensors
from ckpt.compat.thread_state import guarding
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.runtime.function_node import is_recomputing
from ckpt.errors import RecomputeError
from ckpt.memory.isolated_step import IsolatedStep, StepFunction, require_step
from ckpt.policy import Policy
from ckpt.undo import Undo


class Key(NamedTuple):
    """Names a tensor that is compared. They are kept in the order in which the steps produce them."""

    step: int
    place: str
    what: str


_LOSS = "the model", "loss"

# Where plain runs differ among themselves, a recomputed one may differ this many times as much.
_SPREADS = 4
# A kernel that adds in no fixed order can give the same sum twice by chance.
_EXTRA_PLAIN_RUNS = 4


@guarding
def verify(model: nn.Module, step: StepFunction, *, steps: int = 2) -> None:
    """Raise `RecomputeError` at the first tensor that the model's policy changes. The model ends as it began.

    Compares the layers' outputs, the loss, every gradient, the buffers, the numbers that modules hold and the
    generators, and prints one line on that. The step also runs with no checkpointing, so its batch must fit that way.

    Args:
        steps: how many to run in a row, with no update of the weights. A layer's first call takes another path than
            its later ones, so two see both. The gradients of each are held in host memory.
    """
    require_step(model, step)
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps= is how many steps to compare, 1 or more, not {steps!r}.")
    layers = [name for name, module in model.named_modules() if layer_of(module) is not None]
    reference = PlainReference(model, step, layers, steps)
    print(_verdict(policy_of(model), reference, is_identical=reference.compare()))


def _verdict(policy: Policy, reference: PlainReference, is_identical: bool) -> str:
    gradients = sum(key.what.startswith("gradient") and key.step == 1 for key in reference.expected)
    compared = (
        f"Compared over {reference.steps} step{'s' * (reference.steps > 1)}: the loss, {gradients} gradients, the "
        f"outputs of {len(reference.layers)} layers, buffers and generators."
    )
    if not reference.layers:
        return f"{compared} No layer is under a policy, so that shows little. Call ckpt.apply first."
    how = "are bit-identical to" if is_identical else "differ by rounding alone from"
    return f"{compared} Under {policy} they {how} those with no checkpointing. ckpt.measure shows the memory."


class PlainReference:
    """The tensors of some steps with no policy, and how much they vary between runs. It has `layers`' outputs too."""

    def __init__(self, model: nn.Module, step: StepFunction, layers: Sequence[str], steps: int = 2) -> None:
        self.model, self.step, self.layers, self.steps = model, step, layers, steps
        isolated = _VerifiedStep(model, step)
        self.generators = isolated.generators
        self.norms: dict[Key, float] = {}
        self.expected: dict[Key, Tensor] = {}

        def keep(key: Key, tensor: Tensor) -> None:
            self.norms[key], self.expected[key] = _norm(tensor), tensor.cpu()

        with renewed(model), suspended(model):
            _run(isolated, layers, steps, keep)
        self.spread = dict.fromkeys(self.expected, 0.0)
        self._add_plain_run(isolated)

    def compare(self) -> bool:
        """Run under the model's policy. True if all is bit-identical, False if it is within the spread, else raises."""
        isolated = _VerifiedStep(self.model, self.step)
        isolated.generators = self.generators  # other steps may have drawn from them since
        # Only a layer's first call is checked, so compare both the policy as it stands and a fresh copy of it.
        has_run = any(layer.path != "none" for layer in status(self.model).layers)
        identical = self._compare(isolated) if has_run else True
        with renewed(self.model):  # a copy, so that the real first call is still checked
            return self._compare(isolated) and identical

    def _compare(self, isolated: _VerifiedStep) -> bool:
        distances = self._distances(isolated)
        is_tiled = any(layer.tiles for layer in status(self.model).layers)
        excesses = self._beyond_rounding(distances) if is_tiled else distances
        for _ in range(_EXTRA_PLAIN_RUNS):
            if self._first_excess(excesses) is not None:
                self._add_plain_run(isolated)
        if (excess := self._first_excess(excesses)) is not None:
            raise RecomputeError(
                f"{excess} If the layer has custom kernels or depends on global state, try "
                "check='always' or engine='replay', or leave it out with layers=."
            )
        return not any(distances.values())

    def _beyond_rounding(self, distances: dict[Key, float]) -> dict[Key, float]:
        """Zero the distances that rounding explains. A gradient near 0, like a key bias's, uses the largest norm."""
        floats = {key for key, tensor in self.expected.items() if tensor.is_floating_point()}
        tolerance = _SPREADS * max(torch.finfo(self.expected[key].dtype).eps for key in floats) ** 0.5
        gradients = {key for key in floats if key.what.startswith("gradient")}
        floor = 0.01 * max((self.norms[key] for key in gradients), default=0)
        allowed = {key: tolerance * max(self.norms[key], floor * (key in gradients)) for key in floats}
        return {key: 0 if distance <= allowed.get(key, 0) else distance for key, distance in distances.items()}

    def _distances(self, isolated: _VerifiedStep) -> dict[Key, float]:
        """Run the steps, and give each tensor's distance from the reference: infinite if only one run has it."""
        distances = dict.fromkeys(self.expected, math.inf)

        def measure(key: Key, tensor: Tensor) -> None:
            expected = self.expected.get(key)
            distances[key] = math.inf if expected is None else _distance(expected.to(tensor.device), tensor)

        _run(isolated, self.layers, self.steps, measure)
        return distances

    def _add_plain_run(self, isolated: _VerifiedStep) -> None:
        with renewed(self.model), suspended(self.model):
            distances = self._distances(isolated)
        loss = Key(1, *_LOSS)
        if distances.keys() != self.spread.keys() or distances[loss] > 1e-3 * self.norms[loss]:
            raise ValueError(
                f"Two runs of the step differ with no checkpointing at all (by {distances[loss]:.3g} in a loss of "
                f"{self.norms[loss]:.3g}), so there is nothing to compare with. Use the same batch each time."
            )
        self.spread = {key: max(spread, distances[key]) for key, spread in self.spread.items()}

    def _first_excess(self, distances: dict[Key, float]) -> str | None:
        noisy = False
        for key, distance in distances.items():
            number, place, what = key
            if key not in self.expected:
                return f"{place}: the {what} exists only under the policy, on step {number}."
            allowed, dtype = self.spread[key], self.expected[key].dtype
            noisy = noisy or allowed > 0
            if noisy and dtype.is_floating_point:  # what follows an unordered sum may be off by a rounding
                allowed = max(allowed, torch.finfo(dtype).eps * self.norms[key])
            if distance > _SPREADS * allowed:
                return (
                    f"{place}: the {what} differs from the run with no checkpointing, by {distance:.3g} in a norm of "
                    f"{self.norms[key]:.3g}, on step {number}; plain runs differ by {self.spread[key]:.3g}."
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


class _VerifiedStep(IsolatedStep):
    """Also restores tensors' attributes, where bitsandbytes keeps an 8-bit weight's scales until its first call.

    `IsolatedStep` restores what a module holds, so it is given a module that holds the model and those attributes.
    """

    def __init__(self, model: nn.Module, step: StepFunction) -> None:
        if not any(weight.is_meta for weight in model.parameters()):
            distributed.start_fsdp(model)
        others = (item for module in model.modules() for item in vars(module).values() if isinstance(item, Tensor))
        self.subject, self.tensors = model, [*model.parameters(), *model.buffers(), *others]
        holder = nn.ModuleList([model])
        vars(holder)["attributes"] = [vars(tensor) for tensor in self.tensors]
        super().__init__(holder, lambda _: step(model))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), Undo() as undo:
            for tensor, copied in zip(self.tensors, vars(self.model)["attributes"], strict=True):
                undo.callback(setattr, tensor, "__dict__", vars(tensor))
                tensor.__dict__ = copied
            yield


def _run(isolated: _VerifiedStep, layers: Sequence[str], steps: int, take: Callable[[Key, Tensor], None]) -> None:
    with isolated.running():
        for number in range(1, steps + 1):
            tensors = _one_step(isolated, layers)
            for place, what in list(tensors):
                take(Key(number, place, what), tensors.pop((place, what)))


def _one_step(isolated: _VerifiedStep, layers: Sequence[str]) -> dict[tuple[str, str], Tensor]:
    tensors: dict[tuple[str, str], Tensor] = {}
    model = isolated.subject

    def note(place: str, what: str, tensor: Tensor) -> None:
        local = torch_tensors.inner_tensors(tensor.detach())[0]
        dense = local.to_dense().resolve_conj().clone(memory_format=torch.contiguous_format)
        while (place, what) in tensors:
            what += ", again"
        tensors[place, what] = dense

    def owner(name: str) -> str:
        return next((layer for layer in layers if not layer or name.startswith(f"{layer}.")), "") or "the model"

    def note_outputs(place: str) -> Callable[..., None]:
        def hook(module: nn.Module, args: Any, outputs: Any) -> None:
            if not is_recomputing() and not torch.compiler.is_compiling():  # compiled code may predate the hook
                for index, tensor in enumerate(tensors_in(outputs)):
                    note(place, f"output {index}", tensor)
                    if torch.is_autocast_enabled(device := tensor.device.type):
                        note(place, "dtype of autocast", torch.zeros((), dtype=torch.get_autocast_dtype(device)))

        return hook

    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    with contextlib.ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(note_outputs(name or "the model")))
        loss = isolated.forward()
        note(*_LOSS, loss)
        loss.backward()
        # The backward goes from the last layer to the first, and a wrong gradient spoils those below it.
        for leaf in [*reversed(names), *(leaf for leaf in isolated.leaves if leaf not in names)]:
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
        for generator, _ in isolated.generators.copies.values():
            note("the model", f"state of a {generator.device} generator", generator.get_state())
    return tensors
