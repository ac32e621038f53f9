"""A LoRA fine-tune of a 3B Llama on a 24 GB card: plain `auto` beside Transformers' and TRL's checkpointing.

    scripts/cuda --target 4090 --values none python -m benchmarks.auto [--steps 200] [--plot auto.png]

Each batch has two sequences, one of them padded, and their lengths are log-normal. On the software GPU it gives the
allocator's peaks and the FLOPs. On a card, `python -m benchmarks.gpu --part auto` gives tokens a second, and holds the
allocator to the same size.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib.util
import json
import math
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import ckpt
from benchmarks import stock
from benchmarks.gpu_parts import Cases, finetune
from benchmarks.gpu_parts.finetune import BASELINE, Run, Workload
from ckpt.memory.cost import count_flops
from ckpt.simulation.targets import TARGETS, is_software_gpu
from ckpt.sizes import format_bytes

LLAMA_3B = Workload(3072, 8192, 28, tied=True, heads=24, groups=8, shortest=64, steps=200, dropout=0.0)
MEDIAN, SIGMA = 0.3, 0.6  # the median is a share of the longest length
_WARM_UP = 2  # steps
_SAMPLES = 5  # lengths; a setting that treats all batches alike needs no more where nothing is timed


def lengths_of(workload: Workload) -> list[int]:
    """The longest comes once at least, after two thirds of the others."""
    draw, median = random.Random(0), MEDIAN * workload.longest
    lengths = [round(draw.lognormvariate(math.log(median), SIGMA)) for _ in range(workload.steps)]
    lengths[2 * workload.steps // 3] = workload.longest
    return [max(workload.shortest, min(length, workload.longest)) for length in lengths]


@contextlib.contextmanager
def as_on_a_4090(device: torch.device) -> Iterator[None]:
    """A larger card's allocator then refuses to grow beyond what that one has for tensors."""
    if device.type != "cuda":
        yield
        return
    share = (TARGETS["rtx4090"].usable or 0) / torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def contenders(device: torch.device) -> dict[str, stock.Setting]:
    chosen = {"auto": stock.under("auto" if device.type == "cuda" else "auto:1GiB"), "full": stock.under("full")}
    trl = {"TRL selective": lambda model: stock.trl_selective(model.get_base_model())}
    return chosen | {BASELINE: finetune.CONTENDERS[BASELINE]} | (trl if importlib.util.find_spec("trl") else {})


def train(run: Run, workload: Workload, lengths: list[int], is_timed: bool) -> dict[str, Any]:
    peaks, losses, tokens, seconds, failures = [], [], 0, 0.0, 0
    for number, length in enumerate(lengths):
        batch = finetune.padded_batch(workload, length, run.device)
        if (step := run.step(batch)) is None:
            failures += 1
            continue
        losses.append(step["loss"])
        if run.device.type == "cuda":
            peaks.append((length, torch.cuda.max_memory_allocated(run.device)))
        if number >= _WARM_UP:
            tokens, seconds = tokens + int(batch["attention_mask"].sum()), seconds + step["seconds"]
    speed = tokens / seconds if is_timed and seconds else None
    return {"tokens_per_second": speed, "out_of_memory": failures, "last_loss": losses[-1], "peaks": peaks}


def counted(run: Run, workload: Workload, length: int) -> tuple[int, int]:
    """A step's FLOPs and its peak. These steps make a pass of their own, as torch's counter slows them."""
    step = functools.partial(finetune.loss_of, batch=finetune.padded_batch(workload, length, run.device))
    if run.device.type != "cuda":
        return count_flops(run.model, step), 0
    torch.cuda.reset_peak_memory_stats(run.device)
    return count_flops(run.model, step), torch.cuda.max_memory_allocated(run.device)


def fitted_flops(run: Run, workload: Workload, lengths: list[int]) -> list[float]:
    """With a fixed setting a step's FLOPs are an + bn² for n tokens, so short steps tell them all."""
    short = [workload.shortest * times for times in (1, 2, 3)]
    return np.polyval(np.polyfit(short, [counted(run, workload, length)[0] for length in short], 2), lengths).tolist()


def measure(original: nn.Module, name: str, workload: Workload, device: torch.device, counts: bool) -> dict[str, Any]:
    lengths, prepare = lengths_of(workload), contenders(device)[name]
    is_timed, run = not is_software_gpu(device), Run(original, prepare, device)
    samples = np.linspace(min(lengths), max(lengths), _SAMPLES).round().astype(int).tolist()
    row = train(run, workload, lengths if is_timed or name == "auto" else samples, is_timed)
    if name == "auto":
        row["status"] = {key: item for key, item in ckpt.status(run.model).to_dict().items() if key != "layers"}
    if counts and name == "auto":
        prepare(run.model)  # so that it learns anew, as it did
        row["flops"], row["counted_peaks"] = zip(*(counted(run, workload, length) for length in lengths), strict=True)
    elif counts:
        row["flops"] = fitted_flops(run, workload, lengths)
    return row


def prepare_kernels(workload: Workload, device: torch.device) -> None:
    """cuDNN builds its attention anew for each shape. One layer pays for that, so the first contender does not."""
    run = Run(finetune.build(dataclasses.replace(workload, layers=1), device), finetune.CONTENDERS["none"], device)
    for length in set(lengths_of(workload)):
        run.step(finetune.padded_batch(workload, length, device))


def compare(workload: Workload, device: torch.device, counts: bool = True) -> dict[str, Any]:
    if not is_software_gpu(device):
        prepare_kernels(workload, device)
        gc.collect()
        torch.cuda.empty_cache()
    original, rows = finetune.build(workload, device), {}
    with as_on_a_4090(device):
        for name in contenders(device):
            rows[name] = measure(original, name, workload, device, counts)
            gc.collect()
            torch.cuda.empty_cache()
    lengths, budget, problems = lengths_of(workload), rows["auto"]["status"]["budget"], []
    plain = fitted_flops(Run(original, finetune.CONTENDERS["none"], device), workload, lengths) if counts else None
    if rows["auto"]["out_of_memory"] or any(peak > budget for _, peak in rows["auto"]["peaks"]):
        problems.append("auto passed its budget.")
    figures = {"lengths": lengths, "plain_flops": plain, "budget": budget, "rows": rows, "problems": problems}
    return {"workload": dataclasses.asdict(workload), **figures}


def cases(device: torch.device) -> Cases:
    """For `benchmarks.gpu`."""
    on_gpu, dry_run = dataclasses.replace(LLAMA_3B, steps=40), dataclasses.replace(finetune.DRY_RUN, steps=4)
    is_gpu = device.type == "cuda"
    return {"fine-tune": functools.partial(compare, on_gpu if is_gpu else dry_run, device, counts=not is_gpu)}


def show(result: dict[str, Any]) -> None:
    rows, plain, budget = result["rows"], result["plain_flops"], result["budget"]
    extra = {name: sum(row["flops"]) - sum(plain) for name, row in rows.items()}
    print(f"{'':<15}{'highest peak':>13}{'out of memory':>15}{'extra FLOPs':>13}{'of full':>9}")
    for name, row in rows.items():
        peak, shares = format_bytes(max(peak for _, peak in row["peaks"])), (sum(plain), extra["full"])
        print(f"{name:<15}{peak:>13}{row['out_of_memory']:>15}{extra[name] / shares[0]:>13.1%}", end="")
        print(f"{extra[name] / shares[1]:>9.3f}")
    steps = list(zip(rows["auto"]["counted_peaks"], rows["auto"]["flops"], plain, strict=True))[
        1:
    ]  # the first runs as full
    used = sorted(peak / budget for peak, flops, least in steps if flops > 1.001 * least)
    print(f"auto's budget is {format_bytes(budget)}. {len(used)} later steps redo a matmul.", end=" ")
    print(f"They use {used[0]:.1%} to {used[-1]:.1%} of it." if used else "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=LLAMA_3B.steps)
    parser.add_argument("--plot", type=Path, help="draw the peak and the recompute against the length")
    parser.add_argument("--output", type=Path, help="write the figures of each step, as JSON")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "There is no CUDA device here. Run it under scripts/cuda --target 4090 --values none.\n")
    result = compare(dataclasses.replace(LLAMA_3B, steps=args.steps), torch.device("cuda", 0))
    result["device"] = torch.cuda.get_device_name()
    print(f"Measured on {result['device']}, with torch {torch.__version__}.")
    if args.output is not None:
        args.output.write_text(json.dumps(result))
    show(result)
    if args.plot is not None:
        from benchmarks import auto_plot

        auto_plot.draw(result, args.plot)
    print(*result["problems"], sep="\n", end="")
    return 1 if result["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
