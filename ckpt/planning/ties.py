"""Values that a plan keeps or drops together, since another batch may trade one for another.

A plan that kept the first expert's result and not the second's would hold a fair share of the tokens in one step, and
all of them in the next. The sum over all experts is the same for any routing.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence

from ckpt.integrations.attention import fused_operator
from ckpt.plans import ValueName
from ckpt.simulation.variations import Routing, Variation

Sizes = Mapping[ValueName, int]  # of one layer's values, in the order in which they are made
# Under even routing, like values of two experts differ by one token's bytes at most: three tokens against two.
_ALIKE = 1.5


def find(sizes: Sizes, others: Sequence[tuple[Variation, Sizes]]) -> dict[ValueName, ValueName]:
    """For each value that goes with another, that other. `others` has the sizes in the step's other cases."""
    skewed = [other for variation, other in others if variation.routing is not Routing.EVEN]
    even = [sizes, *(other for variation, other in others if variation.routing is Routing.EVEN)]
    routed = {name for other in skewed for name in sizes if all(other.get(name) != case.get(name) for case in even)}
    return _across_experts(sizes, routed) | _across_kernels(sizes, even[1:])


def _across_experts(sizes: Sizes, routed: set[ValueName]) -> dict[ValueName, ValueName]:
    """Experts are numbered submodules, or turns of a loop in one module. Sizes tell a turn's matmuls apart."""
    families = collections.defaultdict(list)
    for name in filter(routed.__contains__, sizes):
        path, operator, _, result = name
        families[*(step for step in path.split(".") if not step.isdigit()), operator, result].append(name)
    tied: dict[ValueName, ValueName] = {}
    for names in families.values():
        for smaller, name in itertools.pairwise(sorted(names, key=sizes.__getitem__)):
            if sizes[name] <= _ALIKE * sizes[smaller]:
                tied[name] = tied.get(smaller, smaller)
    return tied


def _across_kernels(sizes: Sizes, others: Sequence[Sizes]) -> dict[ValueName, ValueName]:
    """With a mask, attention may get another kernel. Its results are then kept wherever the first kernel's are."""
    leaders: dict[tuple[str, int, bool], ValueName] = {}
    tied = {}
    for name in dict.fromkeys(itertools.chain(sizes, *others)):
        path, operator, occurrence, result = name
        if fused_operator("::".join(operator.split(".")[:2])):  # from aten.name.overload
            place = path, occurrence, result == 0  # the output, or else the statistics and the random state
            if name in sizes:
                leaders.setdefault(place, name)
            elif place in leaders:
                tied[name] = leaders[place]
    return tied
