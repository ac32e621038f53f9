"""Learning what a kind of call of a custom Function does, from the operators that it runs when it is first met."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Set
from typing import Any
from weakref import ref

import torch.distributed as dist
from torch import Tensor
from torch.fx import GraphModule

from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import Kind, OpInfo, argument, written_places
from ckpt.engine.graph.opaque import COMMUNICATES, Opaque
from ckpt.engine.graph.values import Verdict
from ckpt.engine.parallel.wrappers import local_of


class FunctionInfo:
    """All calls of one kind share it."""

    def __init__(self) -> None:
        # With no gradient, its result is told only by what it allocates. So each count of those is tried out apart.
        self.verdicts: dict[int, Verdict] = collections.defaultdict(Verdict)
        self.opaque: Opaque | None = None
        self.overwrites = False  # it may write to its arguments with no notice
        self.writes = False  # an operator writes to one of them
        self.intensive = False
        self.peers: list[Any] = []


class FunctionLog:
    """The storages that one call's operators touch, each as a weak reference."""

    def __init__(self) -> None:
        self.info = FunctionInfo()
        self.born: set[Any] = set()
        self.read: set[Any] = set()
        self.written: set[Any] = set()

    def before(self, operator: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        """Returns the tensors that the operator is about to write to."""
        info, communicates = self.info, operator.kind is Kind.COLLECTIVE
        places = written_places(operator, args, kwargs) if operator.kind is not Kind.RESHAPE_IN_PLACE else ()
        targets = args if communicates and not operator.functional else [argument(at, args, kwargs) for at in places]
        self.written |= _storages_in(targets)
        if operator.kind is not Kind.VIEW:
            self.read |= _storages_in([args[operator.reads_shape_only :], kwargs])
        if communicates:
            info.opaque = COMMUNICATES
            info.peers += [argument(operator.group, args, kwargs)] if operator.group is not None else []
        elif operator.generator is not None and argument(operator.generator, args, kwargs) is not None:
            info.opaque = Opaque("a custom autograd Function draws from a generator of its own")
        info.intensive |= operator.kind in (Kind.ATTENTION, Kind.INTENSIVE)
        return [*plain_in(targets)]

    def after(self, operator: OpInfo, result: Any) -> None:
        if operator.kind is not Kind.VIEW:
            self.born |= _storages_in(result) - self.read
        elif operator.wraps_array:
            self.born |= _storages_in(result)

    def note_groups(self, objects: Iterable[Any]) -> None:
        """Given what is among its arguments. With a process group it may communicate where no operator shows it, as
        DeepEP and Transformer Engine's userbuffers do.
        """
        groups = [item for item in objects if isinstance(item, dist.ProcessGroup) and item.size() > 1]
        if groups and not self.info.peers:
            self.info.opaque, self.info.peers = COMMUNICATES, groups

    def conclude(self, name: str, given: Set[Any], at_risk: Iterable[Tensor], is_read_only: bool) -> FunctionInfo:
        """`given` has the storages of all its arguments, and `at_risk` the arguments that it might overwrite."""
        info, risked = self.info, _storages_in([*at_risk])
        info.writes = not risked.isdisjoint(self.written)
        if not is_read_only:
            info.overwrites = not risked <= self.read  # then a kernel that runs no operator must be what reads it
            if not self.read <= self.born | given or not self.written <= self.born | risked:
                info.opaque = info.opaque or Opaque(f"the Function {name} uses a tensor that it is not given")
        return info


def plain_in(item: Any) -> Iterable[Tensor]:
    return filter(storage.is_plain, map(local_of, storage.tensors_in(item)))


def kind_of(item: Any) -> Any:
    """What an argument adds to the kind of a call."""
    if isinstance(item, Tensor):
        return item.dtype, item.requires_grad
    if item is None or isinstance(item, bool | str):
        return item
    if isinstance(item, GraphModule):  # each has a class of its own, and FlexAttention may trace one for each call
        return item.code
    return "a number" if isinstance(item, int | float) else getattr(item, "__code__", type(item))


def _storages_in(item: Any) -> set[Any]:
    return {ref(tensor.untyped_storage()) for tensor in plain_in(item)}
