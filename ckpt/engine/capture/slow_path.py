"""What only some calls need: learning, a generator's state, copies before a write, or a reason to save results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ckpt.compat import backends, frames, torch_autograd, torch_tensors
from ckpt.engine.capture.learning import CallInfo, Outcome, TorchCall
from ckpt.engine.capture.operator_log import OperatorLog
from ckpt.engine.capture.recording import Intensive, Recording, Result
from ckpt.engine.capture.storages import NO_TENSOR, Fresh, Slot
from ckpt.engine.graph import checksums, storage
from ckpt.engine.graph.arguments import Unsupported
from ckpt.engine.graph.op_info import OP_INFO, Kind, OpInfo
from ckpt.engine.graph.opaque import ALTERED, HOST_COPY, RAW_FILL, STALE_CAST, SUBCLASS, UNREPEATABLE_DRAW, Opaque
from ckpt.engine.graph.values import ARGUMENTS, SAVES
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.call_node import results_of, run_with_autograd
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.saved import Saved
from ckpt.engine.runtime.settings import Settings, call_settings

_MOST_KINDS = 4096  # `cat` has a kind for each number of tensors, for example
_CPU = torch.device("cpu")
# Autocast reuses a weight's cast until its block ends, even if the weight changes. So the cast notes that version.
_CAST_AT = "_ckpt_cast_at"


class NeedsLog(Exception):
    """A call has had a new outcome. It is to be undone and made again under the log, which takes no more memory."""


class SlowCall:
    """One call, from before it runs until its nodes are made."""

    result: Any
    draw: Draw | None = None
    log: OperatorLog | None = None
    owns_products = False  # nothing else holds them, so undoing the call frees them
    wants_log = False
    superseded = False  # a value that was to be saved is given up for what the call writes over it

    def __init__(
        self, recording: Recording, kinds: dict[Any, Any], kind: tuple[Any, ...], call: TorchCall, inputs: list[int]
    ) -> None:
        self.recording, self.storages, self.kinds = recording, recording.storages, kinds
        self.call, self.inputs = call, inputs
        self.args, self.kwargs, self.tensors, self.how = call.args, call.kwargs, call.tensors, call.how
        how, tensors = call.how, call.tensors
        # Found before the call runs, since `set_` and `resize_` give a tensor another storage.
        self.slots = [*map(self.storages.slot_of, tensors)]
        self.opaque = how.opaque
        self.info: CallInfo | None = kinds.get(kind)
        if (self.info is None or self.info.writes or self.info.is_heavy) and len(set(inputs)) < len(inputs):
            kind += tuple(map(inputs.index, inputs))  # what it writes to, or multiplies by, is told by storage
            self.info = kinds.get(kind)
        # On an empty tensor a call may skip its work, so what is learnt there holds only there.
        self.empties = () if all(map(Tensor.numel, tensors)) else tuple(not tensor.numel() for tensor in tensors)
        if self.info is None and self.empties:
            self.info = kinds.get(kind := (*kind, self.empties))
        self.kind = kind
        if self.info is not None and self.info.draws and not how.is_operator and self._shares_generator():
            raise Unsupported("other threads may draw from the CPU's generator, and only an operator takes its own")

    def run(self, packed: list[Saved]) -> Any:
        info, how = self.info, self.how
        if info.draws if info else self._may_draw():
            self._prepare_draw()
        for index in info.reshapes if info else ():
            self.storages.before_reshape(self.slots[index], self.tensors[index])
        for index in info.writes if info else ():
            self._before_write(index, info is not None and info.needs_old)
        if info is not None and not (how.watchers or self.wants_log):
            return self._invoke(how.invoke)
        self.log = OperatorLog(self.tensors, packed, how.watchers, None if info else self._before_operator_writes)
        try:
            result = self._invoke(self.log.around(how.invoke))
        finally:
            self.log.before_write = None  # or the two would hold each other, and the call's tensors
        if self.log.altered:
            self.recording.altered, self.opaque = True, self.opaque or ALTERED
        if info is None and self._learn(self.log).differs_under_modes and not (how.watchers or how.is_operator):
            del result
            self._forget(packed)
            return how.invoke(*self.args, **self.kwargs)
        return result

    def undo(self, packed: list[Saved], fresh: list[Fresh]) -> None:
        for _, _, held in fresh:
            del self.storages.slots[ref(held)]
        fresh.clear()
        self._forget(packed)
        self.result = None
        if self.draw is not None:
            self.recording.draws.remove(self.draw)
            self.draw.generator.set_state(self.draw.before.get_state())

    def _forget(self, packed: list[Saved]) -> None:
        self.recording.forget_saves(len(packed))
        for handle in packed:
            handle.tensor = None
        packed.clear()

    def ends_without_nodes(self, result: Any, packed: Sequence[Saved]) -> bool:
        """True for a call that made a sparse or nested tensor, or one of a subclass."""
        assert self.info is not None
        if self.draw is not None:
            self.recording.draws.append(self.draw)
        if self.info.opaque is not SUBCLASS and self.log is None:
            return False
        made = [*storage.tensors_in(result), *(handle.tensor for handle in packed)]
        if all(map(storage.is_plain, made)):
            return False
        storages = self.storages
        storages.note_opaque(SUBCLASS)
        for index in self.info.writes:
            storages.make_opaque(self.slots[index], self.tensors[index], SUBCLASS)
        for tensor in filter(storage.is_plain, made):
            if storages.find(tensor) is None:
                storages.add(tensor, storages.opaque_value(tensor, SUBCLASS))
        for handle in packed:
            handle.slot = storages.find(handle.tensor) if storage.is_plain(handle.tensor) else None
        return True

    def settle(self, key: Any, result: Any, packed: Sequence[Saved], fresh: list[Fresh]) -> Outcome | None:
        """The call's outcome, or None if its products are to be saved, which this then sees to."""
        info, storages = self.info, self.storages
        assert info is not None
        self.result, self.saves = result, len(packed)
        self.written = list({self.slots[index]: index for index in reversed(info.writes)}.items())
        fresh += [(self.tensors[index], Slot(), self.tensors[index].untyped_storage()) for _, index in self.written]
        outcome = self._outcome(info, key, result, packed, fresh)
        # Where one batch saves autocast's cast itself, another saves a copy of it that `reshape` made.
        if copied := [at for place, at, _ in outcome.casts if not _is_like(fresh[place][0], self.tensors[at])]:
            outcome = self._outcome(info, (key, *copied), result, packed, fresh)
        for place in outcome.unexplained:
            tensor, slot, held = fresh[place]
            del storages.slots[ref(held)]
            for handle in packed:
                handle.slot = storages.slot_of(tensor) if handle.slot is slot else handle.slot
        opaque = self._reason_to_save(info, outcome, fresh)
        if opaque is None:
            return outcome
        if outcome.attention:
            self.recording.attention.add(outcome.attention)
        for place, (tensor, slot, _) in enumerate(fresh):
            if place not in outcome.unexplained:
                slot.value, slot.version = storages.opaque_value(tensor, opaque), torch_tensors.version_of(tensor)
                if storages.checked:
                    storages.digests[slot.value].checksum = checksums.checksum(tensor)
        self._replace_written(fresh)
        self.recording.last_unsettled = len(self.recording.saves)
        return None

    def finish(self, fresh: list[Fresh]) -> None:
        for tensor, slot, _ in fresh[len(fresh) - len(self.written) :] if self.superseded else ():
            self.storages.tape.temporary.discard(slot.value)
            if self.storages.residual_of(slot) is None:
                self.storages.hold(slot.value, tensor)
        self._replace_written(fresh)
        if self.how.occurrence and self.recording.intensive is not None and not self.written:
            self._list_for_rerun(self.recording.intensive, {slot for _, slot, _ in fresh})

    def _device(self) -> torch.device:
        given = self.kwargs.get("device")
        return torch.device(given) if given is not None else self.tensors[0].device if self.tensors else _CPU

    def _shares_generator(self) -> bool:
        return frames.other_threads_are_at_work() and self._device().type == "cpu"

    def _may_draw(self) -> bool:
        return not self.how.is_operator or (op := OP_INFO[self.call.function]).random or op.kind is Kind.FOREIGN

    def _prepare_draw(self) -> None:
        if (generator := randomness.generator_of(self.call.items, self._device())) is not None:
            self.draw = Draw(generator, OP_INFO[self.call.function].generator if self.how.is_operator else None)

    def _invoke(self, function: Callable[..., Any]) -> Any:
        if self.draw is None:
            return function(*self.args, **self.kwargs)
        return self.draw.first(function, self.args, self.kwargs)

    def _before_write(self, index: int, needs_old: bool) -> None:
        self.superseded |= self.storages.before_write(self.slots[index], self.tensors[index], needs_old)

    def _before_operator_writes(self, index: int, operator: OpInfo) -> None:
        if operator.kind is Kind.RESHAPE_IN_PLACE:
            self.storages.before_reshape(self.slots[index], self.tensors[index])
        else:
            self._before_write(index, operator.makes_tensors)

    def _replace_written(self, fresh: list[Fresh]) -> None:
        for (slot, _), (tensor, filled, _) in zip(self.written, fresh[len(fresh) - len(self.written) :], strict=True):
            self.storages.replace(slot, tensor, filled.value, int(self.how.is_operator))
            slot.own = NO_TENSOR if self.how.is_operator or slot.exposed or slot.resident else filled.own

    def _learn(self, log: OperatorLog) -> CallInfo:
        self.info = info = CallInfo(self.call, log)
        self.recording.learnt = True
        if len(self.kinds) >= _MOST_KINDS:
            self.kinds.clear()
        self.kinds[self.kind] = info
        if not info.draws:
            self.draw = None
        elif not self.how.is_operator and self._shares_generator():
            self.opaque = self.opaque or UNREPEATABLE_DRAW  # another thread may have drawn just before this call did
        return info

    def _outcome(self, info: CallInfo, key: Any, result: Any, packed: Sequence[Saved], fresh: Any) -> Outcome:
        known = info.outcomes.get(key) or info.outcomes.get((key, self.empties))
        return known or self._learn_outcome(info, key, result, packed, fresh)

    def _learn_outcome(self, info: CallInfo, key: Any, result: Any, packed: Sequence[Saved], fresh: Any) -> Outcome:
        """From this call's operators if they were logged, and otherwise from a second call, which is thrown away."""
        self.recording.learnt = True
        if self.log is None and info.is_heavy and self._can_undo(info):
            raise NeedsLog
        made = results_of(result) | {position: handle.tensor for position, handle in enumerate(packed, SAVES)}
        new = [tensor for tensor, _, _ in fresh[: len(fresh) - len(self.written)]]
        positions = [next(position for position in made if made[position] is tensor) for tensor in new]
        log, tensors = self.log, dict(zip(positions, new, strict=True))
        # No operator explains a cast that autocast took from its cache, which the second call does not use.
        if info.can_run_twice and (log is None or (backends.autocast_state() and not all(map(log.explains, new)))):
            log, again = self._run_again()
            tensors = {position: again[position] for position in positions} if again.keys() == made.keys() else {}
            log = log if tensors else None
        written = {ARGUMENTS + index: self.tensors[index] for _, index in self.written}
        if log is None:
            outcome = info.unlearnt(self.call, [*positions, *written])
        else:
            outcome = info.outcome(self.call, log, tensors | written)
        info.outcomes[(key, self.empties) if self.empties else key] = outcome
        return outcome

    def _can_undo(self, info: CallInfo) -> bool:
        if (hooks := torch_autograd.outer_saved_hooks()) is None or hooks[1] is not Saved.unpack:
            return False  # the layer's own hooks, such as a checkpoint's inside it, have taken what the call saved
        rewinds = self.draw is None or not (randomness.is_capturing() or self._shares_generator())
        return self.owns_products and rewinds and info.can_run_twice and not info.differs_under_modes

    def _run_again(self) -> tuple[OperatorLog, dict[int, Tensor]]:
        saves: list[Tensor] = []
        log, grad_mode = OperatorLog(self.tensors, saves), torch.is_grad_enabled()

        def call() -> Any:
            torch_autograd.set_grad_mode(grad_mode)
            if self.draw is None:
                return log.around(self.how.invoke)(*self.args, **self.kwargs)
            return self.draw.again(log.around(self.how.invoke), self.args, self.kwargs, self.recording.layer)

        moved = call_settings().apply()
        try:
            return log, run_with_autograd(call, saves=saves)
        finally:
            Settings.revert(moved)

    def _reason_to_save(self, info: CallInfo, outcome: Outcome, fresh: list[Fresh]) -> Opaque | None:
        """None if the call can be repeated."""
        opaque = self.opaque or info.opaque
        for index, value in enumerate(self.inputs):
            slot = self.slots[index]
            if index in info.shape_only:
                continue
            if value in self.storages.blank and not (info.fills and index in info.writes):
                if index in info.writes:
                    opaque = RAW_FILL
                elif slot.value == value:
                    self.storages.make_opaque(slot, self.tensors[index], RAW_FILL)
                self.inputs[index] = slot.value
            opaque = slot.exposed or opaque
        if opaque is not None or not fresh:
            return opaque
        if info.verdict is not None and info.verdict.passed is False:
            self.storages.met_unordered |= info.verdict.unordered
            return info.verdict.reason_to_save(str(self.call.function))
        first = fresh[0][0]
        if info.draws and (self.draw is None or not _draws_on(self.draw.generator, first.device)):
            self.storages.rerunnable = False
            return UNREPEATABLE_DRAW
        if self.draw is not None and self.draw.is_in_graph():
            self.recording.drew_in_graph = True
            return UNREPEATABLE_DRAW
        if outcome.may_leave_device and first.is_cpu and not all(tensor.is_cpu for tensor in self.tensors):
            return HOST_COPY
        are_casts = all(is_cast_of(fresh[place][0], self.tensors[at]) for place, at, _ in outcome.casts)
        return None if are_casts else STALE_CAST

    def _list_for_rerun(self, listed: list[Intensive], new: set[Slot]) -> None:
        """A compute-intensive call whose results are all saved need not run again when the layer does."""
        items = [self.result] if isinstance(self.result, Tensor) else list(self.result)
        tape = self.storages.tape
        for position, tensor in results_of(self.result).items():
            slot = self.storages.find(tensor)
            site = tape.sites.get(tape.maker_of(slot.value) or 0) if slot is not None and slot in new else None
            if slot is None or site is None or not site.compute_intensive:
                return
            is_saved = slot.value in tape.residuals and slot.value not in tape.temporary
            if not is_saved or tape.layouts.get(slot.value) != storage.layout_of(tensor):
                return
            self.storages.read_elsewhere.add(slot.value)
            items[position] = Result(slot.value, tensor.requires_grad and not self.how.is_operator)
        operator = self.how.is_operator
        arguments = [] if operator else [(slot.value, slot) for slot in self.slots]
        result = items[0] if isinstance(self.result, Tensor) else type(self.result)(items)
        saves = range(len(self.recording.saves) - self.saves, len(self.recording.saves))
        function = OP_INFO[self.call.function] if operator else self.call.function
        listed.append(Intensive(function, self.how.occurrence, result, arguments, saves, self.draw))


def is_cast_of(saved: Tensor, given: Tensor) -> bool:
    """Whether casting `given` again gives the tensor that autocast made, of which `saved` is a view."""
    if not _is_like(saved, given):
        return False
    if not given.is_leaf or not given.requires_grad:
        return True
    version = torch_tensors.version_of(given)
    return bool(vars(saved.untyped_storage()).setdefault(_CAST_AT, version) == version)


def _is_like(saved: Tensor, given: Tensor) -> bool:
    cast = storage.owner_of(saved)
    return cast.shape == given.shape and (cast.is_contiguous() or cast.stride() == given.stride())


def _draws_on(generator: torch.Generator, device: torch.device) -> bool:
    own = generator.device
    return device.type == "meta" or (own.type == device.type and own.index in (None, device.index))
