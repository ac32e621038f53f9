"""What offload costs beside its peers, and the longest sequence that trains, on bf16 Llamas with LoRA.

Attention's time grows with the square of the length, so the longest sequence that fills a whole card would take hours.
The search runs under a limit on the allocator instead, and sets each result beside the estimate for that length.
"""

import dataclasses
import functools
import inspect
import statistics
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import ckpt
from benchmarks import stock
from benchmarks.gpu_parts import Cases, finetune
from benchmarks.gpu_parts.finetune import MOST_TIME, Run, Workload

BASELINE, OURS = "ckpt full", "ckpt full+offload"
LIMIT = 6 * 2**30  # of which the 1B model's weights take 2.3 GiB
POLICIES = "full", "full+offload", "full+tile+offload"


def _save_on_cpu(model: nn.Module) -> None:
    def offloaded(forward: Any, *args: Any, **kwargs: Any) -> Any:
        with save_on_cpu(pin_memory=torch.cuda.is_available()):
            return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    for layer in stock.layers_of(model):
        layer.forward = functools.partial(offloaded, layer.forward)


def contenders(model: nn.Module) -> dict[str, stock.Setting]:
    found = {f"ckpt {policy}": stock.under(policy) for policy in POLICIES} | {"save_on_cpu": _save_on_cpu}
    enable = getattr(model.get_base_model(), "activation_checkpointing_enable", None)
    if torch.cuda.is_available() and enable and "offload" in inspect.signature(enable).parameters:  # it must pin
        found["transformers offload=True"] = lambda each: each.get_base_model().activation_checkpointing_enable(
            offload=True
        )
    return found


def sequence(workload: Workload, length: int, device: torch.device) -> finetune.Batch:
    tokens = torch.randint(workload.vocabulary, (1, length), generator=torch.Generator().manual_seed(length)).to(device)
    return {"input_ids": tokens, "labels": tokens}


def offload_cost(workload: Workload, length: int, device: torch.device) -> dict[str, Any]:
    original, batch = ckpt.chunk_loss(finetune.build(workload, device)), sequence(workload, length, device)
    runs = {name: Run(original, prepare, device) for name, prepare in contenders(original).items()}
    # The first two rounds learn, and pin memory.
    rounds = [{name: run.step(batch) for name, run in runs.items()} for _ in range(2 + workload.steps)][2:]
    rows = {
        name: {
            "time_ratio": statistics.median(each[name]["seconds"] / each[BASELINE]["seconds"] for each in rounds),
            "peak": rounds[-1][name]["peak"],
            "last_loss": rounds[-1][name]["loss"],
        }
        for name in runs
    }
    is_slow = device.type == "cuda" and rows[OURS]["time_ratio"] > MOST_TIME
    problems = [f"full+offload takes {rows[OURS]['time_ratio']:.3f} of full's time."] * is_slow
    return {"tokens": length, "rows": rows, "problems": problems}


def longest(workload: Workload, policy: str, device: torch.device) -> dict[str, Any]:
    """Doubles the length until a step runs out of memory, and then halves the gap three times."""
    run = Run(ckpt.chunk_loss(finetune.build(workload, device)), stock.under(policy), device)
    on_gpu, steps = device.type == "cuda", {}

    def fits(length: int) -> bool:
        torch.cuda.empty_cache()
        if length <= workload.longest and (figures := run.step(sequence(workload, length, device))):
            steps[length] = figures
        return length in steps

    if on_gpu:
        torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.mem_get_info(device)[1], device)
    try:
        length = workload.shortest
        while fits(length):
            length *= 2
        for share in (4, 8, 16):
            fits(max(steps) + length // share)
    finally:
        if on_gpu:
            torch.cuda.set_per_process_memory_fraction(1.0, device)
    batch = sequence(workload, max(steps), device)
    estimate = ckpt.estimate(run.model, functools.partial(finetune.loss_of, batch=batch))
    predicted = {"predicted_peak": estimate.peak - estimate.parameters, "predicted_host": estimate.host}
    return {"limit": LIMIT, "longest": max(steps), **steps[max(steps)], **predicted}


def cases(device: torch.device) -> Cases:
    if device.type == "cuda":
        timed, length = dataclasses.replace(finetune.MODELS["8b"], steps=8, dropout=0.0), 8192
        searched = dataclasses.replace(finetune.MODELS["1b"], shortest=4096, longest=2**18, dropout=0.0)
    else:
        timed, length = dataclasses.replace(finetune.DRY_RUN, steps=1, dropout=0.0), 256
        searched = dataclasses.replace(timed, shortest=256, longest=256)
    found: Cases = {"offload": functools.partial(offload_cost, timed, length, device)}
    for policy in POLICIES if device.type == "cuda" else POLICIES[-1:]:
        found[f"longest under {policy}"] = functools.partial(longest, searched, policy, device)
    return found
