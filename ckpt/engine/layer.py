"""What lasts from call to call: what the policy asks of each layer, and what the layer has shown of itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from ckpt.compat import self_check
from ckpt.engine.diagnostics import LastCall, Notices, Path, log_change
from ckpt.engine.partition.partitioners import Placements
from ckpt.engine.parts import Parts
from ckpt.engine.runtime.handover import Handover, Output
from ckpt.engine.runtime.residual import SavedTensorHooks
from ckpt.engine.runtime.saved import Group
from ckpt.engine.schedule.schedule import ScheduleCache
from ckpt.errors import RecomputeError
from ckpt.plans import Plan, ValueName
from ckpt.policy import Policy

# What follows a layer's last save takes up to this many tensors of its input's size. See `capture/early_drops.py`.
EARLY_INPUTS = 4
BESIDE = -1  # in place of an index, for a module that runs in tiles beside a stack and is none of its layers

_State = TypeVar("_State")


def nests_stages(policy: Policy) -> bool:
    """Whether it keeps one input for a whole stage. An offloaded input takes no room, and need not be rebuilt."""
    return policy.kind == "full" and not policy.offload


@dataclass(eq=False)
class Stack:
    """Like layers under one policy."""

    policy: Policy
    engine: str
    check: str
    notices: Notices
    split: SavedTensorHooks | None = None
    controller: Any = None  # under `auto`: the model's `auto.controller.Controller`
    host: Any = None  # under `+offload`: the model's `offload.arena.Host`
    in_stage: bool = False  # its library checkpoints its layers one by one, and again together. See `attach/stages.py`.

    def __post_init__(self) -> None:
        self.model: Callable[[], Any] = type(None)  # a weak reference to what the policy was applied to
        self.checks_coverage = False  # see `attach/coverage.py`
        self.has_looked_around: set[bool] = set()  # for other checkpointing, with gradients on and off
        self.group_size = (self.policy.count or 1) if self.policy.kind == "uniform" else 1
        self.kinds: dict[Any, Any] = {}  # what was learnt of each kind of call, in any of the layers
        self.schedules = ScheduleCache()
        self.states: dict[int, LayerState] = {}  # by the layers' places in the stack
        self.modules: dict[int, Callable[[], Any]] = {}  # likewise, as weak references
        self.has_variant = False  # `auto` has chosen one for the running call of the model
        self.next_roomy_layer: int | None = None  # its next call is left alone: see `auto/roomy.py`
        self.has_checked_torch = False
        self.checks_next_call = False  # a layer met a new Function, which the next layer may well have too
        self.compares_handovers = False
        self.open_group: weakref.ref[Group] | None = None
        self._of_features: dict[type, Any] = {}

    def state_of(self, kind: type[_State]) -> _State:
        """This stack's one object of a class in which a feature keeps what must last from call to call."""
        if kind not in self._of_features:
            self._of_features.setdefault(kind, kind())
        return self._of_features[kind]  # type: ignore[no-any-return]

    def check_torch(self, layer: str) -> None:
        """Without the names of submodules training is still exact. Without anything else it might not be."""
        failures = self_check.failures()
        found = f"{layer}: torch {torch.__version__} does not work as ckpt assumes: {', and '.join(failures)}."
        remedy = "Use a torch from 2.11 to 2.16, and remove any library that patches that part of torch"
        if set(failures) - {self_check.MODULE_FRAMES}:
            raise RecomputeError(f"{found} {remedy}, or call ckpt.remove(model).")
        self.has_checked_torch = True
        if failures:
            effect = "Training is exact, but named parts and plans cannot find their tensors, and may save nothing."
            self.notices.warn("self-check", f"{found} {effect} {remedy}.")

    def offer(self, group: Group, handover: Handover) -> None:
        group.handover = handover
        self.open_group = weakref.ref(group)

    def join(self, inputs: Sequence[Tensor], layer: str) -> tuple[Group, list[tuple[Tensor, Output]]]:
        """The group for a layer with these inputs, and those of them that the group can recompute."""
        group = self.open_group() if self.open_group is not None else None
        if group is not None and (handover := group.handover) is not None:
            group.handover = None
            if handed_over := handover.match(inputs):
                handover.on_join(layer)
                return group, handed_over
            if handover.weights_freed:
                self.notices.warn(
                    "freed-weights",
                    f"{layer}: {self.policy} keeps this layer's input, as the weights of the layer before were freed "
                    "after its forward and cannot be gathered for a rebuild. Call fully_shard on each layer"
                    + ("." if self.policy.kind == "full" else ", or use full."),
                )
            self.compares_handovers = self.compares_handovers or handover.unseen_write
        return Group(), []


@dataclass(frozen=True)
class LayerSpec:
    """What the policy asks of one layer."""

    keeps_values: bool = False  # of its own making; if not, a rerun does as well as a replay
    parts: Parts | None = None
    listed: frozenset[ValueName] | None = None
    planned: bool = False  # a plan, and not the stack's group size, says where groups end
    grouped: bool = False
    rebuilds: int = 0
    next_drops_input: bool = False
    offloads: bool = False
    stays: frozenset[ValueName] = frozenset()  # on the device, though the layer offloads
    tiled: bool = False
    keeps_all: bool = False  # as with no policy, for a variant that `auto` has compiled

    @staticmethod
    def of(stack: Stack, parts: Parts | None, index: int) -> LayerSpec:
        policy = stack.policy
        if index == BESIDE:
            return LayerSpec()
        if stack.in_stage and nests_stages(policy):
            return LayerSpec(rebuilds=1, next_drops_input=True, tiled=policy.tile)
        if not isinstance(policy, Plan):
            always = policy.kind != "auto"
            return LayerSpec(
                policy.kind == "selective", parts, offloads=always and policy.offload, tiled=always and policy.tile
            )
        plan, *later = policy.layers[index : index + 2]
        listed = frozenset(plan.listed) if plan.keeps == "listed" else None
        drops = any(other.drops_input for other in later)
        options = plan.offloads, frozenset(plan.stays), plan.tiled
        return LayerSpec(plan.keeps != "input", parts, listed, True, plan.grouped, plan.rebuilds, drops, *options)


@dataclass
class LayerState:
    """What was learnt of one layer. It is bounded by the layer's code: nothing here grows with shapes or steps."""

    paths: dict[int, str] = field(default_factory=dict)  # of its submodules, by their `id`
    seen: set[tuple[str, str]] = field(default_factory=set)  # submodules with their operators
    placements: Placements = field(default_factory=Placements)
    stale: bool = True  # it has made values that the placements do not cover
    checks_next_call: bool = True
    always_check: bool = False  # only a checksum has shown a write, so only checksums will show the next
    resets_generator: bool = False  # and a rerun of it has been checked since
    fusing: Sequence[Any] = ()  # see `capture/fused_modules.py`
    function_around: int | None = None  # the number of the last custom Function that ran it with no gradients
    attention: set[str] = field(default_factory=set)
    # What the last call needed. The next one gets it too, and the one after only if it is needed again.
    needs_snapshot: bool = False
    needs_spares: bool = False
    needs_operators: bool = False
    distributed: bool = False
    set_to_themselves: frozenset[int] = frozenset()  # weights, by their `id`; see NOTE [Set to itself]
    evicts: bool = False  # see `parallel/evicted.py`
    saves: int = 0  # how many tensors autograd saved
    inputs_kept: float = 0  # the bytes that it kept of its own, in units of its input
    hits: int = 0  # the calls whose schedules were in the cache,
    misses: int = 0  # and the others
    last: LastCall = field(default_factory=LastCall)
    engine: str = "none"  # with `why`, for reports
    why: str = LastCall().why


class Layer:
    def __init__(self, name: str, stack: Stack, parts: Parts | None, index: int = 0) -> None:
        self.name, self.stack, self.index = name, stack, index
        self.spec = LayerSpec.of(stack, parts, index)
        self.state = LayerState()
        if index != BESIDE:
            stack.states[index] = self.state

    @property
    def is_due_for_check(self) -> bool:
        return self.state.checks_next_call or self.stack.checks_next_call

    def join(self, inputs: Sequence[Tensor]) -> tuple[Group, list[tuple[Tensor, Output]]]:
        """The group for a call with these inputs, and those of them that earlier layers can recompute."""
        if self.spec.grouped or not (self.spec.planned or self.spec.rebuilds):
            return self.stack.join(inputs, self.name)
        handed_over = self.stack.join(inputs, self.name)[1] if self.spec.rebuilds else []
        for _, output in handed_over:
            output.source.rebuilds = self.spec.rebuilds
        return Group(), handed_over

    def hands_over(self, group: Group) -> bool:
        return self.spec.next_drops_input or group.length < self.stack.group_size

    def may_set_peak(self) -> bool:
        """False if the last layer drops as much, and the layers up to it keep more than this one could drop early."""
        state, last = self.state, max(self.stack.states)
        keeps_little = (last - self.index) * state.inputs_kept < EARLY_INPUTS
        drops_more = (state.last.dropped or 0) > (self.stack.states[last].last.dropped or 0)
        return self.spec.planned or keeps_little or drops_more

    def note(self, last: LastCall, engine: str, why: str) -> None:
        state = self.state
        log_change(self.name, state.last, last)
        state.last, state.engine, state.why = last, engine, why

    def stand_aside(self, code: str, cause: str, remedy: str) -> None:
        self.note(LastCall(Path.NONE, cause), "none", cause)
        self.stack.notices.warn(code, f"{self.name}: {self.stack.policy} saves nothing here, as {cause}. {remedy}")
