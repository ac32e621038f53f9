"""Asking for the gradient of a tensor that was deferred. It serves the tiler and the chunked loss.

NOTE [Passed over]
In `y = f(x)`, with both deferred, computing `y` in tiles makes only tiles of `x`. No tensor ever holds all of `x`'s
gradient, so a hook on `x` would never fire, and `autograd.grad` would miss that part. `x` is then *passed over*, and
asking for its gradient raises. Asked any earlier, `x` is computed, `y` is made from it, and the request is honoured.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.engine.graph.storage import tensors_in
from ckpt.errors import RecomputeError

_OF_ITSELF = {
    Tensor.register_hook: "register_hook",
    Tensor.retain_grad: "retain_grad",
    Tensor.grad_fn.__get__: "grad_fn",  # type: ignore[union-attr]
}
_OF_INPUTS = {torch.autograd.grad: "autograd.grad", torch.autograd.backward: "backward", Tensor.backward: "backward"}


def request_in(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, list[Tensor]]:
    """The name of a torch call, and the tensors whose gradients it asks for. Most calls ask for none."""
    if function in _OF_ITSELF:
        return _OF_ITSELF[function], [args[0]]
    if function in _OF_INPUTS:
        inputs = args[1] if function is torch.autograd.grad and len(args) > 1 else kwargs.get("inputs")
        return _OF_INPUTS[function], tensors_in(inputs)
    return "", []


def too_late(who: str, request: str) -> RecomputeError:
    return RecomputeError(
        f"{who}: {request} asks for the gradient of a tensor that was used before it was computed whole, so the "
        "gradient does not pass through it. Call retain_grad() on it as soon as it is made."
    )


class PassedOver(Tensor):
    """What such a tensor becomes when its layer ends, and no mode watches it any more. Otherwise it is ordinary."""

    who: str
    only_watches = True  # see `torch_tensors.overrides_functions`

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        request, tensors = request_in(func, args, kwargs or {})
        for tensor in tensors:
            if isinstance(tensor, PassedOver):
                raise too_late(tensor.who, request)
        if any(kind not in (Tensor, PassedOver) for kind in types):
            return NotImplemented
        with torch_modes.no_subclass_functions():
            return func(*args, **kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def mark_passed_over(tensor: Tensor, who: str) -> None:
    if type(tensor) is Tensor:  # a simulated one has no gradient to get wrong
        tensor.__class__ = PassedOver
        vars(tensor)["who"] = who


def refuse_node_hook(who: str, hook: Any) -> NoReturn:
    raise RecomputeError(
        f"{who}: grad_fn.register_hook expects the gradients of one operator's inputs, but this node stands for many "
        "operators. Use register_hook on the tensor, or grad_fn.register_prehook."
    )
