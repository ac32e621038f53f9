"""The devices that an estimate can be made for, as data.

Rates are the makers' dense peak figures, but for `link`, which is what copies from pinned memory reach in published
measurements of the card's PCIe generation. `memory` is what CUDA sees with ECC at its default, as in torch's
out-of-memory message. `nvidia-smi` shows more, since it counts what the driver keeps.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Union

from ckpt.errors import suggest
from ckpt.sizes import format_bytes, parse_bytes

if TYPE_CHECKING:  # it is imported only for a device, so that a command refuses a wrong name at once
    import torch

_MIB = 2**20
_CONTEXT = 768 * _MIB  # reports range from 430 to 860 MiB
_LARGEST_FILE = 2**16
CUDA_BLOCK = 512  # the caching allocator rounds every size up to a multiple of this
# The software GPU's name ends in this, so that no figure from it passes for a real card's.
SOFTWARE_GPU = " (software GPU)"


@dataclass(frozen=True)
class Target:
    name: str
    memory: int | None  # a CPU has no set limit
    capability: float | None  # CUDA's compute capability; None for a CPU
    tflops: float  # matmuls in 16 bits
    tflops_fp32: float
    bandwidth: float  # GB/s
    context: int = 0  # what CUDA and its libraries take, outside torch's allocator
    link: float = 10  # GB/s, to or from the host
    workspace: int = 0  # what cuBLAS takes from torch's allocator, and keeps
    note: str = ""  # what a report has to say of how the target was chosen
    processors: int = 0  # streaming multiprocessors, by which some kernels size their scratch
    matmul_workspace: int = 0  # what cuBLAS takes for the length of each call, where it keeps none

    @property
    def is_cuda(self) -> bool:
        return self.capability is not None

    @property
    def has_large_processors(self) -> bool:
        """The cards for data centres have more threads and more shared memory on each."""
        return self.capability == 8 or 9 <= (self.capability or 0) < 11

    @property
    def threads_per_processor(self) -> int:
        return 2048 if self.has_large_processors else 1024 if (self.capability or 0) < 8 else 1536

    @property
    def usable(self) -> int | None:
        """What is left for torch's allocator."""
        return None if self.memory is None else self.memory - self.context


def blas_workspace(capability: float) -> int:
    """Of one thread, from `CublasHandlePool.cpp`. The forward and the backward run in a thread each."""
    return 32 * _MIB if capability >= 9 else 8 * _MIB + _MIB // 8


def _card(
    name: str, gibibytes: float, capability: float, rates: tuple[float, float, float], link: float, processors: int
) -> Target:
    memory, workspace = round(gibibytes * 1024) * _MIB, 2 * blas_workspace(capability)
    return Target(name, memory, capability, *rates, _CONTEXT, link, workspace, processors=processors)


CPU = Target("cpu", None, None, 0.15, 0.15, 25)  # one core
TARGETS = {
    target.name: target
    for target in (
        CPU,
        _card("t4", 14.56, 7.5, (65, 8.1, 320), link=10, processors=40),
        _card("a100-40gb", 39.56, 8.0, (312, 19.5, 1555), link=25, processors=108),
        _card("a100-80gb", 79.25, 8.0, (312, 19.5, 2039), link=25, processors=108),
        _card("h100", 79.19, 9.0, (989, 67, 3350), link=50, processors=132),
        _card("h200", 139.81, 9.0, (989, 67, 4800), link=50, processors=132),
        _card("b200", 178.35, 10.0, (2250, 75, 7700), link=50, processors=148),
        _card("rtx4090", 23.52, 8.9, (165, 82.6, 1008), link=24, processors=128),
        _card("rtx3090", 23.56, 8.6, (71, 35.6, 936), link=24, processors=82),
        _card("rtx4080", 15.57, 8.9, (97.5, 48.7, 717), link=24, processors=76),
        _card("rtx5090", 31.36, 12.0, (209.5, 104.8, 1792), link=50, processors=170),
        _card("l4", 21.96, 8.9, (121, 30.3, 300), link=24, processors=58),
        _card("a10", 21.99, 8.6, (125, 31.2, 600), link=24, processors=72),
        _card("l40s", 44.39, 8.9, (362, 91.6, 864), link=24, processors=142),
    )
}
_ALIASES = {"a100": "a10080", "h10080": "h100"} | {name[3:]: name for name in TARGETS if name.startswith("rtx")}
_FOR_SIZES = "rtx4090", "a100-40gb", "a100-80gb", "h100", "h200", "b200"  # a bare size is like one of these
_FIELDS = [field.name for field in dataclasses.fields(Target)]
_EXAMPLE = '{"name": "a40", "memory": "44GiB", "capability": 8.6}'

Description = Union[str, os.PathLike[str], Mapping[str, Any], "torch.device", Target]


def find_target(description: Description) -> Target:
    """A name, a size, a device at hand, a mapping of `Target`'s fields, or a JSON file that holds such a mapping."""
    if isinstance(description, Target):
        return description
    target = _find(description)
    if target.workspace and not _keeps_workspaces():
        return dataclasses.replace(target, workspace=0, matmul_workspace=target.workspace // 2)
    return target


def _keeps_workspaces() -> bool:
    """From torch 2.15, cuBLAS's workspace is allocated for each call."""
    return _torch_release() < (2, 15) or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"


@functools.cache
def _torch_release() -> tuple[int, ...]:
    """From the installed files, so that torch need not be imported."""
    return tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))


def _find(description: Description) -> Target:
    if isinstance(description, Mapping):
        return _described(description, "The target")
    if not isinstance(description, str | os.PathLike):
        import torch

        if isinstance(description, torch.device):
            return _at_hand(description)
        raise ValueError(
            f"A target is a name, a size, a JSON file or a mapping such as {_EXAMPLE}, not {description!r}."
        )
    text = os.fspath(description).strip()
    if (known := _named(text)) is not None:
        return known
    if re.fullmatch(r"cuda(:\d+)?", text):
        return _at_hand(text)
    if text.startswith("{"):
        return _from_json(text.encode(), "The target")
    if os.path.isfile(text):
        with open(text, "rb") as file:
            return _from_json(file.read(_LARGEST_FILE + 1), f"The target in {text}")
    if re.fullmatch(r"[-+\d.,_ ]+[a-z]{0,5}", text.lower()):
        return _of_size(text)
    raise ValueError(
        f"Unknown target {text!r}.{suggest(text.lower(), TARGETS)} Use one of {', '.join(TARGETS)}, "
        f"a size such as 24GB, or a JSON file such as {_EXAMPLE}."
    )


def _of_size(text: str) -> Target:
    """With the kernels and rates of the nearest usual card. All of those have bfloat16."""
    memory = parse_bytes(text, "A target's size")
    if memory <= _CONTEXT:
        raise ValueError(f"A target of {format_bytes(memory)} has no more than CUDA takes. Give a size such as 24GB.")
    cards = (TARGETS[name] for name in _FOR_SIZES)
    like = min(cards, key=lambda card: abs((card.memory or 0) - memory))
    note = (
        f"The target {text} is taken as {format_bytes(memory)} that CUDA sees, with the kernels and speed of "
        f"{like.name}. Name the card for its own limit."
    )
    return dataclasses.replace(like, name=text, memory=memory, note=note)


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|sxm\d?|hbm\d?e?|gi?b?$|[^a-z0-9]", "", name.lower()).removesuffix("gb")


def _named(name: str) -> Target | None:
    key = _ALIASES.get(_key(name), _key(name))
    return next((target for target in TARGETS.values() if _key(target.name) == key), None)


def _at_hand(name: torch.device | str) -> Target:
    import torch

    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return CPU
    if device.type != "cuda" or not torch.cuda.is_available():
        raise ValueError(f"There is no CUDA device {device} here to read. Name a target: {', '.join(TARGETS)}.")
    card = torch.cuda.get_device_properties(device)
    fields = {"name": card.name, "memory": card.total_memory, "capability": card.major + card.minor / 10}
    fields["processors"] = card.multi_processor_count
    known = _named(card.name.removesuffix(SOFTWARE_GPU))
    target = _described({**fields, **({"like": known.name} if known else {})}, "The device")
    if not _keeps_workspaces():
        return dataclasses.replace(target, workspace=2 * torch.backends.cuda.cublas_workspace_size())
    # `measure` counts from the start of a step, so it leaves the workspaces out of the peak. They still take room.
    return dataclasses.replace(target, context=target.context + target.workspace, workspace=0)


def is_software_gpu(device: torch.device) -> bool:
    """It runs no kernel, so a time that is measured on it says nothing of a card."""
    import torch

    return device.type == "cuda" and torch.cuda.get_device_name(device).endswith(SOFTWARE_GPU)


def _from_json(data: bytes, what: str) -> Target:
    if len(data) > _LARGEST_FILE:
        raise ValueError(f"{what} is over {_LARGEST_FILE >> 10} KiB, too long for a target. Write it as {_EXAMPLE}.")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON ({error}). Write it as {_EXAMPLE}.") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{what} must be a JSON object, such as {_EXAMPLE}.")
    return _described(fields, what)


def _described(given: Mapping[str, Any], what: str) -> Target:
    """What is left out comes from the target named by `like`, or from the known card of the nearest capability."""
    fields = {str(key).strip().lower().replace("-", "_"): value for key, value in given.items() if value is not None}
    for key in fields.keys() - {*_FIELDS, "like"}:
        raise ValueError(f"{what} has an unknown field {key!r}.{suggest(key, _FIELDS)} Use like, {', '.join(_FIELDS)}.")
    for key in fields.keys() & {"memory", "context", "workspace", "matmul_workspace"}:
        fields[key] = parse_bytes(fields[key], f"{what}: {key}", least=int(key == "memory"))
    for key in fields.keys() & {"capability", "tflops", "tflops_fp32", "bandwidth", "link", "processors"}:
        if not re.fullmatch(r"\d{1,9}(\.\d*)?", text := str(fields[key]).strip()) or not float(text):
            raise ValueError(f"{what}: {key} must be a number above 0, not {fields[key]!r}.")
        fields[key] = math.ceil(float(text)) if key == "processors" else float(text)
    if "like" in fields:
        if (base := _named(str(like := fields.pop("like")))) is None:
            raise ValueError(f"{what} is like {like!r}, which is unknown. Use one of {', '.join(TARGETS)}.")
    elif "memory" in fields and "capability" in fields:
        cards = (target for target in TARGETS.values() if target.is_cuda)
        base = min(cards, key=lambda card: abs(card.capability - fields["capability"]))
    else:
        raise ValueError(f'{what} needs memory and capability, as in {_EXAMPLE}, or a known one, as "like": "h100".')
    if "capability" in fields:
        if not 3 <= fields["capability"] < 30:
            raise ValueError(f"{what}: capability is written as 8.9 or 9.0, not as {fields['capability']:g}.")
        fields.setdefault("workspace", 2 * blas_workspace(fields["capability"]))
    texts = {"name": str(fields.get("name", "custom")).strip(), "note": str(fields.get("note", ""))}
    target = dataclasses.replace(base, **{**fields, **texts})
    if target.usable is not None and target.usable <= 0:
        raise ValueError(f'{what} has {target.memory} bytes, no more than CUDA takes. Give a unit, as in "24GiB".')
    return target
