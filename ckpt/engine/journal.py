"""The torch functions that one call of a layer ran, with their arguments, in a form that can be compared."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.capture.tape import Tape
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Value

# These only describe a tensor, so a call may run more or fewer of them and still be the same.
QUESTIONS = frozenset(
    (
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "requires_grad")),
        *(getattr(Tensor, name).__get__ for name in ("is_cpu", "is_cuda", "is_meta", "is_nested")),
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_contiguous, Tensor.is_floating_point),
    )
)
_ATOMS = frozenset(
    {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_SEQUENCES = frozenset({tuple, list, torch.Size})
_TENSORS = frozenset({Tensor, torch.nn.Parameter})
_counter_of: Callable[[Any], int] = internals.counter_of
# These read a tensor of lengths through a pointer, so no operator shows that they depend on its values.
_READ_LENGTHS = frozenset(
    ("tensor_split", "ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu")
)
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class Numbering:
    """Numbers a call's tensors in the order in which they appear.

    One from outside has a negative number. Its version differs from call to call, and its keep checks that.
    """

    __slots__ = ("count", "fresh", "known")

    def __init__(self) -> None:
        self.known: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}  # its number, and its version then
        self.count = 0
        self.fresh: list[Tensor] = []  # those that `describe` met for the first time

    def describe(self, items: Iterable[Any], key: list[Any]) -> list[Any]:
        """Two calls with equal descriptions so far have tensors of equal layout. Any other object equals nothing."""
        for item in items:
            kind = type(item)
            if kind in _TENSORS:
                entry = self.known.get(id(item))
                if entry is not None and entry[0]() is item:
                    key += Tensor, entry[1], entry[1] > 0 and _counter_of(item) - entry[2]
                elif _is_ordinary(item):
                    self.count += 1
                    self.known[id(item)] = weakref.ref(item), -self.count, 0
                    self.fresh.append(item)
                    key += kind, item.device, item.requires_grad, storage.layout_of(item)
                else:
                    key.append(object())
            elif kind in _ATOMS:
                key += kind, item
            elif kind is float:
                key.append(item.hex())
            elif kind in _SEQUENCES:
                key += kind, len(item)
                self.describe(item, key)
            elif kind is slice:
                self.describe((item.start, item.stop, item.step), key).append(slice)
            else:
                key.append(object())
        return key

    def note_results(self, result: Any, packs: int) -> tuple[Any, list[Any]]:
        """The tensors in a result, and their kinds. Where any was saved, autograd's node tells kernels apart."""
        tensors = (result,) if type(result) is Tensor else list(storage.tensors_in(result))
        kinds: list[Any] = []
        for tensor in tensors:
            entry = self.known.get(id(tensor))
            if entry is None or entry[0]() is not tensor:
                self.count += 1
                self.known[id(tensor)] = weakref.ref(tensor), self.count, internals.version_of(tensor)
            kinds.append((tensor.dtype, type(tensor.grad_fn)) if packs else tensor.dtype)
        if len(tensors) > 1:  # where a tensor is split may depend on the values of another
            kinds.extend(map(storage.layout_of, filter(storage.is_plain, tensors)))
        return tensors, kinds

    def alive(self) -> list[Tensor]:
        return [tensor for ref, _, _ in self.known.values() if (tensor := ref()) is not None]


class Entry(NamedTuple):
    """All that must be equal for a function call to count as the same."""

    function: Any
    arguments: list[Any]
    nodes_before: int  # autograd's, since the layer began
    nodes_after: int
    results: list[Any]
    packs: int


class Touched(NamedTuple):
    """What a function call had to do with the tape."""

    operators: range  # in `tape.nodes`
    fresh: list[weakref.ref[torch.UntypedStorage]]  # of its arguments from outside, which a view leaves off the tape
    made: list[Value | None]  # of what it saved, and then of its results


class Journal:
    """Written beside a tape. It holds no tensor."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.numbering = Numbering()
        self.entries: list[Entry] = []
        self.touched: list[Touched] = []
        self.outputs: list[Any] = []
        self.regular = True  # every operator ran inside one of the entries, and nothing else can have happened
        self._first_node = internals.nodes_created()
        self._reached = 0, 0

    def note(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> Any:
        """Run a function, and write it down."""
        tape, numbering = self.tape, self.numbering
        (operators, packs), before = self._reached, internals.nodes_created() - self._first_node
        self.regular = (
            self._reached == (len(tape.nodes), len(tape.saved))
            and internals.count_modes() == 1
            and function != _GET_DATA
            and getattr(function, "__name__", "") not in _READ_LENGTHS
            and (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"
            and not internals.under_transform()
        )
        if not self.regular:
            return function(*args, **(kwargs or {}))
        key = describe_call(numbering, args, kwargs)
        fresh, numbering.fresh = numbering.fresh, []
        self.regular = False  # if it raises
        result = function(*args, **(kwargs or {}))
        tensors, kinds = numbering.note_results(result, len(tape.saved) - packs)
        if all(map(_is_ordinary, tensors)):
            self.regular = True
            after, self._reached = internals.nodes_created() - self._first_node, (len(tape.nodes), len(tape.saved))
            slots = [*(slot for _, slot in tape.saved[packs:]), *map(tape.slots.find, tensors)]
            given = [weakref.ref(tensor.untyped_storage()) for tensor in fresh]
            made = [None if slot is None else slot.value for slot in slots]
            self.entries.append(Entry(function, key, before, after, kinds, len(tape.saved) - packs))
            self.touched.append(Touched(range(operators, len(tape.nodes)), given, made))
        return result

    def close(self, outputs: list[Tensor]) -> None:
        self.regular = self.regular and self._reached == (len(self.tape.nodes), len(self.tape.saved))
        self.outputs = self.numbering.describe(outputs, [internals.nodes_created() - self._first_node])


def describe_call(numbering: Numbering, args: Any, kwargs: dict[str, Any] | None) -> list[Any]:
    key = numbering.describe(args, [])
    return numbering.describe(kwargs.values(), [*key, *kwargs]) if kwargs else key


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in _TENSORS and storage.is_plain(tensor) and not tensor.is_inference()
