"""The settings that torch offers, applied to a model's layers, and their figures."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ckpt
from ckpt.attach.find import find_stacks
from ckpt.integrations.attention import fused_operator
from ckpt.memory.cost import count_flops
from ckpt.memory.isolated_step import StepFunction

Setting = Callable[[nn.Module], object]
_MATMULS = ("aten::mm", "aten::addmm")


def _name(op: Any) -> str:
    return op.name().partition(".")[0]


def all_matmuls() -> Any:
    return create_selective_checkpoint_contexts(
        lambda context, op, *a, **k: _name(op) in _MATMULS or bool(fused_operator(_name(op)))
    )


def alternate_matmuls() -> Any:
    """torchtitan's: attention and every other matmul are kept."""
    counts = {False: 0, True: 0}

    def keeps(context: Any, op: Any, *args: Any, **kwargs: Any) -> bool:
        if _name(op) not in _MATMULS:
            return bool(fused_operator(_name(op)))
        counts[context.is_recompute] += 1
        return counts[context.is_recompute] % 2 == 1

    return create_selective_checkpoint_contexts(keeps)


FORMS = {"all": {"context_fn": all_matmuls}, "alternate": {"context_fn": alternate_matmuls}, "checkpoint": {}}


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [layer for stack in find_stacks(model) for layer in stack]


def mix(model: nn.Module, forms: list[str]) -> None:
    """One of FORMS for each of the first layers."""
    for layer, form in zip(layers_of(model), forms, strict=False):
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, **FORMS[form])


def checkpoint_layers(model: nn.Module, count: int, form: str = "checkpoint") -> None:
    mix(model, [form] * count)


def transformers_switch(model: nn.Module, **options: Any) -> None:
    """Transformers' own checkpointing, by its present name or its earlier one."""
    switch = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    switch(options or None)


def trl_selective(model: nn.Module) -> None:
    """What SFTTrainer does for `gradient_checkpointing_kwargs={"selective": True}`: it keeps attention's result."""
    from trl.models.selective_activation_checkpointing import enable_selective_activation_checkpointing

    enable_selective_activation_checkpointing(model)
    transformers_switch(model, selective=True)


def under(policy: ckpt.Policy | str) -> Setting:
    return lambda model: ckpt.apply(model, policy)


def settings(layers: int) -> dict[str, Setting]:
    return {
        "none": lambda model: None,
        **{f"checkpoint on {k}": functools.partial(checkpoint_layers, count=k) for k in range(1, layers + 1)},
        "selective, all matmuls": functools.partial(checkpoint_layers, count=layers, form="all"),
        "selective, alternate matmuls": functools.partial(checkpoint_layers, count=layers, form="alternate"),
    }


class Measured(NamedTuple):
    model: nn.Module
    states: int  # weights and gradients
    activations: int
    peak: int  # above the states
    flops: int


def measure_all(
    original: nn.Module, step: StepFunction, chosen: Mapping[str, Setting], flops: bool = True
) -> dict[str, Measured]:
    measured = {}
    for name, prepare in chosen.items():
        # The copies share their weights, so that all of them fit.
        model = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})
        prepare(model)
        report = ckpt.measure(model, step, accumulate=True)
        states = report.parameters + report.gradients
        counted = count_flops(model, step) if flops else 0
        measured[name] = Measured(model, states, report.activations, report.peak - states, counted)
    return measured
