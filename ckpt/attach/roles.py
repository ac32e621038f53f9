"""What a submodule is for, judged by the words and shapes that the field agrees on, never by a model's name."""

from __future__ import annotations

import re

from torch import Tensor, nn

_ATTENTION = re.compile(r"att(n|ention)")
_NORM = re.compile(r"(?<!with)norm(\dd)?$|(layer|rms|batch|group)norm(?!linear|mlp|column)")
_MLP = re.compile(r"mlp|ffn|feed_?forward|^ff$|dense\w*dense")
_ROUTER = re.compile(r"rout|gat(e|ing)")


def _says(words: re.Pattern[str], module: nn.Module, name: str) -> bool:
    return bool(words.search(name.rpartition(".")[2].lower()) or words.search(type(module).__name__.lower()))


def is_matrix(weight: Tensor) -> bool:
    """One that is lazy, or emptied by offloading or sharding, may be."""
    return nn.parameter.is_lazy(weight) or weight.ndim > 1 or not weight.numel()


def is_attention(module: nn.Module, name: str) -> bool:
    return _says(_ATTENTION, module, name) and any(map(is_matrix, module.parameters()))


def is_norm(module: nn.Module) -> bool:
    return any(_NORM.search(kind.__name__.lower()) for kind in type(module).__mro__)


def is_mlp(module: nn.Module, name: str) -> bool:
    return _says(_MLP, module, name) and any(map(is_matrix, module.parameters()))


def has_mlp(module: nn.Module) -> bool:
    return any(is_mlp(part, name) for name, part in module.named_modules())


def is_shared_expert(name: str) -> bool:
    return bool(re.search(r"shared_(experts?|mlp)$", name.lower()))


def is_experts(module: nn.Module, name: str, parent: nn.Module | None) -> bool:
    """A bank of routed experts: so named, or a list beside a router with one output for each entry."""
    if any(_says(_ATTENTION, part, path) for path, part in module.named_modules()):
        return False  # a whole transformer may be called an expert
    if "expert" in name.rpartition(".")[2].lower() and not is_shared_expert(name):
        return any(map(is_matrix, module.parameters()))
    if parent is None or not isinstance(module, nn.ModuleList):
        return False
    routers = (child for child_name, child in parent.named_children() if _says(_ROUTER, child, child_name))
    weights = (weight for router in routers for weight in router.parameters() if not nn.parameter.is_lazy(weight))
    return any(weight.ndim == 2 and len(module) in weight.shape for weight in weights)
