"""Where a layer's weights come from, as far as the core needs to know. `parallel/weight_sources.py` has the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckpt.engine.capture.recording import Recording
from ckpt.engine.parallel.units import Unit


class WeightSource:
    """These ones are resident: they stay where they are from the forward to the backward."""

    units: Sequence[Unit] = ()  # weights that are emptied after the forward, and that a recompute can gather
    inner_units: Sequence[Any] = ()  # those of them that submodules gather while the layer runs
    moves_inside = False  # weights come and go while the layer runs, so it must be ready for anything
    prefers_rerun = False  # only the layer's own hooks can bring them back

    def is_moving(self) -> bool:
        """Whether the torch call at hand is one that gathers or releases them, and so is no part of the layer."""
        return False

    def release(self, recording: Recording, can_rerun: bool) -> None:
        """The layer has run. Tell the recording which of them will be gone in the backward."""

    def serve_later_layers(self, is_checked: bool) -> bool:
        """Whether the layer can be recomputed during the backward of a later one, as in a group."""
        return True

    def join_group(self, layer: str) -> None:
        """That later layer has just begun to count on it."""
