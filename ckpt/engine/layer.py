"""What lasts from call to call: a stack's options, and what each of its layers has shown of itself."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ckpt.compat import distributed
from ckpt.engine.capture.tape import Tape
from ckpt.engine.graph.op_info import OpInfo
from ckpt.engine.graph.values import Name, Value
from ckpt.engine.habit import Habit
from ckpt.engine.parallel.agreement import require_agreement
from ckpt.engine.parts import Parts
from ckpt.engine.runtime.handover import Handover
from ckpt.engine.runtime.randomness import is_capturing
from ckpt.engine.runtime.residual import SavedTensorHooks
from ckpt.engine.runtime.saved import Group
from ckpt.errors import RecomputeWarning
from ckpt.integrations.attention import UNFUSED
from ckpt.plans import Plan
from ckpt.policy import Policy


class Notices:
    """Warns once per cause for a whole model, and remembers the causes for reports."""

    def __init__(self, given: dict[str, str] | None = None) -> None:
        self.given = dict(given or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Notices, (self.given,)

    def warn(self, code: str, message: str) -> None:
        if code not in self.given:
            self.given[code] = message
            warnings.warn(message, RecomputeWarning, stacklevel=3)


@dataclass(eq=False)
class Stack:
    policy: Policy
    engine: str
    check: str
    notices: Notices
    split: SavedTensorHooks | None = None
    compares_handovers: bool = False
    keeps_to_routines: bool = True  # until one layer leaves its own, which costs that call some memory
    open_group: weakref.ref[Group] | None = None
    agreed: frozenset[tuple[str, str]] = frozenset()  # process groups, each with what all its ranks will add

    def __post_init__(self) -> None:
        self.group_size = (self.policy.count or 1) if self.policy.kind == "uniform" else 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "open_group": None, "agreed": frozenset()}

    def agree_with(self, peers: Iterable[Any], layer: str, addition: str = "gathers") -> None:
        """Before the backward first adds a collective on one of these process groups."""
        for group in map(distributed.process_group, filter(lambda given: given is not None, peers)):
            if (group.group_name, addition) not in self.agreed and not is_capturing():
                require_agreement(group, layer, str(self.policy), addition)
                self.agreed |= {(group.group_name, addition)}

    def offer(self, group: Group, handover: Handover) -> None:
        group.handover = handover
        self.open_group = weakref.ref(group)

    def join(self, inputs: Sequence[Tensor], layer: str) -> tuple[Group, list[tuple[Tensor, Value]]]:
        """The group for a layer with these inputs, and those of them that the group can rebuild."""
        group = self.open_group() if self.open_group is not None else None
        if group is not None and (handover := group.handover) is not None:
            group.handover = None
            if handed_over := handover.match(inputs):
                if handover.units:
                    self.agree_with((unit.peers for unit in handover.units), layer)
                return group, handed_over
            if handover.weights_freed:
                self.notices.warn(
                    "freed-weights",
                    f"{layer}: {self.policy} keeps this layer's input, as the weights of the layer before were freed "
                    "after its forward and cannot be gathered for a rebuild. Call fully_shard on each layer, or use "
                    "full.",
                )
            self.compares_handovers = self.compares_handovers or handover.unseen_write
        return Group(), []


@dataclass
class Experience:
    """Bounded by the layer's code: nothing here grows with shapes or steps."""

    paths: dict[int, str] = field(default_factory=dict)
    seen: set[tuple[str, OpInfo]] = field(default_factory=set)
    decisions: dict[Name, bool] = field(default_factory=dict)
    habit: Habit = field(default_factory=Habit)
    stale: bool = True  # the layer has run operators that the decisions do not cover
    doubt: str | None = None
    always_check: bool = False
    holds_units: bool = False  # some submodule is a unit of FSDP
    attention: set[str] = field(default_factory=set)
    engine: str = "none"
    why: str = "it has not run with gradients yet"


class Layer:
    def __init__(self, name: str, stack: Stack, parts: Parts | None, index: int = 0) -> None:
        self.name, self.stack, self.parts, self.index = name, stack, parts, index
        self.experience = Experience()
        plans = stack.policy.layers[index : index + 2] if isinstance(stack.policy, Plan) else ()
        self.plan = plans[0] if plans else None
        self.next_drops_input = len(plans) == 2 and plans[1].drops_input
        # Whether it keeps some of its own values. If not, a rerun does as well as a replay.
        self.selective = self.plan.keeps != "input" if self.plan else stack.policy.kind == "selective"
        self.listed = frozenset(self.plan.listed) if self.plan and self.plan.keeps == "listed" else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Layer, (self.name, self.stack, self.parts, self.index)  # a copy has other submodules, and learns anew

    @property
    def may_repeat(self) -> bool:
        """Whether a call needs nothing of the tape but its own graph."""
        stack, known = self.stack, self.experience
        alone = stack.group_size == 1 and not self.next_drops_input and not (self.plan and self.plan.drops_input)
        usual = stack.split is None and stack.engine != "rerun" and stack.check != "always"
        return alone and usual and stack.keeps_to_routines and known.doubt is None and not known.always_check

    def join(self, inputs: Sequence[Tensor]) -> tuple[Group, list[tuple[Tensor, Value]]]:
        """The group for a call with these inputs, and those of them that earlier layers can rebuild."""
        if self.plan is None or self.plan.grouped:
            return self.stack.join(inputs, self.name)
        handed_over = self.stack.join(inputs, self.name)[1] if self.plan.rebuilds else []
        for _, value in handed_over:
            value.rebuilds = value.rebuilds or self.plan.rebuilds
        return Group(), handed_over

    def hands_over(self, group: Group) -> bool:
        return self.next_drops_input or group.length < self.stack.group_size

    def stand_aside(self, code: str, cause: str, remedy: str) -> None:
        self.experience.engine, self.experience.why = "none", cause
        self.stack.notices.warn(code, f"{self.name}: {self.stack.policy} saves nothing here, as {cause}. {remedy}")

    def learn(self, tape: Tape, doubt: str | None, reran: bool) -> None:
        known, stack = self.experience, self.stack
        novel = not known.seen.issuperset(tape.counts)
        known.seen.update(tape.counts)
        known.stale = novel and not known.stale
        known.doubt = known.doubt or tape.slots.doubt
        known.always_check = known.always_check or tape.slots.unseen_write
        known.engine = "rerun" if reran else "replay"
        if stack.engine != "auto" and known.engine == stack.engine:
            known.why = f"engine={stack.engine!r} was asked for"
        elif reran:
            known.why = doubt or ""
        elif known.doubt is not None:
            known.why = f"{known.doubt}, and what that touches is kept"
        else:
            known.why = "the tape sees every kernel"

        if tape.altered:
            self.stand_aside(
                "outer-mode",
                "a dispatch mode around the layer changes results, so they are kept and not recomputed",
                "Enter that mode inside the layer, or leave it off while training.",
            )
        elif doubt is not None and not reran and tape.slots.careful:
            remedy = "Leave engine='auto'" if stack.engine == "replay" else "Write to buffers with torch's operators"
            stack.notices.warn(
                "kept-opaque",
                f"{self.name}: {stack.policy} keeps more than the layer's input, as {doubt}. "
                f"{remedy}, so that the layer can be run again.",
            )
        if self.parts is not None and self.parts.core and tape.slots.careful and UNFUSED not in known.attention:
            self._warn_of_no_core()

    def warn_of_nothing_to_drop(self, doubt: str) -> None:
        if self.selective and self.parts is None and self.listed is None:
            self.stack.notices.warn(
                "nothing-reachable",
                f"{self.name}: {self.stack.policy} saves nothing here, as all that the layer saves comes from kernels "
                f"that the tape cannot replay ({doubt}). Use full or block:K, which run the layer again.",
            )

    def _warn_of_no_core(self) -> None:
        if kernels := sorted(self.experience.attention):
            self.stack.notices.warn(
                "fused-attention",
                f"{self.name}: recomputing core_attn saves nothing, as attention ran fused ({', '.join(kernels)}) and "
                "never stores the score matrix. Use selective, which drops norms and activations, or full.",
            )
        else:
            self.stack.notices.warn(
                "no-attention",
                f"{self.name}: recomputing core_attn saves nothing, as the layer ran no softmax attention that the "
                "tape can see. Use selective, which drops norms and activations, or full.",
            )
