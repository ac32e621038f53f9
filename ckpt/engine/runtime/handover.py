"""Passing a layer's outputs to the next layer of its group, without owning the loop that calls them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor

from ckpt.compat import torch_tensors
from ckpt.engine.graph import checksums, storage
from ckpt.engine.parallel.wrappers import counter_of, local_of
from ckpt.engine.runtime.checks import Digest
from ckpt.engine.runtime.residual import Listing, Residual
from ckpt.engine.runtime.saved import Group, Saved
from ckpt.engine.runtime.tape import EarlierOutput


class Output:
    """One that the group can recompute. What autograd `saved` of it is dropped once the next layer leaves it alone."""

    def __init__(
        self, output: Tensor, source: EarlierOutput, digest: Digest, group: Group, saved: Sequence[Saved], compare: bool
    ) -> None:
        tensor = local_of(output)
        self.ref = weakref.ref(tensor.untyped_storage())
        counters = [storage.hollow(tensor.detach()), *([] if tensor is output else [counter_of(output)])]
        self.guards = [(counter, torch_tensors.version_of(counter)) for counter in counters]
        self.source, self.digest, self.ref_to_group = source, digest, weakref.ref(group)
        self.saved = [weakref.ref(item) for item in saved]
        # No mode is active between layers, so only this shows a write through `.data`. Comparing waits for the device.
        self.checksum = checksums.checksum(tensor) if compare or tensor.is_cpu else None


class Handover:
    """`outputs` has the layer's main one first. A recompute reads `residuals`. `on_join` gets the next one's name."""

    def __init__(self, outputs: Sequence[Output], residuals: Listing, on_join: Callable[[str], None]) -> None:
        self.outputs, self.residuals, self.on_join = outputs, residuals, on_join
        self.unseen_write = False
        self.weights_freed = False

    def match(self, inputs: Sequence[Tensor]) -> list[tuple[Tensor, Output]]:
        """The inputs that are the last layer's outputs, untouched. Empty if the group must end here."""
        residuals = [residual for ref in self.residuals.values() if (residual := ref()) is not None]
        if not all(residual.is_intact() for residual in residuals):
            self.weights_freed = any(map(Residual.is_freed, residuals))  # they are back only for its own backward
            return []
        found = []
        for output in self.outputs:
            tensor = next((tensor for tensor in inputs if tensor.untyped_storage() is output.ref()), None)
            if tensor is not None and self._is_untouched(output, tensor):
                found.append((tensor, output))
            elif not found:
                break
        return found

    def _is_untouched(self, output: Output, tensor: Tensor) -> bool:
        if any(torch_tensors.version_of(counter) != version for counter, version in output.guards):
            return False
        self.unseen_write = output.checksum is not None and not checksums.matches(tensor, output.checksum)
        return not self.unseen_write
