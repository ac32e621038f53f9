"""A layer's routine: the graph that its tape came to, with no tensors, for the calls that do the same.

Values and operators are known by their places in it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ckpt.engine.capture.tape import Tape
from ckpt.engine.graph.op_info import Kind, OpInfo
from ckpt.engine.graph.storage import Layout
from ckpt.engine.graph.values import Blank, OpNode, Read, Reads, Value, reachable
from ckpt.engine.journal import Entry, Journal
from ckpt.engine.runtime.randomness import Draw

_MOST_OPERATORS = 1000  # working out what each saved value needs takes their square


class Step(NamedTuple):
    """One function call."""

    entry: Entry
    keeps: list[tuple[int, int]]  # a place among its fresh arguments, saved tensors and results, and the value there
    packs: list[tuple[Layout | None, int | None]]  # of each saved tensor, with its value if it is dropped
    draw: int | None
    settings: list[Any] | None  # those that its kernels depend on
    operators: list[tuple[str, OpInfo]]


class Operator(NamedTuple):
    node: OpNode  # its arguments read places among `inputs`
    inputs: list[int]
    # For a call that needs no care: each tensor argument's position, its value, and its window if it is another.
    reads: list[tuple[int, int, Layout | None]] | None
    overwrites: list[int]  # places among `inputs`
    outputs: list[tuple[int, int]]  # a position in the result, and its value
    draw: int | None


class _Irregular(Exception):
    pass


class Routine:
    def __init__(self, tape: Tape, journal: Journal) -> None:
        """Call it once the tape is settled."""
        dropped = [saved.value for ref, _ in tape.saved if (saved := ref()) is not None and saved.value is not None]
        needed = reachable(dropped)
        _draw_masks_with_their_results(needed)
        values = [value for value in tape.slots.values if value in needed]
        place = {value: index for index, value in enumerate(values)}
        nodes = sorted({value.node for value in values if isinstance(value.node, OpNode)}, key=lambda node: node.order)
        draws = list({node.draw: None for node in nodes if node.draw is not None})
        self.operators = [_operator(node, place, draws) for node in nodes]
        self.draws = [(draw.info, draw.generator) for draw in draws]
        # The replay of such a draw would not notice that another thread had moved the generator just before it.
        self.needs_one_thread = any(draw.info.generator is not None for draw in draws)
        self.steps = _steps(tape, journal, place, draws)
        self.outputs = journal.outputs

        self.geometries = [value.layout for value in values]
        self.is_saved = [value.saved for value in values]
        self.is_weight = [value.weight for value in values]
        self.copied = [place[value] for value in values if value.keep is not None and value.keep.copied]
        self.uses = [0] * len(values)
        for value in (*dropped, *(source for node in nodes for source in node.inputs)):
            self.uses[place[value]] += 1
        # For each dropped value: the operators that rebuild it, as bits, and the kept values that they read.
        self.needs = {place[value]: _needs(value, nodes, place) for value in set(dropped)}
        rebuilt = sum(value.nbytes for value in set(dropped) if value.node is not None)
        self.spared = rebuilt - sum(v.nbytes for v in values if v.node is None and not (v.weight or v.saved))

        held: set[int] = set()
        for step in self.steps:
            held.update(index for _, index in step.keeps)
            if not all(held.issuperset(self.needs[index][1]) for _, index in step.packs if index is not None):
                raise _Irregular  # it is rebuilt from a tensor that never leaves some function
        if not {place.get(slot.value) for slot in tape.slots.entered}.issuperset(self.copied):
            raise _Irregular

    @staticmethod
    def of(tape: Tape, journal: Journal) -> Routine | None:
        """None if the layer does anything that only a tape can follow."""
        slots = tape.slots
        if slots.doubt is not None or tape.reads_values or slots.reshaped:
            return None
        if len(tape.nodes) > _MOST_OPERATORS or any(slot.overwritten for slot in slots.entered):
            return None
        if sum(count + 1 for count in tape.counts.values()) != len(tape.nodes):  # some are never replayed
            return None
        try:
            return Routine(tape, journal)
        except _Irregular:
            return None


def _draw_masks_with_their_results(needed: set[Value]) -> None:
    """A dropout mask has a node of its own, which would draw once more where the result is rebuilt as well."""
    drawn = [(value, node) for value in needed if isinstance(node := value.node, OpNode) and node.info.masks]
    whole: dict[Draw | None, OpNode] = {node.draw: node for _, node in drawn if node.inputs and node.draw is not None}
    for value, node in drawn:
        value.node = whole.get(node.draw, node)


def _needs(value: Value, nodes: Sequence[OpNode], place: dict[Value, int]) -> tuple[int, list[int]]:
    sources = reachable([value])
    run = {source.node for source in sources}
    kept = [place[source] for source in sources if source.node is None]
    return sum(1 << index for index, node in enumerate(nodes) if node in run), kept


def _steps(tape: Tape, journal: Journal, place: dict[Value, int], draws: list[Draw]) -> list[Step]:
    steps, packs = [], iter(tape.saved)
    for entry, (operators, fresh, made) in zip(journal.entries, journal.touched, strict=True):
        nodes = [tape.nodes[index] for index in operators]
        touched = [*(tape.slots.value_in(ref()) for ref in fresh), *made]
        saved = [next(packs)[0]() for _ in range(entry.packs)]
        dropped = [None if item is None else item.value for item in saved]
        later = tape.nodes[operators.stop].order if operators.stop < len(tape.nodes) else float("inf")
        if any(value and value.node and value.node.order >= later for value in dropped):
            raise _Irregular  # a later function overwrites it
        drawn = [node.draw for node in nodes if node.draw is not None]
        replayed = [draws.index(draw) for draw in drawn if draw in draws]
        if replayed and len(drawn) > 1:
            raise _Irregular
        settings = [(node.settings or tape.settings).values for node in nodes if node.info.kind is not Kind.CHEAP]
        steps.append(
            Step(
                entry,
                [(at, place[value]) for at, value in enumerate(touched) if value in place and value.node is None],
                [
                    (item.layout, place[value]) if item and value else (None, None)
                    for item, value in zip(saved, dropped, strict=True)
                ],
                replayed[0] if replayed else None,
                settings[0] if settings else None,
                [(node.path, node.info) for node in nodes],
            )
        )
    return steps


def _by_position(item: Any, inputs: list[Value]) -> Any:
    if type(item) is Reads:
        return Reads(_by_position(entry, inputs) for entry in item)
    return Read(inputs.index(item.value), item.layout) if type(item) is Read else item


def _operator(node: OpNode, place: dict[Value, int], draws: list[Draw]) -> Operator:
    args = [_by_position(item, node.inputs) for item in node.args]
    kwargs = {key: _by_position(item, node.inputs) for key, item in node.kwargs.items()}
    blank = OpNode(node.layer, node.path, node.info, args, kwargs)
    blank.writes, blank.grad, blank.settings = node.writes, node.grad, node.settings
    reads = [
        (at, place[item.value], None if item.value.node and item.layout == item.value.layout else item.layout)
        for at, item in enumerate(node.args)
        if type(item) is Read
    ]
    needs_care = node.writes or node.grad or node.draw or node.settings or len(reads) < len(node.inputs)
    made = ((position, ref()) for position, ref in node.outputs)
    return Operator(
        blank,
        [place[value] for value in node.inputs],
        None if needs_care or any(type(item) in (Blank, Reads) for item in node.args) else reads,
        [node.inputs.index(value) for value in node.overwrites],
        [(position, place[value]) for position, value in made if value in place and value.node is node],
        None if node.draw is None else draws.index(node.draw),
    )
