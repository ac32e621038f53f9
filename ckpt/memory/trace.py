"""A traced step: the allocation log, read as a timeline, by category, and as what each layer keeps."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ckpt.memory.layer_hooks import LayerHooks
from ckpt.memory.policy_state import PolicyState
from ckpt.memory.timeline import Mark, Phase, Timeline
from ckpt.simulation.allocation_log import AllocationLog, Block
from ckpt.simulation.reserved import Ticks, reserved_for

CATEGORIES = (
    "parameters", "buffers", "optimizer", "gradients", "others", "gathered", "activations",
    "recompute", "logits", "temporaries", "optimizer temporaries", "workspaces",
)  # fmt: skip


class States(NamedTuple):
    parameters: int
    buffers: int
    gradients: int
    optimizer: int
    others: int  # what the step reads and the model does not own
    at_start: int  # those of them that are there when the step begins
    stored: Sequence[Block]  # what else the step before left allocated, such as an output that it put on the model


class ComputeCost(NamedTuple):
    seconds: float
    flops: int

    def extra_over(self, plain: ComputeCost) -> tuple[float, float]:
        """The extra time and the extra FLOPs, as fractions of `plain`'s."""
        return self.seconds / plain.seconds - 1, self.flops / plain.flops - 1 if plain.flops else 0.0


class Trace:
    def __init__(
        self,
        log: AllocationLog,
        states: States,
        hooks: LayerHooks,
        attached: PolicyState,
        inputs: Sequence[Block | None],
        saved_for: Mapping[Block, str],
        assumptions: tuple[str, ...],
        reads_batch: bool,
    ) -> None:
        """`saved_for` names the autograd node that holds a block, or has "" for one that the engine rebuilds from."""
        self.log, self.attached, self.assumptions = log, attached, assumptions
        self.states, self.reads_batch = states, reads_batch
        self.logits, self.cache = hooks.logits, hooks.cache
        self.is_cross_entropy = hooks.is_cross_entropy
        self.one_sequence, self.is_long = hooks.one_sequence, hooks.is_long
        self.inputs, self.saved_for = inputs, saved_for
        marks = cast(list[tuple[Mark, int]], log.marks)
        events = [mark.event for mark, _ in marks]
        self.marks = marks[len(events) - 1 - events[::-1].index("start") :]
        self.ticks = {mark.event: tick for mark, tick in self.marks}  # the last of each event
        self.start, self.end = self.ticks["start"], self.ticks["end"]
        allocated = log.allocated()
        stored = sum(block.nbytes for block in states.stored)
        self.allocated = allocated[: self.end + 1] + (states.at_start + stored - allocated[self.start])
        self.timeline = Timeline(_phases(self.marks, self.allocated), hooks.names)
        # A policy may be put on in the middle of training, so its first forward counts with all the states there.
        first = marks[: events.index("forward") + 1]
        self.first_forward = _phases(first, allocated + (states.at_start + stored - allocated[first[0][1]]))
        self.first_peak = max(phase.peak for phase in self.first_forward)
        if attached.policy.kind == "auto":  # its earlier steps ran whole, and chose otherwise
            self.first_peak = int(self.allocated[first[0][1] : self.start].max())
        replaced = sum(block.nbytes for block in states.stored if block.died < self.ticks["forward"])
        first_kept = int(allocated[first[-1][1]] - allocated[first[0][1]])
        self.first_surplus = max(first_kept - replaced - self.timeline.activations, 0)
        self.work = ComputeCost(sum(log.seconds[self.start : self.end]), sum(log.flops[self.start : self.end]))

    def reserved(self) -> int:
        """The most bytes that CUDA's caching allocator would reserve."""
        first = {mark.event: tick for mark, tick in reversed(cast(list[tuple[Mark, int]], self.log.marks))}
        steps = (Ticks(at["start"], at["forward"], at["optimizer"], at["end"]) for at in (first, self.ticks))
        return reserved_for(self.log.blocks, *steps)

    @functools.cached_property
    def kept(self) -> dict[int, list[Block]]:
        """By layer, what the forward leaves allocated. A tensor between two layers belongs to the one that reads it."""
        ticks = [tick for _, tick in self.marks]
        entered = [mark.layer for mark, _ in self.marks if mark.event == "enter"]
        readers = dict(zip(self.inputs, entered, strict=True))
        kept = collections.defaultdict(list)
        for block in self.log.blocks:
            if self.start < block.born < self.ticks["forward"] <= block.died and block.nbytes and not block.role:
                made_in = self.marks[bisect.bisect_left(ticks, block.born) - 1][0]
                if block in readers or made_in.event == "enter":
                    kept[readers.get(block, made_in.layer)].append(block)
        return kept

    @functools.cached_property
    def by_category(self) -> dict[str, NDArray[np.int64]]:
        """The bytes during each tick of the step."""
        blocks = collections.defaultdict(list, activations=list(self.states.stored))
        for block in self.log.blocks:
            if block.died >= self.start and (block.role or block.born >= self.start):
                blocks[self._category(block)].append(block)
        return {name: self.log.allocated(blocks[name])[self.start : self.end + 1] for name in CATEGORIES}

    def _category(self, block: Block) -> str:
        if block.role or block.replayed:
            return block.role or "recompute"
        if block.born > self.ticks["optimizer"]:
            return "optimizer temporaries"
        if self.logits is not None and block.shape[-1:] == self.logits[0][-1:] and not self._in_layer(block.born):
            return "logits"
        return "activations" if block.born < self.ticks["forward"] <= block.died else "temporaries"

    def _in_layer(self, tick: int) -> bool:
        index = bisect.bisect_left(self.marks, tick, key=lambda entry: entry[1])
        return self.marks[index - 1][0].event in ("enter", "backward")


def _phases(marks: Sequence[tuple[Mark, int]], allocated: NDArray[np.int64]) -> list[Phase]:
    pairs = itertools.pairwise(marks)
    return [Phase(mark, int(allocated[tick]), int(allocated[tick : end + 1].max())) for (mark, tick), (_, end) in pairs]
