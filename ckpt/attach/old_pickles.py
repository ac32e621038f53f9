"""Loading models that were pickled up to commit 0abadc5, when a pickle named our classes by module and name.

pickle imports that module and takes the name from it. Importing this file makes every such look-up succeed, wherever
the class is now and whatever it is called. So the keys of `OLD_NAMES` never change, and its values follow the code. A
value is called with the old arguments, or made blank and given the old attributes. tests/stored has examples of each.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

from ckpt import plans
from ckpt.attach import chunked_loss, final_norms, forward, switches
from ckpt.engine.auto.controller import Controller
from ckpt.engine.diagnostics import Notices
from ckpt.engine.layer import Layer, Stack
from ckpt.engine.offload.arena import Host
from ckpt.engine.parts import Parts
from ckpt.integrations.own_checkpointing import Bypass
from ckpt.policy import Policy

OLD_NAMES: dict[str, dict[str, Any]] = {
    "ckpt.attach.chunked_loss": {"_ChunkedForward": chunked_loss.ChunkedForward},
    "ckpt.attach.final_norms": {"_TiledNorm": final_norms.TiledNorm},
    "ckpt.attach.forward": {
        "Attachment": forward.Attachment,
        "_Root": forward.ControllerLink,
        "_blank_module": forward.ModuleMaker(),
    },
    "ckpt.attach.switches": {"_Switch": switches.Switch, "_TimmSwitch": switches.TimmSwitch},
    "ckpt.engine.auto.controller": {"Controller": Controller},
    "ckpt.engine.diagnostics": {"Notices": Notices},
    "ckpt.engine.layer": {"Layer": Layer, "Notices": Notices, "Stack": Stack},
    "ckpt.engine.offload.arena": {"Host": Host},
    "ckpt.engine.parts": {"Parts": Parts},
    "ckpt.integrations.own_checkpointing": {"_Bypass": Bypass},
    "ckpt.plans": {
        "LayerPlan": plans.LayerPlan,
        "LayerSizes": plans.LayerSizes,
        "Plan": plans.Plan,
        "Sizes": plans.Sizes,
    },
    "ckpt.policy": {"Policy": Policy},
}


def _set_up_stack(stack: Stack, attributes: dict[str, Any]) -> None:
    """A stack was pickled by its attributes. Only the constructor's are wanted, of which the last two came later."""
    names = "policy", "engine", "check", "notices", "split", "controller", "host"
    arguments: dict[str, Any] = {name: attributes.get(name) for name in names}
    Stack.__init__(stack, **arguments)


def answer_old_names() -> None:
    Stack.__setstate__ = _set_up_stack  # type: ignore[attr-defined]
    for place, names in OLD_NAMES.items():
        try:
            module = importlib.import_module(place)
        except ModuleNotFoundError:
            module = sys.modules[place] = types.ModuleType(place)
        for name, current in names.items():
            vars(module).setdefault(name, current)


answer_old_names()
