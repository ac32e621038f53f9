"""A step cut into stretches at its layers, for `measure` and `estimate` alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Event = Literal["start", "enter", "exit", "forward", "backward", "done", "optimizer", "end"]


class Mark(NamedTuple):
    """`enter` and `exit` bound a layer's forward, and `backward` and `done` its backward."""

    event: Event
    layer: int = -1


class Stretch(NamedTuple):
    """From a mark to the next."""

    mark: Mark
    allocated: int  # at the mark
    peak: int


@dataclass(frozen=True)
class Course:
    stretches: Sequence[Stretch]
    names: Sequence[str]  # of the layers

    @property
    def peak(self) -> int:
        return max(stretch.peak for stretch in self.stretches)

    @property
    def activations(self) -> int:
        return self.stretches[self._index("forward")].allocated - self.stretches[0].allocated

    @property
    def head(self) -> Sequence[Stretch]:
        """From the last layer's forward to its backward. Empty if no layer was seen."""
        end = self._index("forward")
        return self.stretches[end - 1 : end + 1] if self.stretches[end - 1].mark.event == "exit" else ()

    @property
    def floor(self) -> int:
        """The peak once the layers' backward is over, which no policy changes."""
        last = self._index("optimizer")
        return max(stretch.peak for stretch in self.stretches[last - (self.stretches[last - 1].mark.event == "done") :])

    @property
    def place_of_peak(self) -> str:
        top = max(reversed(self.stretches), key=lambda stretch: stretch.peak)
        event, layer = top.mark
        if event in ("optimizer", "end"):
            return "the optimizer's step" if top.peak > top.allocated else "the end of the backward"
        if any(top is stretch for stretch in self.head):
            return "the head and the loss"
        if event in ("enter", "backward"):
            return f"the {'forward' if event == 'enter' else 'backward'} of {self.names[layer]}"
        if event == "done":
            return f"the backward below {self.names[layer]}"
        return "the backward" if event == "forward" else "the forward"

    def _index(self, event: Event) -> int:
        return next(index for index, stretch in enumerate(self.stretches) if stretch.mark.event == event)
