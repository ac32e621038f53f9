"""Dropping saved tensors before their layer ends, on a call that expects no surprise.

Holding all of them to the end would peak a little above torch's checkpoint, whose second forward stops at the last
save. Only a tensor that nothing but autograd holds is dropped, since nothing can write to that any more.
"""

from __future__ import annotations

import weakref

from ckpt.compat import torch_tensors
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.storages import Slot
from ckpt.engine.runtime.saved import Saved
from ckpt.engine.runtime.tape import Tape


def drop_finished(recording: Recording, enough: int) -> None:
    """It stops once `enough` bytes are freed, since a drop costs more now than at the end."""
    storages, tape = recording.storages, recording.tape
    recomputable = _recomputable(tape) if tape.has_lost or recording.has_untried else None
    candidates: dict[Slot, list[Saved]] = {}
    for handle in recording.handles():
        if (slot := handle.slot) is not None and slot.first is None:
            candidates.setdefault(slot, []).append(handle)
    least = enough // 64  # a norm's statistics are not worth the trouble
    for slot, handles in candidates.items():
        if tape.sizes[value := slot.value] < least:
            continue
        if slot.written or value in tape.residuals or value in storages.blank or tape.maker_of(value) is None:
            continue
        if recomputable is not None and value not in recomputable:
            continue
        layouts = [slot.layout_of(handle.tensor) for handle in handles]
        originals = [weakref.ref(handle.tensor) for handle in handles]
        for handle in handles:
            handle.tensor = handle.tensor.detach()
        tensor = handles[0].tensor
        if torch_tensors.count_tensors_on(tensor) == len(handles) and torch_tensors.version_of(tensor) == slot.version:
            for handle, layout in zip(handles, layouts, strict=True):
                recording.drop_now(handle, layout)
            storages.has_dropped = True
            recording.dropped.append(value)
            if (enough := enough - tape.sizes[value]) <= 0:
                return
        else:  # `.data = ...` must still reach what was saved
            for handle, original in zip(handles, originals, strict=True):
                handle.tensor = handle.tensor if (alive := original()) is None else alive


def _recomputable(tape: Tape) -> set[int]:
    """The values whose nodes are known to give the same again, from sources that are there."""
    found = set(tape.all_sources())
    for value in range(1, len(tape.entries)):
        if (node := tape.maker_of(value)) is not None and found.issuperset(tape.inputs_of(node)):
            verdict = tape.nodes[node].traits.verdict
            if verdict is None or verdict.passed:
                found.add(value)
    return found
