"""The steps that a plan must fit: the one that was given, and those of its variations that allocate otherwise."""

from __future__ import annotations

from ckpt.memory.tracer import Tracer
from ckpt.simulation.contents import ROUTING
from ckpt.simulation.variations import Padding, Routing, Variation


def cases_of(given: Tracer) -> list[Tracer]:
    """The given step first. One that reads no values, as most with no mask and no experts, is the only case."""
    cases = [given]

    def add(variation: Variation) -> bool:
        """False if the step refuses such a batch."""
        tracer = given.varied(variation)
        try:
            sizes = _sizes(tracer)
        except Exception:  # a model's checks of its input raise whatever they like
            return False
        if sizes not in map(_sizes, cases):
            cases.append(tracer)
        return True

    padded = Variation()
    for padding in (Padding.ONE_TOKEN, Padding.NONE) if given.plain.reads_batch else ():
        variations = (Variation(padding, masks_only=masks_only) for masks_only in (False, True))
        if (accepted := next(filter(add, variations), None)) and padding is Padding.ONE_TOKEN:
            padded = accepted
    if ROUTING in given.plain.assumptions:
        for routing in (Routing.MOST_TO_LAST, Routing.MOST_TO_FIRST, Routing.ALL_TO_FIRST):
            add(padded._replace(routing=routing))
    return cases


def describe(variation: Variation) -> str:
    if variation.routing is not Routing.EVEN:
        return "a batch whose tokens go to a few experts"
    if variation.padding is Padding.NONE:
        return "a batch with no padding"
    return "a padded batch (if none ever is, pass no mask)"


def _sizes(tracer: Tracer) -> list[int]:
    return [block.nbytes for block in tracer.plain.log.blocks]
