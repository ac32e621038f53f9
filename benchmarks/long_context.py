"""`+offload` and `+tile` beside torch's checkpoint on a CPU: peak, FLOPs, step time and the estimate's error.

python -m benchmarks.long_context [--model llama]... [--layers 16] [--rounds 7]
"""

import argparse
import copy
import functools
import statistics
import time

import torch
import transformers
from torch import nn

import ckpt
from benchmarks import stock
from ckpt.memory.cost import count_flops
from ckpt.memory.isolated_step import StepFunction
from ckpt.memory.meter import Meter

HIDDEN, ROWS, TOKENS, VOCABULARY = 256, 2, 1024, 256
BASELINE, POLICIES = "torch checkpoint", ("full", "full+offload", "full+tile+offload")
GROUPED = {"intermediate_size": 896, "num_key_value_heads": 2}
MODELS = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
    "gemma2": GROUPED | {"head_dim": 32},
    "gpt2": {"attn_pdrop": 0.0},
    "mixtral": GROUPED | {"num_local_experts": 4},
}


def build(name: str, layers: int) -> nn.Module:
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": layers, "num_attention_heads": 8, "vocab_size": VOCABULARY}
    config = transformers.AutoConfig.for_model(name, **sizes, **MODELS[name], use_cache=False)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def peak_of_next_step(model: nn.Module, step: StepFunction) -> int:
    """Above the weights and their gradients, which are there already."""
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    with (meter := Meter(torch.device("cpu"))) as mark:
        step(model).backward()
        mark("end")
    return meter.readings["end"].peak


def seconds_of(model: nn.Module, step: StepFunction) -> float:
    start = time.perf_counter()
    step(model).backward()
    return time.perf_counter() - start


def compare(name: str, layers: int, rounds: int, memory: bool) -> None:
    original, ids = build(name, layers), torch.randint(VOCABULARY, (ROWS, TOKENS))
    settings = {BASELINE: functools.partial(stock.checkpoint_layers, count=layers)}
    settings |= {policy: stock.under(policy) for policy in POLICIES}

    def step(model: nn.Module) -> torch.Tensor:
        return model(input_ids=ids, labels=ids).loss

    models, rows = {setting: copy.deepcopy(original) for setting in settings}, {}
    for setting, model in models.items():
        settings[setting](model)
        if memory:
            first, steady = (peak_of_next_step(model, step) for _ in range(2))
            estimate = ckpt.estimate(model, step, accumulate=True)
            error = (estimate.peak - estimate.parameters - estimate.gradients) / steady - 1
            rows[setting] = first, steady, count_flops(model, step), error
        seconds_of(model, step)
    times = [{setting: seconds_of(model, step) for setting, model in models.items()} for _ in range(rounds)]
    for setting in settings:
        line = f"{name:<9}{setting:<19}time {statistics.median(t[setting] / t[BASELINE] for t in times):.3f}"
        if memory:
            (first, steady, flops, error), (_, peak, least, _) = rows[setting], rows[BASELINE]
            line += f"  first peak {first / peak:.3f}  peak {steady / peak:.3f} ({steady / 2**20:.1f} MiB)"
            line += f"  FLOPs {flops / least:.3f}  estimate {error:+.1%}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", choices=list(MODELS), help="may be repeated; default: llama")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7, help="timed steps of each setting, taken in turns")
    parser.add_argument("--time-only", action="store_true")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for name in args.model or ["llama"]:
        compare(name, args.layers, args.rounds, not args.time_only)


if __name__ == "__main__":
    main()
