"""All that is noted while one call of a layer runs: its tape, what autograd saved, and what stood in the way."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from operator import call
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from ckpt.compat import frames, torch_autograd, torch_tensors
from ckpt.engine.capture.storages import NO_TENSOR, Slot, Storages
from ckpt.engine.graph import storage
from ckpt.engine.graph.opaque import EVICTED, RAW_FILL, UNSEEN_WRITE
from ckpt.engine.graph.values import SAVE, Site
from ckpt.engine.parallel.evicted import WeightView
from ckpt.engine.partition.partitioners import Partitioner
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.saved import Group, Saved


class Result(NamedTuple):
    value: int
    requires_grad: bool


class Intensive(NamedTuple):
    """A compute-intensive call, with all that a rerun needs in order to skip it."""

    function: Any
    occurrence: int  # of that function, in the layer
    result: Any  # with a `Result` in place of each tensor
    arguments: list[tuple[int, Slot]]
    saves: range
    draw: Draw | None


class Recording:
    intensive: list[Intensive] | None = None  # listed only for a rerun that will skip them
    # A rerun could not skip them: a fused kernel ran inside a Function, or the layer took a gradient through them.
    cannot_skip = False
    altered = False  # an outer dispatch mode changed a result
    learnt = False  # a new kind of call ran under the dispatch mode
    has_untried = False  # some custom Function or operator has yet to be tried out
    needs_check = False  # it is not checked itself, and met what only a checked call can learn, such as a new Function
    drew_in_graph = False  # see `Draw.is_in_graph`
    needs_operators = False  # something that matters ran outside every torch function
    assigns_data = False  # to a tensor that autograd had saved
    last_unsettled = -1  # the last save that may have been written to after it was made

    def __init__(self, storages: Storages, group: Group, partitioner: Partitioner, paths: dict[int, str]) -> None:
        self.layer, self.tape, self.checked = storages.layer, storages.tape, storages.checked
        self.storages, self.group, self.partitioner, self.paths = storages, group, partitioner, paths
        self.names_values = partitioner.needs_names or self.checked
        self.counts: dict[tuple[str, str], int] = {}  # by submodule and operator
        self.saves: list[weakref.ref[Saved]] = []
        self.dropped_handles: list[weakref.ref[Saved]] = []  # before the layer ended
        self.dropped: list[int] = []  # the values of those that `early_drops.py` chose
        self.read_later: list[int] = []  # and of those dropped so that the backward gets them as they were read
        self.redone: list[int] = []  # those of compute-intensive nodes that are not saved
        self.draws: list[Draw] = []
        self.evicted: set[int] = set()  # the `id` of each weight that its hooks must bring back
        self.peers: list[tuple[Any, bool]] = []  # each collective's group, and whether a replay may redo it
        self.attention: set[str] = set()  # the fused kernels that ran

    def path(self) -> str:
        return frames.module_path(self.paths) if self.names_values else ""

    def occurrence(self, path: str, label: str, count: int = 1) -> int:
        first = self.counts.get((path, label), 0)
        self.counts[path, label] = first + count
        return first

    def place(self, value: int, site: Site, own: Tensor) -> None:
        """As the policy has it. One whose node has yet to be tried out is held too, to compare with."""
        tape = self.tape
        if is_saved := self.partitioner.place(site, tape.names.get(value)) is SAVE:
            tape.residuals[value] = Residual(own, self.layer)
        elif site.compute_intensive:
            self.redone.append(value)
        if (verdict := site.traits.verdict) is not None and not verdict.passed:
            self.has_untried = True
            if not is_saved and not self.partitioner.never_recomputes(site):
                self.storages.hold(value, own)
                tape.temporary.add(value)

    def drop_now(self, handle: Saved, layout: storage.Layout | None) -> None:
        """Ahead of the layer's end, where it is told which residuals to hold."""
        handle.drop(self.group, self.tape, handle.slot.value, layout)
        if handle.group is not None:
            handle.slot = None
            self.dropped_handles.append(weakref.ref(handle))

    def forget_saves(self, count: int) -> None:
        """Of a call whose result is thrown away, since it is to run again."""
        del self.saves[len(self.saves) - count :]

    def handles(self) -> list[Saved]:
        """Those that autograd still holds."""
        return [*filter(None, map(call, self.saves))]

    def assign_data(self, tensor: Tensor, data: Tensor) -> None:
        """Autograd holds a saved input as itself, so `tensor.data = ...` reaches the backward. Not so an output.

        A weight stays as itself, since a hook may fill it again ahead of the backward. If it is emptied, the backward
        can only want what it held, so that is recomputed.
        """
        handles = [handle for handle in self.handles() if handle.tensor is tensor]
        handles = [handle for handle in handles if type(handle.wrapping) is not WeightView]
        outputs = list(torch_autograd.saved_by(tensor.grad_fn)) if handles and tensor.grad_fn else []
        is_weight = isinstance(tensor, Parameter)
        for handle in handles:
            if any(handle is output for output in outputs) or (is_weight and data.numel() < tensor.numel()):
                handle.tensor = tensor.detach()
        if storage.is_plain(tensor) and (slot := self.storages.find(tensor)) is not None:
            slot.own = NO_TENSOR
        tensor.data = data
        if storage.is_plain(tensor) and (slot := self.storages.find(tensor)) is not None and not slot.external:
            slot.version = max(slot.version, torch_tensors.version_of(tensor))  # it brings its own version counter
            slot.own = NO_TENSOR
        for handle in handles:
            self.assigns_data = self.assigns_data or not is_weight
            if handle.tensor is tensor:
                handle.slot = self.storages.slot_of(tensor) if storage.is_plain(tensor) and not is_weight else None

    def evict(self, weight: Tensor) -> None:
        """See NOTE [Evicted weights]."""
        storages = self.storages
        slot = storages.find(weight) if storage.is_plain(weight) and weight.numel() else None
        if slot is not None and (
            self.tape.maker_of(slot.value) is not None or (storages.has_dropped and storages.is_read(slot.value))
        ):
            return
        self.evicted.add(id(weight))
        if slot is None:
            return
        for handle in self.handles():
            is_held = handle.group is None and handle.wrapping is None and storage.is_plain(handle.tensor)
            if is_held and (view := WeightView.of(self.layer, weight, handle.tensor)):
                handle.tensor, handle.version = weight, torch_tensors.version_of(weight)
                handle.wrapping, handle.slot = view, None
        storages.give_up(slot.value)
        slot.origin = None
        storages.entered = [other for other in storages.entered if other is not slot]
        storages.note_opaque(EVICTED)

    def close(self, outputs: Iterable[Tensor]) -> tuple[list[Saved], list[Saved]]:
        """Look for writes that no later read has shown, since a saved tensor means its storage's last content.

        Returns the handles of activations that have yet to be dropped, and those of tensors that are not plain or are
        buffers which the layer wrote to. Any other saved weight or buffer is left as it is.
        """
        storages, checked, version, residuals = (
            self.storages,
            self.checked,
            torch_tensors.counter_of,
            self.tape.residuals,
        )
        looks_at_all = checked or storages.blank
        activations, others, weights = [], [], []
        for handle in self.handles():
            if (slot := handle.slot) is None:
                if handle.group is None:
                    others.append(handle)
            elif not slot.resident:
                activations.append(handle)
                if looks_at_all or version(handle.tensor) != slot.version:
                    self._look_at(slot, handle.tensor)
            elif slot.written:
                others.append(handle)
                self._look_at(slot, handle.tensor)
            elif checked:
                weights.append(handle)  # it may yet turn out that one was written to
            else:
                handle.slot = None
        for tensor in outputs:
            if (slot := storages.find(tensor)) is not None and not slot.parameter:
                self._look_at(slot, tensor)
                storages.watch(slot, tensor)
        for value in [value for value, residual in residuals.items() if checked or not residual.resident]:
            residual = residuals.get(value)
            if residual is not None and not residual.copied and ((written := residual.was_written()) or checked):
                slot = storages.find(residual.tensor)
                if slot is not None and slot.value == value and written:
                    storages.overwritten(slot, residual.tensor, UNSEEN_WRITE)
                elif slot is not None and slot.value == value:
                    storages.observe(slot, residual.tensor)
        if checked:
            storages.find_unseen_writes()
            storages.forget_misled_calls()
            others += [handle for handle in weights if handle.slot.written]
        for handle in weights:
            handle.slot = handle.slot if handle.slot.written else None
        return activations, others

    def _look_at(self, slot: Slot, tensor: Tensor) -> None:
        if self.storages.observe(slot, tensor) in self.storages.blank:
            self.storages.make_opaque(slot, tensor, RAW_FILL)

    def release(self, handles: Iterable[Saved]) -> None:
        """A saved result holds its autograd node, which holds its handle: a cycle that no collector sees."""
        for handle in handles:
            handle.slot = None
            if (tensor := handle.tensor) is not None and torch_autograd.grad_fn_of(tensor) is not None:
                handle.tensor = tensor.detach()
