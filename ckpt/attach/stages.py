"""`full` on a model whose library checkpoints each stage, such as a VAE's `down_blocks.0`, and again each block in it.

The library then keeps one input for a whole stage. Keeping one for each block would take more memory than that, so
`full` nests too: a stage's backward first rebuilds the inputs of its layers, and then recomputes each as usual.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch import nn

from ckpt.attach.find import Stack
from ckpt.compat.nn_modules import unwrapped
from ckpt.integrations.declared_blocks import handed_over


def by_stage(model: nn.Module, layers: Iterable[nn.Module]) -> list[Stack]:
    """For each such stage, those of the layers that lie in it: its resamplers as well as its blocks."""
    free, found = set(layers), []
    for stage in _stages_in(model):
        if len(inside := [part for part in stage.modules() if part in free]) > 1:
            free.difference_update(inside)
            found.append(inside)
    return found


def _stages_in(model: nn.Module) -> Iterator[nn.Module]:
    for parent in model.modules():
        for child in handed_over(parent):
            blocks = child.children() if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]
            yield from filter(handed_over, map(unwrapped, blocks))
