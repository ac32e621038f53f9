"""Values for bitsandbytes. Its CUDA backend and binary run, and its CPU backend computes the results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import dispatcher
from ckpt.software_gpu import library
from ckpt.software_gpu.values import operators
from ckpt.software_gpu.values.launch import Launch, on_host


def install(module: ModuleType) -> None:
    names = dispatcher.cuda_operators("bitsandbytes")
    # Most of the overloads that write to `out` have no CPU kernel.
    formulas = {
        name.partition("::")[2]: dispatcher.operator_named(name.removesuffix(".out"))
        for name in names
        if name.endswith(".out")
    }

    def operator_for(name: str, real: Callable[..., Any]) -> operators.Operator:
        operator = operators.Operator(name, real, formulas)
        operator.widens = False
        operator.inner_values = operator.packet in ("int8_vectorwise_quant", "int8_double_quant")  # they find outliers
        return operator

    operators.wrap(names, operator_for)
    module.functional.fill = _with_values(module.functional.fill)


def _with_values(fill: Callable[..., None]) -> Callable[..., None]:
    """A paged optimizer clears its state with this kernel, which is no operator."""

    @functools.wraps(fill)
    def filling(A: Tensor, value: float, *args: Any, **kwargs: Any) -> None:
        with Launch("bitsandbytes' fill", torch.cuda.current_device()) as launch:
            fill(A, value, *args, **kwargs)
        if library.values() != "none":
            launch.finish([], [A], lambda: lambda philox: on_host(A).fill_(value))

    return filling
