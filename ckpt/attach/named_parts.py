"""From the names in `selective:NAME,...` to the submodules of each layer."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Sequence

from torch import nn

from ckpt.attach import roles
from ckpt.engine.parts import Parts
from ckpt.errors import PolicyError, suggest

Submodules = dict[str, nn.Module]

_UP_PROJECTION = re.compile(r"(q|kv)_(b|up)_proj$|w(q|kv)_b$")


def resolve(names: Sequence[str], layers: Sequence[nn.Module]) -> list[Parts]:
    """Each layer's parts. A name need not match in every layer, since dense and expert layers can alternate."""
    inventories = [{path: module for path, module in layer.named_modules() if path} for layer in layers]
    resolved = [Parts()] * len(layers)
    for name in names:
        found = [_MEGATRON[name](submodules) for submodules in inventories] if name in _MEGATRON else []
        if all(parts == Parts() for parts in found):
            found = [Parts(modules=_matching(name, submodules)) for submodules in inventories]
        if all(parts == Parts() for parts in found):
            raise _no_match(name, layers[0], inventories)
        resolved = [one | other for one, other in zip(resolved, found, strict=True)]
    return resolved


def _matching(pattern: str, submodules: Submodules) -> tuple[str, ...]:
    return tuple(
        path
        for path, module in submodules.items()
        if fnmatch.fnmatchcase(path.lower(), pattern)
        or fnmatch.fnmatchcase(path.lower(), f"*.{pattern}")
        or fnmatch.fnmatchcase(type(module).__name__.lower(), pattern)
    )


def _no_match(name: str, layer: nn.Module, inventories: Sequence[Submodules]) -> PolicyError:
    paths = [path for submodules in inventories for path in submodules]
    known = {*_MEGATRON, *paths, *(path.rpartition(".")[2] for path in paths)} - {name}
    children = ", ".join(child for child, _ in layer.named_children()) or "none"
    return PolicyError(
        f"selective:{name} matches nothing in {type(layer).__name__}.{suggest(name, known, cutoff=0.6)} "
        f"Name core_attn, or a submodule of the layer ({children}); * is a wildcard."
    )


def _experts(submodules: Submodules) -> tuple[str, ...]:
    return tuple(
        path
        for path, module in submodules.items()
        if roles.is_experts(module, path, submodules.get(path.rpartition(".")[0]))
    )


def _moe(submodules: Submodules) -> Parts:
    return Parts(modules=tuple(path.rpartition(".")[0] or path for path in _experts(submodules)))


def _mlp(submodules: Submodules) -> Parts:
    """The dense MLP: a submodule so named, or else all that runs from a widening linear to the one that narrows."""
    routed = _moe(submodules).modules
    dense = {
        path: module
        for path, module in submodules.items()
        if not any(f"{path}.".startswith(f"{moe}.") or moe.startswith(f"{path}.") for moe in routed)
    }
    if named := tuple(path for path, module in dense.items() if roles.is_mlp(module, path)):
        return Parts(modules=named)
    linears = [(path, module) for path, module in dense.items() if isinstance(module, nn.Linear)]
    for index in reversed(range(len(linears))):
        last, down = linears[index]
        for first, up in reversed(linears[:index]):
            widths = down.in_features, 2 * down.in_features  # a gate may be fused with the up projection
            if down.in_features > down.out_features == up.in_features and up.out_features in widths:
                return Parts(spans=((first, last),))
    return Parts()


_MEGATRON: dict[str, Callable[[Submodules], Parts]] = {
    "core_attn": lambda submodules: Parts(core=True),
    "layernorm": lambda submodules: Parts(
        modules=tuple(p for p, module in submodules.items() if roles.is_norm(module))
    ),
    "mlp": _mlp,
    "moe": _moe,
    "moe_act": lambda submodules: Parts(between_matmuls=_experts(submodules)),
    "shared_experts": lambda submodules: Parts(modules=tuple(filter(roles.is_shared_expert, submodules))),
    "mla_up_proj": lambda submodules: Parts(feeding=tuple(filter(_UP_PROJECTION.search, submodules))),
}
