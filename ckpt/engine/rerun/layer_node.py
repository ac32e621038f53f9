"""The rerun engine: a whole call of a layer as one node. It is the last resort, for what no other node can repeat.

The forward is recorded all the same. That tells which generators were drawn from, which outside tensors were read and
which were overwritten, none of which torch's own checkpoint can know.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import distributed, frames, torch_autograd, torch_modes, torch_tensors
from ckpt.engine.capture.modes import CallMode
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.storages import Slot, Storages
from ckpt.engine.graph import checksums, storage
from ckpt.engine.graph.op_info import OpInfo
from ckpt.engine.graph.sketch import Sketch, sketch, tolerance_for
from ckpt.engine.graph.values import ARGUMENTS, SAVES, Traits
from ckpt.engine.parallel import wrappers
from ckpt.engine.parallel.evicted import WeightView
from ckpt.engine.rerun.saved_outputs import Server, Skipped
from ckpt.engine.runtime import variables
from ckpt.engine.runtime.call_node import StopRecompute
from ckpt.engine.runtime.function_node import recomputing
from ckpt.engine.runtime.generators import Generators
from ckpt.engine.runtime.node import TapeNode
from ckpt.engine.runtime.saved import Saved
from ckpt.engine.runtime.settings import EVERY_SWITCH, Settings, call_settings
from ckpt.engine.runtime.snapshot import Snapshot
from ckpt.engine.runtime.stand_in import StandIn, weights_as_they_were
from ckpt.engine.runtime.tape import EarlierOutput, Tape
from ckpt.engine.schedule.requests import RERUN
from ckpt.engine.schedule.schedule import Schedule
from ckpt.errors import RecomputeError
from ckpt.integrations import transformer_engine
from ckpt.undo import Undo

Drops = dict[Saved, tuple[int, storage.Layout | None]]  # each with the value that it is a view of, and that view


class LayerNode(TapeNode):
    """Made before the layer runs. Its products are the layer's outputs and what autograd saved in it."""

    inner_units: Sequence[distributed.FsdpUnit] = ()
    saves = 0
    assigns_data = has_wrappers = False
    needs_mode = False  # some module in it takes another path when no function mode is on
    stop_after: int | None = None  # this many saves

    def __init__(
        self, layer: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> None:
        self.forward, self.traits = forward, Traits(settings=call_settings())
        self.inputs: list[int] = []
        self.variables = variables.current()
        self.snapshot = Snapshot(module, (args, kwargs), StandIn, StandIn)
        self.generators = Generators({stand_in.device for stand_in in self.snapshot.tokens}, self.snapshot.stateful)
        self.fp8 = transformer_engine.state_of_layer(layer, module, kwargs)
        self.function_modes = torch_modes.function_modes()
        self.kernel_settings = Settings(EVERY_SWITCH)
        self.expected: dict[int, checksums.Checksum | Sketch] = {}  # of a checked call's outputs
        self.rewinds: list[tuple[Tensor, int]] = []  # overwritten buffers, each with its content on entry
        self.outputs: list[weakref.ref[EarlierOutput]] = []  # they last only if a later layer is recomputed from them
        self.skipped: dict[tuple[Any, int], Skipped] = {}

    def small_buffers(self) -> list[Tensor]:
        tensors = (item.tensor for item in self.snapshot.tokens if item.layout and not item.requires_grad)
        buffers = (wrappers.local_of(t) for t in tensors if t is not None and not isinstance(t, nn.Parameter))
        return [tensor for tensor in buffers if tensor.untyped_storage().nbytes() <= storage.SMALL_BUFFER]

    def adopt(
        self,
        recording: Recording,
        schedule: Schedule,
        handles: Collection[Saved],
        keeps_some: bool,
        returned: Collection[Slot],
    ) -> Drops:
        """Take the replay's place: every saved tensor that is not held anyway will come from the rerun."""
        tape, makers = recording.tape, list(schedule.makers)
        drops: Drops = {}
        self.kernel_settings.follow_torch()
        self.saves, self.assigns_data = len(recording.saves), recording.assigns_data
        self.has_wrappers = any(handle.wrapping for handle in handles)
        for draw in recording.draws:
            self.generators.include(draw.generator, draw.before)
        for stand_in in self.snapshot.tokens if recording.evicted else ():
            if id(stand_in.tensor) in recording.evicted:
                stand_in.leave_to_hooks()
        self._bind_inputs(recording.storages)
        inside_skipped = self._skip_intensive_calls(recording, makers)
        tape.nodes[RERUN], tape.entries[RERUN] = self, tuple(self.inputs)
        last, is_final = 0, True
        for position, ref in enumerate(recording.saves):
            if (handle := ref()) is None or handle not in handles:
                continue
            slot = handle.slot
            if slot in returned or (slot is None and handle.tensor.is_nested):  # a rerun's has another ragged size
                continue
            if type(handle.wrapping) is WeightView:  # the rerun's own hooks may empty it again
                handle.wrapping = None
                drops[handle] = self._product(recording, handle, position), None
                continue
            if slot is None and isinstance(handle.tensor, nn.Parameter):  # see `Recording.assign_data`
                continue
            if slot is not None and _has_without_rerun(slot, tape, makers, keeps_some):
                if slot.value in tape.earlier_outputs:
                    drops[handle] = slot.value, slot.layout_of(handle.tensor)
                continue
            last, is_final = position + 1, is_final and slot is not None and not (slot.written or slot.exposed)
            if position not in inside_skipped:
                drops[handle] = self._product(recording, handle, position), None
            elif slot is not None and self._can_make(slot.value, tape, makers):
                drops[handle] = slot.value, slot.layout_of(handle.tensor)
        # It can stop at the last save that it needs, unless something may write to one of them after that.
        is_final = is_final and not self.assigns_data
        if recording.evicted:  # on every call and rank at the same save, as the hooks may communicate
            self.stop_after = self.saves if is_final else None
        elif is_final and last > recording.last_unsettled:
            self.stop_after = None if recording.checked or recording.peers or self.inner_units else last or None
        return drops

    def output(self, tape: Tape, position: int, nbytes: int) -> int:
        """For the next layer of a group."""
        return tape.add_product(RERUN, position, nbytes)

    def expect(self, storages: Storages, outputs: Sequence[Tensor]) -> None:
        """Note what a checked call returned, for the rerun to be compared with."""
        for position, tensor in enumerate(outputs):
            slot = storages.find(tensor) if storage.is_plain(tensor) else None
            if slot is not None and tensor.nbytes == storages.tape.sizes[slot.value]:
                tolerance = storages.digests[slot.value].tolerance
                tolerance = tolerance and max(tolerance, tolerance_for(tensor.dtype))
                expected = sketch(tensor, tolerance) if tolerance else checksums.checksum(tensor)
                if expected is not None:
                    self.expected[position] = expected

    def _product(self, recording: Recording, handle: Saved, position: int) -> int:
        tape, slot = recording.tape, handle.slot
        value = tape.add_product(RERUN, SAVES + position, 0 if slot is None else tape.sizes[slot.value])
        if slot is not None:
            tape.layouts[value] = storage.layout_of(handle.tensor)
            if recording.checked and (slot.value in tape.names or not handle.tensor.is_floating_point()):
                recording.storages.digests[value] = recording.storages.digests[slot.value]
        return value

    def _can_make(self, value: int, tape: Tape, makers: Sequence[int | None]) -> bool:
        """Of what a skipped call saved: it is an argument of that call, or a cast or copy of its arguments."""
        node = makers[value]
        sources = [value] if node in (RERUN, None) else tape.inputs_of(node)
        return all(
            makers[source] == RERUN or source in self.inputs or (makers[source] is None and source in tape.residuals)
            for source in sources
        )

    def _bind_inputs(self, storages: Storages) -> None:
        tape, overwrites = storages.tape, []
        for slot in storages.entered:
            value = slot.first
            assert value is not None
            if slot.spare is not None and not (slot.argument or slot.written or storages.is_read(value)):
                continue  # a buffer that was only set aside
            if not tape.has_source(value):  # a raw kernel was handed it, but nothing shows that it wrote
                assert slot.origin is not None
                value = slot.first = tape.add_source(tape.sizes[value])
                tape.residuals[value] = slot.origin
            self.inputs.append(value)
            if slot.written and (value not in tape.residuals or tape.residuals[value].copied):
                if slot.argument:
                    overwrites.append(value)
                elif slot.pin is not None:
                    self.rewinds.append((slot.pin, value))
        self.overwrites = overwrites
        for stand_in in self.snapshot.tokens:
            if stand_in.layout is None or stand_in.tensor is None:
                continue
            found = storages.find(wrappers.local_of(stand_in.tensor))
            stand_in.overwritten = found is not None and found.written
            if found is not None and found.argument and found.first is not None:
                stand_in.bind(found.first)
            elif found is None and not stand_in.leaf:  # never read, as the other layers' entries in a cache
                stand_in.tensor = None

    def _skip_intensive_calls(self, recording: Recording, makers: list[int | None]) -> set[int]:
        """Returns the places of the tensors that they saved."""
        tape, inside = recording.tape, set[int]()
        wanted: list[tuple[Skipped, int, int]] = []
        for call in recording.intensive or ():
            skipped = Skipped(call.result, len(call.saves), call.draw)
            if all(makers[value] is None and value in tape.residuals for value in skipped.values()):
                self.skipped[call.function, call.occurrence] = skipped
                self.inputs += skipped.values()
                tape.temporary.difference_update(skipped.values())
                self.overwrites = [*self.overwrites, *(v for v in skipped.values() if tape.residuals[v].copied)]
                inside.update(call.saves)
                for index, (value, slot) in enumerate(call.arguments):
                    if value == slot.value and makers[value] and value in tape.layouts and not slot.argument:
                        wanted.append((skipped, index, value))
        for position, (skipped, index, value) in enumerate(wanted, ARGUMENTS):
            if makers[value] != RERUN:
                skipped.arguments.append((index, position, tape.layouts[value]))
                makers[value] = tape.other_makers[value] = RERUN
                tape.positions[value] = position
                recording.storages.give_up(value)
        return inside

    def run(self, tensors: list[Tensor], layer: str) -> Mapping[int, Tensor]:
        contents = dict(zip(self.inputs, tensors, strict=True))
        saves: list[Tensor | None] = []
        stop_after = None if any(output() is not None for output in self.outputs) else self.stop_after

        def skip_saves(count: int) -> None:
            saves.extend([None] * count)
            if stop_after is not None and len(saves) >= stop_after:
                raise StopRecompute

        def pack(tensor: Tensor) -> Tensor:
            with torch_modes.no_torch_function():
                alias = tensor.detach()
                # Autograd holds an input as itself, so that a later `.data =` shows, and an output as its data.
                as_itself = self.assigns_data and torch_autograd.saved_as_input(tensor, torch_autograd.nodes_created())
            saves.append(tensor if as_itself and not isinstance(tensor, nn.Parameter) else alias)
            if len(saves) == stop_after:
                raise StopRecompute
            return alias

        server = Server(self.skipped, contents, set(self.overwrites), skip_saves) if self.skipped else None
        try:
            with self._as_it_was(layer, contents, pack, server) as (args, kwargs):
                try:
                    outputs = wrappers.locals_in(frames.call_layer(self.forward, args, kwargs))
                except StopRecompute:
                    outputs = []
            if len(saves) < (stop_after or self.saves) or len(saves) > self.saves:
                raise self.mismatch(layer, "", f"{len(saves)} saved tensors for {self.saves}, so it took another path")
            products = {at: tensor for at, tensor in enumerate(saves, SAVES) if tensor is not None}
            if self.has_wrappers or self.assigns_data:
                products = {at: wrappers.local_of(tensor.detach(), wait=True) for at, tensor in products.items()}
        finally:
            saves.clear()  # the rerun's own autograd graph holds `pack`, and these hold that graph
        for position, expected in self.expected.items() if stop_after is None else ():
            if not (position < len(outputs) and checksums.matches(outputs[position], expected)):
                raise self.mismatch(layer, "", "another output")
        products.update((position, tensor.detach()) for position, tensor in enumerate(outputs))
        return products if server is None else products | server.products

    @contextlib.contextmanager
    def _as_it_was(self, layer: str, contents: Mapping[int, Tensor], pack: Any, server: Server | None) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(recomputing())
            stack.enter_context(torch.enable_grad())
            stack.enter_context(weights_as_they_were(self.snapshot.tokens))
            for tensor, then in self.rewinds:
                stack.enter_context(_rewound(tensor, contents[then]))
            arguments = stack.enter_context(self.snapshot.restored(lambda item: item.thaw(contents, layer)))
            for unit in self.inner_units:  # the snapshot has their shards, and their hooks see nothing to gather
                if unit.is_gathered:
                    unit.put_on_modules()
            stack.enter_context(self.generators.restored())
            stack.enter_context(self.fp8.restored() if self.fp8 else contextlib.nullcontext())
            stack.callback(Settings.revert, self.kernel_settings.apply())
            torch_autograd.push_saved_hooks(pack, lambda tensor: tensor)
            stack.callback(torch_autograd.pop_saved_hooks)
            # Dynamo compiles a function anew for each stack of modes, and two builds may round differently.
            same_stack = [CallMode(None)] if self.needs_mode or torch_modes.has_compiled() else []
            for mode in (*self.function_modes, *([server.call_mode] if server else same_stack)):
                torch_modes.push_function_mode(mode)
                stack.callback(torch_modes.pop_function_mode)
            if server is not None:
                stack.callback(server.close)
                if any(isinstance(function, OpInfo) for function, _ in self.skipped):
                    torch_modes.push_mode(server.operator_mode)
                    stack.callback(torch_modes.pop_mode)
            yield arguments

    def mismatch(self, layer: str, path: str, difference: str) -> RecomputeError:
        return RecomputeError(
            f"{layer}: running the layer again gave {difference}. It depends on something that a rerun cannot "
            "restore, such as a global variable, a generator's state that is kept outside the layer, or a kernel that "
            "is not deterministic. Use engine='replay', which runs the layer's Python once."
        )


def _has_without_rerun(slot: Slot, tape: Tape, makers: Sequence[int | None], keeps_some: bool) -> bool:
    if slot.external or slot.argument:
        return not (slot.argument and slot.written)
    return keeps_some and makers[slot.value] is None and slot.value not in tape.opaque


@contextlib.contextmanager
def _rewound(tensor: Tensor, then: Tensor) -> Iterator[None]:
    """Give a buffer its earlier content for a while, in place, since closures and NumPy views may point at it."""
    now, version = storage.copy_storage(tensor), torch_tensors.version_of(tensor)

    def overwrite(source: Tensor) -> None:
        with torch_modes.kernels_only():
            content = storage.whole(source)
            storage.whole(tensor)[: len(content)].copy_(content)

    with Undo() as undo:
        undo.callback(torch_tensors.set_versions, [tensor], [version])
        undo.callback(overwrite, now)
        overwrite(then)
        yield
