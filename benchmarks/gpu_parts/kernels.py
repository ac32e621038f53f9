"""A Llama whose norms and MLPs run Triton kernels: gradients, memory and time under each policy.

There are three cases: torch's own operators as a control, the kernels of triton_layers.py, and Liger's. Liger's also
rotate queries and keys in place, and overwrite saved tensors in the backward.
"""

import contextlib
import functools
import importlib.util
import statistics
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama

import ckpt
from benchmarks import stock
from benchmarks.gpu_parts import Cases
from benchmarks.real_jobs import liger_in_llama
from ckpt.memory.cost import time_step

BASELINE = "torch checkpoint"
# The packages that each family of kernels needs.
FAMILIES = {"torch": (), "triton": ("triton",), "liger": ("triton", "liger_kernel")}


def cannot_run(family: str, device: torch.device) -> str | None:
    for package in FAMILIES[family]:
        if not importlib.util.find_spec(package):
            return f"{package} is not installed"
    if family != "torch" and device.type == "cpu":
        return "Triton needs CUDA; tests/integrations/test_triton_kernels.py runs these kernels on the software GPU"
    return None


def using(family: str) -> contextlib.AbstractContextManager[Any]:
    """Swaps names in Transformers' Llama module, as Liger's own patch does, but puts them back afterwards."""
    if family == "triton":
        from benchmarks.gpu_parts.triton_layers import TritonMLP, TritonRMSNorm

        return mock.patch.multiple(modeling_llama, LlamaRMSNorm=TritonRMSNorm, LlamaMLP=TritonMLP)
    if family == "liger":
        return liger_in_llama()
    return contextlib.nullcontext()


def build(device: torch.device) -> nn.Module:
    on_gpu = device.type == "cuda"
    hidden, ffn, heads, layers = (2048, 8192, 32, 8) if on_gpu else (48, 80, 2, 2)
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=ffn,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        num_hidden_layers=layers,
        vocab_size=256,
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32).train()


def step_on(length: int, model: nn.Module) -> stock.StepFunction:
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(model.config.vocab_size, (2, length), generator=generator).to(model.device)
    # The last norm fixes the size of the output, so the loss has to depend on its direction.
    direction = torch.randn(model.config.hidden_size, generator=generator).to(model.device, model.dtype)
    return lambda model: (model(tokens).last_hidden_state * direction).float().mean()


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Makes two plain runs bit-identical on CUDA, so that a checkpointed run must be."""
    torch.use_deterministic_algorithms(True)
    # This mode would also fill each `torch.empty` with NaN, which training does not.
    torch.utils.deterministic.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.utils.deterministic.fill_uninitialized_memory = True
        torch.use_deterministic_algorithms(False)


def gradients(model: nn.Module, step: stock.StepFunction) -> list[Tensor]:
    with deterministic():
        step(model).backward()
    found = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    return found


def difference(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest relative error of any weight's gradient. 0 where they are identical, and NaN if either has a NaN."""
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(found, expected, strict=True)]
    return torch.stack(errors).max().item()


def contenders(layers: int) -> dict[str, stock.Setting]:
    return {
        "none": lambda model: None,
        BASELINE: functools.partial(stock.checkpoint_layers, count=layers),
        "ckpt selective": stock.under("selective"),
        "ckpt full": stock.under("full"),
        "ckpt full, rerun": functools.partial(ckpt.apply, policy="full", engine="rerun"),
    }


def compare(family: str, device: torch.device) -> dict[str, Any]:
    if reason := cannot_run(family, device):
        return {"skipped": reason}
    on_gpu = device.type == "cuda"
    reference = build(device)
    steps = [step_on(length, reference) for length in ((2048, 1000, 1531) if on_gpu else (12, 7))]
    from_torch = gradients(reference, steps[0])
    with using(family):
        model = build(device)
        model.load_state_dict(reference.state_dict())
        kernel_error = difference(gradients(model, steps[0]), from_torch)
        measured = stock.measure_all(model, steps[0], contenders(len(model.layers)), flops=False)
        model.zero_grad()
        errors: dict[str, list[float]] = {name: [] for name in measured}
        for step in steps:
            expected = gradients(model, step)
            for name, one in measured.items():
                errors[name].append(difference(gradients(one.model, step), expected))
        rounds = range(15 if on_gpu else 1)
        times = [{name: time_step(one.model, steps[0], device) for name, one in measured.items()} for _ in rounds]

    rows = {
        name: {
            "gradient_errors": errors[name],
            "activations": one.activations,
            "peak": one.peak,
            "seconds": statistics.median(seconds[name] for seconds in times),
            "time_ratio": statistics.median(seconds[name] / seconds[BASELINE] for seconds in times),
        }
        for name, one in measured.items()
    }
    # "none" is compared with a second plain run. If it is listed too, the kernels themselves are not repeatable.
    problems = [f"{name}: the gradients differ from a plain run's by {e}." for name, e in errors.items() if any(e)]
    # The kernels round at other places than torch's operators do, and bf16 has only 8 bits.
    if not kernel_error < (0.1 if on_gpu else 1e-4):
        problems.append(f"With no checkpointing, the gradients differ from torch's operators' by {kernel_error}.")
    return {"kernel_error": kernel_error, "rows": rows, "problems": problems}


def cases(device: torch.device) -> Cases:
    return {family: functools.partial(compare, family, device) for family in FAMILIES}
