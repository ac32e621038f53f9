"""What a forward has left in autograd's graph: its leaves, what is saved, and what the engine keeps and has dropped."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ckpt.compat import torch_autograd
from ckpt.compat.autograd_graph import nodes_behind
from ckpt.engine.graph.storage import is_plain
from ckpt.engine.runtime.saved import Group, Saved
from ckpt.engine.runtime.tape import Tape


class Survey:
    """It keeps nothing alive."""

    def __init__(self, losses: Sequence[Tensor]) -> None:
        self.saved_for: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        self.kept: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # Bytes that would be held with no policy, by the last layer of their group: they are back for its backward.
        self.spared: dict[str, int] = collections.defaultdict(int)
        groups: dict[Group, str] = {}
        for node in nodes_behind(losses):
            for item in torch_autograd.saved_by(node):
                if isinstance(item, Saved):
                    if item.group is not None:
                        groups.setdefault(item.group, item.layer)
                    residual = item.group and item.tape.residual_of(item.value)
                    item = item.tensor if item.group is None else residual and residual.tensor
                if isinstance(item, Tensor) and is_plain(item):
                    self.saved_for[item.untyped_storage()] = node.name()
        counted: set[tuple[Tape, int]] = set()
        for group, layer in groups.items():
            wanted = {_origin(tape, value) for tape, readers in group.readers().items() for value in readers.values()}
            residuals = {(tape, value): tape.residual_of(value) for tape, value in wanted}
            spared = (place for place, residual in residuals.items() if residual is None or residual.packed)
            self.spared[layer] += sum(tape.sizes[value] for tape, value in spared)
            for tape, value in _reachable(place for place in wanted if residuals[place] is None) - counted:
                counted.add((tape, value))
                if (residual := tape.residual_of(value)) is not None and not residual.resident:
                    self.kept.add(residual.held)
                    self.spared[layer] -= residual.held.nbytes() * (residual.held not in self.saved_for)


def _origin(tape: Tape, value: int) -> tuple[Tape, int]:
    """Inside a group, a layer's input is a value of the layer before."""
    while value in tape.earlier_listing and (output := tape.earlier_listing[value]()) is not None:
        tape, value = output.tape, output.value
    return tape, value


def _reachable(places: Iterable[tuple[Tape, int]]) -> set[tuple[Tape, int]]:
    """These values, and all that recomputing them reads, through any number of layers."""
    found, pending = set(), list(places)
    while pending:
        if (place := _origin(*pending.pop())) not in found:
            found.add(place)
            tape, value = place
            if tape.schedule is not None and (node := tape.schedule.makers[value]) is not None:
                pending += [(tape, source) for source in tape.inputs_of(node)]
    return found
