"""What one call of a layer came to. Everything that acts on a finished call reads this, and nothing behind it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ckpt.engine.capture.recording import Recording
from ckpt.engine.graph import storage
from ckpt.engine.layer import Layer
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.saved import Saved
from ckpt.engine.runtime.tape import Tape
from ckpt.engine.schedule.schedule import Schedule
from ckpt.engine.weights import WeightSource


class CallResult(NamedTuple):
    """A number is a value of its tape."""

    layer: Layer
    module: nn.Module
    weights: WeightSource
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    recording: Recording
    tape: Tape
    schedule: Schedule
    was_cached: bool  # its schedule
    is_rerun: bool  # the whole layer will run again, in place of a replay of some of its calls
    waste: str | None  # why a replay would keep more than the policy asks for
    attention: set[str] | None  # the kernels that ran; None if this call did not look
    saved: Collection[int]  # the activations that autograd saved, but for those that were dropped early
    kept: Mapping[int, Residual]  # for recomputing, weights included
    undropped: Mapping[Saved, int]  # at least those of autograd's handles that still hold an activation
    staying: Collection[int]  # hidden states among the outputs, which remain where they are
    # Extensions fill in these.
    moved: Collection[int] = ()  # off the device
    tiling: Any = None  # a `tiling.tiler.Tiling`

    def on_device(self) -> set[int]:
        """The activations that the layer leaves there."""
        values = {value for value, residual in self.kept.items() if not residual.resident}
        values.update([value for handle, value in self.undropped.items() if handle.group is None])
        return values.difference(self.moved)

    def dropped(self, on_device: set[int]) -> set[int]:
        """The activations that autograd saved and that will be recomputed."""
        return {*self.saved, *self.recording.dropped}.difference(on_device, self.moved)

    def bytes_of(self, values: Collection[int]) -> int:
        return sum(map(self.tape.sizes.__getitem__, values))

    def drop_to_residuals(self, values: Collection[int]) -> None:
        """Make autograd let go of these kept values and ask their residuals, which can then put them elsewhere."""
        for handle, value in self.undropped.items():
            if handle.group is None and value in values:
                self.recording.storages.watch(handle.slot, handle.tensor)
                layout = storage.layout_of(handle.tensor)
                handle.drop(self.recording.group, self.tape, value, layout, self.tape.sources_of(value))
