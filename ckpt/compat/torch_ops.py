"""torch's private API for operators: their schemas, and calling them directly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

# Python functions in these modules are no more than the operators that they run.
PURE_MODULES = ("torch.nn.functional", "torch.functional", "torch._tensor", "torch._jit_internal")


Operator = Any  # an OpOverload or a higher-order operator
# CUDA's dropout kernel. It takes the input, 1 - p and a generator, and returns the result and the mask.
fused_dropout: Callable[[torch.Tensor, float, torch.Generator], tuple[torch.Tensor, ...]] = torch._fused_dropout


def schema_of(op: Operator) -> Any:
    """None for a higher-order operator, such as FlexAttention."""
    return op._schema if isinstance(op, torch._ops.OpOverload) else None


def namespace_of(function: object) -> str | None:
    """Of a function from `torch.ops`, and None for any other."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name.partition("::")[0]
    return function.namespace if isinstance(function, torch._ops.OpOverload) else None


def direct_call(op: Operator) -> Callable[..., Any]:
    """The operator without its Python wrapper."""
    return op._op if type(op) is torch._ops.OpOverload else op


@functools.cache
def is_composite(op: Operator) -> bool:
    """Whether the operator is defined by others. Autograd takes those apart before a mode sees them."""
    name = op.name()
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    return bool(_C._dispatch_has_kernel(name) and has(_COMPOSITE) and not has(_C.DispatchKey.CPU))


def call_composite(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


def is_custom_op(item: object) -> bool:
    return isinstance(item, torch._library.custom_ops.CustomOpDef)
