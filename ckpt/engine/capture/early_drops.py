"""Dropping saved tensors before their layer ends, on a call that expects no surprise.

Holding all of them to the end would peak a little above torch's checkpoint, whose second forward stops at the last
save. Only a tensor that nothing but autograd holds is dropped, since nothing can write to that any more.
"""

from __future__ import annotations

import weakref

from ckpt.compat import internals
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.storages import Slot
from ckpt.engine.graph.values import Value
from ckpt.engine.runtime.saved import Saved


def drop_finished(recording: Recording, enough: int) -> None:
    """It stops once `enough` bytes are freed, since a drop costs more now than at the end."""
    storages = recording.storages
    recomputable = _recomputable(recording) if storages.has_lost or recording.has_untried else None
    candidates: dict[Slot, list[Saved]] = {}
    for handle in recording.handles():
        if (slot := handle.slot) is not None and slot.value.residual is None and slot.value.node is not None:
            candidates.setdefault(slot, []).append(handle)
    for slot, handles in candidates.items():
        value = slot.value
        if slot.argument or slot.written or value.blank or (recomputable is not None and value not in recomputable):
            continue
        layouts = [slot.layout_of(handle.tensor) for handle in handles]
        originals = [weakref.ref(handle.tensor) for handle in handles]
        for handle in handles:
            handle.tensor = handle.tensor.detach()
        tensor = handles[0].tensor
        if internals.count_tensors_on(tensor) == len(handles) and internals.version_of(tensor) == slot.version:
            for handle, layout in zip(handles, layouts, strict=True):
                handle.drop(recording.group, value, layout)
                handle.slot = None if handle.value else slot
            storages.has_dropped = True
            recording.dropped.append(value)
            if (enough := enough - value.nbytes) <= 0:
                return
        else:  # `.data = ...` must still reach what was saved
            for handle, original in zip(handles, originals, strict=True):
                handle.tensor = handle.tensor if (alive := original()) is None else alive


def _recomputable(recording: Recording) -> set[Value]:
    """The values whose nodes are known to give the same again, from sources that are there."""
    found = {slot.value for slot in recording.storages.entered if not slot.external and not slot.written}
    for value in recording.graph.values:
        if (node := value.node) is not None and (node.traits.verdict is None or node.traits.verdict.passed):
            for source in node.inputs:
                if not (source in found or source.residual is not None):
                    break
            else:
                found.add(value)
    return found
