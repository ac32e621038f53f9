"""Passing a layer's outputs to the next layer of its `uniform` group, without owning the loop that calls them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Value
from ckpt.engine.parallel.units import Unit
from ckpt.engine.parallel.wrappers import counter_of, local_of
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.saved import follow_write


class _Output:
    def __init__(self, output: Tensor, value: Value, compare: bool) -> None:
        tensor = local_of(output)
        self.ref = weakref.ref(tensor.untyped_storage())
        counters = [storage.hollow(tensor.detach()), *([] if tensor is output else [counter_of(output)])]
        self.witnesses = [(counter, internals.version_of(counter)) for counter in counters]
        self.value = value
        # No mode is active between layers, so only this shows a write through `.data`. Comparing waits for the device.
        self.checksum = _checksum(tensor) if compare or tensor.is_cpu else None


def _checksum(tensor: Tensor) -> int | None:
    """A number and not a tensor, since the last group of a stack holds it until the backward."""
    fingerprint = storage.checksum(tensor)
    return None if fingerprint is None else int(fingerprint)


class Handover:
    """The outputs that the group can rebuild, the layer's main one first."""

    def __init__(
        self, outputs: Sequence[tuple[Tensor, Value]], keeps: Sequence[Residual], compare: bool, units: Sequence[Unit]
    ) -> None:
        self.units = units  # that a rebuild has to gather
        self.outputs = [_Output(tensor, value, compare) for tensor, value in outputs]
        self.keeps = [weakref.ref(keep) for keep in keeps]
        self.unseen_write = False
        self.weights_freed = False

    def match(self, inputs: Sequence[Tensor]) -> list[tuple[Tensor, Value]]:
        """The inputs that are the last layer's outputs, untouched. Empty if the group must end here."""
        keeps = [keep for ref in self.keeps if (keep := ref()) is not None]
        if not all(keep.is_intact() for keep in keeps):
            self.weights_freed = any(keep.is_freed() for keep in keeps)  # they are back only for its own backward
            return []
        found = []
        for output in self.outputs:
            tensor = next((tensor for tensor in inputs if tensor.untyped_storage() is output.ref()), None)
            if tensor is not None and self._is_untouched(output, tensor):
                found.append((tensor, output.value))
            elif not found:
                break
        return found

    def _is_untouched(self, output: _Output, tensor: Tensor) -> bool:
        if any(internals.version_of(counter) != version for counter, version in output.witnesses):
            return False
        if output.checksum is not None and _checksum(tensor) != output.checksum:
            self.unseen_write = True
            follow_write(tensor)
            return False
        return True
