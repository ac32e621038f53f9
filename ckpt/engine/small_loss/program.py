"""The calls that were put off on one tensor of logits, and running them a chunk of rows at a time.

NOTE [One node for all uses]
If `wide = logits.float()` has two uses, plain autograd adds their gradients in float32, and rounds once. So a result
of the program gives the logits no gradient of its own. Its node only leaves its gradient with the program, and the
program's one node, which autograd runs after them, does the backward of all the calls together, in their own order.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ckpt.compat import backends, thread_state, torch_autograd, torch_modes, torch_tensors
from ckpt.engine.graph import storage
from ckpt.engine.tiling.loops import current_loops
from ckpt.errors import RecomputeError

WHO = "The small loss"
CHUNKS = 32
_ROWS_ALIGNED = 16  # so that each row of a chunk begins as aligned as in the whole tensor


class Call:
    """A function, with autocast as it was when the program called it."""

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.device_type = function, device.type
        self.autocast = backends.autocast_dtype(device.type)

    def __call__(self, *tensors: Tensor) -> Tensor:
        if backends.autocast_dtype(self.device_type) == self.autocast:
            return self.function(*tensors)
        with torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None):
            return self.function(*tensors)


@dataclasses.dataclass(eq=False)
class Step:
    """A tensor that is as wide as the logits. The step with no parent is the logits themselves."""

    shape: torch.Size
    dtype: torch.dtype
    parent: Step | None = None
    call: Call | None = None  # None for a view or a copy, which a chunk has no need of
    rows: Tensor | None = None  # after a slice, the rows of the logits that it has
    is_passed_over: bool = False  # some result was made from it chunk by chunk


@dataclasses.dataclass(eq=False)
class Result:
    """`call(chunk, *operands)` for each chunk of a step. With no call, it is the step itself."""

    step: Step
    call: Call | None = None
    operands: Sequence[Tensor] = ()  # with a row for each row of the logits
    gradient: tuple[int, Tensor] | None = None  # with the number of the backward that left it
    unwritten: Tensor | None = None  # has the version counter of a tensor that must not be written to

    def __post_init__(self) -> None:
        self.versions = [*map(torch_tensors.version_of, self.operands)]


def chunk_rows(rows: int) -> int:
    return _ROWS_ALIGNED * max(math.ceil(rows / CHUNKS / _ROWS_ALIGNED), 1)


class Chunks:
    """How many rows run at once."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def of(self, count: int) -> Iterator[slice]:
        return (slice(start, min(start + self.rows, count)) for start in range(0, count, self.rows))


class Program:
    def __init__(self, logits: Tensor, chunks: Chunks) -> None:
        self.logits: Tensor | None = logits.detach()  # None after the backward
        self.version, self.chunks, self.device = torch_tensors.version_of(logits), chunks, logits.device
        self.device_type = current_loops().device_type(logits)  # in a simulation, that of the target
        self.first = Step(logits.shape, logits.dtype)
        self.count = math.prod(logits.shape[:-1])  # of rows
        self.share = logits.nbytes / logits.untyped_storage().nbytes()  # below 1 for a slice, which holds all the rest
        self.order: list[Step | Result] = []
        self.second_order = -1  # the last backward that went through the graph of an earlier one
        blank = logits.new_empty(()).expand(logits.shape)
        self.history: Tensor = _WithHistory.apply(logits, blank, None)

    def start(self) -> Tensor:
        """The tensor that ties each result to the program's node. The program must not hold it, as that node does."""
        return _ProgramNode.apply(self.history, self)  # type: ignore[no-any-return]

    def move_to_copy(self) -> None:
        """The logits are about to be written to."""
        if self.logits is not None and torch_tensors.version_of(self.logits) == self.version:
            self.logits = storage.view_of(storage.copy_storage(self.logits), storage.layout_of(self.logits))
            self.version = torch_tensors.version_of(self.logits)

    def spread(self, step: Step, tensor: Tensor, fill: int = 0) -> Tensor:
        """From a row for each row of the step to one for each row of the logits."""
        if step.rows is None:
            return tensor
        return tensor.new_full((self.count, *tensor.shape[1:]), fill).index_copy_(0, step.rows, tensor)

    # --- Forward

    def compute(self, result: Result) -> Tensor:
        """With a row for each row of its step, and no history."""
        logits, whole = self._intact_logits(), None
        with torch.no_grad():
            for rows in self.chunks.of(self.count):
                chunk = self._apply(result, self._step_of(result.step, _rows_of(logits, rows), rows), rows)
                if whole is None:
                    whole = chunk.new_empty((self.count, *chunk.shape[1:]))
                whole[rows] = chunk
                del chunk
        assert whole is not None
        return whole if result.step.rows is None else whole.index_select(0, result.step.rows)

    def attach(self, result: Result, tie: Tensor, make: Callable[[], Tensor]) -> Tensor:
        """What `make` returns, with a gradient that goes to the program."""
        self.order.append(result)
        return _ResultNode.apply(tie, result, make)  # type: ignore[no-any-return]

    def _step_of(self, step: Step, chunk: Tensor, rows: slice) -> Tensor:
        if step.parent is None:
            return chunk
        chunk = self._step_of(step.parent, chunk, rows)
        return chunk if step.call is None else step.call(chunk)

    def _apply(self, result: Result, chunk: Tensor, rows: slice) -> Tensor:
        if result.call is None:
            return chunk.view_as(chunk)
        return result.call(chunk, *(operand[rows] for operand in result.operands))

    def _intact_logits(self) -> Tensor:
        if self.logits is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, or to use a loss's tensors after their backward. "
                "Pass retain_graph=True to the first backward."
            )
        if torch_tensors.version_of(self.logits) != self.version:
            raise changed_in_place("the logits were")
        return self.logits

    # --- Backward

    def backward(self) -> Tensor | None:
        gradients, backward = self._take_gradients(), torch_autograd.current_backward()
        if not gradients:
            return None
        logits, keeps_graph = self._intact_logits(), torch_autograd.keeps_graph()
        if self.second_order == backward and any(gradient.any() for gradient in gradients.values()):
            raise RecomputeError(
                f"{WHO}: this backward goes through both the loss and its gradient, which would round differently "
                "from plain autograd. The loss is left alone from now on, so run the step again, or use a fixed policy."
            )
        order = self._needed_for(gradients)
        self.logits = logits if keeps_graph else None
        if torch.is_grad_enabled() or torch_modes.any_batched(gradients.values()):
            return self._backward_whole(logits, order, gradients)
        is_ours = not keeps_graph and torch_tensors.count_tensors_on(logits) == 1
        total = logits if is_ours and logits.is_contiguous() and self.share == 1 else logits.new_empty(logits.shape)
        flat, masks = total.view(self.count, -1), self._masks(order)
        for rows in self.chunks.of(self.count):
            chunk = _rows_of(logits, rows).detach().requires_grad_()
            ends = self._run(order, chunk, rows, masks)
            torch_autograd.run_backward(ends.values(), [gradients[result][rows] for result in ends], [chunk])
            flat[rows] = cast(Tensor, chunk.grad)
            del chunk, ends
        return total

    def _take_gradients(self) -> dict[Result, Tensor]:
        found = {}
        for result in self.order:
            if isinstance(result, Result) and result.gradient is not None:
                (backward, gradient), result.gradient = result.gradient, None
                if backward == torch_autograd.current_backward():  # an earlier one may have stopped short of the logits
                    _require_unwritten(result)
                    rows = gradient if result.call else gradient.reshape(-1, result.step.shape[-1])
                    found[result] = self.spread(result.step, rows)
        return found

    def _needed_for(self, results: dict[Result, Tensor]) -> list[Step | Result]:
        needed: set[Step | Result] = {*results, *(step for result in results for step in steps_to(result.step))}
        return [entry for entry in self.order if entry in needed]

    def _masks(self, order: Sequence[Step | Result]) -> dict[Step, Tensor]:
        """For each slice, which rows it has. The others get a gradient of exactly zero, even if they are infinite."""
        steps = (step for step in order if isinstance(step, Step) and step.parent and step.rows is not step.parent.rows)
        ones = torch.ones((), dtype=torch.bool, device=self.device)
        return {step: self.spread(step, ones.expand(math.prod(step.shape[:-1]), 1)) for step in steps}

    def _run(
        self, order: Sequence[Step | Result], chunk: Tensor, rows: slice, masks: dict[Step, Tensor]
    ) -> dict[Result, Tensor]:
        """Under autograd, which then adds up the gradients as it would have for the whole tensors."""
        values: dict[Step | None, Tensor] = {self.first: chunk}
        ends = {}
        with torch.enable_grad():
            for entry in order:
                if isinstance(entry, Result):
                    ends[entry] = self._apply(entry, values[entry.step], rows)
                elif entry in masks:
                    values[entry] = values[entry.parent].where(masks[entry][rows], 0)
                else:
                    source = values[entry.parent]
                    values[entry] = source.view_as(source) if entry.call is None else entry.call(source)
        return ends

    def _backward_whole(
        self, logits: Tensor, order: Sequence[Step | Result], gradients: dict[Result, Tensor]
    ) -> Tensor:
        """For a second derivative, or a batch of gradients."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch_modes.outside_vmap():
            whole = _WithHistory.apply(self.history, logits, self)
            ends = self._run(order, whole.reshape(self.count, -1), slice(None), self._masks(order))
        wanted = [gradients[result] for result in ends]
        return cast(Tensor, torch.autograd.grad([*ends.values()], whole, wanted, create_graph=create_graph)[0])


def steps_to(step: Step | None) -> Iterator[Step]:
    while step is not None:
        yield step
        step = step.parent


def changed_in_place(what: str) -> RecomputeError:
    return RecomputeError(
        f"{WHO}: {what} modified in place between the loss and its backward. Make the change on a clone, or after "
        "the backward."
    )


def _require_unwritten(result: Result) -> None:
    if [*map(torch_tensors.version_of, result.operands)] != result.versions:
        raise changed_in_place("the labels or the targets were")
    if result.unwritten is not None and torch_tensors.version_of(result.unwritten):
        raise changed_in_place("a view of the widened logits was")


def _rows_of(logits: Tensor, rows: slice) -> Tensor:
    """A slice such as `logits[:, :-1]` is copied, as a softmax would do for all of it."""
    if logits.is_contiguous():
        return logits.view(-1, logits.shape[-1])[rows]
    if logits.ndim == 2:
        return logits[rows].clone(memory_format=torch.contiguous_format)
    length = logits.shape[1]
    sequences = range(rows.start // length, (rows.stop - 1) // length + 1)
    return torch.cat([logits[at, max(rows.start - at * length, 0) : rows.stop - at * length] for at in sequences])


class _WithHistory(torch.autograd.Function):
    """The content of one tensor with the history of another."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, content: Tensor, program: Program | None) -> Tensor:
        ctx.program = program
        ctx.set_materialize_grads(False)
        return content.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if ctx.program is not None:
            ctx.program.second_order = torch_autograd.current_backward()
        return gradient, None, None


class _ProgramNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, history: Tensor, program: Program) -> Tensor:
        ctx.program = program
        return history.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return thread_state.guarded(ctx.program.backward), None


class _ResultNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tie: Tensor, result: Result, make: Callable[[], Tensor]) -> Tensor:
        ctx.result, ctx.zero = result, tie.detach()
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is not None:
            ctx.result.gradient = torch_autograd.current_backward(), gradient
        return ctx.zero, None, None  # with None, autograd would run the program's node in the CPU's thread
