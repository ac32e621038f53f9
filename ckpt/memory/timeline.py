"""A step cut into phases at its layers, for `measure` and `estimate` alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Event = Literal["start", "enter", "exit", "forward", "backward", "done", "optimizer", "end"]


class Mark(NamedTuple):
    """An event in a step. `enter` and `exit` bound a layer's forward, and `backward` and `done` its backward.

    Of the whole step, `forward` is the end of the forward, and `optimizer` the end of the backward.
    """

    event: Event
    layer: int = -1


class Phase(NamedTuple):
    """The interval from one mark to the next, with its bytes."""

    mark: Mark
    allocated: int  # at the mark
    peak: int


@dataclass(frozen=True)
class Timeline:
    phases: Sequence[Phase]
    names: Sequence[str]  # of the layers

    @property
    def peak(self) -> int:
        return max(phase.peak for phase in self.phases)

    @property
    def activations(self) -> int:
        return self.phases[self._index("forward")].allocated - self.phases[0].allocated

    @property
    def head(self) -> Sequence[Phase]:
        """From the last layer's forward to its backward. Empty if no layer was seen."""
        end = self._index("forward")
        return self.phases[end - 1 : end + 1] if self.phases[end - 1].mark.event == "exit" else ()

    @property
    def most_in_a_layer(self) -> int:
        """The most bytes that any layer's backward allocates above what it started with."""
        return max((phase.peak - phase.allocated for phase in self.phases if phase.mark.event == "backward"), default=0)

    @property
    def floor(self) -> int:
        """The peak once the layers' backward is over, which no policy changes."""
        last = self._index("optimizer")
        return max(phase.peak for phase in self.phases[last - (self.phases[last - 1].mark.event == "done") :])

    @property
    def place_of_peak(self) -> str:
        top = max(reversed(self.phases), key=lambda phase: phase.peak)
        event, layer = top.mark
        if event in ("optimizer", "end"):
            return "the optimizer's step" if top.peak > top.allocated else "the end of the backward"
        if any(top is phase for phase in self.head):
            return "the head and the loss"
        if event in ("enter", "backward"):
            return f"the {'forward' if event == 'enter' else 'backward'} of {self.names[layer]}"
        if event == "done":
            return f"the backward below {self.names[layer]}"
        return "the backward" if event == "forward" else "the forward"

    def _index(self, event: Event) -> int:
        return next(index for index, phase in enumerate(self.phases) if phase.mark.event == event)
