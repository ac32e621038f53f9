"""The parts that `selective:NAME` names in one layer."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Parts:
    """As paths of the layer's submodules."""

    core: bool = False  # the attention core, which is found in the graph
    modules: tuple[str, ...] = ()
    between_matmuls: tuple[str, ...] = ()  # only what is cheap in these
    spans: tuple[tuple[str, str], ...] = ()  # all that runs from one submodule to another
    feeding: tuple[str, ...] = ()  # these, and the cheap calls that follow them

    def __or__(self, other: Parts) -> Parts:
        return Parts(
            self.core or other.core,
            self.modules + other.modules,
            self.between_matmuls + other.between_matmuls,
            self.spans + other.spans,
            self.feeding + other.feeding,
        )
