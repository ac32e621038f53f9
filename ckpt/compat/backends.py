"""torch's private API for the switches that change what a kernel computes: autocast, precision and backends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
Setting = tuple[Callable[[], Any], Callable[[Any], None]]


def _setting(name: str) -> Setting:
    def put(value: Any) -> None:
        getattr(_C, f"_set_{name}")(*(value if isinstance(value, tuple) else (value,)))

    return getattr(_C, f"_get_{name}"), put


def _precision(backend: str, op: str) -> Setting:
    return (
        functools.partial(_C._get_fp32_precision_getter, backend, op),
        functools.partial(_C._set_fp32_precision_setter, backend, op),
    )


def _set_deterministic(on: bool) -> None:
    _C._set_deterministic_algorithms(on, warn_only=_C._get_deterministic_algorithms_warn_only())


_AUTOCAST_DEVICES = tuple({"cpu": None, "cuda": None, getattr(_C._accelerator_getAccelerator(), "type", "cpu"): None})
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled if "mps" not in _AUTOCAST_DEVICES else lambda: True


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    """The devices for which this thread has autocast on, each with its dtype."""
    devices = [*filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)]
    return (*zip(devices, map(torch.get_autocast_dtype, devices)),)  # noqa: B905 (a keyword doubles its cost)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def autocast_switches(state: tuple[tuple[str, torch.dtype], ...]) -> list[Setting]:
    """Whether each device has autocast on, and the dtypes of those that have it in `state`."""
    switches = [(torch.is_autocast_enabled, torch.set_autocast_enabled, device) for device in _AUTOCAST_DEVICES]
    switches += [(torch.get_autocast_dtype, torch.set_autocast_dtype, device) for device, _ in state]  # type: ignore[misc]
    return [(functools.partial(get, device), functools.partial(put, device)) for get, put, device in switches]


@functools.cache
def has_autocast_rule(name: str) -> bool:
    """Whether autocast does anything to some overload of this ATen operator, on some device."""
    keys = [key for label, key in _C.DispatchKey.__members__.items() if label.startswith("Autocast")]
    packet = getattr(torch.ops.aten, name.partition("::")[2])
    names = filter(_C._dispatch_has_kernel, (getattr(packet, overload).name() for overload in packet.overloads()))
    return any(_C._dispatch_has_kernel_for_dispatch_key(full, key) for full in names for key in keys)


# What else a matmul depends on, by whether it runs on a CPU; a convolution; and attention or unknown code.
DETERMINISM: Setting = _C._get_deterministic_algorithms, _set_deterministic
MATMUL_SETTINGS: dict[bool, tuple[Setting, ...]] = {
    True: (_precision("mkldnn", "matmul"), _setting("mkldnn_enabled")),
    False: (
        _precision("cuda", "matmul"),
        *map(_setting, (f"cublas_allow_{dtype}_reduced_precision_reduction" for dtype in ("bf16", "fp16"))),
    ),
}
KERNEL_SETTINGS: tuple[Setting, ...] = (
    DETERMINISM,
    *MATMUL_SETTINGS[True],
    *MATMUL_SETTINGS[False],
    *(_precision(backend, "conv") for backend in ("cuda", "mkldnn")),
    *map(_setting, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
)
# torch itself moves this one: a process's first attention call puts cuDNN first on Hopper and Blackwell.
ATTENTION_ORDER: Setting = _C._get_sdp_priority_order, _C._set_sdp_priority_order
EVERY_SETTING: tuple[Setting, ...] = (
    *KERNEL_SETTINGS,
    (_C._get_flash_sdp_enabled, _C._set_sdp_use_flash),
    (_C._get_mem_efficient_sdp_enabled, _C._set_sdp_use_mem_efficient),
    (_C._get_math_sdp_enabled, _C._set_sdp_use_math),
    (_C._get_cudnn_sdp_enabled, _C._set_sdp_use_cudnn),
    ATTENTION_ORDER,
    (_C._get_math_sdp_allow_fp16_bf16_reduction, _C._set_math_sdp_allow_fp16_bf16_reduction),
)


@functools.cache
def _onednn_has(feature: str) -> bool:
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{feature}_supported")())


def uses_onednn(dtype: torch.dtype) -> bool:
    """Whether this processor may send a matmul of this type to oneDNN."""
    if not (torch.backends.mkldnn.is_available() and _C._get_mkldnn_enabled()):
        return False
    if _onednn_has("acl"):  # Arm's Compute Library
        return dtype in (torch.float32, torch.bfloat16, torch.float16)
    if dtype is torch.float32:
        return _C._get_fp32_precision_getter("mkldnn", "matmul") in ("bf16", "tf32") and _onednn_has("bf16")
    return (dtype is torch.bfloat16 and _onednn_has("bf16")) or (dtype is torch.float16 and _onednn_has("fp16"))


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()
