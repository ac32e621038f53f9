"""The dispatch mode that stands in for every kernel: it makes simulated tensors, and logs their allocations."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import dataless, frames, torch_modes, torch_ops, torch_tensors
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import OP_INFO, Kind, OpInfo, argument
from ckpt.engine.runtime.saved import Saved
from ckpt.simulation import contents, quantized
from ckpt.simulation.allocation_log import AllocationLog, Block
from ckpt.simulation.outcomes import Outcome, Outcomes, Same, describe, has_rule
from ckpt.simulation.roofline import Extent
from ckpt.simulation.simulated_tensor import Lease, SimulatedTensor, block_of, lease_of, window
from ckpt.simulation.targets import CUDA_BLOCK
from ckpt.simulation.variations import Variation, could_hold_padding

_aten = torch.ops.aten
_ITEM = _aten._local_scalar_dense.default
_RECOMPUTING = Saved.unpack.__code__
_BACKWARD = dataless.run_backward.__code__
# Under any dispatch mode, autograd calls these where it would otherwise write into fresh zeros.
_WRITES_INTO_ZEROS = frozenset(f"aten::{name}" for name in ("index_put", "scatter", "scatter_add", "index_add"))
# A Python number becomes a tensor on the CPU, unseen by modes. Autograd may save it.
_BYTES_PER_NUMBER = 8
_SAVES_NUMBER = frozenset((_aten.mul.Tensor, _aten.mul_.Tensor, _aten.div.Tensor, _aten.div_.Tensor))
# To draw again from the CPU's default generator, the engine holds four of its states.
_GENERATOR_STATES = 4 * 5056
OTHERS = "others"
_ONLY_SIMULATED = frozenset({SimulatedTensor})


class Kernels(torch_modes.Mode):
    replaces_kernels = True

    def __init__(self, outcomes: Outcomes, variation: Variation) -> None:
        self.outcomes, self.variation = outcomes, variation
        self.batch: list[contents.Batch] = []
        self.in_step = False  # the model's own tensors have their stand-ins, so any other is an input
        # Of the tensors that the model does not own: their bytes, and whether only slices of them count.
        self.others: dict[Block, tuple[int, bool]] = {}
        self.host_is_apart = False  # the model is on a real accelerator, so a CPU's tensor is not on the target
        self.is_cuda = outcomes.target.is_cuda
        self.log = AllocationLog(CUDA_BLOCK if self.is_cuda else 1)
        self.assumptions: set[str] = set()
        self.read = functools.partial(contents.evaluate, assumptions=self.assumptions)
        self.paths: dict[int, str] = {}  # of the modules whose blocks are to be labelled
        self.in_backward = False
        self.in_optimizer = False  # it reads only its counts of steps, which change no size
        self.finished_node: Any = None  # autograd is adding this node's results to others
        self.numbers: Block | None = None
        self._simulated: dict[int, tuple[Tensor, Tensor]] = {}
        self.reads: set[Block] | None = None  # while it is set, it collects the blocks that operators read
        self._likes: tuple[dict[Extent, Outcome], ...] = {}, {}  # see `new_like`
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def simulate(self, tensor: Tensor, role: str = "") -> Tensor:
        """The stand-in for a real, meta or fake tensor. With no `role`, the model does not own it."""
        if (found := self._simulated.get(id(tensor))) is not None:
            return found[1]
        if dataless.is_batched(tensor):  # inside a vmap; its operators come here with the tensor that it wraps
            return tensor
        if not storage.is_plain(tensor):
            raise ValueError(
                f"A {type(tensor).__name__} with layout {tensor.layout} cannot be simulated: it is sharded, sparse or "
                "quantized. Estimate the plain model, with fsdp= for sharding, or run ckpt.measure."
            )
        is_parameter = isinstance(tensor, nn.Parameter)
        with torch_modes.no_torch_function():
            held = tensor.untyped_storage()
            if held not in self._storages:
                lease = lease_of(row := self._new(Extent(torch.uint8, (held.nbytes(),), (1,)), "input"))
                lease.block.role = role
                if not role:
                    self._note_other(tensor, lease.block)
                if torch_tensors.has_data(tensor) and not is_parameter and held.nbytes() <= contents.LIMIT:
                    lease.content = contents.Given(tensor)
                elif not tensor.is_floating_point():
                    lease.content = contents.Ones(held.nbytes())
                self._storages[held] = row.untyped_storage()
            simulated = window(self._storages[held], *storage.layout_of(tensor)[:4]).requires_grad_(
                tensor.requires_grad
            )
        if is_parameter:
            dataless.mark_as_parameter(simulated)
            vars(simulated).update({name: item for name, item in vars(tensor).items() if name in quantized.ATTRIBUTES})
        elif self.in_step:
            self.note_input(simulated)
        self._simulated[id(tensor)] = tensor, simulated
        return simulated

    def _note_other(self, tensor: Tensor, block: Block) -> None:
        """It was there before the first step. A module's plain attribute counts only once it is read.

        For a GPU, a CPU's tensor that is no weight may be a data set, so only the largest slice that is read counts.
        """
        nbytes, block.nbytes, block.born = block.nbytes, 0, 0
        on_host = self.is_cuda and tensor.is_cpu
        if not (on_host and self.host_is_apart):
            self.others[block] = nbytes, on_host and not isinstance(tensor, nn.Parameter)
            if self.in_step:
                self._count_read(block, 0)

    def _count_read(self, block: Block, nbytes: int) -> None:
        most, by_slices = self.others[block]
        nbytes = -(-nbytes // self.log.rounding) * self.log.rounding
        block.role, block.nbytes = OTHERS, min(max(block.nbytes, nbytes), most) if by_slices else most

    def note_input(self, simulated: Tensor) -> None:
        """Its values are those of one batch among many."""
        with torch_modes.no_torch_function():
            lease = lease_of(simulated)
            if lease.content is not None and lease.block.role in ("", OTHERS) and could_hold_padding(simulated):
                lease.content = contents.Batch(simulated, self.variation)
                self.batch.append(lease.content)

    @property
    def reads_batch(self) -> bool:
        """Whether a branch or a size has depended on an input's values."""
        return not all(content.pending for content in self.batch)

    def simulate_all(self, item: Any) -> Any:
        kind = type(item)
        if kind is list or kind is tuple or kind is dict:
            entries = list(item.values() if kind is dict else item)
            operands = [self.simulate_all(entry) for entry in entries]
            if all(map(operator.is_, operands, entries)):
                return item  # a layer may add to it
            return dict(zip(item, operands, strict=True)) if kind is dict else kind(operands)
        return self.simulate(item) if kind is not SimulatedTensor and isinstance(item, Tensor) else item

    @torch_modes.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_modes.no_torch_function():
            return _HANDLERS[op](self, OP_INFO[op], args, kwargs or {})

    def new_like(self, weight: Tensor, zeroed: bool = False) -> Tensor:
        """`empty_like` or `zeros_like`, without the dispatcher's round trip. Call it with the function modes off."""
        info = OP_INFO[_aten.zeros_like.default if zeroed else _aten.empty_like.default]
        if (extent := describe(weight)) not in self._likes[zeroed]:
            mode = torch_modes.pop_mode()
            try:
                self._likes[zeroed][extent] = self.outcomes.of(info, (weight,), {})
            finally:
                torch_modes.push_mode(mode)
        outcome = self._likes[zeroed][extent]
        self.log.advance(outcome.seconds)
        return self._new(outcome.result, info.name)

    def _view(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if type(args[0]) is not SimulatedTensor:
            args = self.simulate_all(args)
        with torch_modes.no_dispatch():
            result = info.call(*args, **kwargs)
            if type(result) is list:
                return [dataless.as_subclass(SimulatedTensor, item) for item in result]
            return result if result is args[0] else dataless.as_subclass(SimulatedTensor, result)

    def _literal(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """`torch.tensor([...])` has made a real tensor."""
        self.log.advance()
        simulated = self._new(describe(args[0]), info.name)
        if torch_tensors.has_data(args[0]):
            lease_of(simulated).content = contents.Given(args[0])
        return simulated

    def _resize(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        ((_, extent),) = self.outcomes.of(info, args, kwargs).resized or ((0, describe(args[0])),)
        return self._give_shape(args[0], extent)

    def _give_shape(self, simulated: Tensor, extent: Extent) -> Tensor:
        fits = simulated.storage_offset() * simulated.itemsize + extent.nbytes <= simulated.untyped_storage().nbytes()
        source = simulated if fits else self._new(extent, "aten::resize_")
        with torch_modes.no_dispatch(), torch_modes.kernels_only():
            return simulated.set_(source.untyped_storage(), source.storage_offset(), extent.shape, extent.stride)

    def _take_apart(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        torch_modes.push_mode(self)
        try:
            kernel = quantized.stand_in(info.label, self.is_cuda) or dataless.own_python_kernel(info.op)
            if info.name in quantized.ASSUMPTIONS:
                self.assumptions.add(quantized.ASSUMPTIONS[info.name])
            return kernel(*args, **kwargs) if kernel else torch_ops.call_composite(info.op, args, kwargs)
        finally:
            torch_modes.pop_mode()

    def _ask(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """A question about tensors' sizes, or about none."""
        with torch_modes.no_dispatch():
            return info.op(*args, **kwargs)

    def _ignore(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> None:
        pass

    def _really(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result, or its shape, depends on the values."""
        if self.in_optimizer and info.op is _ITEM and args[0].is_floating_point():
            return 1.0
        args, kwargs = self.simulate_all((args, kwargs))
        operands = list(storage.tensors_in([args, kwargs]))
        if any(simulated.nbytes > contents.LIMIT for simulated in operands):
            raise ValueError(
                f"{info.name} needs the values of a tensor of over {contents.LIMIT >> 20} MiB, which a simulation "
                "does not compute. Use a smaller batch, or ckpt.measure."
            )
        with torch_modes.kernels_only():
            real = info.op(*self._values(args), **{key: self._values(item) for key, item in kwargs.items()})
        if not (tensors := list(storage.tensors_in(real))):
            return real
        outcome = self.outcomes.price(info, describe(args), describe(kwargs), describe(real))
        made: list[Tensor] = []
        result = self._perform(info, outcome, operands, made)
        for simulated, tensor in zip(made, tensors, strict=True):
            lease_of(simulated).content = contents.Given(tensor)
        return tuple(result) if isinstance(real, tuple) else result

    def _values(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._values(entry) for entry in item]
        return self.read(item) if isinstance(item, Tensor) else item

    def _index(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """As in torch, a mask becomes the places where it is true."""
        indices: list[Any] = []
        for index in self.simulate_all(args[1]):
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                indices.append(index)
            else:
                places = self._really(OP_INFO[_aten.nonzero.default], (index,), {})
                indices += self._view(OP_INFO[_aten.unbind.int], (places, 1), {})
        return self._compute(info, (args[0], indices), kwargs)

    def _compute(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = _tensors_of(info, args, kwargs)
        if not _ONLY_SIMULATED.issuperset(map(type, operands)):
            return self._compute(info, *self.simulate_all((args, kwargs)))
        try:
            outcome = self.outcomes.of(info, args, kwargs)
        except (NotImplementedError, dataless.UnsupportedOperator):
            if info.writes:
                raise
            return self._really(info, args, kwargs)  # torch has no rule for its shapes
        for place, extent in outcome.resized:
            self._give_shape(argument(place, args, kwargs), extent)
        made: list[Tensor] = []
        result = self._perform(info, outcome, operands, made)
        if not self.in_optimizer:
            self._note_contents(info, args, kwargs, operands, made)
        if self.in_backward:
            self._note_reuse(info, args, made)
        elif self.numbers is not None and info.op in _SAVES_NUMBER and type(args[1]) is not SimulatedTensor:
            self.numbers.nbytes += _BYTES_PER_NUMBER
        return result

    def _perform(self, info: OpInfo, outcome: Outcome, operands: list[Tensor], made: list[Tensor]) -> Any:
        log = self.log
        log.advance(outcome.seconds, outcome.flops)
        for operand in () if self.in_optimizer else operands:
            if (block := block_of(operand)) in self.others:
                self._count_read(block, operand.nbytes)
        if self.reads is not None:
            self.reads.update(map(block_of, operands))
        first = len(log.blocks)
        result = self._build(outcome.result, info.name, operands, made)
        if outcome.scratch:
            log.free(log.allocate(outcome.scratch, info.name))
        if outcome.assumption:
            self.assumptions.add(outcome.assumption)
        if len(log.blocks) > first and not self.in_optimizer:
            path, replayed = self._origin()
            if replayed and info.random and info.generator is None and not self.is_cuda:
                log.free(log.allocate(_GENERATOR_STATES, info.name))
            for block in log.blocks[first:]:
                block.path, block.replayed = path, replayed
        return result

    def _build(self, result: Any, op: str, operands: list[Tensor], made: list[Tensor]) -> Any:
        kind = type(result)
        if kind is Extent:
            made.append(self._new(result, op))
            return made[-1]
        if kind is Same:
            return operands[result.position]
        return kind([self._build(item, op, operands, made) for item in result]) if kind in (list, tuple) else result

    def _new(self, extent: Extent, op: str) -> Tensor:
        dtype, shape, stride = extent
        simulated = dataless.make_dataless(SimulatedTensor, dtype, shape, stride)
        held = simulated.untyped_storage()
        held.lease = Lease(self.log, self.log.allocate(held.nbytes(), op, shape, dtype), self.read)  # type: ignore[attr-defined]
        return simulated

    def _origin(self) -> tuple[str, bool]:
        """The module that is running, and whether the engine is recomputing."""
        path = frames.module_or_marker({} if self.in_backward else self.paths, _RECOMPUTING, _BACKWARD)
        return path or "", path is None

    def _note_contents(self, info: OpInfo, args: Any, kwargs: Any, operands: list[Tensor], made: list[Tensor]) -> None:
        """Floats that depend on anything unknown stay unknown, so nearly every operator of a layer stops here."""
        read = operands[info.reads_shape_only :]
        known = not info.random and all(lease_of(simulated).content is not None for simulated in read)
        results: list[tuple[Tensor, int, Any]] = [
            (simulated, position, None) for position, simulated in enumerate(made)
        ]
        for place in info.writes:
            target = argument(place, args, kwargs)
            if isinstance(target, Tensor):
                results.append((target, 0, place))
            else:
                for simulated in target or ():
                    lease_of(simulated).content = None
        call = None
        for simulated, position, place in results:
            if known or not simulated.dtype.is_floating_point:
                call = call or contents.freeze(args, kwargs)
                lease_of(simulated).content = contents.Computed(
                    info, call, simulated, position, place, self.variation.routing
                )
            elif place is not None:
                lease_of(simulated).content = None

    def _note_reuse(self, info: OpInfo, args: Any, made: list[Tensor]) -> None:
        """With no mode active, autograd would have done this in place, if nothing else holds the first argument."""
        if info.sums and self.finished_node is not None and self.finished_node is dataless.current_node():
            reuses = torch_tensors.base_of(args[0]) is None
        else:
            reuses = info.name in _WRITES_INTO_ZEROS and "zeros" in block_of(args[0]).op
        if reuses and block_of(args[0]).nbytes == block_of(made[0]).nbytes:
            self.log.reuses.append((block_of(args[0]), block_of(made[0])))


def _tensors_of(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for place in info.tensors:
        item = argument(place, args, kwargs)
        if type(item) is SimulatedTensor:
            found.append(item)
        elif item is not None:
            found.extend(storage.tensors_in(item))
    return found


class _Handlers(dict[Any, Any]):
    def __missing__(self, op: Any) -> Any:
        return self.setdefault(op, _handler(OP_INFO[op]))


def _handler(info: OpInfo) -> Any:
    schema = torch_ops.schema_of(info.op)
    if schema is None or info.kind is Kind.COLLECTIVE:
        raise ValueError(
            f"{info.name} cannot be simulated. Estimate the model on one rank, with no collective or higher-order "
            "operator in the step, or run ckpt.measure."
        )
    if has_rule(info):
        return Kernels._compute
    if torch_ops.is_composite(info.op) or dataless.own_python_kernel(info.op) or quantized.stand_in(info.label, True):
        return Kernels._take_apart
    if info.wraps_array:
        return Kernels._literal
    if info.name in ("aten::resize_", "aten::resize_as_"):
        return Kernels._resize
    if info.op is _aten.index.Tensor:
        return Kernels._index
    if info.reads_values:
        return Kernels._really
    if info.kind not in (Kind.VIEW, Kind.RESHAPE_IN_PLACE):
        return Kernels._compute
    if any("Tensor" in str(item.type) for item in schema.returns):
        return Kernels._view
    return Kernels._ask if schema.returns or not info.tensors else Kernels._ignore  # the last are assertions


_HANDLERS = _Handlers()
