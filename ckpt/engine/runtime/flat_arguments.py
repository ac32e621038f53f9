"""What a custom Function was called with, in the usual case that nothing among its arguments needs a copy."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ckpt.compat import torch_tensors
from ckpt.engine.runtime.snapshot import ATOMS, Snapshot, attributes_of, swap_attributes
from ckpt.engine.runtime.stand_in import StandIn
from ckpt.integrations import functions
from ckpt.undo import Undo


class FlatArguments:
    """It has what a `Snapshot` has, for a tenth of the cost."""

    stateful = shared = ()

    def __init__(self, args: tuple[Any, ...]) -> None:
        tensors = {id(item): item for item in args if issubclass(type(item), Tensor)}
        stand_ins = dict(zip(tensors, map(StandIn, tensors.values())))  # noqa: B905 (a keyword doubles its cost)
        self.tokens = [*stand_ins.values()]
        self.args = [stand_ins.get(id(item), item) for item in args]
        weights = [item for item in tensors.values() if type(item) is not Tensor and isinstance(item, nn.Parameter)]
        self.weights = attributes_of([weight for weight in weights if torch_tensors.holds_own_data(type(weight))])

    @contextlib.contextmanager
    def restored(self, thaw: Callable[[Any], Tensor]) -> Iterator[Any]:
        tensors = {id(stand_in): thaw(stand_in) for stand_in in self.tokens}
        swaps = [(weight, then.copy()) for weight, then in self.weights]
        with Undo() as undo:
            if swaps:
                swap_attributes(undo, swaps)
            yield [tensors.get(id(item), item) for item in self.args], {}


def snapshot_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> FlatArguments | Snapshot:
    if kwargs or not all(map(_is_flat, map(type, args))):
        return Snapshot(None, (args, kwargs), StandIn, StandIn)
    return FlatArguments(args)


@functools.lru_cache(1024)
def _is_flat(kind: type) -> bool:
    return kind in ATOMS or issubclass(kind, Tensor | enum.Enum) or functions.is_constant(kind)
