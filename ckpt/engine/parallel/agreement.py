"""Making sure that a group's ranks will all add the same collectives to the backward.

A rank with another policy, or none, would not join a collective that asked. So the ranks meet in the group's key-value
store, where waiting has a time limit and disturbs no other collective.
"""

from __future__ import annotations

import datetime

import torch
import torch.distributed as dist

from ckpt.compat import distributed
from ckpt.errors import RecomputeError

# They have just been through a collective together, so those that agree arrive within moments.
PATIENCE = datetime.timedelta(seconds=30)


def require_agreement(group: dist.ProcessGroup, layer: str, policy: str, addition: str) -> None:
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
