"""The part of torch's private API that concerns other ranks. It imports neither DTensor nor FSDP, which load slowly."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

_C: Any = torch._C
_C10D: Any = getattr(dist, "distributed_c10d", None)  # a build may have no distributed package

# --- Wrappers

_INNER = {"DTensor": "_local_tensor", "AsyncCollectiveTensor": "elem"}
# A wrapper's class and, for a DTensor, its layout over the mesh.
Shell = tuple[Any, Any]


@functools.cache
def inner_attribute(kind: type) -> str | None:
    """Where a DTensor, or a collective's pending result, holds the tensor that kernels work on."""
    return _INNER.get(kind.__name__) if kind.__module__.startswith("torch.distributed.") else None


def shell_of(wrapper: Tensor) -> Shell:
    return type(wrapper), getattr(wrapper, "_spec", None)


def put_in_shell(inner: Tensor, shell: Shell) -> Tensor:
    kind, spec = shell
    return kind(inner) if spec is None else kind(inner, spec, requires_grad=False)  # type: ignore[no-any-return]


def is_faking() -> bool:
    """DTensor works out the shape of a new call's result by running it on fake tensors."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


# --- Collectives


def wait_for(result: Tensor) -> None:
    """Of a functional collective. Waiting twice does no harm."""
    torch.ops._c10d_functional.wait_tensor(result)


def process_group(given: Any) -> dist.ProcessGroup:
    """An operator gets its group by name, or boxed."""
    if isinstance(given, str):
        return _C10D._resolve_process_group(given)  # type: ignore[no-any-return]
    return given if isinstance(given, dist.ProcessGroup) else dist.ProcessGroup.unbox(given)


def store_of(group: dist.ProcessGroup) -> Any:
    return _C10D._get_process_group_store(group)


# --- FSDP2


@dataclass(frozen=True)
class FsdpUnit:
    """The weights that FSDP2 gathers together. It frees them by emptying their storages, and refills the same ones."""

    group: Any

    @property
    def is_gathered(self) -> bool:
        return bool(self.group.is_unsharded)

    @property
    def is_prefetched(self) -> bool:
        return self.group._all_gather_result is not None and self.group._training_state.name != "POST_BACKWARD"

    @property
    def peers(self) -> dist.ProcessGroup | None:
        return getattr(self.group.mesh_info, "shard_process_group", None)

    def storages(self) -> list[torch.UntypedStorage]:
        tensors = (t for p in self.group.fsdp_params for t in (*p.all_gather_outputs, *p._unsharded_inner_tensors))
        return [tensor.untyped_storage() for tensor in tensors]

    def gather(self) -> None:
        with self._between_passes():
            self.group.unshard()
            self.group.wait_for_unshard()

    def release(self) -> None:
        with self._between_passes():
            self.group.reshard()

    def put_on_modules(self) -> None:
        for parameter in self.group.fsdp_params:
            parameter._setattr_on_modules(parameter._unsharded_param)

    def _between_passes(self) -> Any:
        return self.group.use_training_state(type(self.group._training_state).IDLE)


def fsdp_units(module: nn.Module) -> list[FsdpUnit]:
    """Those that this module's own hooks gather."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [FsdpUnit(group) for group in groups if group is not None]


def start_fsdp(model: nn.Module) -> None:
    """Do now what the root's first forward would, which includes putting hooks on modules."""
    if hasattr(type(model), "_get_fsdp_state"):
        model._get_fsdp_state()._lazy_init()  # type: ignore[operator]
