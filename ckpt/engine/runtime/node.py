"""What the executor needs of anything on a tape that can run again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from ckpt.engine.graph.storage import Layout
from ckpt.engine.graph.values import Traits
from ckpt.engine.runtime.variables import Variables
from ckpt.errors import RecomputeError


class TapeNode:
    """A torch call, an operator, a custom Function, a run of tiles or a whole layer, with this call's arguments."""

    traits: Traits
    views: Mapping[int, Layout] | None = None  # for each input that was not read as the value's own tensor
    overwrites: Sequence[int] = ()  # `run` may write to these values, and gets copies of those that others need
    variables: Variables = ()  # the context variables that it ran with, if they may not be its tape's

    def run(self, tensors: list[Tensor], layer: str) -> Mapping[int, Tensor]:
        """From its inputs' own tensors to its products by position, with no autograd history."""
        raise NotImplementedError

    def mismatch(self, layer: str, path: str, difference: str) -> RecomputeError:
        site = f"{self.traits.label} in {path}" if path else self.traits.label
        return RecomputeError(
            f"{layer}: replaying {site} gave {difference} than in the forward. A weight or an input "
            "was probably changed through .data or a raw pointer in between; make that change after the backward."
        )
