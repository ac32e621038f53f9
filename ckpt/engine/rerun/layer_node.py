"""The rerun engine: a whole call of a layer as one node, for layers whose kernels the tape cannot replay.

The forward is recorded all the same. The tape tells which generators were drawn from, which outside tensors were read
and which were overwritten, none of which torch's own checkpoint can know.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import distributed, internals
from ckpt.engine.capture.recorder import PointerWatch, call_layer, may_copy_unseen, module_path, take_apart
from ckpt.engine.capture.slots import SMALL_BUFFER, Slot, Slots
from ckpt.engine.capture.tape import Tape
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import OP_INFO, OpInfo
from ckpt.engine.graph.values import Content, Name, Node, OpNode, Read, Value
from ckpt.engine.parallel import wrappers
from ckpt.engine.rerun.ambient import Ambient
from ckpt.engine.rerun.snapshot import Snapshot
from ckpt.engine.rerun.stand_in import StandIn
from ckpt.engine.runtime import outer_modes
from ckpt.engine.runtime.saved import Saved
from ckpt.errors import RecomputeError
from ckpt.integrations.transformer_engine import Fp8State


class _Thread(threading.local):
    rerunning = False


_THREAD = _Thread()


def is_recomputing() -> bool:
    """True while the rerun engine calls a layer a second time. The replay engine never does."""
    return _THREAD.rerunning


class Rerun(Node):
    """Made before the layer runs. Its results are the saved tensors in order, and then the layer's outputs."""

    def __init__(
        self, layer: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> None:
        super().__init__(layer)
        self.forward = forward
        self.stand_ins: list[StandIn] = []
        self.snapshot = Snapshot(module, (args, kwargs), self._freeze, StandIn)
        devices = {stand_in.device for stand_in in self.stand_ins}
        self.ambient = Ambient(devices, self.snapshot.stateful, Fp8State(layer, module, kwargs))
        self.paths: dict[int, str] = {}
        self.inner_units: Sequence[distributed.FsdpUnit] = ()
        self.saved_count = 0
        self.unordered = False
        self.expected: dict[int, storage.Checksum | None] = {}
        self.rewinds: list[tuple[Tensor, Value]] = []  # overwritten buffers, each with its content on entry
        self.served: dict[Name, tuple[Any, Any]] = {}  # results that selective keeps, each with its draw

    def _freeze(self, tensor: Tensor) -> StandIn:
        self.stand_ins.append(StandIn(tensor))
        return self.stand_ins[-1]

    def small_buffers(self) -> list[Tensor]:
        tensors = (item.tensor for item in self.stand_ins if item.layout and not item.requires_grad)
        buffers = (tensor for tensor in tensors if tensor is not None and not isinstance(tensor, nn.Parameter))
        return [
            tensor for tensor in map(wrappers.local_of, buffers) if tensor.untyped_storage().nbytes() <= SMALL_BUFFER
        ]

    def serve(self, slots: Slots, name: Name, node: OpNode, result: Any) -> None:
        """Keep a dear operator's result, to hand it to the rerun in place of a second call."""
        reads = []
        for item in result if isinstance(result, tuple) else (result,):
            if isinstance(item, Tensor):
                slot = slots.slot_of(item)
                if not slot.value.wanted or node.writes:
                    return
                slots.hold(slot, item)
                slot.value.read = True
                item = Read(slot.value, storage.layout_of(item))
            reads.append(item)
        self.served[name] = (tuple(reads) if isinstance(result, tuple) else reads[0]), node.draw

    def adopt(self, tape: Tape, paths: dict[int, str], keeps_some: bool) -> None:
        """Take over from the tape: every saved tensor that is not kept anyway will come from the rerun."""
        self.paths = paths
        self.saved_count = len(tape.saved)
        self.unordered = any(info.unordered for _, info in tape.counts)
        for draw in tape.draws:
            self.ambient.generators.include(draw.generator, draw.before)
        self._bind_inputs(tape.slots)
        self._bind_served()
        for position, (ref, slot) in enumerate(tape.saved):
            saved = ref()
            if saved is None or saved.tensor.is_nested:  # a rerun's would have a ragged size of its own
                continue
            if slot is not None and self._stays(slot, saved, keeps_some):
                if saved.value is not None:
                    saved.drop(slot.value)
                continue
            value = self.output(position, 0 if slot is None else slot.value.nbytes, saved.layout)
            value.saved = True
            if slot is not None and slot.value.name is not None and not slot.external:
                value.fingerprint = slot.value.fingerprint
            saved.drop(value)

    def expect(self, outputs: Sequence[Tensor]) -> None:
        """Note a checked call's outputs. Not on a GPU, where a raw kernel may add in no fixed order."""
        for position, tensor in enumerate(outputs):
            if storage.is_plain(tensor) and tensor.is_cpu and tensor.nbytes == tensor.untyped_storage().nbytes():
                self.expected[position] = storage.checksum(tensor)

    def output(self, position: int, nbytes: int, layout: storage.Layout | None) -> Value:
        value = Value(nbytes, self, layout)
        self.outputs.append((position, weakref.ref(value)))
        return value

    def _stays(self, slot: Slot, saved: Saved, keeps_some: bool) -> bool:
        if slot.external:
            return not (slot.argument and slot.origin is not None and slot.origin.copied)
        return keeps_some and slot.value.keep is not None and slot.value.doubt is None

    def _bind_inputs(self, slots: Slots) -> None:
        sources: dict[Slot, Value] = {}
        overwrites = []
        for slot in slots.entered:
            value = slot.first
            if slot.origin is not None:
                value = Value(value.nbytes)
                value.keep, value.weight = slot.origin, not slot.argument
            sources[slot] = value
            copied = slot.origin is None or slot.origin.copied
            if slot.argument and slot.overwritten and copied:
                overwrites.append(value)
            elif slot.pin is not None and copied and not slot.argument:
                self.rewinds.append((slot.pin.detach(), value))
        self.inputs, self.overwrites = list(sources.values()), overwrites
        for stand_in in self.stand_ins:
            stand_in.bind(slots, sources)
        self.stand_ins = []

    def _bind_served(self) -> None:
        for name, (result, _) in list(self.served.items()):
            values = [item.value for item in (result if isinstance(result, tuple) else (result,)) if type(item) is Read]
            if all(value.keep is not None for value in values):
                self.inputs.extend(values)
                self.overwrites = [*self.overwrites, *(value for value in values if value.keep and value.keep.copied)]
            else:
                del self.served[name]

    def run(self, contents: dict[Value, Content], watchers: Sequence[Any]) -> Sequence[Tensor]:
        saved: list[tuple[Tensor, Tensor]] = []

        def pack(tensor: Tensor) -> Tensor:
            with outer_modes.Unwatched():
                alias = tensor.detach()
            # Autograd holds an input as itself, so that a later `.data =` shows, and an output as its data.
            saved.append((alias, tensor if internals.saved_as_input(tensor, internals.nodes_created()) else alias))
            return alias

        with contextlib.ExitStack() as stack:
            stack.callback(saved.clear)  # the rerun's own graph holds `pack`, and these hold that graph
            stack.enter_context(internals.outside_vmap())
            stack.enter_context(torch.enable_grad())
            for tensor, then in self.rewinds:
                stack.enter_context(_rewound(tensor, contents[then][0]))
            args, kwargs = stack.enter_context(self.snapshot.restored(lambda item: item.thaw(contents, self.layer)))
            for unit in self.inner_units:  # the snapshot has their shards, and their hooks see nothing to gather
                if unit.is_gathered:
                    unit.put_on_modules()
            stack.enter_context(self.ambient.restored())
            stack.callback(setattr, _THREAD, "rerunning", _THREAD.rerunning)
            _THREAD.rerunning = True
            internals.push_saved_hooks(pack, lambda tensor: tensor)
            stack.callback(internals.pop_saved_hooks)
            # Dynamo compiles a function anew for each stack of modes, and two builds may round differently.
            internals.push_function_mode(PointerWatch(None))
            stack.callback(internals.pop_function_mode)
            if watchers or self.served:
                internals.push_mode(_Server(self, contents, watchers))
                stack.callback(internals.pop_mode)
            outputs = wrappers.locals_in(call_layer(self.forward, args, kwargs))
            if len(saved) != self.saved_count:
                raise self.mismatch(f"{len(saved)} saved tensors for {self.saved_count}, so it took another path")
            results = [
                tensor.detach() for tensor in (*wrappers.locals_in([_current(*pair) for pair in saved]), *outputs)
            ]
        for position, expected in () if self.unordered else self.expected.items():
            if expected is not None and not (position < len(outputs) and storage.matches(outputs[position], expected)):
                raise self.mismatch("another output")
        return results

    def mismatch(self, difference: str) -> RecomputeError:
        return RecomputeError(
            f"{self.layer}: running the layer again gave {difference}. It depends on something that a rerun cannot "
            "restore, such as a global variable or a kernel that is not deterministic. Use engine='replay', which "
            "runs the layer's Python once."
        )

    @property
    def repeats_exactly(self) -> bool:
        return not self.unordered


def _current(alias: Tensor, tensor: Tensor) -> Tensor:
    return tensor if storage.is_plain(tensor) and tensor.untyped_storage() is not alias.untyped_storage() else alias


@contextlib.contextmanager
def _rewound(tensor: Tensor, then: Tensor) -> Iterator[None]:
    """Give a buffer its earlier content for a while, in place, since closures and NumPy views may point at it."""
    now, version = storage.copy_storage(tensor), internals.version_of(tensor)

    def overwrite(source: Tensor) -> None:
        with internals.kernels_only():
            data = storage.whole(source)
            storage.whole(tensor)[: len(data)].copy_(data)

    overwrite(then)
    try:
        yield
    finally:
        overwrite(now)
        internals.set_versions([tensor], [version])


class _Server(outer_modes.OwnMode):
    """Answers the calls whose results were kept, and shows the others to the modes that watch the backward."""

    def __init__(self, rerun: Rerun, contents: dict[Value, Content], watchers: Sequence[Any]) -> None:
        self.rerun, self.contents, self.watchers = rerun, contents, watchers
        self.counts: dict[tuple[str, OpInfo], int] = {}
        self.distributed = False

    @internals.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OP_INFO[op], kwargs or {}
        if types and wrappers.any_wrapper(types):  # the forward counted local calls
            self.distributed = True
            return NotImplemented
        if self.distributed and distributed.is_faking():
            return info.call(*args, **kwargs)
        if self.distributed and may_copy_unseen(info):
            return take_apart(self, op, args, kwargs)
        key = module_path(sys._getframe(1), self.rerun.paths), info
        occurrence = self.counts[key] = self.counts.get(key, -1) + 1
        if (served := self.rerun.served.get((*key, occurrence, 0))) is not None:
            result, draw = served
            if draw is not None:
                draw.generator.set_state(draw.after.get_state())
            return tuple(map(self._open, result)) if isinstance(result, tuple) else self._open(result)
        result = info.call(*args, **kwargs)
        if self.watchers:
            outer_modes.show(self.watchers, info, args, kwargs, result)
        return result

    def _open(self, item: Any) -> Any:
        return storage.view_of(self.contents[item.value][0], item.layout) if type(item) is Read else item
