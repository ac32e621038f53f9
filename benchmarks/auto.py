"""One budget, and padded batches of log-normal lengths: `auto` beside a plan, `full` and Transformers' own switch.

    python -m benchmarks.auto [--hidden-size 128] [--dropout 0] [--plot auto.png]

The job is the LoRA fine-tune of benchmarks/gpu_parts/finetune.py. The budget is 1.25 of `full`'s peak above the states
on the longest batch, and the plan is made for that batch. The contenders take turns on each batch, so that a machine
that slows down slows them all. Tokens a second leave out the first two steps, in which a policy learns.
`python -m benchmarks.gpu --part auto` runs it under a limit on CUDA's allocator.
"""

import argparse
import contextlib
import dataclasses
import functools
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import ckpt
from benchmarks import stock
from benchmarks.gpu_parts import Cases, finetune
from benchmarks.gpu_parts.finetune import BASELINE, Batch, Run, Workload
from ckpt.memory.meter import Meter
from ckpt.sizes import format_bytes

SHARE, MEDIAN, SIGMA = 1.25, 150 / 512, 0.6  # the median is a share of the longest length
_WARM_UP = 2  # steps
_RESERVE = 0.9  # the budget's share of the allocator's limit, which also holds unused blocks
_CPU_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)
}


def lengths_of(workload: Workload) -> list[int]:
    """The longest comes once at least, after two thirds of the others."""
    draw, median = random.Random(0), MEDIAN * workload.longest
    lengths = [round(draw.lognormvariate(math.log(median), SIGMA)) for _ in range(workload.steps)]
    lengths[2 * workload.steps // 3] = workload.longest
    return [max(workload.shortest, min(length, workload.longest)) for length in lengths]


def budget_and_plan(model: nn.Module, longest: Batch) -> tuple[int, ckpt.Policy]:
    step = functools.partial(finetune.loss_of, batch=longest)
    full = ckpt.measure(ckpt.apply(model, "full"), step, optimizer="adamw")
    states = full.parameters + full.gradients + full.optimizer
    budget = int(states + SHARE * (full.peak - states))
    ckpt.remove(model)
    return budget, ckpt.plan(model, step, budget, optimizer="adamw")


@contextlib.contextmanager
def limited(device: torch.device, budget: int) -> Iterator[None]:
    """A GPU's allocator then refuses to grow, as on a smaller card."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(budget / _RESERVE / torch.cuda.mem_get_info(device)[1], 1.0), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def peaks_on_cpu(run: Run, batches: list[Batch]) -> list[int]:
    """Above the states. The profiler that reads them slows a step, so they have a pass of their own."""
    with (meter := Meter(run.device)) as mark:
        for number, batch in enumerate(batches):
            run.step(batch)
            mark(str(number))
    return [reading.peak for reading in meter.readings.values()]


def flops_of(model: nn.Module, batch: Batch) -> int:
    with FlopCounterMode(display=False, custom_mapping=_CPU_ATTENTION) as counter:
        finetune.loss_of(model, batch).backward()
    model.zero_grad()
    return counter.get_total_flops()


def time_steps(runs: dict[str, Run], batches: list[Batch]) -> dict[str, list[dict[str, Any] | None]]:
    steps: dict[str, list[dict[str, Any] | None]] = {name: [] for name in runs}
    for number, batch in enumerate(batches):
        # The kernels are prepared for each new shape. This untimed pass pays for that, so no contender does.
        finetune.loss_of(runs[BASELINE].model, batch).backward()
        runs[BASELINE].optimizer.zero_grad()
        for name in random.Random(number).sample(list(runs), len(runs)):
            steps[name].append(runs[name].step(batch))
    return steps


def compare(workload: Workload, device: torch.device) -> dict[str, Any]:
    original, lengths = finetune.build(workload, device), lengths_of(workload)
    batches = [finetune.padded_batch(workload, length, device) for length in lengths]
    budget, plan = budget_and_plan(original, batches[lengths.index(workload.longest)])
    trained = sum(weight.nbytes for weight in original.parameters() if weight.requires_grad)
    states = sum(tensor.nbytes for tensor in (*original.parameters(), *original.buffers())) + 2 * trained
    # On a GPU the budget is the whole process's, and each of the other contenders has its adapters and AdamW there.
    others = 10 * trained * (device.type == "cuda")
    contenders = {
        "auto": stock.under(f"auto:{budget + others}"),
        "fixed plan": stock.under(plan),
        "full": stock.under("full"),
        BASELINE: finetune.CONTENDERS[BASELINE],
    }
    runs = {name: Run(original, prepare, device) for name, prepare in contenders.items()}
    with limited(device, budget + others):
        steps = time_steps(runs, batches)

    # torch's FLOP counter is slow, so it runs on a few of the batches, spread over the lengths.
    in_order = sorted(dict(zip(lengths, batches, strict=True)).items())
    shown = dict(in_order[:: max(len(in_order) // 12, 1)] + in_order[-3:])
    plain = {length: flops_of(original, batch) for length, batch in shown.items()}
    rows, problems = {}, []
    for name, run in runs.items():
        done = [(batch, step) for batch, step in zip(batches, steps[name], strict=True) if step]
        peaks = [step["peak"] for _, step in done] if device.type == "cuda" else peaks_on_cpu(run, batches)
        timed = done[_WARM_UP:]
        tokens = sum(int(batch["attention_mask"].sum()) for batch, _ in timed)
        rows[name] = {
            "tokens_per_second": tokens / sum(step["seconds"] for _, step in timed) if timed else 0,
            "out_of_memory": len(batches) - len(done),
            "last_loss": done[-1][1]["loss"] if done else None,
            "peaks": [(len(batch["labels"][0]), states + peak) for (batch, _), peak in zip(done, peaks, strict=True)],
            "extra_flops": [(n, flops_of(run.model, batch) / plain[n] - 1) for n, batch in shown.items()],
        }
    if rows["auto"]["out_of_memory"] or max(peak for _, peak in rows["auto"]["peaks"]) > budget:
        problems.append("auto passed its budget, though full fits it.")
    return {"workload": dataclasses.asdict(workload), "budget": budget, "rows": rows, "problems": problems}


def cases(device: torch.device) -> Cases:
    """For `benchmarks.gpu`. The vocabulary is small, or the logits would set every contender's peak."""
    on_gpu = dataclasses.replace(finetune.MODELS["1b"], vocabulary=8192, steps=40)
    dry_run = dataclasses.replace(finetune.DRY_RUN, layers=4, longest=64, steps=4)
    return {"fine-tune": functools.partial(compare, on_gpu if device.type == "cuda" else dry_run, device)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", type=Path, help="draw the peak and the recompute against the length")
    parser.add_argument("--hidden-size", type=int, default=512, help="a multiple of 8; at 128, host time dominates")
    parser.add_argument("--dropout", type=float, default=0.05, help="LoRA's; a CPU draws it slowly")
    args = parser.parse_args()
    torch.set_num_threads(1)
    sizes = {"heads": 4, "vocabulary": 256, "shortest": 32, "longest": 512, "steps": 40}
    workload = Workload(args.hidden_size, 3 * args.hidden_size, 12, tied=True, dropout=args.dropout, **sizes)
    result = compare(workload, torch.device("cpu"))
    print(f"Budget {format_bytes(result['budget'])}; measured on one thread of a CPU, torch {torch.__version__}.")
    for name, row in result["rows"].items():
        ratio = row["tokens_per_second"] / result["rows"][BASELINE]["tokens_per_second"]
        peak = format_bytes(max(peak for _, peak in row["peaks"]))
        print(f"{name:<13}{row['tokens_per_second']:8.0f} tokens/s  {ratio:.2f}x  peak {peak}  loss {row['last_loss']}")
    if args.plot is not None:
        from benchmarks import auto_plot

        auto_plot.draw(result, args.plot)
    print(*result["problems"], sep="\n", end="")
    return 1 if result["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
