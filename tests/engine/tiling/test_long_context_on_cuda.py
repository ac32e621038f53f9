"""A Llama's lowest peak at long context, beside its own checkpointing, from CUDA's allocator."""

import gc

import pytest
import torch

import ckpt
from benchmarks.real_jobs import RealJob
from benchmarks.stock import transformers_switch
from tests import toys

pytestmark = [pytest.mark.gpu, pytest.mark.real_size, pytest.mark.long]
JOBS = {
    "all weights": {},
    "LoRA": {"lora": 16},
    "LoRA with dropout": {"lora": 16, "lora_dropout": 0.05},
    "NF4": {"lora": 16, "nf4": True},
    "Liger": {"lora": 16, "liger": True},
    "NF4 and Liger": {"lora": 16, "nf4": True, "liger": True},
}


@pytest.mark.parametrize("name", JOBS)
def test_tiled_and_offloaded_it_takes_a_quarter_of_what_the_stock_switch_does(name, record_property):
    job, device = RealJob("Llama 3.2 1B", {"vocab_size": 256}, **JOBS[name]), torch.device("cuda")
    pytest.importorskip("liger_kernel" if job.liger else "torch")
    step = job.step(1, 32_768, device)

    def peak(model):
        """Above the weights and their gradients, in the first step or the next."""
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        gc.collect()  # an earlier model, if freed during the step, would hide some of its bytes
        with (meter := toys.Meter(device)) as mark:
            for number in range(2):
                step(model).backward()
                mark(str(number))
        return max(reading.peak for reading in meter.readings.values())

    with job.kernels():
        ours = peak(model := ckpt.apply(job.build(device), "full+tile+offload"))
        transformers_switch(ckpt.remove(model))
        ratio = ours / peak(model)
    record_property("ratio", ratio)
    assert ratio <= 0.25
