"""`--distribute-saved-activations`: each tensor-parallel rank keeps its share of a layer's input, which all have."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ckpt.engine.keep import Stowage


class Split:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def __deepcopy__(self, memo: Any) -> Split:
        return self  # a process group cannot be copied

    def stowage(self) -> Stowage:
        return self.share, self.gather

    def share(self, row: Tensor) -> tuple[Tensor, int, torch.dtype]:
        data = row.view(torch.uint8)
        size = -(-len(data) // self.group.size())
        mine = data[size * self.group.rank() :][:size]
        return torch.cat([mine, mine.new_zeros(size - len(mine))]), len(data), row.dtype

    def gather(self, packed: Any) -> Tensor:
        mine, nbytes, dtype = packed
        data = mine.new_empty(len(mine) * self.group.size())
        dist.all_gather(list(data.chunk(self.group.size())), mine, group=self.group)
        return data[:nbytes].view(dtype)  # type: ignore[no-any-return]
