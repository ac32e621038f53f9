"""What an operator returns and costs on a target, worked out once for each distinct call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt.compat import dataless, torch_modes
from ckpt.engine.graph.op_info import OpInfo, argument
from ckpt.simulation import lstm, onednn_scratch, roofline, scratch
from ckpt.simulation.roofline import Extent, extents_in
from ckpt.simulation.targets import Target


class Same(NamedTuple):
    """A result that is one of the call's own tensors, counted in order."""

    position: int


class Outcome(NamedTuple):
    result: Any  # with an Extent or a Same for each tensor
    resized: tuple[tuple[int | str, Extent], ...]  # `out=` arguments that take another shape
    scratch: int
    flops: int
    seconds: float
    assumption: str = ""


class Outcomes:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.known: dict[Any, Outcome] = {}
        # Meta kernels follow CUDA where devices differ. Fake CPU tensors follow the CPU.
        self.device = torch.device("meta" if target.is_cuda else "cpu")
        self.mode = contextlib.nullcontext() if target.is_cuda else dataless.fake_mode()

    def of(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Outcome:
        key = info, _key(args), _key([*kwargs, *kwargs.values()]) if kwargs else None
        outcome = self.known.get(key)
        if outcome is None:
            call = info, describe(args), describe(kwargs)
            outcome = self.known[key] = self._with_onednn_scratch(*call, self.work_out(*call))
        return outcome

    def _with_onednn_scratch(self, info: OpInfo, args: Any, kwargs: dict[str, Any], outcome: Outcome) -> Outcome:
        if self.target.is_cuda or not onednn_scratch.applies(info, args):
            return outcome
        found = onednn_scratch.scratch_of(info, args, kwargs, outcome.result, outcome.flops)
        if found is None:
            most = outcome.scratch + onednn_scratch.bound(info, args, outcome.result)
            return outcome._replace(scratch=most, assumption=onednn_scratch.ASSUMPTION)
        return outcome._replace(scratch=found + scratch.SUNDRIES)

    def work_out(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Outcome:
        """For a call with an Extent in place of each tensor."""
        rule = _RULES.get(info.name) or _foreach_rule(info)
        result, resized = (rule(*args, **kwargs), ()) if rule else self._ask_torch(info, args, kwargs)
        return self.price(info, args, kwargs, result)._replace(resized=resized)

    def price(self, info: OpInfo, args: Any, kwargs: dict[str, Any], result: Any) -> Outcome:
        written = [argument(place, args, kwargs) for place in info.writes]
        inputs, results = extents_in([args, kwargs]), extents_in([result, written])
        flops = roofline.count_flops(info, args, kwargs, results)
        seconds = roofline.seconds(self.target, info, flops, inputs, results)
        nbytes = scratch.inside(self.target, info, args, kwargs, results)
        return Outcome(result, (), nbytes, flops, seconds, scratch.assumption(self.target, info, inputs))

    def _ask_torch(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        given: list[Tensor] = []

        def make(item: Any) -> Any:
            if isinstance(item, Extent):
                given.append(torch.empty_strided(item.shape, item.stride, dtype=item.dtype, device=self.device))
                return given[-1]
            if isinstance(item, list):
                return [make(entry) for entry in item]
            if isinstance(item, torch.device):
                return self.device
            return None if isinstance(item, torch.Generator) else item

        def unmake(item: Any) -> Any:
            if isinstance(item, Tensor):
                same = [position for position, tensor in enumerate(given) if tensor is item]
                return Same(same[0]) if same else describe(item)
            return type(item)(map(unmake, item)) if type(item) in (list, tuple) else item

        with self.mode, dataless.quiet_fake_kernels(), torch_modes.kernels_only():
            made, options = make(args), {key: make(value) for key, value in kwargs.items()}
            if info.takes_device:
                options.update(device=self.device, **({"pin_memory": False} if "pin_memory" in options else {}))
            result = unmake(info.op(*made, **options))
            after = ((place, describe(argument(place, made, options))) for place in info.writes)
            changed = (pair for pair in after if isinstance(pair[1], Extent))
            return result, tuple((at, new) for at, new in changed if new.shape != argument(at, args, kwargs).shape)


def describe(item: Any) -> Any:
    """The same structure, with an Extent for each tensor."""
    if isinstance(item, Tensor):
        return Extent(item.dtype, tuple(item.shape), item.stride())
    if isinstance(item, dict):
        return {key: describe(entry) for key, entry in item.items()}
    return [describe(entry) for entry in item] if isinstance(item, list | tuple) else item


def _key(items: Any) -> tuple[Any, ...]:
    key: list[Any] = []
    for item in items:
        kind = type(item)
        if kind is list or kind is tuple:
            key.append(_key(item))
        elif kind is torch.Generator:
            key.append(kind)
        elif isinstance(item, Tensor):
            key += item.dtype, item.shape, item.stride()
        else:
            key += kind, item  # 1, 1.0 and True are equal, but promote differently
    return tuple(key)


def dense(dtype: torch.dtype, *shape: int) -> Extent:
    return Extent(dtype, shape, torch.empty(shape, device="meta").stride())


def _grouped_mm(
    left: Extent, right: Extent, offs: Extent | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """torch's meta kernel takes only bfloat16."""
    groups = offs.shape if offs is not None and len(left.shape) == len(right.shape) else ()
    lead = left.shape[:1] if offs is None else groups
    return dense(out_dtype or left.dtype, *lead, left.shape[-2], right.shape[-1])


def _fused_rms_norm(x: Extent, normalized: list[int], weight: Any, eps: Any) -> Any:
    rows = x.shape[: -len(normalized)] + (1,) * len(normalized)
    return dense(x.dtype, *x.shape), dense(torch.promote_types(x.dtype, torch.float32), *rows)


def _fused_rms_norm_backward(grad: Any, x: Extent, normalized: Any, rstd: Any, weight: Any, wanted: list[bool]) -> Any:
    return dense(x.dtype, *x.shape) if wanted[0] else None, weight if wanted[1] else None


def _histc(x: Extent, bins: int = 100, *limits: Any, **options: Any) -> Any:
    """torch's meta kernel refuses floats under deterministic algorithms. A model gives it those only on a CPU."""
    return dense(x.dtype, bins)


def _lstm(x: Extent, w: Any, hidden_weight: Extent, b1: Any, b2: Any, h: Extent, c: Extent, *options: Any) -> Any:
    hidden = hidden_weight.shape[1]
    states = (dense(state.dtype, *state.shape) for state in (h, c))
    return dense(x.dtype, *x.shape[:2], hidden), *states, dense(torch.uint8, lstm.workspace_bytes(x, hidden))


def _foreach_rule(info: OpInfo) -> Callable[..., Any] | None:
    """torch's meta kernels would go through an optimizer's thousand tensors one by one."""
    if not info.name.startswith("aten::_foreach_") or info.name.endswith(("norm", "max", "powsum")):
        return None
    return lambda *args, **kwargs: None if info.writes else next(item for item in args if isinstance(item, list))


_RULES: dict[str, Callable[..., Any]] = {
    "aten::_grouped_mm": _grouped_mm,
    "aten::histc": _histc,
    "aten::mkldnn_rnn_layer": _lstm,
    "aten::_fused_rms_norm": _fused_rms_norm,
    "aten::_fused_rms_norm_backward": _fused_rms_norm_backward,
}


def has_rule(info: OpInfo) -> bool:
    return info.name in _RULES
