"""Time and FLOPs against peak: plans beside every peer, interleaved in one run on one CPU thread.

python -m benchmarks.frontier [--model llama|gpt2] [--rounds N] [--only eager|compiled] [--plot FILE]

Ratios are to no checkpointing. The peak is what lies above weights and gradients, which are allocated throughout.
"""

import argparse
import functools
import importlib.util
import itertools
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn

import ckpt
from benchmarks import compiled, frontier_plot, stock
from ckpt.memory.isolated_step import StepFunction

LAYERS, VOCABULARY = 8, 256
BUDGETS = [percent / 100 for percent in range(25, 61, 5)]
STOCK, MIX, REMAT, PLAN = "torch", "best mix of torch's", "torch_remat", "ckpt plan"
COMPILED, COMPILED_PLAN = "activation_memory_budget", "compiled ckpt plan"
Name = tuple[str, str]  # a family, and a setting in it


def build(name: str, hidden: int, tokens: int) -> tuple[nn.Module, StepFunction]:
    common = {"vocab_size": VOCABULARY, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
    sizes = {"hidden_size": hidden, "num_hidden_layers": LAYERS, "num_attention_heads": 8}
    if name == "gpt2":
        config = hf.GPT2Config(**common, **sizes)
    else:
        config = hf.LlamaConfig(**common, **sizes, intermediate_size=7 * hidden // 2, num_key_value_heads=2)
    ids = torch.randint(VOCABULARY, (2, tokens))
    return hf.AutoModel.from_config(config).train(), lambda model: model(ids).last_hidden_state.sum()


def best_mixes(known: dict[str, stock.Measured]) -> dict[str, stock.Setting]:
    """For each budget, the forms for each layer with the fewest FLOPs, by adding up the figures of a layer."""
    plain = known["none"]
    names = {"checkpoint": f"checkpoint on {LAYERS}", "alternate": "selective, alternate matmuls"}
    forms = {form: known[name] for form, name in (names | {"all": "selective, all matmuls"}).items()}
    mixes = []
    for count in range(1, LAYERS):  # the last layer's tensors are needed at once
        for chosen in itertools.combinations_with_replacement(forms, count):
            peak = plain.peak - sum(plain.activations - forms[form].activations for form in chosen) / LAYERS
            mixes.append((sum(forms[form].flops - plain.flops for form in chosen), count, peak, list(chosen)))
    fitting = (min((mix for mix in mixes if mix[2] <= share * plain.peak), default=None) for share in BUDGETS)
    return {
        ", ".join(f"{mix[3].count(form)} {form}" for form in forms if form in mix[3]): functools.partial(
            stock.mix, forms=mix[3]
        )
        for mix in fitting
        if mix is not None
    }


def gradients(model: nn.Module, step: StepFunction) -> list[torch.Tensor]:
    torch.manual_seed(1)
    return list(torch.autograd.grad(step(model), list(model.parameters())))


def seconds(model: nn.Module, step: StepFunction) -> float:
    start = time.process_time()
    step(model).backward()
    return time.process_time() - start


def measure_compiled(model: nn.Module, step: StepFunction) -> dict[Name, stock.Measured]:
    """With no FLOPs, as their counter would send compiled code to eager."""
    peers = stock.measure_all(model, step, compiled.budgets(), flops=False)
    ours = stock.measure_all(model, step, compiled.plans_beside(peers, model, step), flops=False)
    return named(COMPILED, peers) | named(COMPILED_PLAN, ours)


def measure_eager(name: str, model: nn.Module, step: StepFunction) -> dict[Name, stock.Measured]:
    known = stock.measure_all(model, step, stock.settings(LAYERS))
    plain = known["none"]
    plans = {
        f"{share:.0%}": ckpt.plan(model, step, plain.states + int(share * plain.peak), accumulate=True)
        for share in BUDGETS
    }
    families = {PLAN: {share: stock.under(plan) for share, plan in plans.items()}, MIX: best_mixes(known)}
    if importlib.util.find_spec("torch_remat"):
        from benchmarks import remat

        linears = sum(parameter.ndim == 2 for parameter in stock.layers_of(model)[0].parameters())
        families[REMAT] = remat.settings(linears, fused=name == "llama")
    else:
        print("torch_remat is not installed, and is left out.")
    measured = named(STOCK, known)
    for family, settings in families.items():
        print(f"Measuring {family}", file=sys.stderr)
        measured |= named(family, stock.measure_all(model, step, settings))
    return measured


def named(family: str, found: dict[str, stock.Measured]) -> dict[Name, stock.Measured]:
    return {(family, setting): one for setting, one in found.items()}


def compare(name: str, hidden: int, tokens: int, rounds: int, only: str | None) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    model, step = build(name, hidden, tokens)
    measured = named(STOCK, stock.measure_all(model, step, {"none": stock.under("none")}))
    if only != "eager":  # first, as it is the likeliest to fail
        measured |= measure_compiled(model, step)
    if only != "compiled":
        measured |= measure_eager(name, model, step)
    plain, expected = measured[STOCK, "none"], gradients(model, step)
    same = {
        key: all(map(torch.equal, expected, gradients(one.model, step)))
        for key, one in measured.items()
        if key[0] == PLAN
    }
    times = [{key: seconds(one.model, step) for key, one in measured.items()} for _ in range(rounds)]
    # A shared machine has quick spells as well as slow ones, so the quickest round would mislead.
    median = {key: statistics.median(times_of[key] for times_of in times) for key in measured}
    return [
        {
            "family": key[0],
            "setting": key[1],
            "peak": one.peak / plain.peak,
            "flops": one.flops / plain.flops if one.flops else None,
            "time": median[key] / median[STOCK, "none"],
            "spread": median[key] / min(times_of[key] for times_of in times) - 1,
            "identical": same.get(key),
        }
        for key, one in sorted(measured.items(), key=lambda item: item[0][0])
    ]


def summary(rows: list[dict[str, Any]]) -> list[str]:
    """Over the budgets that a stock setting can meet, against the best one that does."""
    pairs = []
    for share, ours in zip(BUDGETS, (row for row in rows if row["family"] == PLAN), strict=True):
        if fitting := [row for row in rows if row["family"] == STOCK and row["peak"] <= share]:
            pairs.append((share, ours, {key: min(row[key] for row in fitting) for key in ("flops", "time")}))
    shares = {
        key: sum(ours[key] - 1 for _, ours, _ in pairs) / sum(best[key] - 1 for *_, best in pairs)
        for key in ("flops", "time")
    }
    return [
        f"Inside every budget: {all(ours['peak'] <= share for share, ours, _ in pairs)}",
        f"Bit-identical: {all(ours['identical'] for _, ours, _ in pairs)}",
        f"Never more FLOPs than the best: {all(ours['flops'] <= best['flops'] for _, ours, best in pairs)}",
        f"Over {len(pairs)} budgets, of the best's: extra FLOPs {shares['flops']:.2f}, extra time {shares['time']:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=("llama", "gpt2"), default="llama")
    parser.add_argument("--hidden-size", type=int, default=512)
    parser.add_argument("--seq-length", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5, help="the median counts")
    parser.add_argument("--only", choices=("eager", "compiled"))
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--output", type=Path, help="the rows, as JSON")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = compare(args.model, args.hidden_size, args.seq_length, args.rounds, args.only)
    title = f"{args.model}, {LAYERS} layers, hidden {args.hidden_size}, batch 2 x {args.seq_length}, float32"
    print(f"{title}; measured on one CPU thread, torch {torch.__version__}\n{'':<66}  peak  FLOPs   time spread")
    for row in rows:
        flops = "" if row["flops"] is None else f"{row['flops']:.3f}"
        print(
            f"{row['family']:<26}{row['setting']:<40}{row['peak']:6.3f}{flops:>7}{row['time']:7.3f}{row['spread']:7.3f}"
        )
    if args.only != "compiled":
        print(*summary(rows), sep="\n")
    if args.output:
        args.output.write_text(json.dumps({"setting": title, "rows": rows}, indent=2))
    if args.plot:
        frontier_plot.draw(f"{title}; measured on one CPU thread", rows, args.plot)


if __name__ == "__main__":
    main()
