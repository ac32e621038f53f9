"""What the layers under a policy have to say after a step."""

from __future__ import annotations

import collections
from typing import NamedTuple

from torch import nn

from ckpt.attach.forward import layer_of, plan_of
from ckpt.engine.layer import Layer
from ckpt.memory.report import LayerReport
from ckpt.policy import Policy


class Attached(NamedTuple):
    policy: Policy
    notices: dict[str, str]
    layers: tuple[LayerReport, ...]

    @staticmethod
    def of(model: nn.Module) -> Attached:
        layers = [layer for module in model.modules() if (layer := layer_of(module)) is not None]
        policies = collections.Counter(layer.stack.policy for layer in layers)
        notices = {code: message for layer in layers for code, message in layer.stack.notices.given.items()}
        if layers and all(layer.experience.engine == "none" for layer in layers) and not notices:
            notices["not-recorded"] = (
                "No layer under the policy was called with gradients flowing, so nothing was recomputed. The layers "
                "may be frozen or run under no_grad; otherwise point at the right ones with layers=."
            )
        policy = policies.most_common(1)[0][0] if policies else plan_of(model) or Policy()
        return Attached(policy, notices, tuple(map(_describe, layers)))


def _describe(layer: Layer) -> LayerReport:
    known = layer.experience
    return LayerReport(layer.name, known.engine, known.why, ", ".join(sorted(known.attention)))
