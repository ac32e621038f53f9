"""`ckpt.estimate` beside CUDA's allocator, on training jobs of real size.

    scripts/cuda --target h100 --values small python -m benchmarks.allocator [--job NAME]... [--json]

It runs the jobs of the card at hand: a T4, an A100 or an H100. The estimate is made for that card by its name. The
measurement is an ordinary loop of three steps, and then torch.cuda.max_memory_allocated and max_memory_reserved.
"""

import argparse
import contextlib
import functools
import gc
import json
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import ckpt
from benchmarks.gpu_parts import Cases
from benchmarks.real_jobs import RealJob
from ckpt.memory.optimizers import optimizer_maker
from ckpt.simulation.targets import TARGETS, find_target
from ckpt.software_gpu import StreamRace

ALLOCATED, RESERVED = 0.01, 0.05  # the errors that are allowed
STEPS = 3
GIB = 2**30
HALF, FLOAT = torch.float16, torch.float32


class Case(NamedTuple):
    card: str
    job: RealJob
    rows: int
    tokens: int
    policy: str
    optimizer: str = "adamw"


QLORA = {"lora": 16, "lora_dropout": 0.05, "nf4": True, "padded": True}
LONG = RealJob("Llama 3 8B", lora=32, chunk_loss=True)
CASES = {
    "GPT-2 medium, autocast": Case("t4", RealJob("GPT-2 medium", dtype=FLOAT, autocast=HALF), 4, 1024, "selective"),
    "0.5B, all weights, float32": Case("t4", RealJob("Qwen2.5 0.5B", dtype=FLOAT), 2, 1024, "full"),
    "1B, LoRA, padded": Case("t4", RealJob("Llama 3.2 1B", dtype=HALF, lora=16, padded=True), 4, 1024, "full"),
    "8B, QLoRA, paged": Case("t4", RealJob("Llama 3 8B", dtype=HALF, **QLORA), 2, 1024, "full", "paged_adamw_8bit"),
    "3B, all weights": Case("a100-80gb", RealJob("Llama 3.2 3B"), 2, 4096, "selective"),
    "8B, all weights, paged": Case("a100-80gb", RealJob("Llama 3 8B"), 1, 4096, "full", "paged_adamw_8bit"),
    "8B, LoRA, padded, autocast": Case(
        "a100-80gb", RealJob("Llama 3 8B", lora=16, padded=True, autocast=torch.bfloat16), 4, 1500, "uniform:2"
    ),
    "OLMoE, all weights": Case("a100-80gb", RealJob("OLMoE 1B-7B"), 2, 2048, "full", "fused-adamw"),
    "Gemma 2, LoRA, offload": Case("a100-80gb", RealJob("Gemma 2 2B", lora=16), 1, 8192, "selective+offload"),
    "3B, LoRA, tiles": Case("a100-80gb", RealJob("Llama 3.2 3B", lora=16, chunk_loss=True), 1, 32768, "full+tile"),
    "1B, all weights, autocast": Case(
        "h100", RealJob("Llama 3.2 1B", dtype=FLOAT, autocast=torch.bfloat16), 4, 2048, "none"
    ),
    "8B, QLoRA, paged, long": Case("h100", RealJob("Llama 3 8B", **QLORA), 2, 4096, "selective", "paged_adamw_8bit"),
    "Qwen3 4B, padded": Case("h100", RealJob("Qwen3 4B", padded=True), 4, 1777, "block:18", "fused-adamw"),
    "Mixtral, 4 layers": Case("h100", RealJob("Mixtral 8x7B", {"num_hidden_layers": 4}), 2, 4096, "selective"),
    "8B, LoRA, offload": Case("h100", LONG, 1, 65536, "full+offload"),
    "8B, LoRA, 524,288 tokens": Case("h100", LONG, 1, 524288, "full+tile+offload"),
}


def card_at_hand() -> str | None:
    """The known card with this one's capability and, within a driver's share, its memory."""
    here = find_target("cuda")
    alike = (card for card in TARGETS.values() if card.capability == here.capability)
    return next((card.name for card in alike if abs(card.memory / here.memory - 1) < 0.02), None)


def start_afresh() -> None:
    """As in a new process: nothing is cached, and cuBLAS has no workspace yet."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def train(model: nn.Module, step: Callable[[nn.Module], Tensor], optimizer: torch.optim.Optimizer) -> dict[str, int]:
    start_afresh()
    for _ in range(STEPS):
        step(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"peak": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}


def compare(case: Case) -> dict[str, Any]:
    device = torch.device("cuda")
    start_afresh()
    model, step = case.job.build(device), case.job.step(case.rows, case.tokens, device)
    ckpt.apply(model, case.policy, **({"host_budget": "200GiB"} if "+offload" in case.policy else {}))
    estimate = ckpt.estimate(model, step, target=case.card, optimizer=case.optimizer)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    # Transformers reads the positions to see whether sequences are packed. Above 1 MiB they have no values here.
    unpacked = mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None)
    with unpacked if 8 * case.rows * case.tokens > 2**20 else contextlib.nullcontext():
        measured = train(model, step, optimizer_maker(case.optimizer)(trained))
    errors = {name: getattr(estimate, name) / nbytes - 1 for name, nbytes in measured.items()}
    limits = {"peak": ALLOCATED, "reserved": RESERVED}
    return {
        "measured": measured,
        "predicted": {name: getattr(estimate, name) for name in measured},
        "paths": sorted({layer.path for layer in ckpt.status(model).layers}),
        "problems": [f"{name} is {error:+.1%} off" for name, error in errors.items() if abs(error) > limits[name]],
    }


def cases(device: torch.device) -> Cases:
    """For `benchmarks.gpu`. On a card the longest would take an hour, and more host memory than most machines have."""
    card = card_at_hand() if device.type == "cuda" else None
    chosen = {name: case for name, case in CASES.items() if case.card == card and case.tokens <= 65536}
    skipped = {"all": lambda: {"skipped": "the jobs are for a T4, an A100 of 80 GB and an H100"}}
    return {name: functools.partial(compare, case) for name, case in chosen.items()} or skipped


def as_row(name: str, result: dict[str, Any]) -> str:
    case, cells = CASES[name], []
    for figure, nbytes in result["measured"].items():
        cells += [f"{nbytes / GIB:.2f}", f"{result['predicted'][figure] / nbytes - 1:+.2%}"]
    return f"| {' | '.join([case.card, name, f'{case.rows} x {case.tokens}', case.policy, *cells])} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", action="append", choices=list(CASES), metavar="NAME", help="may be repeated")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each job, and nothing else")
    args = parser.parse_args()
    card = card_at_hand() if torch.cuda.is_available() else None
    names = [name for name in args.job or CASES if CASES[name].card == card]
    if not names:
        cards = " or ".join(sorted({CASES[name].card for name in args.job or CASES}))
        parser.exit(2, f"These jobs need {cards}. Run them under: scripts/cuda --target CARD --values small\n")
    if not args.json:
        print(f"Measured on {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        print("| Card | Job | Tokens | Policy | Allocated, GiB | Error | Reserved, GiB | Error |")
        print("|---" * 8 + "|")
    failed = False
    warnings.simplefilter("error", StreamRace)
    for name in names:
        result = compare(CASES[name])
        print(json.dumps({"job": name, **result}) if args.json else as_row(name, result), flush=True)
        failed = failed or bool(result["problems"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
