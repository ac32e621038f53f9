"""The two torch modes through which a forward is recorded, and a rerun is answered.

Both count what they pass on, so that a rerun can find a call of the forward again.
"""

from __future__ import annotations

from typing import Any, Protocol

import torch

from ckpt.compat import distributed, internals
from ckpt.engine.capture.routes import ROUTES, Route
from ckpt.engine.graph.op_info import OP_INFO, Kind, OpInfo
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.parallel import wrappers
from ckpt.engine.runtime.outer_modes import OwnMode

_QUERY, _VIEW, _CALL, _INSIDE = Route.QUERY, Route.VIEW, Route.CALL, Route.INSIDE
_is_compiling, _outside_function = torch.compiler.is_dynamo_compiling, internals.outside_function


class Handler(Protocol):
    follows_views: bool

    def on_call(self, route: Route, function: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def on_operator(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def on_wrappers(self, tensors: Any) -> None: ...


class CallMode(torch.overrides.TorchFunctionMode):
    """Sees each torch function that Python calls. With no handler it only stands on the stack."""

    def __init__(self, handler: Handler | None) -> None:
        self.handler = handler
        self.counts: dict[Any, int] = {}

    @internals.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_compiling() and (handler := self.handler) is not None:
            route = ROUTES[func]
            if route is _CALL:
                self.counts[func] = self.counts.get(func, 0) + 1
            elif route is _INSIDE:
                with self:
                    return internals.without_overrides(func)(*args, **(kwargs or {}))
            elif (route is _QUERY or (route is _VIEW and not handler.follows_views)) and _outside_function():
                return func(*args, **kwargs) if kwargs else func(*args)
            return handler.on_call(route, func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)


class OperatorMode(OwnMode):
    """Sees each operator, at several times the cost. Of a DTensor it sees those that run on the local tensors."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self.counts: dict[Any, int] = {}
        self.met_wrappers = False

    @internals.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OP_INFO[op], kwargs or {}
        if types and wrappers.any_wrapper(types):
            self.met_wrappers = True
            with internals.no_torch_function():
                self.handler.on_wrappers(tensors_in([args, kwargs]))
            return NotImplemented  # the wrapper now makes local calls, which come here
        with internals.no_torch_function():
            if self.met_wrappers and distributed.is_faking():
                return info.call(*args, **kwargs)
            if self.met_wrappers and info.kind is Kind.VIEW and info.is_aten and internals.is_composite(op):
                return self._take_apart(op, args, kwargs)
            self.counts[op] = self.counts.get(op, 0) + 1
            return self.handler.on_operator(info, args, kwargs)

    def _take_apart(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Wrappers work below autograd, where `reshape` and its like arrive whole, and may copy unseen."""
        internals.push_mode(self)
        try:
            return internals.call_composite(op, args, kwargs)
        finally:
            internals.pop_mode()
