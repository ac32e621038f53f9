"""Recording one torch function call, or one operator, as nodes and values. This is the steady path.

A node holds this call's own arguments, and nothing is compared with an earlier call. So shapes, numbers, routing and
hooks may change freely. Only a kind of call that has never been met runs under a dispatch mode (see `learning.py`).
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import frames, internals
from ckpt.engine.capture import learning
from ckpt.engine.capture.learning import CallInfo, OperatorLog, Outcome, Part, Product
from ckpt.engine.capture.recording import SUBCLASS, Intensive, Recording, Save
from ckpt.engine.capture.storages import RAW_FILL, UNSEEN_WRITE
from ckpt.engine.graph import storage
from ckpt.engine.graph.arguments import TENSOR, Arguments, Template, Unsupported
from ckpt.engine.graph.op_info import OP_INFO, Kind, OpInfo
from ckpt.engine.graph.values import ARGUMENTS, SAVES, Placement, Value
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.call_node import CallNode, Read, results_of, run_with_autograd
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.settings import Settings

_MOST_KINDS = 4096  # `cat` has a kind for each number of tensors, for example
_CPU = torch.device("cpu")
# Autocast reuses a weight's cast until its block ends, even if the weight changes. The weight's version at each cast:
_CACHED_CASTS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


class Call:
    """One call, while it is recorded. Its constructor raises `Unsupported` before anything has run."""

    opaque: str | None = None  # if set, its products are saved and not recomputed
    info: CallInfo | None = None
    draw: Draw | None = None
    reads: list[Read] | None = None
    again: Callable[..., Any] | None = None  # how to repeat it, if not by `invoke`
    superseded = False
    occurrence = 0  # of its function in the layer, if a rerun can be answered for it

    def __init__(
        self, recording: Recording, kinds: dict[Any, Any], function: Any, args: Any, kwargs: Any, is_operator: bool
    ) -> None:
        self.recording, self.storages, self.kinds = recording, recording.storages, kinds
        self.function = self.invoke = function  # `invoke` may add the modes that the function runs under
        self.args, self.kwargs, self.is_operator = args, kwargs, is_operator
        self.arguments = Arguments(args, kwargs, strict=not is_operator)
        self.tensors = self.arguments.tensors
        if not all(map(storage.is_plain, self.tensors)):
            raise Unsupported(SUBCLASS)
        self.slots = slots = [self.storages.slot_of(tensor) for tensor in self.tensors]
        self.grad_mode, self.autocast = torch.is_grad_enabled(), internals.autocast_state()
        self.key = function, is_operator, self.grad_mode, self.autocast, torch.get_default_dtype(), *self.arguments.key
        if len(slots) > 1 and len(set(slots)) < len(slots):
            self.key += tuple(map(slots.index, slots))
        self.saves: list[tuple[Save, Tensor]] = []

    def look_up(self) -> None:
        """Raises `Unsupported` for a draw that other threads could disturb, since only an operator takes a generator."""
        self.info = info = self.kinds.get(self.key)
        if info is not None and info.draws and not self.is_operator and self._shares_generator():
            raise Unsupported("other threads may draw from the CPU's generator")

    def _device(self) -> torch.device:
        given = self.kwargs.get("device")
        return torch.device(given) if given is not None else self.tensors[0].device if self.tensors else _CPU

    def _shares_generator(self) -> bool:
        return frames.other_threads_are_at_work() and self._device().type == "cpu"

    def run(self, watchers: Sequence[Any] = ()) -> Any:
        """`watchers` are the user's dispatch modes, which are off the stack and must see each operator."""
        info = self.info
        if info.draws if info else self._may_draw():
            self._prepare_draw()
        if info is None or info.writes or info.reshapes:
            self._prepare_writes(info)
        if info is not None and not watchers:
            result = self._invoke(self.invoke)
            self._note(info, result, None)
            return result

        log = OperatorLog(self.tensors, self.saves, watchers, self._before_write if info is None else None)
        result = self._invoke(log.around(self.invoke))
        if log.altered:
            self.recording.altered, self.opaque = True, self.opaque or ""
        if info is None:
            info = self._learn_kind(log)
            if info.differs_under_modes and not watchers and not self.is_operator:
                del result, self.recording.saves[len(self.recording.saves) - len(self.saves) :], self.saves[:]
                result = self.invoke(*self.args, **self.kwargs)
        self._note(info, result, log)
        return result

    def _may_draw(self) -> bool:
        return not self.is_operator or (operator := OP_INFO[self.function]).random or operator.kind is Kind.FOREIGN

    def _invoke(self, function: Callable[..., Any]) -> Any:
        if self.draw is None:
            return function(*self.args, **self.kwargs)
        return self.draw.first(function, self.args, self.kwargs)

    def _prepare_draw(self) -> None:
        if (generator := randomness.generator_of((*self.args, *self.kwargs.values()), self._device())) is not None:
            self.draw = Draw(generator, OP_INFO[self.function].generator if self.is_operator else None)

    def _prepare_writes(self, info: CallInfo | None) -> None:
        self._read_arguments(info)
        for index in info.reshapes if info else ():
            self.storages.before_reshape(self.slots[index], self.tensors[index])
        for index in info.writes if info else ():
            assert info is not None
            self.superseded |= self.storages.before_write(self.slots[index], self.tensors[index], info.needs_old)

    def _before_write(self, index: int, operator: OpInfo) -> None:
        if operator.kind is Kind.RESHAPE_IN_PLACE:
            self.storages.before_reshape(self.slots[index], self.tensors[index])
        else:
            self.superseded |= self.storages.before_write(
                self.slots[index], self.tensors[index], operator.makes_tensors
            )

    def _read_arguments(self, info: CallInfo | None) -> list[Read]:
        self.reads = reads = []
        shape_only = learning.shape_only_argument(self.function, self.kwargs) if info is None else info.shape_only
        for index, (slot, tensor) in enumerate(zip(self.slots, self.tensors, strict=True)):
            layout, requires_grad = storage.layout_of(tensor), tensor.requires_grad and not self.is_operator
            if index == shape_only:
                reads.append(Read(tensor.device, learning.blank_layout(self.function, layout), requires_grad))
            else:
                reads.append(Read(self.storages.read(slot, tensor, layout), layout, requires_grad))
                self.opaque = slot.exposed or self.opaque
        return reads

    def _learn_kind(self, log: OperatorLog) -> CallInfo:
        info = CallInfo(log, self.function, self.kwargs, self.is_operator)
        self.recording.learnt = True
        if all(tensor.numel() for tensor in self.tensors):  # on an empty tensor a call may skip its work
            if len(self.kinds) >= _MOST_KINDS:
                self.kinds.clear()
            self.kinds[self.key] = info
        if not info.draws:
            self.draw = None
        elif not self.is_operator and self._shares_generator():
            self.opaque = self.opaque or ""  # one of them may have drawn just before this call did
        return info

    def _note(self, info: CallInfo, result: Any, log: OperatorLog | None) -> None:
        results, outcome = results_of(result), None
        new = self._new_tensors(results, [tensor for _, tensor in self.saves])
        if new or info.writes:
            signature = len(self.saves), *new, *map(Tensor.is_contiguous, self.tensors if self.autocast else ())
            outcome = info.outcomes.get(signature) or self._learn_outcome(info, signature, new, log)
            self._add_products(info, outcome, self._with_written(info, new))
            if self.occurrence and self.recording.intensive is not None:
                self._list_for_rerun(info, result, new)
        for save, tensor in self.saves:
            if storage.is_plain(tensor):
                save.lies_in(self.storages.slot_of(tensor))
        for product in outcome.products if outcome else ():
            if product.part is Part.WHOLE and SAVES <= product.position < ARGUMENTS:
                self.saves[product.position - SAVES][0].value = None  # the kernel may have filled it later, as in RReLU
        if self.draw is not None:
            self.recording.draws.append(self.draw)

    def _new_tensors(self, results: dict[int, Tensor], saves: Sequence[Tensor]) -> dict[int, Tensor]:
        """By position, the first of the results and saves on each storage that was not there before the call."""
        new, seen, known = {}, set(), self.storages.slots
        for position, tensor in (*results.items(), *enumerate(saves, SAVES)):
            if not storage.is_plain(tensor):
                self.opaque = self.opaque or SUBCLASS
            elif (key := weakref.ref(tensor.untyped_storage())) not in known and key not in seen:
                seen.add(key)
                new[position] = tensor
        return new

    def _with_written(self, info: CallInfo, new: dict[int, Tensor]) -> dict[int, Tensor]:
        written = {self.slots[index]: index for index in reversed(info.writes)}
        return new | {ARGUMENTS + index: self.tensors[index] for index in written.values()} if written else new

    def _learn_outcome(
        self, info: CallInfo, signature: Any, new: dict[int, Tensor], log: OperatorLog | None
    ) -> Outcome:
        """From this call's operators if they were logged, and otherwise from a second call, which is thrown away."""
        self.recording.learnt = True
        products = self._with_written(info, new)
        # No operator explains a cast that autocast took from its cache, which the second call does not use.
        if info.can_run_twice and (log is None or (self.autocast and not all(map(log.explains, new.values())))):
            log, again = self._run_again()
            products = again if again.keys() == new.keys() else {}
        if log is None or not products:
            outcome = learning.unlearnt(list(self._with_written(info, new)), next(iter(info.outcomes.values()), None))
        else:
            outcome = log.outcome(self.function, products, self.is_operator)
        if all(tensor.numel() for tensor in self.tensors):
            info.outcomes[signature] = outcome
        return outcome

    def _run_again(self) -> tuple[OperatorLog, dict[int, Tensor]]:
        saves: list[Tensor] = []
        log = OperatorLog(self.tensors, saves)

        def call() -> Any:
            if self.draw is None:
                return log.around(self.invoke)(*self.args, **self.kwargs)
            return self.draw.again(log.around(self.invoke), self.args, self.kwargs, self.recording.layer)

        made = run_with_autograd(call, self.grad_mode, saves=saves)
        results = {position: tensor for position, tensor in made.items() if position < SAVES}
        return log, self._new_tensors(results, [tensor for position, tensor in made.items() if position >= SAVES])

    def _add_products(self, info: CallInfo, outcome: Outcome, tensors: dict[int, Tensor]) -> None:
        recording, storages = self.recording, self.storages
        reads = self._checked_reads(info)
        opaque = self._reason_to_save(info, outcome, tensors)
        if outcome.main is not None and outcome.main.attention:
            recording.attention.add(outcome.main.attention)
        if opaque is not None:
            for product in outcome.products:
                self._register(product.position, tensors, storages.opaque_value(tensors[product.position], opaque))
            return
        for source, _, _ in reads:
            if type(source) is Value:
                source.read = True
        path = recording.path()
        counts = outcome.counts if recording.names_values else ()
        firsts = {label: recording.occurrence(path, label, count) for label, count in counts}
        settings = Settings(info.switches) if info.switches else info.settings
        reads, nodes = list(reads), dict[Part, CallNode]()
        for product in outcome.products:
            tensor, part = tensors[product.position], product.part
            name = (
                (path, product.name[0], firsts[product.name[0]] + product.name[1], product.name[2]) if firsts else None
            )
            if part is Part.CAST:
                node, tensor = self._cast_node(reads[product.cast_of], tensor.dtype, path), storage.owner_of(tensor)
                value = recording.product(node, 0, tensor, name)
                reads[product.cast_of] = Read(value, storage.layout_of(tensor), reads[product.cast_of].requires_grad)
            else:
                node = nodes.get(part) or nodes.setdefault(part, self._node(info, outcome, part, reads, settings, path))
                value = recording.product(node, product.position, tensor, name)
            self._describe(value, node, product, outcome, tensor)
            self._register(product.position, tensors, value)
            if part is Part.CAST:
                value.read = True
                storages.hold(value, tensor, value.layout)
        if len(nodes) > 1 and Part.WHOLE in nodes:
            whole = weakref.ref(nodes.pop(Part.WHOLE))
            for node in nodes.values():
                node.whole = whole

    def _checked_reads(self, info: CallInfo) -> list[Read]:
        """A call that is known not to write has its arguments read only now, and only if it made something."""
        reads = self.reads
        if reads is None:
            before = [slot.value for slot in self.slots]
            reads = self._read_arguments(info)
            if before != [slot.value for slot in self.slots]:  # this call may be what wrote, so learn it anew
                self.opaque = self.opaque or UNSEEN_WRITE
                self.kinds.pop(self.key, None)
        for index, (source, layout, requires_grad) in enumerate(reads):
            if type(source) is Value and source.blank and source.nbytes and not (info.fills and index in info.writes):
                slot, tensor = self.slots[index], self.tensors[index]
                if slot.value is source:
                    self.storages.make_opaque(slot, tensor, RAW_FILL)
                if index not in info.writes:
                    self.storages.hold(slot.value, tensor, layout)
                reads[index] = Read(slot.value, layout, requires_grad)
        return reads

    def _reason_to_save(self, info: CallInfo, outcome: Outcome, tensors: dict[int, Tensor]) -> str | None:
        """None if the call can be repeated. Empty if it cannot, and running the whole layer again would not help."""
        if self.opaque is not None or info.opaque is not None:
            return self.opaque or info.opaque or ""
        if info.verdict is not None and info.verdict.passed is False:
            return f"{self.function} gives other results when it is called again"
        first = next(iter(tensors.values()))
        if info.draws and (self.draw is None or not _draws_on(self.draw.generator, first.device)):
            self.storages.rerunnable = False
            return ""
        if outcome.copies and first.is_cpu and not all(tensor.is_cpu for tensor in self.tensors):
            return ""  # a copy to the host may be asynchronous
        for product in outcome.products if self.autocast else ():
            if product.part is Part.CAST and not _is_cast_of(tensors[product.position], self.tensors[product.cast_of]):
                return ""
        return None

    def _node(
        self, info: CallInfo, outcome: Outcome, part: Part, reads: list[Read], settings: Settings, path: str
    ) -> CallNode:
        if part is Part.NOISE:
            reads = [Read(tensor.device, *read[1:]) for tensor, read in zip(self.tensors, reads, strict=True)]
        node = CallNode(self.recording.layer, self.again or self.invoke, self.arguments.template, reads, settings)
        node.path, node.draw, node.verdict, node.written = path, self.draw, info.verdict, info.writes
        node.with_autograd, node.grad_mode = outcome.with_autograd, self.grad_mode
        if info.writes:
            node.overwrites = [source for at in info.writes if type(source := reads[at].source) is Value]
        if part is not Part.WHOLE:
            last = max(product.position for product in outcome.products if product.part is part) - SAVES + 1
            node.stop_after = last if 0 < last <= outcome.last_save else None
        if (main := outcome.main) is not None:
            node.label = main.name
            if part is Part.WHOLE or (part is Part.EARLY and outcome.heavy > 1):
                node.kind, node.sums, node.softmax = main.kind, main.sums, outcome.softmax
                node.compute_intensive = main.kind is not Kind.CHEAP and _is_intensive(main, outcome, reads)
                node.attention_core = part is Part.EARLY and outcome.softmax and not node.compute_intensive
        self.recording.graph.nodes.append(node)
        return node

    def _cast_node(self, read: Read, dtype: torch.dtype, path: str) -> CallNode:
        node = CallNode(self.recording.layer, Tensor.to, Template([TENSOR, dtype]), [read], _NO_SETTINGS)
        node.path, node.label = path, "aten::_to_copy"
        self.recording.graph.nodes.append(node)
        return node

    def _describe(self, value: Value, node: CallNode, product: Product, outcome: Outcome, tensor: Tensor) -> None:
        value.blank = product.blank
        for source in node.inputs:
            if not source.weight:
                break
        else:
            value.weight = True
        if product.decides:
            value.node = value.name = None
        if product.decides or (self.superseded and product.position >= ARGUMENTS):
            value.place(Placement.SAVE)
        if self.recording.checked:
            # On an accelerator, or on several threads, some kernels add in no fixed order.
            unordered = outcome.unordered and not (tensor.is_cpu and torch.get_num_threads() == 1)
            unordered = unordered or (outcome.convolves and not tensor.is_cpu)
            self.recording.unordered |= unordered
            ordered = not unordered and all(source.repeats for source in node.inputs)
            value.repeats = product.decides or (product.repeats and ordered)

    def _register(self, position: int, tensors: dict[int, Tensor], value: Value) -> None:
        tensor = tensors[position]
        if position >= ARGUMENTS:
            self.storages.replace(self.slots[position - ARGUMENTS], tensor, value, int(self.is_operator))
        else:
            self.storages.add(tensor, value)
        if self.recording.checked:
            value.checksum = storage.checksum(tensor)

    def _list_for_rerun(self, info: CallInfo, result: Any, new: dict[int, Tensor]) -> None:
        """A call whose results are all saved need not run again when the layer does."""
        slots = {position: self.storages.find(tensor) for position, tensor in results_of(result).items()}
        values = {position: slot.value for position, slot in slots.items() if slot is not None and position in new}
        usable = all(value.held and value.node and value.node.compute_intensive for value in values.values())
        if info.writes or not values or len(values) < len(slots) or not usable:
            return
        items = [result] if isinstance(result, Tensor) else list(result)
        for position, value in values.items():
            tensor, value.read = items[position], True
            self.storages.hold(value, tensor, value.layout)
            items[position] = Read(value, storage.layout_of(tensor), tensor.requires_grad and not self.is_operator)
        assert self.reads is not None and self.recording.intensive is not None
        saves = range(len(self.recording.saves) - len(self.saves), len(self.recording.saves))
        arguments = [] if self.is_operator else list(zip(self.reads, self.slots, strict=True))
        function = OP_INFO[self.function] if self.is_operator else self.function
        served = items[0] if isinstance(result, Tensor) else type(result)(items)
        self.recording.intensive.append(Intensive(function, self.occurrence, served, arguments, saves, self.draw))


_NO_SETTINGS = Settings(())


def _is_intensive(main: OpInfo, outcome: Outcome, reads: Sequence[Read]) -> bool:
    """A product of two activations, as in unfused attention, is cheap for the bytes that it would keep."""
    weights = {index for index, (source, _, _) in enumerate(reads) if type(source) is Value and source.weight}
    if main.kind is Kind.MATMUL:
        return any(operand <= weights for operand in outcome.operands)
    if main.kind is Kind.FOREIGN:  # priced by what it is handed
        return any(len(reads[index].layout[1]) > 1 for index in weights)
    return main.kind is not Kind.COLLECTIVE


def _draws_on(generator: torch.Generator, device: torch.device) -> bool:
    own = generator.device
    return device.type == "meta" or (own.type == device.type and own.index in (None, device.index))


def _is_cast_of(saved: Tensor, given: Tensor) -> bool:
    cast = storage.owner_of(saved)
    if (
        cast.shape != given.shape
        or cast.storage_offset()
        or (cast.stride() != given.stride() and given.is_contiguous())
    ):
        return False
    if not (given.requires_grad and given.is_leaf):
        return True
    version = internals.version_of(given)
    return _CACHED_CASTS.setdefault(cast.untyped_storage(), version) == version
