"""The jobs that `benchmarks.host` times on the software GPU: 8 layers at real widths, on a new length each step."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.host_jobs import LAYERS, WARM_UP
from benchmarks.real_jobs import RealJob

ROWS = 2


@dataclasses.dataclass(frozen=True)
class WideJob:
    """It has what `host_jobs.Job` has."""

    job: RealJob
    model: nn.Module
    device: torch.device

    def step(self, number: int) -> Callable[[nn.Module], Tensor]:
        """As in `Job.step`, no length comes twice within 59 steps. They run from 801 to 1,729, and 16 divides none."""
        return self.job.step(ROWS, 801 + 16 * (number * 23 % 59), self.device)

    def warm_up(self) -> None:
        for number in range(WARM_UP):
            self.step(number)(self.model).backward()
            self.model.zero_grad()

    def kernels(self) -> contextlib.AbstractContextManager[None]:
        return self.job.kernels()


def _job(model: str, changes: dict[str, float] | None = None, **options: object) -> Callable[[torch.device], WideJob]:
    job = RealJob(model, {"num_hidden_layers": LAYERS, **(changes or {})}, padded=True, **options)

    def build(device: torch.device) -> WideJob:
        with job.kernels():
            return WideJob(job, job.build(device), device)

    return build


WIDE_JOBS = {
    "llama": _job("Llama 3 8B"),
    "lora": _job("Llama 3 8B", lora=16),
    "dropout": _job("Llama 3 8B", {"attention_dropout": 0.1}, lora=16, lora_dropout=0.05),
    **({"qlora": _job("Llama 3 8B", lora=16, nf4=True)} if importlib.util.find_spec("bitsandbytes") else {}),
    **({"liger": _job("Llama 3 8B", lora=16, liger=True)} if importlib.util.find_spec("liger_kernel") else {}),
    "experts": _job("OLMoE 1B-7B"),
}
