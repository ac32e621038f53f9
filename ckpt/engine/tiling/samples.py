"""What a kind of call makes and saves, learnt once on a sample of a few tokens.

That it treats each token alone is known before, from `rules.py` or `functions.py`. The sample gives only what depends
on the device and on autocast: its results' dtypes and layouts, and the tensors that its backward reads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt.compat import torch_modes, torch_tensors
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.settings import Settings, call_settings
from ckpt.engine.tiling.terms import Axis, Form, Needs

_TOKENS = 3
_MOST_KINDS = 2048

Call = Callable[[list[Tensor]], Any]


class Operand(NamedTuple):
    tensor: Tensor  # real, or deferred
    form: Form
    axis: Axis | None

    @property
    def key(self) -> Any:
        """It leaves out the number of tokens, so that a new length is seldom a new kind."""
        form, axis = self.form, self.axis
        shape = form.shape if axis is None else axis.resized(form.shape, 0)
        return shape, form.order, *map(bool, form.stride), *form[2:], axis and (axis.dim, axis.outer, axis.inner)

    def sample(self) -> Tensor:
        """One with tokens is no leaf, since the call may write to it."""
        if self.axis is None:
            return self.tensor.detach().requires_grad_(self.form.requires_grad)
        shape = self.axis.resized(self.form.shape, _TOKENS)
        stored = tuple(size if step else min(size, 1) for size, step in zip(shape, self.form.stride, strict=True))
        with torch.enable_grad():
            sample = self.form.dense(stored).ones().requires_grad_(self.form.requires_grad).clone()
            return sample if stored == shape else sample.expand(shape)


class Effects(NamedTuple):
    results: Sequence[Form]  # on the sample
    container: type | None  # if it returns several tensors
    needs: Needs
    is_view: bool
    in_place: bool
    returns_operand: bool  # as a cast to the dtype that it has does


def effects_of(known: dict[Any, Any], key: Any, call: Call, operands: Sequence[Operand], axis: Axis) -> Effects | None:
    """`known` belongs to the stack, and `axis` is the results'. None for a call that must run whole after all."""
    key = key, call_settings(), torch.is_grad_enabled(), *(operand.key for operand in operands)
    if key not in known:
        if len(known) >= _MOST_KINDS:
            known.clear()
        grad_mode, moved = torch.is_grad_enabled(), call_settings().apply()  # which switches autocast's cache off
        try:
            with Unwatched(), torch.set_grad_enabled(grad_mode):
                known[key] = _learn(call, operands, axis)
        except Exception:  # a kernel may refuse so few tokens. A call that is at fault fails again when it runs whole.
            known[key] = None
        finally:
            Settings.revert(moved)
    return known[key]  # type: ignore[no-any-return]


def _learn(call: Call, operands: Sequence[Operand], axis: Axis) -> Effects | None:
    samples = [operand.sample() for operand in operands]
    versions, saved = [*map(torch_tensors.version_of, samples)], []

    def pack(tensor: Tensor) -> None:
        with torch_modes.no_torch_function():
            saved.append(tensor.untyped_storage())

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = call(list(samples))
    results = list(result) if isinstance(result, tuple | list) else [result]
    if not results or not all(_has_tokens(item, axis, samples[0].device) for item in results):
        return None
    given, made = ([tensor.untyped_storage() for tensor in tensors] for tensors in (samples, results))
    written = [place for place, tensor in enumerate(samples) if torch_tensors.version_of(tensor) != versions[place]]
    is_same, shares_memory = result is samples[0], any(held in given for held in made)
    if written not in ([], [0] * is_same) or (shares_memory and not all(held is given[0] for held in made)):
        return None
    saves_inside = any(held not in given and held not in made for held in saved)  # as autocast's casts are
    needed = frozenset(place for place, held in enumerate(given) if saves_inside or held in saved)
    return Effects(
        results=[*map(Form.of, results)],
        container=None if isinstance(result, Tensor) else type(result),
        needs=Needs(needed, any(held in saved for held in made)),
        is_view=shares_memory and not is_same,
        in_place=bool(written),
        returns_operand=is_same and not written,
    )


def _has_tokens(result: Any, axis: Axis, device: torch.device) -> bool:
    if not isinstance(result, Tensor) or result.device != device or result.is_conj() or result.is_neg():
        return False
    return result.dim() > axis.dim and result.shape[axis.dim] == axis.size(_TOKENS)
