"""Dropping saved tensors before their layer ends, on a call that expects no surprise.

Holding all of them to the end would peak a little above torch's checkpoint, whose second forward stops at the last save.
Only a tensor that nothing but autograd holds is dropped, since nothing can write to that any more.
"""

from __future__ import annotations

import collections

from ckpt.compat import internals
from ckpt.engine.capture.recording import Recording, Save
from ckpt.engine.capture.storages import Slot
from ckpt.engine.graph.values import Value


def drop_finished(recording: Recording) -> None:
    storages, recomputable = recording.storages, _recomputable(recording)
    candidates: dict[Slot, list[Save]] = collections.defaultdict(list)
    for save in recording.saves:
        if (slot := save.slot) and slot.value in recomputable and not slot.value.held and not slot.exposed:
            candidates[slot].append(save)
    for slot, saves in candidates.items():
        handles = [handle for save in saves if (handle := save.handle()) is not None and handle.value is None]
        if not handles or internals.count_tensors_on(handles[0].tensor) != len(handles):
            continue
        if not any(storages.version_moved(slot, handle.tensor) for handle in handles):
            for handle in handles:
                handle.drop(slot.value)
            slot.value.saved = storages.has_dropped = True


def _recomputable(recording: Recording) -> set[Value]:
    """The values whose nodes are known to give the same again, from sources that are there."""
    found: set[Value] = set()
    for value in recording.graph.values:
        if (node := value.node) is None or not (node.verdict is None or node.verdict.passed):
            continue
        for source in node.inputs if node.layer is recording.layer else ():
            if not (source in found or (source.residual is not None and (source.node is None or source.held))):
                break
        else:
            found.add(value)
    return found
