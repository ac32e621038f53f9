"""`ckpt.status`: which path each layer's last call took, and what it kept."""

from __future__ import annotations

import dataclasses
import itertools
import json
from dataclasses import dataclass
from typing import Any

from torch import nn

from ckpt.attach.api import require_module
from ckpt.attach.forward import controller_of, layers_in, policy_of
from ckpt.engine.auto.loss import Loss
from ckpt.policy import Policy
from ckpt.sizes import format_bytes

FORMAT_VERSION = 1
_PATHS = {
    "steady": "the quickest way of recording the layer, so there is nothing to change",
    "learning": "the call was checked or met something new; it should be steady after a step or two",
    "operators": "each operator is recorded, which is exact but takes more host time",
    "rerun": "the layer's Python runs again in the backward",
    "compiled": "the compiler does the recomputing",
}


@dataclass(frozen=True)
class LayerStatus:
    name: str
    path: str  # steady, learning, operators, rerun, compiled or none
    kept: int | None  # bytes, with the layer's arguments and without weights; None where the engine did not see them
    dropped: int | None  # bytes that autograd saved and that are recomputed
    why: str  # empty on the steady path, unless the layer kept more than the policy asks for
    offloaded: int = 0  # bytes on the host, beside those that it kept
    tiles: int = 0  # that its token-wise parts ran in; 0 if it ran whole


@dataclass(frozen=True)
class Status:
    """From `budget` to `small_losses`, the fields are set under `auto`, from its first step on."""

    policy: Policy
    layers: tuple[LayerStatus, ...]
    budget: int | None = None
    peak: int | None = None  # the highest so far
    peak_is_measured: bool = False  # by an accelerator's allocator; if not, it is an upper estimate
    recomputed: float | None = None  # the share of the layers' forward work that was redone, estimated from sizes
    full_recomputes: float | None = None  # the share that `full` would have redone
    small_losses: int | None = None  # the forwards so far in which the small loss was chosen
    schedule_hits: int = 0  # the calls of layers so far that found their schedule in the cache,
    schedule_misses: int = 0  # and those that had to work it out

    def to_dict(self) -> dict[str, Any]:
        figures = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[2:-2]}
        layers = [dataclasses.asdict(layer) for layer in self.layers]
        figures = figures if self.policy.kind == "auto" else {}
        schedules = {"schedule_hits": self.schedule_hits, "schedule_misses": self.schedule_misses}
        return {"policy": self.policy.name, **figures, **schedules, "layers": layers}

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **self.to_dict()}, indent=2)

    def __str__(self) -> str:
        if not self.layers:
            return f"policy {self.policy}: no layer is recomputed"
        rows = [("layer", "path", "kept", "dropped", "offloaded", "tiles", "why")]
        for like, run in itertools.groupby(self.layers, lambda layer: dataclasses.replace(layer, name="")):
            names = [layer.name for layer in run]
            parent = names[0].rpartition(".")[0]
            span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1].removeprefix(f'{parent}.')}"
            sizes = _size(like.kept), _size(like.dropped), _size(like.offloaded)
            rows.append((span, like.path, *sizes, str(like.tiles), like.why))
        columns = "{0:<{width}}  {1:<9}  {2:>11}  {3:>11}" + "  {4:>11}" * self.policy.offload
        columns += "  {5:>5}" * self.policy.tile + "  {6}"
        lines = (columns.format(*row, width=max(len(row[0]) for row in rows)).rstrip() for row in rows)
        legend = (f"{path}: {text}" for path, text in _PATHS.items() if any(x.path == path for x in self.layers))
        return "\n".join(
            [f"policy {self.policy}: the last call of each layer, and its bytes", *lines, *legend, *self._totals()]
        )

    def _totals(self) -> list[str]:
        hits, misses = self.schedule_hits, self.schedule_misses
        schedules = [f"schedule cache: hits {hits}, misses {misses}"] if hits or misses else []
        if self.budget is None:
            return schedules
        source = "measured" if self.peak_is_measured else "an upper estimate"
        share, of_full = self.recomputed, self.full_recomputes
        small = [f"forwards with the small loss: {self.small_losses}"] if self.small_losses else []
        return [
            *schedules,
            *small,
            f"peak {_size(self.peak)} ({source}) of a budget of {_size(self.budget)}; "
            f"recomputed {share:.0%} of the layers' forward, where full recomputes {of_full:.0%}",
        ]


def status(model: nn.Module) -> Status:
    """For each layer under a policy: which path its last call took, what it kept, and why if that was slow or wasteful.

    It runs nothing and changes nothing. The result prints as a table and has `to_json()`. The logger named `ckpt` is
    told whenever a layer changes its path.
    """
    require_module(model)
    calls = ((layer.name, layer.state.last) for layer in layers_in(model))
    layers = (
        LayerStatus(name, str(last.path), last.kept, last.dropped, last.why, last.offloaded, last.tiles)
        for name, last in calls
    )
    controller = controller_of(model)
    figures = (controller and controller.figures()) or ()
    states = [layer.state for layer in layers_in(model)]
    hits, misses = sum(state.hits for state in states), sum(state.misses for state in states)
    return dataclasses.replace(
        Status(policy_of(model), tuple(layers), *figures), schedule_hits=hits, schedule_misses=misses
    )


def describe_choice(model: nn.Module) -> str:
    """What `auto` kept in the last forward."""
    found, controller = status(model), controller_of(model)
    recorded = [layer for layer in found.layers if layer.kept is not None]
    sizes = _size(sum(layer.kept or 0 for layer in recorded)), _size(sum(layer.dropped or 0 for layer in recorded))
    layers = f"{len(found.layers) - len(recorded)} of {len(found.layers)} layers run as with no policy"
    others = f", and {len(recorded)} keep {sizes[0]} and recompute {sizes[1]}" * bool(recorded)
    loss = (controller.last_loss() if controller else Loss.USUAL).name.lower()
    return f"For this batch, in a budget of {_size(found.budget)}, {layers}{others}. The loss is the {loss} one."


def _size(nbytes: int | None) -> str:
    return "" if nbytes is None else format_bytes(nbytes)
