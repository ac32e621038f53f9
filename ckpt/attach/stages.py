"""`full` on a model whose library checkpoints each stage, and again each block inside it, as video VAEs do.

The library then keeps one input for a whole stage. Keeping one for each block would take more memory than that, so
`full` nests too: a stage's backward first rebuilds the inputs of its layers, and then recomputes each as usual.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import nn

from ckpt.attach.find import Stack
from ckpt.compat.nn_modules import unwrapped
from ckpt.integrations.declared_blocks import handed_over


def nested_stacks(model: nn.Module, stacks: Sequence[Stack]) -> list[Stack]:
    """For each such stage, its layers from all of `stacks`: its resamplers as well as its blocks."""
    free, nested = {layer for stack in stacks for layer in stack}, []
    for stage in _stages_in(model):
        if len(layers := [part for part in stage.modules() if part in free]) > 1:
            free.difference_update(layers)
            nested.append(layers)
    return nested


def _stages_in(model: nn.Module) -> Iterator[nn.Module]:
    for parent in model.modules():
        for child in handed_over(parent):
            blocks = child.children() if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]
            yield from filter(handed_over, map(unwrapped, blocks))
