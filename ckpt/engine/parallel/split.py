"""`--distribute-saved-activations`: each tensor-parallel rank keeps its share of a layer's input, which all have."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ckpt.engine.runtime.residual import SavedTensorHooks


class Split:
    """With no group it allocates the same and sends nothing, which serves a simulation."""

    def __init__(self, group: dist.ProcessGroup | None, ranks: int) -> None:
        self.group, self.ranks = group, ranks

    def __deepcopy__(self, memo: Any) -> Split:
        return self  # a process group cannot be copied

    def stowage(self) -> SavedTensorHooks:
        return self.share, self.gather

    def share(self, row: Tensor) -> tuple[Tensor, int, torch.dtype]:
        data = row.view(torch.uint8)
        size = -(-len(data) // self.ranks)
        mine = data[size * self.group.rank() if self.group else 0 :][:size]
        return torch.cat([mine, mine.new_zeros(size - len(mine))]), len(data), row.dtype

    def gather(self, packed: Any) -> Tensor:
        mine, nbytes, dtype = packed
        data = mine.new_empty(len(mine) * self.ranks)
        if self.group is not None:
            dist.all_gather(list(data.chunk(self.ranks)), mine, group=self.group)
        return data[:nbytes].view(dtype)  # type: ignore[no-any-return]
