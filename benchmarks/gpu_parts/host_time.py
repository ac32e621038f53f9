"""`benchmarks.host` with its tiny models on the GPU, where a step takes as long as the host needs to launch it."""

import dataclasses
import functools
from typing import Any

import torch

from benchmarks import host
from benchmarks.gpu_parts import Cases
from benchmarks.host_jobs import JOBS


def compare(job: str, device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        return dataclasses.asdict(host.compare(job, device, rounds=20))
    return dataclasses.asdict(host.compare(job, device, rounds=1, contenders=(host.BASELINE, "none", "selective")))


def cases(device: torch.device) -> Cases:
    return {job: functools.partial(compare, job, device) for job in (JOBS if device.type == "cuda" else ["llama"])}
