"""Recording a custom autograd Function as one node.

NOTE [Seeing a Function]
torch tells no mode that a Function starts or ends. It shows itself by the first torch call that its forward makes, or
by the first tensor that it saves, and its frames then give its class and arguments. It has ended by the next call
outside it. Its results are found when they are first used, by their `grad_fn`.

So its forward may have done things before it is seen, and its kernels may write through pointers. Three things keep it
exact. It is watched under the dispatch mode when it is first met. An argument that it may overwrite becomes a new
value, which the Function makes. And `determinism_check.py` applies it a second time and compares, before anything is
dropped that depends on it.
"""

from __future__ import annotations

from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ckpt.compat import backends, frames, torch_autograd, torch_modes
from ckpt.engine.capture import saved_weights
from ckpt.engine.capture.function_learning import FunctionInfo, FunctionLog, kind_of, plain_in
from ckpt.engine.capture.modes import CallMode
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.routes import GET_DATA, Route
from ckpt.engine.capture.storages import NO_TENSOR, Slot
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import Kind, OpInfo, custom_kernels_may_differ
from ckpt.engine.graph.opaque import SUBCLASS, UNREPEATABLE_DRAW, Opaque
from ckpt.engine.graph.values import ARGUMENTS, SAVES, Site
from ckpt.engine.parallel.wrappers import local_of
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.function_node import ONLY_RESULT, FunctionNode
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.saved import Saved
from ckpt.integrations import attention, functions, transformer_engine

_UNKNOWN = Opaque("a custom autograd Function runs no Python that shows its arguments")


class RunningFunction:
    node: FunctionNode | None = None  # made when Python in the Function is first seen
    site: Site
    index = 0  # of that node on the tape
    info: FunctionInfo | None = None
    opaque: Opaque | None = None
    key: Any = None
    returned: Tensor | None = None
    occurrence = 0

    def __init__(self, calls: list[frames.FunctionCall], number: int, checked: bool) -> None:
        self.calls, self.number = calls, number
        self.frame = calls[0].frame if calls else None
        self.function = calls[0].function if calls else None
        self.read_only = self.function is not None and functions.leaves_arguments_alone(self.function)
        self.in_flex = checked and frames.is_inside("flex_attention")  # compiled, it runs no operator of that name
        self.seen = False  # by the function mode or the saved-tensor hooks, and so on a steady call too
        self.given: set[Any] = set()
        self.at_risk: dict[Slot, Tensor] = {}  # the arguments that it might overwrite
        self.secured: set[Slot] = set()  # those of them that were copied in time, where need be
        self.saves: list[Saved] = []
        self.weights: dict[int, Saved] = {}  # among those; see `saved_weights.py`
        self.results_met: set[int] = set()
        self.made: list[ref[torch.UntypedStorage]] | None = None  # if its results will have no `grad_fn`
        self.log = FunctionLog() if checked else None


class Functions:
    """The custom Functions of one layer call."""

    def __init__(self, recording: Recording, kinds: dict[Any, Any], main: Tensor | None) -> None:
        self.recording, self.storages, self.tape, self.kinds = recording, recording.storages, recording.tape, kinds
        self.main = None if main is None else self.storages.find(main)
        self.running: RunningFunction | None = None
        self.number = -1  # autograd's count of nodes when the stack was last looked at; it moves with each Function
        self.ended: dict[int, RunningFunction] = {}  # by the number of their autograd node, until all results are met

    def current(self, by_python: bool, saving: bool = False) -> RunningFunction | None:
        """The Function that runs now. None if there is none, or if it is transparent and so just its torch calls."""
        if (number := torch_autograd.nodes_created()) != self.number:
            self.number = number
            found = frames.running_functions()
            calls = [call for call in found if not functions.is_transparent(call.function)]
            if not (calls and self.running and calls[0].frame is self.running.frame):
                self.finish()
                if calls or not (found or saving):
                    self.running = RunningFunction(calls, number, self.recording.checked)
        running = self.running
        if running is not None and by_python and not running.seen:
            with torch_modes.no_torch_function(), Unwatched():
                self._start(running)
        return running

    def on_call(self, running: RunningFunction, route: Route, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if route is Route.POINTER or (route is Route.VIEW and function == GET_DATA):
            self._on_pointer(running, args[0])
        result = function(*args, **kwargs)
        if running.function is None and function is Tensor.view_as:  # autograd views an argument that is returned
            running.returned = result
        elif running.made is not None and route in (Route.CALL, Route.VIEW_OR_CALL):
            with torch_modes.no_torch_function():
                given = {tensor.untyped_storage() for tensor in plain_in([args, kwargs])}
                running.made += [ref(held) for t in plain_in(result) if (held := t.untyped_storage()) not in given]
        return result

    def _on_pointer(self, running: RunningFunction, tensor: Tensor) -> None:
        """Its pointer, or its `.data`, is taken: a write may follow that moves no version counter."""
        with torch_modes.no_torch_function(), Unwatched():
            if not running.read_only and storage.is_plain(tensor):
                self._secure(running, tensor)
                if running.log is not None:
                    running.log.read.add(ref(tensor.untyped_storage()))

    def on_operator(self, running: RunningFunction, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        log = running.log
        if log is None:
            return info.call(*args, **kwargs)
        with Unwatched():
            for tensor in log.before(info, args, kwargs):
                self._secure(running, tensor)
        log.after(info, result := info.call(*args, **kwargs))
        return result

    def identify(self, tensor: Tensor) -> None:
        """If this is a Function's result, and is met for the first time, give it its value."""
        if (
            not self.ended
            or (function := torch_autograd.function_of(node := torch_autograd.grad_fn_of(tensor))) is None
        ):
            return
        with torch_modes.no_torch_function(), Unwatched():
            ended = self.ended.get(torch_autograd.number_of(node))
            if ended is not None and storage.is_plain(tensor) and self.storages.find(tensor) is None:
                if ended.function is not function:
                    ended.opaque = ended.opaque or _UNKNOWN
                self.storages.add(tensor, self._product(ended, tensor.output_nr, tensor))
            if ended is not None:
                if ended.weights and ended.function is function:
                    saved_weights.hand_back(node, ended.weights)
                ended.results_met.add(tensor.output_nr)
                if len(ended.results_met) == torch_autograd.count_results(node):
                    del self.ended[torch_autograd.number_of(node)]

    def finish(self) -> None:
        running, self.running = self.running, None
        if running is not None:
            with torch_modes.no_torch_function(), Unwatched():
                self._finish(running)

    def _start(self, running: RunningFunction) -> None:
        running.seen = True
        if running.calls and running.log is not None:  # its variables may have been bound anew since
            running.calls = [call for call in frames.running_functions() if not functions.is_transparent(call.function)]
        calls = running.calls
        self._note_arguments(running)
        if not calls or any(call.frame is running.frame for call in calls[1:]):
            running.opaque = _UNKNOWN
            return
        function, args, kwargs, _, rebound = calls[0]
        if torch_autograd.is_compiled(function):
            running.opaque = Opaque("a part of the layer is compiled")
            return
        node = running.node = FunctionNode(function, args, kwargs)
        node.function_modes = [mode for mode in node.function_modes if type(mode) is not CallMode]
        node.fp8 = transformer_engine.state_of_function(function, node.snapshot.shared)
        running.site = Site(node.traits, self.recording.path())
        if not running.read_only and (rebound or any(getattr(f, "__closure__", None) for f in node.snapshot.shared)):
            running.opaque = Opaque(
                f"the Function {function.__name__} has an argument that cannot be put back as it was"
            )
        running.occurrence = self.recording.occurrence(running.site.path, node.traits.label)
        running.key = function, backends.autocast_state(), node.fp8 and node.fp8.recipe, *map(kind_of, args), *kwargs
        running.info = self.kinds.get(running.key)
        self._bind(running, node, {id(item) for item in args})
        running.index = self.tape.add_node(node, node.inputs)
        self.tape.sites[running.index] = running.site
        device = node.snapshot.tokens[0].device if node.snapshot.tokens else torch.device("cpu")
        if not functions.never_draws(function):
            if (generator := randomness.default_generator(device)) is None:
                running.opaque = running.opaque or UNREPEATABLE_DRAW
            else:
                node.draw = randomness.Draw(generator)
                node.draw.start()
        for tensor in running.at_risk.values() if running.info and running.info.writes else ():
            self._secure(running, tensor)

    def _note_arguments(self, running: RunningFunction) -> None:
        tensors = storage.tensors_in([item for call in running.calls for item in (*call.args, *call.kwargs.values())])
        self.storages.meet_wrappers(tensors)
        for tensor in () if running.read_only else filter(storage.is_plain, map(local_of, tensors)):
            self._note_argument(running, tensor)

    def _note_argument(self, running: RunningFunction, tensor: Tensor) -> Slot:
        """Kernels are trusted not to write to weights, nor to masks, positions and other large tensors from outside."""
        self.identify(tensor)
        slot = self.storages.slot_of(tensor)
        running.given.add(ref(tensor.untyped_storage()))
        if slot.external and not slot.written:
            flows = slot is self.main or tensor.requires_grad
            is_small = self.tape.sizes[slot.value] <= storage.SMALL_BUFFER
            at_risk = flows if slot.argument else not slot.parameter and is_small
        else:
            at_risk = True
        if at_risk:
            running.at_risk.setdefault(slot, tensor)
        return slot

    def _bind(self, running: RunningFunction, node: FunctionNode, direct: set[int]) -> None:
        """Make the tensors among its arguments the node's inputs. A known package's own state is left to it."""
        for stand_in in node.snapshot.tokens:
            tensor: Any = stand_in.original()
            if stand_in.layout is None or stand_in.wrapping is not None:
                running.opaque = running.opaque or (None if stand_in.leaf and not stand_in.wrapping else SUBCLASS)
                continue
            if running.read_only and id(tensor) not in direct and stand_in.leaf and self.storages.find(tensor) is None:
                continue
            slot = self._note_argument(running, tensor)
            if slot.exposed or self.storages.version_moved(slot, tensor) or slot.value in self.storages.blank:
                running.opaque = slot.exposed or Opaque(f"{node.traits.label} writes to a tensor before it can be seen")
            self.storages.watch(slot, tensor)
            stand_in.bind(slot.value)
            node.inputs.append(slot.value)
            if slot.value in self.tape.weights and len(stand_in.shape) > 1:  # a weight matrix: a matmul
                running.site.compute_intensive = True
        if not any(stand_in.requires_grad for stand_in in node.snapshot.tokens):
            running.made = []

    def _secure(self, running: RunningFunction, tensor: Tensor) -> None:
        slot = self.storages.find(tensor)
        not_given = running.seen and not running.read_only and ref(tensor.untyped_storage()) not in running.given
        if slot is not None and not_given and not slot.parameter:
            running.opaque = running.opaque or Opaque(
                "a custom autograd Function touches a tensor that it is not given"
            )
            running.at_risk.setdefault(slot, tensor)
        if slot is not None and slot in running.at_risk and slot not in running.secured:
            running.secured.add(slot)
            if not self.storages.version_moved(slot, tensor) and not (running.info and running.info.overwrites):
                self.storages.before_write(slot, tensor, needs_old=True)
            else:
                self.storages.after_unseen_write(slot, certain=False)

    def _finish(self, running: RunningFunction) -> None:
        recording, storages = self.recording, self.storages
        if running.function is None and running.returned is not None:  # all it did was to return an argument
            running.function = torch_autograd.function_of(torch_autograd.grad_fn_of(running.returned))
            if running.function is not None and functions.is_transparent(running.function):
                return
            for tensor in plain_in(running.returned):
                self._note_argument(running, tensor)
        if not running.seen:
            recording.needs_operators, running.opaque = True, _UNKNOWN
            self._note_arguments(running)
        running.calls, running.frame, running.returned = [], None, None  # or its variables would live on
        must_know = running.info is None or running.info.overwrites
        changed = [
            slot
            for slot, tensor in running.at_risk.items()
            if slot not in running.secured  # which counts as written to anyway
            and (
                storages.version_moved(slot, tensor) or storages.content_changed(slot, tensor, running.index, must_know)
            )
        ]
        info = running.info or self._learn(running)
        if info is not None:
            info.overwrites |= bool(changed) and recording.checked
        self._note_attention(running)
        overwrites = not running.read_only if info is None else info.overwrites
        written = [s for s in running.at_risk if overwrites or s in changed or s in running.secured]
        for slot in written:
            if slot not in running.secured:
                storages.after_unseen_write(slot, certain=slot in changed)
        if (node := running.node) is not None and node.draw is not None:
            node.draw.end()
        running.opaque = self._reason_to_save(running, info)
        if running.opaque is None and node is not None and info is not None:
            node.traits.verdict = info.verdicts[len(running.made or ())]
            self._complete(node, running.site, info, written)
        for index, slot in enumerate(written):
            tensor = running.at_risk[slot]
            storages.replace(slot, tensor, self._product(running, ARGUMENTS + index, tensor))
        for index, handle in enumerate(running.saves):
            if storage.is_plain(tensor := handle.tensor):
                if storages.find(tensor) is None and not storage.is_parameter(tensor):
                    storages.add(tensor, self._product(running, SAVES + index, tensor))
                handle.slot = storages.slot_of(tensor)
        if running.made is None:
            self.ended[running.number - 1] = running
        self._find_only_result(running)
        running.weights = saved_weights.weights_among(running.saves) if running.saves else {}
        running.at_risk, running.saves, running.log = {}, [], None

    def _learn(self, running: RunningFunction) -> FunctionInfo | None:
        log = running.log
        if log is None or running.node is None:
            self.recording.needs_check |= running.node is not None
            self.recording.peers += [(group, False) for group in log.info.peers] if log else []
            return None
        log.note_groups(running.node.snapshot.shared)
        info = log.conclude(running.node.traits.label, running.given, running.at_risk.values(), running.read_only)
        self.kinds[running.key] = info
        self.recording.learnt = True
        return info

    def _reason_to_save(self, running: RunningFunction, info: FunctionInfo | None) -> Opaque | None:
        name = f"the Function {running.function.__name__}" if running.function else "a custom autograd Function"
        if info is not None:
            self.recording.peers += [(group, False) for group in info.peers]
        if running.opaque is not None or running.node is None:
            return running.opaque or _UNKNOWN
        if info is None:
            return Opaque(f"{name} is met for the first time, and is checked on the next call")
        if (verdict := info.verdicts[len(running.made or ())]).passed is False:
            self.storages.met_unordered |= verdict.unordered
            return verdict.reason_to_save(name)
        if running.node.draw is not None and running.node.draw.is_in_graph():
            self.recording.drew_in_graph = True
            return UNREPEATABLE_DRAW
        if info.opaque is None and not all(map(self.tape.has_source, running.node.inputs)):
            return Opaque(f"{name} may overwrite its arguments")
        return info.opaque

    def _complete(self, node: FunctionNode, site: Site, info: FunctionInfo, written: list[Slot]) -> None:
        node.overwrites = [slot.value for slot in written]
        for stand_in in node.snapshot.tokens:
            stand_in.overwritten = stand_in.value in node.overwrites
        if functions.fused_attention(node.function):
            node.traits.kind, site.compute_intensive = Kind.ATTENTION, True
        elif site.compute_intensive or info.intensive:
            node.traits.kind, site.compute_intensive = Kind.INTENSIVE, True
        node.kernel_settings.follow_torch()

    def _note_attention(self, running: RunningFunction) -> None:
        kernel = running.function and functions.fused_attention(running.function)
        if kernel := kernel or (attention.FLEX if running.in_flex else None):
            self.recording.attention.add(kernel)
            self.recording.cannot_skip = True

    def _product(self, running: RunningFunction, position: int, tensor: Tensor) -> int:
        node, tape, nbytes = running.node, self.tape, tensor.untyped_storage().nbytes()
        if running.opaque is not None or node is None:
            value = self.storages.opaque_value(tensor, running.opaque or _UNKNOWN)
        else:
            value = tape.add_product(running.index, position, nbytes)
            tape.names[value] = running.site.path, node.traits.label, running.occurrence, position
            if position != ONLY_RESULT:
                tape.layouts[value] = storage.layout_of(tensor)
            self.recording.place(value, running.site, tensor)
            if tape.weights.issuperset(node.inputs):
                tape.weights.add(value)
        if self.recording.checked:
            digests, whole = self.storages.digests, tensor.nbytes == nbytes and position < SAVES  # a save may be padded
            may_differ = tensor.is_floating_point() and custom_kernels_may_differ(tensor.is_cpu)
            digests.take(value, tensor, node.inputs if node else (), whole, may_differ or digests[value].tolerance > 0)
        return value

    def _find_only_result(self, running: RunningFunction) -> None:
        """With no `grad_fn` to go by, its result is the one storage that it allocated and that has outlived it."""
        alive = {
            held: None for key in running.made or () if (held := key()) is not None and key not in self.storages.slots
        }
        for held in alive:
            tensor = storage.bytes_in(held)
            if len(alive) > 1 and running.opaque is None:
                running.opaque = Opaque(f"the results of {running.function} have no gradient to tell them by")
            self.storages.add(tensor, self._product(running, ONLY_RESULT, tensor)).own = NO_TENSOR
        running.made = None
