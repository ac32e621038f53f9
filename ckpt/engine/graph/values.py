"""What outlives a layer's forward: values, and the nodes that can make them again.

Links point only from a value towards its sources, so reference counts free the graph as the backward goes (rule 7).
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import distributed, internals
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import OpInfo, argument
from ckpt.engine.graph.storage import Layout
from ckpt.engine.runtime import outer_modes
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.settings import Settings
from ckpt.errors import RecomputeError

# Module path, operator, occurrence, and which of its results (rule 11).
Name = tuple[str, OpInfo, int, int]
# Any window on a value's storage, and its layout where that is known.
Content = tuple[Tensor, Layout | None]
Contents = dict[Any, Content] | list[Content]  # by `Read.value`

_ORDER = itertools.count()


class Value:
    """A storage between two writes (rule 1). It is kept, or its node can rebuild it, or it is lost."""

    __slots__ = (
        "__weakref__",
        "blank",
        "defined",
        "doubt",
        "fingerprint",
        "keep",
        "layout",
        "name",
        "nbytes",
        "node",
        "read",
        "rebuilds",
        "saved",
        "wanted",
        "weight",
    )  # fmt: skip

    def __init__(self, nbytes: int, node: Node | None = None, layout: Layout | None = None) -> None:
        self.nbytes = nbytes
        self.node = node
        self.layout = layout  # as its node returns it
        self.name: Name | None = None
        self.keep: Residual | None = None
        self.wanted = node is None  # to be kept, if anything turns out to need it
        self.rebuilds = 0  # if set, it is kept once it has been rebuilt this many times
        self.read = False  # a node depends on it
        self.saved = False  # autograd depends on it
        self.weight = False  # it owes nothing to the layer's arguments
        self.blank = False  # fresh from `empty`
        self.doubt: str | None = None  # why the tape cannot vouch for it (rule 9); empty if a rerun is no better
        self.defined = True  # no uninitialised byte went into it
        self.fingerprint: storage.Checksum | None = None

    @property
    def available(self) -> bool:
        return self.keep is not None or self.node is not None


class Read:
    """A tensor argument: a window on a value. In a routine, the value is a place among the node's inputs."""

    __slots__ = ("layout", "value")

    def __init__(self, value: Any, layout: Layout) -> None:
        self.value = value
        self.layout = layout

    def open(self, contents: Contents) -> Tensor:
        tensor, layout = contents[self.value]
        return tensor if layout == self.layout else storage.view_of(tensor, self.layout)


class Blank:
    """A tensor argument whose content does not matter."""

    __slots__ = ("device", "layout")

    def __init__(self, tensor: Tensor, device: torch.device | str) -> None:
        self.layout = storage.layout_of(tensor)
        self.device = device

    def open(self, contents: Contents) -> Tensor:
        dtype, size, stride, offset, _, _ = self.layout
        span = 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
        return torch.empty(offset + span, dtype=dtype, device=self.device).as_strided(size, stride, offset)


class Reads(list[Any]):
    """A list argument that holds tensors."""

    def open(self, contents: Contents) -> list[Any]:
        return [fill(item, contents) for item in self]


_PLACEHOLDERS = frozenset({Read, Reads, Blank})


def fill(item: Any, contents: Contents) -> Any:
    return item.open(contents) if type(item) in _PLACEHOLDERS else item


class Node:
    """Something that can run again. `run` may write to the values in `overwrites`, and gets scratch copies of them."""

    __slots__ = ("inputs", "layer", "order", "outputs", "overwrites")

    def __init__(self, layer: str) -> None:
        self.layer = layer
        self.order = next(_ORDER)
        self.inputs: list[Value] = []
        self.overwrites: Sequence[Value] = ()
        self.outputs: list[tuple[int, weakref.ref[Value]]] = []  # each with its position in the result of `run`

    def run(self, contents: dict[Value, Content], watchers: Sequence[Any]) -> Sequence[Tensor]:
        raise NotImplementedError

    def made(self) -> list[Value]:
        return [value for _, ref in self.outputs if (value := ref()) is not None]

    def mismatch(self, difference: str) -> RecomputeError:
        raise NotImplementedError

    @property
    def repeats_exactly(self) -> bool:
        return True


class OpNode(Node):
    """One operator call. Its results are the tensors that it returned, and then those that it wrote."""

    __slots__ = ("args", "compute_intensive", "draw", "grad", "info", "kwargs", "path", "settings", "writes")

    def __init__(self, layer: str, path: str, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> None:
        Node.__init__(self, layer)
        self.path = path
        self.info = info
        self.args = list(args)
        self.kwargs = dict(kwargs)
        self.writes: Sequence[int | str] = ()
        self.compute_intensive = False
        self.grad = False
        self.draw: Draw | None = None
        self.settings: Settings | None = None  # only where they differ from the layer's

    def run(self, contents: dict[Value, Content], watchers: Sequence[Any]) -> Sequence[Tensor]:
        return self.run_with(contents, self.draw, watchers)

    def run_with(self, contents: Contents, draw: Draw | None, watchers: Sequence[Any]) -> Sequence[Tensor]:
        with internals.kernels_only():
            args = [fill(item, contents) for item in self.args]
            kwargs = {key: fill(item, contents) for key, item in self.kwargs.items()} if self.kwargs else self.kwargs
            result = self._call(args, kwargs) if draw is None else draw.again(self._call, args, kwargs, self.layer)
            if watchers:
                outer_modes.show(watchers, self.info, args, kwargs, result)
        return results_of(result, self.writes, args, kwargs)

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.settings is None and not self.grad:
            return self.info.call(*args, **kwargs)
        # Some recurrent kernels return their workspace only while grad mode is on.
        with torch.set_grad_enabled(self.grad), (self.settings or Settings(())).restored():
            result = self.info.call(*args, **kwargs)
        if self.info.functional:
            wait_for_all(result)
        return result

    def mismatch(self, difference: str) -> RecomputeError:
        site = f"{self.info.name} in {self.path}" if self.path else self.info.name
        return RecomputeError(
            f"{self.layer}: replaying {site} gave {difference} than in the forward. A weight or an input "
            "was probably changed through .data or a raw pointer in between; make that change after the backward."
        )

    @property
    def repeats_exactly(self) -> bool:
        return not self.info.unordered


def results_of(result: Any, writes: Sequence[int | str], args: Any, kwargs: dict[str, Any]) -> Sequence[Tensor]:
    if not writes:
        return (result,) if isinstance(result, Tensor) else list(storage.tensors_in(result))
    return list(storage.tensors_in([result, [argument(place, args, kwargs) for place in writes]]))


def wait_for_all(result: Any) -> None:
    for tensor in storage.tensors_in(result):
        distributed.wait_for(tensor)


def reachable(values: Iterable[Value]) -> set[Value]:
    """These, and all that rebuilding them reads."""
    found: set[Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending.extend(value.node.inputs if value.node is not None else ())
    return found
