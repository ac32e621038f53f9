"""A tiled program as one node of a layer's tape. The recorder sees nothing of what runs inside it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.engine.capture.modes import CallMode
from ckpt.engine.capture.recorder import Recorder
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import Kind, custom_kernels_may_differ
from ckpt.engine.graph.opaque import Opaque
from ckpt.engine.graph.values import Site, Traits
from ckpt.engine.runtime.node import TapeNode
from ckpt.engine.runtime.saved import Saved
from ckpt.engine.runtime.settings import call_settings
from ckpt.engine.tiling.program import Program

LABEL = "tiles"


@dataclass(kw_only=True, eq=False)
class TiledTraits(Traits):
    matmul_sizes: Sequence[Sequence[int]]  # for each matmul in the program, the bytes of its result and its operands


class TiledNode(TapeNode):
    def __init__(self, views: Mapping[int, storage.Layout], program: Program) -> None:
        kind, settings = Kind.INTENSIVE if program.has_matmul else Kind.CHEAP, call_settings().without_autocast
        steps = ((term, term.step) for term in program.made if term.step and term.step.is_matmul)
        sizes = [[term.form.nbytes, *sorted(o.form.nbytes for o in step.operands)[-2:]] for term, step in steps]
        self.traits = TiledTraits(label=LABEL, kind=kind, settings=settings, matmul_sizes=sizes)
        self.views, self.program = views, program

    def run(self, tensors: list[Tensor], layer: str) -> Mapping[int, Tensor]:
        for index, layout in (self.views or {}).items():
            tensors[index] = storage.view_of(tensors[index], layout)
        return dict(enumerate(self.program.forward(tensors)))


class Unrecorded:
    """For a rerun, and for a norm outside the layers."""

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        yield

    def catch_up(self) -> None:
        """Until then a recorder holds the frame of a Function that has ended, and so its callers' variables."""

    def add_node(self, program: Program, sources: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        pass

    def before_write(self, written: Collection[torch.UntypedStorage]) -> None:
        pass

    def function_began(self, nodes: int) -> None:
        pass


class Recorded(Unrecorded):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.recording, self.storages = recorder, recorder.recording, recorder.storages
        self.saves: list[ref[Saved]] = []

    def catch_up(self) -> None:
        self.recorder.catch_up()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """What autograd saves in here is treated as any call's saves are."""
        recorder = self.recorder
        recorder.catch_up()
        packed: list[Saved] = []
        recorder.calls.packed = packed
        try:
            yield
        finally:
            recorder.calls.packed = None
        with torch_modes.no_torch_function():
            for handle in packed:
                recorder.functions.identify(handle.tensor)
                handle.slot = self.storages.slot_of(handle.tensor)
                if handle.slot.resident or storage.is_parameter(handle.tensor):
                    self._hold_as_read(handle)
                else:
                    self.saves.append(ref(handle))

    def _hold_as_read(self, handle: Saved) -> None:
        """Autograd would give the tensor as it is in the backward, but the tiles must start from what they read."""
        slot = handle.slot
        value = self.storages.observe(slot, handle.tensor)
        self.storages.watch(slot, handle.tensor)
        self.recording.drop_now(handle, slot.layout_of(handle.tensor))
        if handle.group is not None:
            self.storages.read_elsewhere.add(value)
            self.recording.read_later.append(value)

    def add_node(self, program: Program, sources: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        recording, storages, tape = self.recording, self.storages, self.recording.tape
        inputs, views, can_repeat = self.recorder.calls.inputs_of(list(sources))
        node = tape.add_node(tiled := TiledNode(views or {}, program), inputs)
        site = tape.sites[node] = Site(tiled.traits, "", program.has_matmul)
        occurrence = recording.occurrence("", LABEL)
        for position, tensor in enumerate(results):
            if not can_repeat:
                why = Opaque("a tiled call reads memory that a raw kernel has")
                storages.add(tensor, storages.opaque_value(tensor, why))
                continue
            value = tape.add_product(node, position, tensor.untyped_storage().nbytes())
            tape.names[value], tape.layouts[value] = ("", LABEL, occurrence, position), storage.layout_of(tensor)
            if tape.weights.issuperset(inputs):
                tape.weights.add(value)
            storages.add(tensor, value)
            recording.place(value, site, tensor)
            if recording.checked:
                unordered = program.is_custom and custom_kernels_may_differ(tensor.is_cpu)
                storages.digests.take(value, tensor, inputs, comparable=True, unordered=unordered)

    def before_write(self, written: Collection[torch.UntypedStorage]) -> None:
        """A program saves its sources even where its calls would not, so the write must not spoil them."""
        for handle in (handle for save in self.saves if (handle := save()) is not None):
            slot = handle.slot
            if slot and handle.tensor.untyped_storage() in written and self.recording.tape.has_source(slot.value):
                self._hold_as_read(handle)
                self.storages.has_dropped = True

    def function_began(self, nodes: int) -> None:
        """The recorder knows a Function by autograd's count of nodes at its start, and tiles have made more since."""
        if (running := self.recorder.functions.current(by_python=False)) is not None and not running.seen:
            running.number = nodes


def recording_under(modes: Sequence[Any]) -> Unrecorded:
    recorders = (mode.handler for mode in modes if type(mode) is CallMode)
    return next((Recorded(recorder) for recorder in recorders if type(recorder) is Recorder), Unrecorded())
