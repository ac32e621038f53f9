"""The residuals whose backward has yet to come, for writes that happen after their own layer's call."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ckpt.compat import torch_modes
from ckpt.engine.graph import storage
from ckpt.engine.parallel.wrappers import local_of
from ckpt.engine.runtime.residual import Listing, Residual

_LISTINGS: dict[int, weakref.ref[Listing]] = {}
_STEP_HOOK: list[Any] = []  # its handle. It is there only while some residual is, so a usual step never meets it.


def publish(listing: Listing, residuals: Mapping[int, Residual]) -> None:
    """List these, and let later forwards and optimizers find them."""
    for value, residual in residuals.items():
        listing[value], residual.listed_in = weakref.ref(residual), listing
    _LISTINGS[id(listing)] = weakref.ref(listing, functools.partial(_forget, id(listing)))
    if not _STEP_HOOK:
        _STEP_HOOK.append(register_optimizer_step_post_hook(_note_step))


def copy_for_earlier_forwards(written: torch.UntypedStorage) -> None:
    for residual in _residuals():
        if residual.held is written:
            residual.copy()


@contextlib.contextmanager
def steps_undone() -> Iterator[None]:
    """For code that steps an optimizer and then puts the weights back."""
    intact = weakref.WeakSet(residual for residual in _residuals() if not residual.stepped)
    try:
        yield
    finally:
        for residual in intact:
            residual.stepped = False


def _residuals() -> Iterator[Residual]:
    for listing in list(_LISTINGS.values()):
        for ref in list((listing() or {}).values()):
            if (residual := ref()) is not None:
                yield residual


def _forget(key: int, _: object) -> None:
    del _LISTINGS[key]
    while _STEP_HOOK and not _LISTINGS:
        _STEP_HOOK.pop().remove()


def _note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Fused optimizers, and those that write through `.data`, change weights and leave their versions as they were."""
    if torch.compiler.is_compiling():
        return
    weights = (local_of(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    stepped = {(id(w.untyped_storage()), w.storage_offset()) for w in weights if storage.is_plain(w)}
    with torch_modes.no_torch_function():  # a simulation would take them for tensors that its step reads
        for residual in _residuals():
            residual.stepped |= (id(residual.held), residual.tensor.storage_offset()) in stepped
