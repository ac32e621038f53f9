"""A custom autograd Function as a node: it is recomputed by applying it again.

Its kernels may be Triton's or C++, which no mode can see or repeat. Its Python gets copies of its arguments' objects,
so what it stores on them a second time is thrown away.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.engine.graph.values import ARGUMENTS, Traits
from ckpt.engine.runtime import variables
from ckpt.engine.runtime.call_node import run_with_autograd
from ckpt.engine.runtime.flat_arguments import snapshot_of
from ckpt.engine.runtime.node import TapeNode
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.settings import EVERY_SWITCH, Settings, call_settings
from ckpt.engine.runtime.stand_in import StandIn
from ckpt.errors import RecomputeError
from ckpt.integrations.transformer_engine import Fp8State
from ckpt.undo import Undo

ONLY_RESULT = -1  # the position of a result that has no autograd node to say which it is


class _Thread(threading.local):
    recomputing = False


_THREAD = _Thread()


def is_recomputing() -> bool:
    """True while a custom Function's forward, or under the rerun engine a layer's, is called a second time."""
    return _THREAD.recomputing


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    with Undo() as undo, torch_modes.outside_vmap():
        undo.callback(setattr, _THREAD, "recomputing", _THREAD.recomputing)
        _THREAD.recomputing = True
        yield


class FunctionNode(TapeNode):
    """Made when the Function starts. Whoever records it binds the stand-ins, and lists their values as inputs."""

    draw: Draw | None = None
    fp8: Fp8State | None = None

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.traits = Traits(label=function.__name__, settings=call_settings())
        self.inputs: list[int] = []
        self.function, self.variables = function, variables.current()
        self.snapshot = snapshot_of(args, kwargs)
        self.kernel_settings = Settings(EVERY_SWITCH)
        self.function_modes = torch_modes.function_modes() if torch_modes.count_function_modes() else []

    def run(self, tensors: list[Tensor], layer: str) -> Mapping[int, Tensor]:
        contents = dict(zip(self.inputs, tensors, strict=True))
        written: dict[int, Tensor] = {}

        def thaw(stand_in: StandIn) -> Tensor:
            with torch_modes.no_torch_function():
                tensor = stand_in.thaw(contents, layer)
            if stand_in.overwritten and stand_in.value is not None:
                written.setdefault(ARGUMENTS + self.overwrites.index(stand_in.value), tensor)  # of views, the first
            return tensor

        moved = self.kernel_settings.apply()
        try:
            with (
                recomputing(),
                self.snapshot.restored(thaw) as (args, kwargs),
                self.fp8.restored() if self.fp8 else contextlib.nullcontext(),
            ):
                products = run_with_autograd(lambda: self._apply(args, kwargs, layer))
        finally:
            Settings.revert(moved)
        with torch_modes.no_torch_function():
            products = {position: tensor.detach() for position, tensor in (products | written).items()}
        if 0 in products and 1 not in products:
            products[ONLY_RESULT] = products[0]
        return products

    def _apply(self, args: Any, kwargs: dict[str, Any], layer: str) -> Any:
        apply = torch_modes.under_function_modes(self.function_modes, self.function.apply)
        if self.draw is None:
            return apply(*args, **kwargs)
        return self.draw.again(apply, args, kwargs, f"{layer}: {self.traits.label}")

    def mismatch(self, layer: str, path: str, difference: str) -> RecomputeError:
        return RecomputeError(
            f"{layer}: applying {self.traits.label} again gave {difference} than in the forward. It depends on "
            "something that has changed since, such as a global variable, or a weight written through .data. Make that "
            "change after the backward, or pass the value to the Function as an argument."
        )
