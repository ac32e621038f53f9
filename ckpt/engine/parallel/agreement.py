"""Making sure that a group's ranks will all add the same collectives to the backward.

A rank with another policy, or none, would not join a collective that asked. So the ranks meet in the group's key-value
store, where waiting has a time limit and disturbs no other collective.
"""

from __future__ import annotations

import datetime
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ckpt.compat import distributed
from ckpt.engine.extension import Extension
from ckpt.engine.layer import Stack
from ckpt.engine.result import CallResult
from ckpt.engine.runtime.randomness import is_capturing
from ckpt.errors import RecomputeError

# They have just been through a collective together, so those that agree arrive within moments.
PATIENCE = datetime.timedelta(seconds=30)


class Agreements(set[tuple[str, str]]):
    """A stack's process groups, each with what all its ranks will add to the backward."""

    def require(self, stack: Stack, peers: Iterable[Any], layer: str, addition: str = "gathers") -> None:
        """Before the backward first adds a collective on one of these process groups."""
        for group in map(distributed.process_group, filter(lambda given: given is not None, peers)):
            if (group.group_name, addition) not in self and not is_capturing():
                # Under `auto` the budgets may differ, as the ranks agree in each forward on what to recompute.
                _meet(group, layer, "auto" if stack.policy.kind == "auto" else stack.policy.name, addition)
                self.add((group.group_name, addition))


class _Agreement(Extension):
    def finish(self, result: CallResult) -> CallResult:
        """A rerun redoes every collective and a replay only those it needs, so ranks must share the engine as well."""
        if result.recording.peers or result.weights.inner_units:
            stack, name, agreements = result.layer.stack, result.layer.name, result.layer.stack.state_of(Agreements)
            groups = [group for group, replayable in result.recording.peers if replayable or result.is_rerun]
            agreements.require(stack, groups, name, f"{'rerun' if result.is_rerun else 'replay'} of {name}")
            agreements.require(stack, (unit.peers for unit in result.weights.inner_units), name)
        return result


AGREEMENT = _Agreement()


def _meet(group: dist.ProcessGroup, layer: str, policy: str, addition: str) -> None:
    if group.size() == 1 or dist.get_backend(group) == "fake":  # torch's stand-in for ranks that are not there
        return
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # else this host may be far ahead of the others
    store, ranks, key = distributed.store_of(group), group.size(), f"ckpt/{policy}/{layer}/{addition}"
    meeting, earlier = divmod(store.add(key, 1) - 1, ranks)
    if earlier == ranks - 1:
        store.set(f"{key}/{meeting}", "all")
    try:
        store.wait([f"{key}/{meeting}"], PATIENCE)
    except RuntimeError:
        store.add(key, -1)
        raise RecomputeError(
            f"{layer}: on rank {dist.get_rank()}, {policy} adds collectives to the backward, but not all of the "
            f"{ranks} ranks that share this layer agreed within {PATIENCE.total_seconds():g} s. Going on would hang "
            "or mix up their tensors. Apply the same policy on each of them before the same step; for a plan, save "
            "one and load it on all. If the layer's code differs by rank, pass engine='rerun'."
        ) from None
