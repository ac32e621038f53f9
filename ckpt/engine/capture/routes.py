"""How each torch function is recorded, as far as that can be told from the function alone."""

from __future__ import annotations

import enum
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt.compat import torch_ops
from ckpt.engine.graph.op_info import COLLECTIVES


class Route(enum.Enum):
    QUERY = "makes no tensor and writes to none"
    VIEW = "makes only another view of its first argument"
    CALL = "is one node, and is recomputed by calling it again"
    VIEW_OR_CALL = "is a view or a copy, by its arguments' dtypes and strides"
    INSIDE = "does so much that the calls inside it are the nodes"
    OPERATORS = "may have effects of its own, so its operators are the nodes"
    POINTER = "hands out a tensor's memory"
    SET_DATA = "gives a tensor another storage"


_QUERIES = frozenset(
    [
        "size",
        "dim",
        "numel",
        "nelement",
        "stride",
        "is_contiguous",
        "is_floating_point",
        "is_complex",
        "element_size",
        "storage_offset",
        "get_device",
        "item",
        "tolist",
        "__len__",
        "__bool__",
        "__int__",
        "__float__",
        "__index__",
        "__repr__",
        "__format__",
        "__hash__",
        "_set_grad_enabled",
        "register_hook",
        "retain_grad",
        "requires_grad_",
        "record_stream",
    ]
)
_VIEWS = frozenset(
    [
        "view",
        "view_as",
        "transpose",
        "permute",
        "t",
        "unsqueeze",
        "squeeze",
        "expand",
        "expand_as",
        "split",
        "chunk",
        "unbind",
        "narrow",
        "select",
        "detach",
        "unflatten",
        "movedim",
        "swapaxes",
    ]
)
_VIEWS_OR_CALLS = frozenset(
    ["to", "float", "half", "bfloat16", "type_as", "contiguous", "reshape", "flatten", "__getitem__"]
)
_VIEW_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
_POINTERS = frozenset(["numpy", "__array__", "data_ptr", "__dlpack__", "untyped_storage", "storage", "apply_", "map_"])
_IMPURE = frozenset({"backward", "__deepcopy__", "__reduce_ex__", "__setstate__", "module_load", "share_memory_"})
_NATIVE = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType

GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_SPECIAL = {
    Tensor.data.__set__: Route.SET_DATA,  # type: ignore[attr-defined]
    Tensor.__cuda_array_interface__.__get__: Route.POINTER,
    F.multi_head_attention_forward: Route.INSIDE,
}


def name_of(function: Any) -> str:
    """An attribute's getter or setter has the attribute's name."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = function.__self__
        return getattr(attribute, "__name__", None) or attribute.fget.__name__  # type: ignore[no-any-return]
    return name


def _route(function: Any) -> Route:
    if (namespace := torch_ops.namespace_of(function)) is not None:
        return Route.OPERATORS if namespace in COLLECTIVES else Route.CALL
    name = name_of(function)
    if isinstance(function, types.MethodWrapperType):
        return Route.VIEW if name in _VIEW_ATTRIBUTES and function.__name__ == "__get__" else Route.QUERY
    package = getattr(function, "__module__", None) or "torch"
    native = isinstance(function, _NATIVE) and package.partition(".")[0] == "torch"
    if not native and (package not in torch_ops.PURE_MODULES or name in _IMPURE):
        return Route.OPERATORS
    if name in _POINTERS:
        return Route.POINTER
    if name in _VIEWS_OR_CALLS and native and not isinstance(function, types.BuiltinFunctionType):  # a method
        return Route.VIEW_OR_CALL
    return Route.QUERY if name in _QUERIES else Route.VIEW if name in _VIEWS else Route.CALL


class _Routes(dict[Any, Route]):
    def __missing__(self, function: Any) -> Route:
        route = _route(function)
        if route is not Route.OPERATORS:  # those may be closures, of which a program can make any number
            self[function] = route
        return route


ROUTES = _Routes({**_SPECIAL, torch.device: Route.QUERY})
