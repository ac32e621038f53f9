"""The loops over a layer's tiles and a loss's chunks.

A long batch has thousands of like pieces, and an estimate would take minutes to go through them all. So the tiler and
the chunked loss leave their loops to a `Loops`, and a torch function mode may bring its own as the attribute `loops`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ckpt.compat import torch_modes, torch_tensors


class Loops:
    """This one runs every piece."""

    def device_type(self, tensor: Tensor) -> str | None:
        """Of the device that the pieces should be sized for. None if nothing is computed, as for a meta tensor."""
        return tensor.device.type if torch_tensors.has_data(tensor) else None

    def cuda_threads(self, tensor: Tensor) -> int:
        """How many that device runs at once."""
        card = torch.cuda.get_device_properties(tensor.device)
        return int(card.multi_processor_count * card.max_threads_per_multi_processor)

    def tiles(self, count: int) -> Iterator[int]:
        """The numbers of the tiles to run. Each must be run before the next is asked for."""
        return iter(range(count))

    def sum_over_chunks(self, loss_of: Callable[..., Tensor], tensors: Sequence[Tensor], size: int) -> Tensor:
        """The sum of `loss_of` on each `size` rows of the tensors."""
        chunks = zip(*(tensor.split(size) for tensor in tensors), strict=True)
        return torch.stack([loss_of(*chunk) for chunk in chunks]).sum()


_EVERY_PIECE = Loops()


def current_loops() -> Loops:
    if not torch.compiler.is_compiling():
        for mode in torch_modes.function_modes():
            if isinstance(loops := getattr(mode, "loops", None), Loops):
                return loops
    return _EVERY_PIECE
