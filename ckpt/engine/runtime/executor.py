"""Running schedules during a backward, each on its own call's arguments."""

from __future__ import annotations

import bisect
import contextlib
import operator
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from ckpt import undo
from ckpt.compat import thread_state, torch_autograd, torch_modes, torch_tensors
from ckpt.engine.graph import storage
from ckpt.engine.graph.checksums import Comparisons
from ckpt.engine.parallel.units import Unit
from ckpt.engine.runtime import outer_modes, variables
from ckpt.engine.runtime.pending_residuals import publish
from ckpt.engine.runtime.residual import Listing, Residual
from ckpt.engine.runtime.settings import Settings
from ckpt.engine.runtime.tape import EarlierOutput, Tape
from ckpt.engine.schedule.requests import RERUN, Instruction, Request, RequestPlanner, Requests
from ckpt.engine.schedule.schedule import Schedule
from ckpt.errors import RecomputeError

# For each tape, the value that each of its readers will ask for. A reader is known by its `id`.
Readers = dict[Tape, dict[int, int]]
_BY_ORDER = operator.attrgetter("order")
_count_modes, _count_function_modes = torch_modes.count_modes, torch_modes.count_function_modes


class Executor:
    """What one backward has recomputed of one group of layers."""

    def __init__(self, device: torch.device | None = None) -> None:
        """Threads and streams do not share one, since nothing orders their work. A CPU is given as None."""
        self.device, self.backward, self.thread = device, torch_autograd.current_backward(), get_ident()
        self.stream = None if device is None else torch.cuda.current_stream(device)
        if device is not None and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            # Nothing tells which stream a tensor was allocated on, and this allocator remarks on a needless call.
            warnings.filterwarnings("ignore", "Called record_stream on tensor whose original", module=__name__)
        self.comparisons: Comparisons[RecomputeError] = Comparisons()  # of a checked call's tensors with the first ones
        self.clear()

    def finish(self) -> None:
        """At the end of the backward, so that a GPU is waited for only once."""
        self.clear()
        if self.comparisons.started:
            with (
                torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext(),
                torch_modes.outside_modes(),
            ):
                self.raise_if_different()

    def raise_if_different(self) -> None:
        if errors := self.comparisons.failed():
            raise errors.pop(0)

    def clear(self) -> None:
        self.group: object = None
        self.replays: dict[Tape, Replay] = {}

    def begin(self, group: object, readers: Readers) -> None:
        """Autograd has moved on to another group, so whatever is left of the last belongs to branches it skipped."""
        self.clear()
        if self.device is not None:  # or to branches that ran on another stream, where no later group may come
            for other in list(_EXECUTORS.values()):
                if other.group is not group and (other.backward, other.thread) == (self.backward, self.thread):
                    other.clear()
        self.group, tapes = group, sorted(readers, key=_BY_ORDER)
        while tapes:  # the last layer first, since it is a reader of the layer before
            tape = tapes.pop()
            replay = self.replays[tape] = Replay(self, tape, readers[tape])
            for output in map(replay.earlier_output, replay.last.from_earlier_layers):
                if output.residual is None:
                    if output.tape not in readers:
                        bisect.insort(tapes, output.tape, key=_BY_ORDER)
                    readers.setdefault(output.tape, {})[id(output)] = output.value

    def replay_of(self, tape: Tape) -> Replay:
        return self.replays.get(tape) or self.replays.setdefault(tape, Replay(self, tape, {}))


class Replay:
    """One backward's way through one tape. Its executor owns it."""

    context: Any = None  # see `Saved.unpack`
    planner: RequestPlanner | None = None  # once it has left the requests that the schedule knows

    def __init__(
        self, executor: Executor, tape: Tape, readers: dict[int, int], requests: Requests | None = None
    ) -> None:
        self.executor, self.tape, self.unread = weakref.ref(executor), tape, readers
        self.device, self.stream, self.residuals = executor.device, executor.stream, tape.listing
        if tape.schedule is None:  # its layer is still running, or has raised
            self.residuals = Listing({value: weakref.ref(residual) for value, residual in tape.residuals.items()})
            every_value = range(len(tape.entries))
            requests = Schedule(tape.structure(every_value)._replace(held=tuple(self.residuals), holdable=())).requests
        self.requests = requests or tape.schedule.requests  # type: ignore[union-attr]
        self.began_with = tuple(readers.values()), tuple(self.residuals)
        self.last = self.requests.start(*self.began_with)
        self.history: list[int] = []  # the requests that the planner has not been told of
        self.undo_depth = undo.depth()
        self.frame: list[Any] = [None] * len(tape.entries)
        self.residuals.replay = weakref.ref(self)
        self.gathered: list[Unit] = []  # for the request that is running

    def take(self, reader: int, value: int, may_write: bool = False) -> Tensor:
        """The value's own tensor. A reader that `may_write` gets a copy if some node has yet to read it."""
        try:
            self.history.append(asked := value if self.unread.pop(reader, None) else ~value)
            self.last = request = self.last.following.get(asked) or self._plan()
            if request.takes_work:
                if request.from_earlier_layers:
                    self._recompute_inputs(request)
                self._work(request, value)
        except BaseException as error:
            self._give_up(error)
            raise
        tensor: Tensor | None = self.frame[value]
        if tensor is None:
            raise RecomputeError(
                f"{self.tape.layer}: a tensor cannot be recomputed, as what it was made from was overwritten in a "
                "forward that has not ended. Run the step again, or use check='always'."
            )
        if request.is_last_use:
            self.frame[value] = None
        elif may_write and request.is_read_later:
            return storage.copy_storage(tensor)
        return tensor

    def rerun_now(self) -> None:
        """And not when autograd first asks for one of its products."""
        try:
            self._recompute_inputs(request := self._advance(RERUN))
            self._work(request, RERUN)
        except BaseException as error:
            self._give_up(error)
            raise

    def earlier_output(self, value: int) -> EarlierOutput:
        return self.tape.earlier_listing[value]()  # type: ignore[return-value]

    def _give_up(self, error: BaseException) -> None:
        thread_state.finish_cleanup(error, self.undo_depth)
        self.context = None
        if (executor := self.executor()) is not None:
            executor.clear()

    def _advance(self, asked: int) -> Request:
        self.history.append(asked)
        self.last = self.last.following.get(asked) or self._plan()
        return self.last

    def _plan(self) -> Request:
        """No backward has made these requests in this order before."""
        self.planner = planner = self.planner or RequestPlanner(self.requests.flow, *self.began_with)
        answers = [*map(planner.answer, self.history)]
        self.requests.count_one()
        request = self.last.following.setdefault(self.history[-1], answers[-1])
        self.history.clear()
        return request

    def _work(self, request: Request, value: int) -> None:
        if request.instructions:
            try:
                if _count_modes() or _count_function_modes():
                    with outer_modes.only_watching():
                        self.run(request.instructions)
                else:
                    self.run(request.instructions)
            finally:
                while self.gathered:
                    self.gathered.pop().release()
        elif request.is_held:
            self._fetch(value, self.residuals[value]())  # type: ignore[arg-type]

    def _recompute_inputs(self, request: Request) -> None:
        """From the layers before. It is a loop, since a group may have more layers than Python's stack has room for."""
        waiting: list[tuple[Replay, Request, int]] = [(self, request, 0)]  # with the input that the one before needs
        while True:
            replay, request, value = waiting[-1]
            missing = next((v for v in request.from_earlier_layers if replay.frame[v] is None), None)
            if missing is None:
                waiting.pop()
                if not waiting:
                    return
                later = waiting[-1][0]
                output = later.earlier_output(value)
                replay._work(request, output.value)
                tensor = replay.frame[output.value]
                later.frame[value] = storage.copy_storage(tensor) if request.is_read_later else tensor
                replay.frame[output.value] = tensor = None if request.is_last_use else tensor
                later._count_rebuild(output, value)
            elif (output := replay.earlier_output(missing)).residual is not None:
                replay._fetch(missing, output.residual)
            else:
                earlier = self.executor().replay_of(output.tape)  # type: ignore[union-attr]
                asked = output.value if earlier.unread.pop(id(output), None) else ~output.value
                waiting.append((earlier, earlier._advance(asked), missing))

    def _count_rebuild(self, output: EarlierOutput, value: int) -> None:
        """Under nested groups, an input that is recomputed on the way to a later one is saved in time."""
        if output.rebuilds:
            output.rebuilds -= 1
            if not output.rebuilds:
                output.residual = Residual(self.frame[value], output.tape.layer)
                output.residual.made_on = self.stream
                publish(Listing(), {value: output.residual})

    def run(self, instructions: Sequence[Instruction]) -> None:
        frame, residuals, nodes, layouts = self.frame, self.residuals, self.tape.nodes, self.tape.layouts
        applied = covered = None
        moved: Any = ()
        try:
            for index, fetched, read, made, freed, spent in instructions:
                for value in fetched:
                    residual: Any = residuals[value]()
                    if residual.unit is not None and not residual.unit.is_gathered:
                        self._gather(residual.unit, [step.node for step in instructions if step.node >= index])
                    self._fetch(value, residual)
                traits = (node := nodes[index]).traits
                if (settings := traits.settings) is not covered and settings is not applied:
                    if moved:
                        Settings.revert(moved)
                    applied, covered, moved = settings, settings.without_autocast, settings.apply()
                if traits.is_simple and index not in layouts:
                    frame[index] = node.result(read(frame))
                else:
                    self._store(index, made, run_node(self.tape, index, [*read(frame)], spent.__contains__))
                for value in freed:
                    frame[value] = None
        finally:
            if moved:
                Settings.revert(moved)

    def _fetch(self, value: int, residual: Residual) -> None:
        """A node may run on another stream than the one that allocated its input. Autograd orders the two, but the
        allocator would hand the memory on as soon as the residual is freed, while the node's kernel still waits.
        """
        if residual.packed is not None and self.frame[value] is not None:  # unpacking is a copy, so it is done once
            return
        self.frame[value] = tensor = residual.fetch()
        if (residual.copied or not residual.resident) and self.stream and tensor.device == self.device:
            if residual.made_on is not None and residual.made_on != self.stream:
                self.stream.wait_stream(residual.made_on)
            with torch_modes.no_torch_function(), torch_modes.no_dispatch():
                tensor.record_stream(self.stream)

    def _gather(self, unit: Unit, remaining: list[int]) -> None:
        """A unit that was prefetched for its own backward stays. That costs no more memory, and spares a gather."""
        values = {value for node in remaining for value in self.tape.inputs_of(node)}
        needed = {self.residuals[value]().unit for value in values & self.residuals.keys()}  # type: ignore[union-attr]
        for finished in [other for other in self.gathered if other not in needed]:
            self.gathered.remove(finished)
            finished.release()
        if not unit.is_prefetched:
            self.gathered.append(unit)
        unit.gather()

    def _store(self, node: int, made: Sequence[int], products: Mapping[int, Tensor]) -> None:
        tape = self.tape
        for value in made:
            self.frame[value] = tensor = products.get(tape.positions.get(value, 0))
            if tensor is None:
                raise self._mismatch(node, "fewer tensors")
            if (layout := tape.layouts.get(value)) and not storage.is_equivalent(storage.layout_of(tensor), layout):
                raise self._mismatch(node, f"another shape or layout ({list(tensor.shape)} for {list(layout[1])})")
            if (expected := tape.expected.get(value)) is not None and (executor := self.executor()) is not None:
                executor.comparisons.add(tensor, expected, self._mismatch(node, "other values"))
                if executor.comparisons.failures or executor.backward < 0 or tensor.is_cpu:
                    executor.raise_if_different()

    def _mismatch(self, node: int, difference: str) -> RecomputeError:
        site = self.tape.sites.get(node)
        return self.tape.nodes[node].mismatch(self.tape.layer, site.path if site else "", difference)  # type: ignore[no-any-return]


def run_node(tape: Tape, index: int, tensors: list[Tensor], is_spent: Callable[[int], bool]) -> Mapping[int, Tensor]:
    """It gets a copy of each input that it overwrites, unless nothing else needs that one."""
    node, inputs = tape.nodes[index], tape.inputs_of(index)
    for value in node.overwrites:
        if not is_spent(value):
            copy = storage.copy_storage(tensors[inputs.index(value)])
            tensors = [copy if source == value else tensor for source, tensor in zip(inputs, tensors, strict=True)]
    return variables.run_with(node.variables or tape.variables, node.run, tensors, tape.layer)  # type: ignore[no-any-return]


def run_alone(tape: Tape, index: int) -> Mapping[int, Tensor]:
    """All the products of one node, while its layer is still running."""
    executor, inputs = Executor(), dict(enumerate(tape.inputs_of(index)))
    executor.begin(None, {tape: inputs.copy()})
    tensors = [executor.replay_of(tape).take(reader, value) for reader, value in inputs.items()]
    moved = tape.nodes[index].traits.settings.apply()
    try:
        return run_node(tape, index, tensors, lambda value: value not in tape.all_sources())
    finally:
        Settings.revert(moved)


# Each backward owns its executors, so they go when it ends or fails.
_EXECUTORS: weakref.WeakValueDictionary[Any, Executor] = weakref.WeakValueDictionary()


def executor_for(device: torch.device | None) -> Executor:
    """By backward, thread and stream. Outside a backward, each request gets one of its own."""
    if (backward := torch_autograd.current_backward()) < 0:
        return Executor(device)
    key = backward, get_ident(), device, torch_tensors.stream_reader(device)()
    executor = _EXECUTORS.get(key)
    if executor is None:
        executor = _EXECUTORS[key] = Executor(device)
        torch_autograd.after_backward(executor.finish)
    return executor
