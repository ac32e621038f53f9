"""torch's own modules that run one fused kernel when they need no gradient, but not while a function mode is on.

A frozen `nn.MultiheadAttention` in eval mode is one. Its two paths round differently, so the engine's function mode
steps aside for such a call, and its operators are recorded instead.
"""

from __future__ import annotations

import collections
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ckpt.compat import nn_modules, torch_modes
from ckpt.engine.capture.modes import CallMode
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.runtime.snapshot import ATOMS
from ckpt.undo import Undo

_FUSING = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder
_REACH, _MOST_ITEMS = 4, 64  # how many references are followed in a row, and from one object
_NOTHING = frozenset({dict, collections.OrderedDict, set})  # most of a module's are empty


def within_reach(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> list[weakref.ref[nn.Module]]:
    """Those among its submodules, and among the modules that its arguments, attributes, hooks and code refer to.

    None where a part is compiled: the compiler chooses that part's path, and would compile it anew for each call.
    """
    own = [*layer.modules()]
    kinds = {kind for module in own for kind in type(module).__mro__}
    items = [*args, *kwargs.values(), *(vars(kind).get("forward") for kind in kinds)]
    items += [item for module in own for item in vars(module).values() if type(item) not in _NOTHING or item]
    others = set[nn.Module]()
    for _ in range(_REACH):
        others.update(item for item in items if isinstance(item, nn.Module))
        items = [inner for item in items if type(item) not in ATOMS for inner in _referred_to(item)]
    modules = {*own, *(inner for module in others.difference(own) for inner in module.modules())} - {layer}
    found: list[weakref.ref[nn.Module]] = [weakref.ref(module) for module in modules if isinstance(module, _FUSING)]
    return [] if found and any(map(nn_modules.is_compiled_module, modules)) else found


def _referred_to(item: Any) -> Iterable[Any]:
    if isinstance(item, types.FunctionType):
        return *(item.__closure__ or ()), *map(item.__globals__.get, item.__code__.co_names)
    if isinstance(item, torch.Tensor | nn.Module | type | types.ModuleType):
        return ()
    return gc.get_referents(item)[:_MOST_ITEMS]


def allowing(modules: Iterable[weakref.ref[nn.Module]], forward: Callable[..., Any]) -> Callable[..., Any]:
    """A layer's forward, during which these modules take the path that they take with no policy."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with Undo() as undo:
            for module in filter(None, (ref() for ref in modules)):
                if not module.training:
                    nn_modules.set_for_now(undo, module, "forward", functools.partial(_run, module, module.forward))
            return forward(*args, **kwargs)

    return call


def _run(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch_modes.no_torch_function():
        tensors = *tensors_in((args, kwargs)), *module.parameters()
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    modes = torch_modes.function_modes()
    if needs_gradient or [*map(type, modes)] != [CallMode]:
        return forward(*args, **kwargs)
    with torch_modes.only_function_modes():
        if modes[0].handler is None:
            return forward(*args, **kwargs)
        why = f"a {type(module).__name__} in eval mode may run as one fused kernel"
        return modes[0].handler.on_unsupported(why, forward, args, kwargs)
