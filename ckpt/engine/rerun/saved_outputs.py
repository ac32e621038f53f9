"""Under `selective`, a rerun skips the compute-intensive calls and is handed the results that the forward saved."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.engine.capture.modes import CallMode, OperatorMode
from ckpt.engine.capture.recording import Result
from ckpt.engine.capture.routes import Route
from ckpt.engine.graph import storage
from ckpt.engine.graph.arguments import scan
from ckpt.engine.graph.op_info import OpInfo
from ckpt.engine.runtime.call_node import requiring_grad
from ckpt.engine.runtime.randomness import Draw


class Skipped:
    """A call that is not run again. What it saved is made from its arguments, which the rerun then has to give."""

    def __init__(self, result: Any, saves: int, draw: Draw | None) -> None:
        self.result, self.saves, self.draw = result, saves, draw
        self.arguments: list[tuple[int, int, Any]] = []  # each that is wanted, with its value's position and layout

    def values(self) -> list[int]:
        items = [self.result] if type(self.result) is Result else self.result
        return [item.value for item in items if type(item) is Result]


class Server:
    def __init__(
        self,
        skipped: Mapping[tuple[Any, int], Skipped],
        contents: Mapping[int, Tensor],
        overwritten: set[int],
        skip_saves: Callable[[int], None],
    ) -> None:
        self.skipped, self.contents, self.overwritten, self.skip_saves = skipped, contents, overwritten, skip_saves
        self.call_mode, self.operator_mode = CallMode(self), OperatorMode(self)
        self.products: dict[int, Tensor] = {}

    def close(self) -> None:
        """It and its modes refer to each other, and hold the layer's inputs."""
        del self.call_mode, self.operator_mode

    def on_call(self, route: Route, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if route is Route.INSIDE:
            return self.call_mode.look_inside(function, args, kwargs)
        call = self.skipped.get((function, self.call_mode.counts[function])) if route is Route.CALL else None
        if call is None:
            return function(*args, **kwargs)
        with torch_modes.no_torch_function():
            tensors: list[Tensor] = []
            scan([*args, *kwargs.values()], [], tensors, strict=False)
            for index, position, layout in call.arguments:
                self.products[position] = storage.view_of(tensors[index].detach(), layout)
            self.skip_saves(call.saves)
            return self._result(call)

    def on_unsupported(self, why: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def on_operator(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self.skipped.get((info, self.operator_mode.counts[info.op]))
        return info.call(*args, **kwargs) if call is None else self._result(call)

    def on_wrappers(self, tensors: Any) -> None:
        """The forward counted the operators on their local tensors, which come next."""

    def _result(self, call: Skipped) -> Any:
        if call.draw is not None:
            call.draw.generator.set_state(call.draw.after.get_state())
        return (
            self._open(call.result) if type(call.result) is Result else type(call.result)(map(self._open, call.result))
        )

    def _open(self, item: Any) -> Any:
        if type(item) is not Result:
            return item
        tensor = self.contents[item.value]
        return requiring_grad(tensor, item.value in self.overwritten) if item.requires_grad else tensor.detach()
