"""DTensors and pending results of collectives, seen as the local tensors inside them.

Recording their own calls would hide the collectives that they issue, and would leave no storage to keep or drop.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from ckpt.compat import distributed, torch_modes, torch_tensors
from ckpt.engine.graph import storage


@functools.cache
def any_wrapper(types: tuple[type, ...]) -> bool:
    return any(map(distributed.inner_attribute, types))


def local_of(tensor: Tensor, wait: bool = False) -> Tensor:
    """The plain tensor inside a wrapper. Any other tensor is returned as it is."""
    if distributed.inner_attribute(type(tensor)) is None:
        return tensor
    inner, pending = tensor, False
    while (attribute := distributed.inner_attribute(type(inner))) is not None:
        pending = pending or distributed.shell_of(inner)[1] is None
        inner = getattr(inner, attribute)
    if not storage.is_plain(inner):
        return tensor
    if wait and pending:
        with torch_modes.kernels_only():
            distributed.wait_for(inner)
    return inner


def locals_in(item: Any) -> list[Tensor]:
    """The tensors in it, unwrapped and ready to be read."""
    return [tensor if type(tensor) is Tensor else local_of(tensor, wait=True) for tensor in storage.tensors_in(item)]


def counter_of(wrapper: Tensor) -> Tensor:
    """A tensor with no data that shares the wrapper's version counter. A write leaves the local tensor's unmoved."""
    with torch_modes.no_dispatch():
        return wrapper.detach()


class Wrapping:
    """All of a wrapper but its local tensor."""

    __slots__ = ("counter", "shells", "version")

    def __init__(self, wrapper: Tensor) -> None:
        self.counter, self.version = counter_of(wrapper), torch_tensors.version_of(wrapper)
        self.shells: list[distributed.Shell] = []
        while (attribute := distributed.inner_attribute(type(wrapper))) is not None:
            self.shells.append(distributed.shell_of(wrapper))
            wrapper = getattr(wrapper, attribute)

    def is_intact(self) -> bool:
        return torch_tensors.version_of(self.counter) == self.version

    def around(self, local: Tensor) -> Tensor:
        return functools.reduce(distributed.put_in_shell, reversed(self.shells), local)
