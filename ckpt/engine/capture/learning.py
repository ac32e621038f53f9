"""Learning what a kind of call does, from the operators that it runs when it is first met.

NOTE [Kinds and outcomes]
A *kind* is a function with its arguments' dtypes, ranks and flags. `CallInfo` has what must be known of it before it
runs: what it writes to, and whether it draws. What it then makes can still differ from call to call: `reshape` copies
or does not, and attention is fused or is not. Each such *outcome* is told from the others by which of the call's
results and saved tensors have a new storage, which costs next to nothing to see.

For example, `F.linear(x, w)` under autocast makes three products. Two are saved inside it, the casts of x and w, and
each gets a node of its own, so that they can be recomputed without the matmul. The third is the result.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.capture.recording import COMMUNICATES, SUBCLASS
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import OP_INFO, Kind, OpInfo, argument, draws, written_places
from ckpt.engine.graph.values import ARGUMENTS, SAVES, Verdict
from ckpt.engine.runtime import outer_modes
from ckpt.engine.runtime.settings import Settings

_HEAVY = Kind.MATMUL, Kind.ATTENTION, Kind.INTENSIVE
_NONE: frozenset[int] = frozenset()


class Part(enum.IntEnum):
    """How much of a call has to run again for one of its products."""

    CAST = 0  # autocast's copy of an argument: only that cast
    NOISE = 1  # a dropout's mask: the call on blank arguments, so that what feeds it need not be recomputed
    EARLY = 2  # saved before the call's last matmul: the call up to that save
    WHOLE = 3


class Product(NamedTuple):
    part: Part
    position: int
    name: tuple[str, int, int] | None = None  # its operator, which of the call's it is, and which of that one's results
    cast_of: int = 0
    decides: bool = False  # routing's indices, which are saved so that a tie cannot break another way
    blank: bool = False
    repeats: bool = False


class Outcome(NamedTuple):
    products: Sequence[Product]  # in the order of their parts
    main: OpInfo | None = None  # the operator that stands for the call
    counts: Sequence[tuple[str, int]] = ()  # of each operator
    operands: Sequence[frozenset[int]] = ()  # for each operand of each matmul, the arguments that it is made from
    heavy: int = 0  # how many matmuls and the like there are
    softmax: bool = False
    copies: bool = False
    unordered: bool = False
    convolves: bool = False
    with_autograd: bool = True
    last_save: int = 0  # how many saves come before the last operator


class CallInfo:
    def __init__(self, log: OperatorLog, function: Any, kwargs: Mapping[str, Any], is_operator: bool) -> None:
        operators = [entry.info for entry in log.entries]
        self.writes, self.reshapes = sorted(log.written), sorted(log.reshaped)
        self.fills = all(info.fills or info.fills_part for info in operators if info.writes)
        self.needs_old = any(info.makes_tensors and info.writes for info in operators)  # as batch norm does
        self.shape_only = shape_only_argument(function, kwargs)
        foreign = internals.namespace_of(function) not in (None, "aten") or any(
            i.kind is Kind.FOREIGN for i in operators
        )
        trusted = any(info.attention or info.softmax or info.kind is Kind.COLLECTIVE for info in operators)
        self.verdict = Verdict() if foreign and not trusted else None
        self.draws = log.drew or self.verdict is not None
        self.can_run_twice = not (self.writes or self.reshapes or foreign)
        self.differs_under_modes = self.can_run_twice and any(info.differs_under_modes for info in operators)
        self.opaque = log.opaque
        if not is_operator and any(info.kind is Kind.COLLECTIVE for info in operators):
            self.opaque = COMMUNICATES
        elif self.differs_under_modes or any(info.never_replayed for info in operators):
            self.opaque = self.opaque or ""
        kinds = {info.kind for info in operators}
        if foreign or kinds & {Kind.ATTENTION, Kind.INTENSIVE} or any(info.softmax for info in operators[1:]):
            self.switches = internals.EVERY_SETTING
        elif Kind.MATMUL in kinds or any(info.unordered for info in operators):
            self.switches = internals.MATMUL_SETTINGS
        else:
            self.switches = ()
        self.settings = Settings(internals.CALL_SETTINGS)  # which are part of the kind
        self.outcomes: dict[Any, Outcome] = {}


def shape_only_argument(function: Any, kwargs: Mapping[str, Any]) -> int | None:
    """The tensor argument whose content is not read, so that recomputing the call does not need it."""
    name = getattr(function, "__name__", "").partition(".")[0]
    unused_addend = name in ("addmm", "baddbmm") and type(beta := kwargs.get("beta")) in (int, float) and beta == 0
    if name.endswith("_like") or name.startswith("new_") or unused_addend:
        return 0 if internals.namespace_of(function) in (None, "aten") and "out" not in kwargs else None
    return 1 if name in ("type_as", "to") else None


def blank_layout(function: Any, layout: storage.Layout) -> storage.Layout:
    """Of that argument. Some calls take only its dtype and device, and then it needs no elements."""
    name = getattr(function, "__name__", "")
    return (layout[0], (0,), (1,), 0, False, False) if name.startswith("new_") or name in ("type_as", "to") else layout


class _Entry(NamedTuple):
    info: OpInfo
    inputs: list[Any]  # storages
    operands: list[frozenset[int]]
    saves_before: int
    argument: int | None  # which of the call's tensors its first argument is, if any


class OperatorLog(outer_modes.OwnMode):
    """A dispatch mode around one call. It holds no tensor that the call makes."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        saves: Sized,
        watchers: Sequence[Any] = (),
        before_write: Callable[[int, OpInfo], None] | None = None,
    ) -> None:
        self.tensors, self.saves, self.watchers, self.before_write = tensors, saves, watchers, before_write
        self.entries: list[_Entry] = []
        self.given: dict[Any, list[int]] = collections.defaultdict(list)
        for index, tensor in enumerate(tensors):
            if storage.is_plain(tensor):
                self.given[ref(tensor.untyped_storage())].append(index)
        self.sources = {key: frozenset(indices) for key, indices in self.given.items()}  # the arguments it is made from
        self.origins: dict[Any, tuple[int, int]] = {}  # the entry that last wrote it, and as which of its results
        self.written: set[int] = set()
        self.reshaped: set[int] = set()
        self.drew = self.altered = False
        self.opaque: str | None = None

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            internals.push_mode(self)
            try:
                return function(*args, **kwargs)
            finally:
                internals.pop_mode()

        return call

    @internals.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OP_INFO[op], kwargs or {}
        with internals.no_torch_function():
            if info.kind is Kind.VIEW:
                return self._call(info, args, kwargs)
            reshapes = info.kind is Kind.RESHAPE_IN_PLACE
            targets = (
                args[:1] if reshapes else [argument(at, args, kwargs) for at in written_places(info, args, kwargs)]
            )
            for key in self._storages(targets):
                self._note_write(key, info, self.reshaped if reshapes else self.written)
            if reshapes:
                return self._call(info, args, kwargs)
            inputs = self._storages([args[info.reads_shape_only :], kwargs])
            operands = [self.sources.get(key, _NONE) for key in inputs[-2:]] if info.kind is Kind.MATMUL else []
            first = next((index for index, tensor in enumerate(self.tensors) if args and tensor is args[0]), None)
            self.entries.append(_Entry(info, inputs, operands, len(self.saves), first))
            self.drew = self.drew or draws(info, args, kwargs)
            result = self._call(info, args, kwargs)
            sources = _NONE.union(*(self.sources.get(key, _NONE) for key in inputs))
            made: dict[Any, int] = {}
            for position, key in enumerate(self._storages([result, targets])):
                made.setdefault(key, position)
            for key, position in made.items():
                self.origins[key] = len(self.entries) - 1, position
                self.sources[key] = _NONE if info.masks and position else sources
            return result

    def _call(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.watchers:
            return info.call(*args, **kwargs)
        result, altered = outer_modes.call_through(self.watchers, info, args, kwargs)
        self.altered = self.altered or (altered and info.kind is not Kind.VIEW)
        return result

    def _storages(self, item: Any) -> list[Any]:
        tensors = list(storage.tensors_in(item))
        if not all(map(storage.is_plain, tensors)):
            self.opaque = SUBCLASS
        return [ref(tensor.untyped_storage()) for tensor in tensors if storage.is_plain(tensor)]

    def _note_write(self, key: Any, info: OpInfo, noted: set[int]) -> None:
        if key not in self.given and key not in self.origins and info.kind is not Kind.RESHAPE_IN_PLACE:
            self.opaque = "a call writes to a tensor that it is not given"
        for index in self.given.get(key, ()):
            if index not in noted and self.before_write is not None:
                self.before_write(index, info)
            noted.add(index)

    def explains(self, tensor: Tensor) -> bool:
        return ref(tensor.untyped_storage()) in self.origins

    def outcome(self, function: Any, products: Mapping[int, Tensor], is_operator: bool) -> Outcome:
        """`products` has the call's new and overwritten tensors by position. Those that no operator made are left out."""
        entries = self.entries
        heavy = [index for index, entry in enumerate(entries) if entry.info.kind in _HEAVY]
        labels = [entry.info.stored_label for entry in entries]
        is_dropout = "dropout" in getattr(function, "__name__", "") and self.drew
        described = []
        for position, tensor in products.items():
            if (origin := self.origins.get(key := ref(tensor.untyped_storage()))) is None:
                continue
            (index, result), part = origin, Part.WHOLE
            entry, is_save = entries[index], SAVES <= position < ARGUMENTS
            if is_save and position - SAVES < entry.saves_before:
                pass  # it was saved before it was filled, so the call cannot stop there
            elif is_dropout and not self.sources[key] and 0 < position < ARGUMENTS:
                part = Part.NOISE
            elif is_save and heavy and index < heavy[-1] and position - SAVES < entries[heavy[-1]].saves_before:
                part = (
                    Part.CAST if len(heavy) == 1 and self._is_autocast(entry, entries[heavy[0]], tensor) else Part.EARLY
                )
            info = entry.info
            name = labels[index], labels[:index].count(labels[index]), 0 if info.attention else result
            whole = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes() or position >= ARGUMENTS
            repeats = whole and result == 0 and not info.allocates  # kernels pad their lesser results with anything
            decides = info.decides and not tensor.is_floating_point()
            described.append(Product(part, position, name, entry.argument or 0, decides, info.allocates, repeats))
        operators = [entry.info for entry in entries]
        # Below autograd no tensor needs a gradient. Some recurrent kernels still look at the grad mode.
        alone = len(operators) == 1 and (not heavy or (is_operator and operators[0].kind is not Kind.INTENSIVE))
        return Outcome(
            sorted(described),
            max(reversed(operators), key=_weight, default=None),
            tuple(collections.Counter(labels).items()),
            tuple({operand for entry in entries for operand in entry.operands}),
            len(heavy),
            any(info.softmax for info in operators),
            any(info.copies for info in operators),
            any(info.unordered for info in operators),
            any(info.convolves for info in operators),
            not alone or any(SAVES <= product.position < ARGUMENTS for product in described),
            entries[-1].saves_before if entries else 0,
        )

    def _is_autocast(self, cast: _Entry, heavy: _Entry, tensor: Tensor) -> bool:
        """If so, the call gives the same when it is handed the cast in place of the argument."""
        is_cast = cast.info.name == "aten::_to_copy" and cast.argument is not None and not heavy.info.attention
        if not is_cast or (tensor.device.type, tensor.dtype) not in internals.autocast_state():
            return False
        return sum(cast.inputs[0] in entry.inputs for entry in self.entries) == 1


def _weight(info: OpInfo) -> int:
    order = Kind.MATMUL, Kind.FOREIGN, Kind.COLLECTIVE, Kind.INTENSIVE, Kind.ATTENTION
    return order.index(info.kind) if info.kind in order else -1


def unlearnt(positions: Sequence[int], like: Outcome | None) -> Outcome:
    """For a call that cannot be run a second time to see. Its products have no names, and take the whole call."""
    products = [Product(Part.WHOLE, position) for position in positions]
    return Outcome(products) if like is None else like._replace(products=products, counts=(), with_autograd=True)
