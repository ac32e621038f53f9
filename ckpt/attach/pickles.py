"""What a pickle or a copy of a model holds of ckpt: calls of one function, `restore`, on plain data.

By default a pickle names each object's class and attributes, which then can never be moved or renamed. So each of our
objects that hangs on a model is written as a record instead. A layer under `full` becomes:

    restore(2, "layer", {"name": "layers.0", "index": 0, "parts": None, "stack": restore(2, "stack", {...})})

pickle and `copy.deepcopy` make each object once, so the layers of a stack still share it. A record holds only what the
user chose: a copy learns about its layers anew, and its host memory starts empty.

Users' files hold the place of `restore`, the records' names and their keys. To change a record, raise `VERSION` and
have `restore` convert the earlier form.
"""

from __future__ import annotations

import copyreg
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ckpt.attach.chunked_loss import BackboneWatch, ChunkedForward, ChunkedIfNeeded
from ckpt.attach.final_norms import TiledNorm
from ckpt.attach.forward import Attachment, ControllerLink, ModuleMaker
from ckpt.attach.head_watch import HeadWatch
from ckpt.attach.model_watch import ModelWatch
from ckpt.attach.switches import Switch, TimmSwitch
from ckpt.engine.auto.controller import Controller
from ckpt.engine.diagnostics import Notices
from ckpt.engine.layer import Layer, Stack
from ckpt.engine.offload.arena import Host
from ckpt.engine.parts import Parts
from ckpt.errors import PolicyError
from ckpt.integrations.own_checkpointing import Bypass
from ckpt.plans import LayerPlan, LayerSizes, Plan, Sizes
from ckpt.policy import Policy

VERSION = 2  # a stack of version 1 lacks `in_stage`, and gets the default
Fields = dict[str, Any]


def restore(version: int, record: str, fields: Fields) -> Any:
    if version > VERSION:
        raise PolicyError(
            f"This model was pickled in version {version} of ckpt's format, newer than the {VERSION} that this ckpt "
            "reads. Upgrade ckpt, or save the model's state_dict."
        )
    kind, _, build = _RECORDS[record]
    return (build or kind)(**fields)


class _Record(NamedTuple):
    kind: type
    fields_of: Callable[[Any], Fields]
    build: Callable[..., Any] | None = None  # from the fields, if the class's constructor does not take them


def _attributes(*names: str) -> Callable[[Any], Fields]:
    return lambda item: {name: getattr(item, name) for name in names}


def _attachment_fields(attachment: Attachment) -> Fields:
    return {"module": attachment.owner(), "layer": attachment.layer, "previous": attachment.previous}


def _layer_fields(layer: Layer) -> Fields:
    return {"name": layer.name, "index": layer.index, "parts": layer.spec.parts, "stack": layer.stack}


def _stack_fields(stack: Stack) -> Fields:
    """`Policy` has no record, so that one in a user's saved arguments still loads without torch."""
    policy = stack.policy if isinstance(stack.policy, Plan) else dataclasses.asdict(stack.policy)
    others = _attributes("engine", "check", "notices", "split", "controller", "host", "in_stage")
    return {"policy": policy, **others(stack)}


def _stack(policy: Plan | Fields, **others: Any) -> Stack:
    return Stack(policy if isinstance(policy, Plan) else Policy(**policy), **others)


def _plan_fields(plan: Plan) -> Fields:
    sizes = plan.sizes and (plan.sizes.activations, [*map(tuple, plan.sizes.layers)])
    return {**dataclasses.asdict(plan), "sizes": sizes}


def _plan(layers: list[Fields], sizes: Any, **others: Any) -> Plan:
    sizes = sizes and Sizes(sizes[0], tuple(map(LayerSizes._make, sizes[1])))
    return Plan(layers=tuple(LayerPlan(**layer) for layer in layers), sizes=sizes, **others)


def _controller_link(model: nn.Module | None, controller: Controller) -> ControllerLink | None:
    return None if model is None else ControllerLink(model, controller)  # a shallow copy may outlive the model


_RECORDS = {
    "module maker": _Record(ModuleMaker, _attributes()),
    "forward": _Record(Attachment, _attachment_fields),
    "chunked forward": _Record(ChunkedForward, _attachment_fields),
    "chunked if needed": _Record(ChunkedIfNeeded, _attachment_fields),
    "backbone watch": _Record(BackboneWatch, _attachment_fields),
    "tiled norm": _Record(TiledNorm, _attachment_fields),
    "head watch": _Record(HeadWatch, _attachment_fields),
    "model watch": _Record(ModelWatch, _attachment_fields),
    "switch": _Record(Switch, _attachment_fields),
    "timm switch": _Record(TimmSwitch, _attachment_fields),
    "bypass": _Record(Bypass, _attributes("original", "is_shared")),
    "layer": _Record(Layer, _layer_fields),
    "parts": _Record(Parts, dataclasses.asdict),
    "stack": _Record(Stack, _stack_fields, _stack),
    "plan": _Record(Plan, _plan_fields, _plan),
    "notices": _Record(Notices, _attributes("given", "has_several_stacks")),
    "host": _Record(Host, _attributes("budget")),
    "controller": _Record(Controller, _attributes("limit")),
    "controller link": _Record(
        ControllerLink, lambda link: {"model": link.model(), "controller": link.controller}, _controller_link
    ),
}
_NAMES = {record.kind: name for name, record in _RECORDS.items()}


def _reduce(item: Any) -> tuple[Any, ...]:
    name = _NAMES[type(item)]
    return restore, (VERSION, name, _RECORDS[name].fields_of(item))


for _kind in _NAMES:
    copyreg.pickle(_kind, _reduce)
