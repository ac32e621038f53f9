"""Applying the policy of `ckpt run` after the program calls `gradient_checkpointing_enable()` or the like."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Sequence

from torch import nn

import ckpt
from ckpt.attach import find, switches
from ckpt.integrations import own_checkpointing

_DONE: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # these have the policy, and keep it through later calls


def after_switch(arguments: Sequence[object], text: str, marker: str) -> None:
    model = next((item for item in arguments if isinstance(item, nn.Module)), None)
    if model is None or model in _DONE or not own_checkpointing.is_switched_on(model):
        return
    with contextlib.suppress(FileNotFoundError):
        os.unlink(marker)
    policy = ckpt.Policy.parse(text)
    _DONE.update(model.modules())
    try:
        layers = [layer for stack in find.find_stacks(model) for layer in stack]
    except ckpt.PolicyError:
        _say(f"found no layers in {type(model).__name__}, which keeps its own checkpointing")
        return
    try:
        ckpt.apply(model, policy)
    except ckpt.PolicyError as error:
        raise ckpt.PolicyError(f"ckpt run --recompute {policy}: {error}") from None
    if policy == "none":  # `apply` leaves the model's own checkpointing alone then
        switches.take_over(model, layers)
    _say(f"{policy} replaces the checkpointing of {type(model).__name__}'s {len(layers)} layers")


def _say(what: str) -> None:
    rank = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    sys.stderr.write(f"ckpt run: {what}{rank}\n")  # one write, as ranks share the stream
