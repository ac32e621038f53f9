"""Inductor's own `activation_memory_budget`, and compiled plans that are given the peaks it reaches."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import ckpt
from benchmarks import stock
from ckpt.memory.isolated_step import StepFunction

SHARES = (0.0, 0.15, 0.3, 0.45, 0.6)


def compile_layers(model: nn.Module, budget: float = 1.0, policy: ckpt.Policy | str = "none") -> None:
    """Layer by layer, as torchtitan does. Each copy gets code of its own, so that none reuses another's graph."""
    layers = stock.layers_of(model)

    def call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return layer.forward(*args, **kwargs)

    def under_budget(function: Any, *args: Any, **kwargs: Any) -> Any:
        limit = torch._dynamo.config.patch(recompile_limit=2 * len(layers))  # each layer of a plan may differ
        with limit, torch._functorch.config.patch(activation_memory_budget=budget):
            return function(*args, **kwargs)

    ckpt.apply(model, policy)
    call.__code__ = call.__code__.replace(co_name=f"call_{id(model)}")
    function = torch.compile(call, fullgraph=True, dynamic=False)
    for layer in layers:
        layer._compiled_call_impl = functools.partial(under_budget, function, layer)


def budgets() -> dict[str, stock.Setting]:
    return {str(share): functools.partial(compile_layers, budget=share) for share in (*SHARES, 1.0)}


def plans_beside(peers: Mapping[str, stock.Measured], model: nn.Module, step: StepFunction) -> dict[str, stock.Setting]:
    """Plans are made for the uncompiled model. Below its peak under `full`, layers compiled one by one gain nothing."""
    floor = stock.measure_all(model, step, {"full": stock.under("full")}, flops=False)["full"].peak
    settings = {}
    for share in map(str, SHARES):
        peer = peers[share]
        policy = "full" if peer.peak <= floor else ckpt.plan(model, step, peer.states + peer.peak, accumulate=True)
        settings[f"at the peak of {share}"] = functools.partial(compile_layers, policy=policy)
    return settings
