"""How a feature takes part in a call of a layer. `features.py` says which ones do.

The core (`call.py`, `placement.py`, `finalize.py`, `capture/`, `schedule/` and `runtime/`) knows them only by this.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ckpt.engine.capture.recording import Recording
from ckpt.engine.result import CallResult


class Extension:
    """One is made for each call. What must last longer is kept with `Stack.state_of`."""

    moves_inputs = False  # off the device, so that any layer may be the one that sets the peak
    packs_outputs = False  # it is to be handed what autograd saved of the outputs too

    def begin(self, recording: Recording, inputs: Sequence[Tensor]) -> None:
        """The layer is about to run."""

    def finish(self, result: CallResult) -> CallResult:
        """It has run, and has dropped what it can. This is the time to put what it keeps in another place.

        What has left the device is named in the `moved` of the result that it returns, for `status` and `auto`.
        """
        return result

    def after(self, result: CallResult) -> None:
        """Every extension has finished, and the layer's status is written."""
