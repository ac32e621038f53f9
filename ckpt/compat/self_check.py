"""A quick trial of what the engine assumes of torch's private API and stack frames.

None of it is promised by torch, and most of it would fail silently: a frame that no longer matches is just not found.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import frames, torch_autograd, torch_modes, torch_tensors

MODULE_FRAMES = "a module's call is not found on the stack"


class _Locates(nn.Module):
    def forward(self) -> str:
        return frames.module_path({id(self): "found"})


class _Reports(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seen: list[Any]) -> Tensor:
        calls = [(call.function, call.args[0] is x) for call in frames.running_functions()]
        seen += calls, torch_autograd.outside_function(), torch_autograd.nodes_created()
        return x.clone()


class _Counts(torch.overrides.TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return func(*args, **(kwargs or {}))


def _finds_modules(x: Tensor) -> bool:
    return bool(frames.call_layer(_Locates()._call_impl, (), {}) == "found")


def _finds_functions(x: Tensor) -> bool:
    seen: list[Any] = []
    result = frames.call_layer(_Reports.apply, (x, seen), {})  # on torch 2.11 its node goes with it
    node = result.grad_fn
    known = torch_autograd.function_of(node) is _Reports and torch_autograd.outside_function()
    return known and seen == [[(_Reports, True)], False, torch_autograd.number_of(node) + 1]


def _sees_saves(x: Tensor) -> bool:
    saved: list[Tensor] = []
    torch_autograd.push_saved_hooks(saved.append, lambda _: x)
    try:
        x.sin()
    finally:
        torch_autograd.pop_saved_hooks()
    found = len(saved) == 1 and saved[0].untyped_storage() is x.untyped_storage()
    saved.clear()
    return found


def _sees_calls(x: Tensor) -> bool:
    torch_modes.push_function_mode(mode := _Counts())
    try:
        x.sin()
    finally:
        torch_modes.pop_function_mode()
    return mode.calls == 1


def _sees_writes(x: Tensor) -> bool:
    alias = (written := x.clone()).detach()
    before = torch_tensors.version_of(alias)
    written.add_(1)
    return torch_tensors.version_of(alias) > before


def _counts_tensors(x: Tensor) -> bool:
    one = x.detach().clone()
    alone, other = torch_tensors.count_tensors_on(one), one.detach()
    return (alone, torch_tensors.count_tensors_on(other)) == (1, 2)


_ASSUMPTIONS: dict[str, Callable[[Tensor], bool]] = {
    MODULE_FRAMES: _finds_modules,
    "a custom Function's call is not found on the stack": _finds_functions,
    "saved-tensor hooks do not receive what autograd saves": _sees_saves,
    "a function mode does not receive torch's calls": _sees_calls,
    "a write does not move the version counter of an alias": _sees_writes,
    "a storage does not count the tensors on it": _counts_tensors,
}


def failures() -> list[str]:
    """What does not hold on this torch. It takes well under a millisecond."""
    with torch_modes.outside_modes(), torch.enable_grad():
        x = torch.ones(1, device="cpu", dtype=torch.float32, requires_grad=True)
        return [failure for failure, holds in _ASSUMPTIONS.items() if not _passes(holds, x)]


def _passes(holds: Callable[[Tensor], bool], x: Tensor) -> bool:
    try:
        return holds(x)
    except (AttributeError, KeyError, TypeError, RuntimeError):  # a name or a signature has changed
        return False
