"""What a report takes from a model's policy after a step: its warnings, and each layer's engine and sizes."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from ckpt.attach.forward import hosts_in, layers_in, policy_of
from ckpt.engine.layer import Layer
from ckpt.engine.overrun import SizesSeen
from ckpt.memory.report import LayerReport
from ckpt.plans import LayerSizes
from ckpt.policy import Policy


class PolicyState(NamedTuple):
    policy: Policy
    notices: dict[str, str]
    layers: tuple[LayerReport, ...]
    sizes: dict[int, LayerSizes]  # under a plan, by the layers' places in it
    host: int  # the most bytes that were offloaded at once

    @staticmethod
    def of(model: nn.Module) -> PolicyState:
        layers = layers_in(model)
        notices = {code: message for layer in layers for code, message in layer.stack.notices.given.items()}
        idle = (
            layer.state.engine == "none" and not layer.stack.controller for layer in layers
        )  # auto may need no recompute
        if layers and all(idle) and not notices:
            notices["not-recorded"] = (
                "No layer under the policy was called with gradients flowing, so nothing was recomputed. The layers "
                "may be frozen or run under no_grad; otherwise point at the right ones with layers=."
            )
        sizes = {layer.index: layer.stack.state_of(SizesSeen).largest[layer.index] for layer in layers}
        host = sum(host.peak for host in hosts_in(model))
        return PolicyState(policy_of(model), notices, tuple(map(_describe, layers)), sizes, host)


def _describe(layer: Layer) -> LayerReport:
    known = layer.state
    return LayerReport(layer.name, known.engine, known.why, ", ".join(sorted(known.attention)))
