"""The backward's half of a schedule: for each tensor that autograd asks for, the nodes to run and the values to free.

A value is recomputed when autograd first asks for it or for something made from it, and freed after its last use. Uses
are counted before anything runs, so no node runs twice in one backward. Recomputing a whole layer at the first request
would be simpler, but `selective` would then peak as high as `full`.

The order of the requests is autograd's, and differs for a backward that wants only some gradients. So the answers form
a tree: each `Request` holds those that have followed it. A steady backward only walks down one branch.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

Entry = tuple[int, ...] | int | None
RERUN = 0  # the entry that is set aside for running the whole layer again
_ORDERS_KEPT = 8  # about this many orders of requests are remembered for a schedule


class Dataflow(NamedTuple):
    inputs: Sequence[tuple[int, ...]]  # of each node
    makers: list[int | None]  # the node of each value
    wholes: dict[int, int]  # for a node that is part of a call, the node that makes the same products and more
    from_earlier_layers: frozenset[int]


class Instruction(NamedTuple):
    """Running one node. The *frame* is a list with a place for each value's tensor."""

    node: int
    fetched: tuple[int, ...]  # from residuals into the frame, before the node runs
    read: Callable[[list[Any]], Sequence[Any]]  # picks its inputs out of the frame
    made: tuple[int, ...]
    freed: tuple[int, ...]
    spent: frozenset[int]  # the inputs that nothing else has or will read, which it may therefore overwrite


class Request:
    instructions: Sequence[Instruction] = ()
    from_earlier_layers: Sequence[int] = ()  # must be in the frame first; at the start, all that will be asked for
    is_held = False  # the value that is asked for has a residual
    takes_work = False  # one of the three above
    is_last_use = False
    is_read_later = False  # by a node that has yet to run

    def __init__(self) -> None:
        self.following: dict[int, Request] = {}  # by what is asked for: see `RequestPlanner.answer`


class Requests:
    """The trees of one schedule. There is one for each set of dropped tensors and residuals that a backward met."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.starts: dict[tuple[tuple[int, ...], tuple[int, ...]], Request] = {}
        self.size = 0

    def start(self, wanted: tuple[int, ...], held: tuple[int, ...]) -> Request:
        if (request := self.starts.get((wanted, held))) is None:
            request = Request()
            uses = RequestPlanner(self.flow, wanted, held).uses
            request.from_earlier_layers = sorted(self.flow.from_earlier_layers.intersection(uses))
            self.count_one()
            self.starts[wanted, held] = request
        return request

    def count_one(self) -> None:
        self.size += 1
        if self.size > _ORDERS_KEPT * len(self.flow.makers):
            self.starts, self.size = {}, 0


class RequestPlanner:
    """Plays a backward on numbers alone. `wanted` has a value for each reader that is expected to ask."""

    def __init__(self, flow: Dataflow, wanted: Iterable[int], held: Iterable[int]) -> None:
        self.flow, self.held = flow, frozenset(held)
        self.uses: dict[int, int] = {}
        self.pending: dict[int, list[int]] = {}  # each node that has yet to run, with those of its products needed
        self.merged: dict[int, int] = {}  # the values that a whole call will make in place of their own node
        self.recomputed: set[int] = set()
        self.given: set[int] = set()  # to a reader, who may still have them
        self._expect(list(wanted))
        for part in sorted(self.pending.keys() & flow.wholes.keys()):
            self._merge(part)

    def answer(self, asked: int) -> Request:
        """`asked` is a value, or `~value` if its reader was not expected, or `RERUN` to run that node ahead of time."""
        request, value = Request(), max(asked, ~asked)
        if asked < 0:  # a custom Function may read its saved tensors twice
            self._expect([value])
        request.instructions = self._recompute([value] if asked != RERUN else [*self.pending.get(RERUN, ())])
        read = {value, *(source for step in request.instructions for source in self.flow.inputs[step.node])}
        request.from_earlier_layers = sorted(read & self.flow.from_earlier_layers)
        if asked != RERUN:
            self.given.add(value)
            request.is_held, request.is_last_use = value in self.held, self._use(value)
            readers = () if request.is_last_use else self.pending
            request.is_read_later = any(value in self.flow.inputs[node] for node in readers)
        request.takes_work = bool(request.instructions or request.from_earlier_layers or request.is_held)
        return request

    def _maker_of(self, value: int) -> int | None:
        return None if value in self.held else self.merged.get(value, self.flow.makers[value])

    def _expect(self, values: list[int]) -> None:
        for value in values:  # the list grows on the way
            self.uses[value] = self.uses.get(value, 0) + 1
            if self.uses[value] == 1 and (node := self._maker_of(value)) is not None:
                if node not in self.pending:
                    values += self.flow.inputs[node]
                self.pending.setdefault(node, []).append(value)

    def _merge(self, part: int) -> None:
        """A dropout's mask has a node of its own, which is not needed where the dropout's result is recomputed too."""
        if (whole := self.flow.wholes[part]) in self.pending:
            products = self.pending.pop(part)
            self.merged.update(dict.fromkeys(products, whole))
            self.pending[whole] += products
            for value in self.flow.inputs[part]:
                self._use(value)

    def _use(self, value: int) -> bool:
        """Whether that was its last use."""
        self.uses[value] -= 1
        if self.uses[value]:
            return False
        del self.uses[value]
        self.recomputed.discard(value)
        return True

    def _recompute(self, values: list[int]) -> list[Instruction]:
        nodes: dict[int, list[int]] = {}
        for value in values:  # the list grows on the way
            if value not in self.recomputed and (node := self._maker_of(value)) in self.pending:
                nodes[node] = self.pending.pop(node)
                values += self.flow.inputs[node]
        fetched: set[int] = set()  # once in each request, since a hook may have changed a weight since the last
        return [self._instruction(node, nodes[node], fetched) for node in sorted(nodes)]

    def _instruction(self, node: int, made: list[int], fetched: set[int]) -> Instruction:
        inputs = self.flow.inputs[node]
        new = [value for value in dict.fromkeys(inputs) if value in self.held and value not in fetched]
        fetched.update(new)
        private = self.recomputed.intersection(inputs) - self.given
        freed = [value for value in inputs if self._use(value)]
        self.recomputed.update(made)
        for value in made:
            self.merged.pop(value, None)
        return Instruction(node, tuple(new), _picker(inputs), tuple(made), tuple(freed), frozenset(private & {*freed}))


def _picker(places: tuple[int, ...]) -> Callable[[list[Any]], Sequence[Any]]:
    """With a single index, `itemgetter` would give the item and not a sequence."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
