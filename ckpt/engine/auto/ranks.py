"""Layers whose recompute communicates, as under tensor parallelism and ZeRO-3. All their ranks must recompute alike.

So such a layer drops nothing later. At the start of each forward the ranks agree on how many of the first layers keep
only their inputs: as many as the rank with the least room needs. The others run as with no policy.
"""

from __future__ import annotations

import torch
import torch.distributed as dist

from ckpt.compat import distributed
from ckpt.engine.result import CallResult
from ckpt.integrations import deepspeed


class Peers:
    """Of one stack."""

    def __init__(self) -> None:
        self.layers: set[int] = set()  # by their places in it
        self.groups: dict[str, dist.ProcessGroup] = {}
        self.must_recompute = False  # a layer would otherwise keep weights that its hooks evict

    def note(self, result: CallResult) -> None:
        recording, units = result.recording, result.weights.inner_units
        if not (recording.peers or units or recording.evicted):
            return
        self.layers.add(result.layer.index)
        given = [*(group for group, _ in recording.peers), *(unit.peers for unit in units)]
        if recording.evicted:
            sharded = [*filter(deepspeed.is_sharded, result.module.parameters())]
            self.must_recompute |= not sharded
            given += map(deepspeed.group_of, sharded[:1])
        for group in map(distributed.process_group, filter(lambda item: item is not None, given)):
            self.groups.setdefault(group.group_name, group)

    def largest(self, number: int, device: torch.device) -> int:
        """Among all the ranks. It waits for the device."""
        agreed = torch.tensor(number, device=device)
        for group in self.groups.values():
            dist.all_reduce(agreed, dist.ReduceOp.MAX, group)
        return int(agreed)
