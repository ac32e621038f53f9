"""Host time: a step on a Llama too small to hide it, as a ratio to torch's checkpoint, interleaved in one run.

python -m benchmarks.host [--rounds N]
"""

import argparse
import functools
import statistics

import torch
import transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import ckpt
from benchmarks.peers import keep_matmuls_and_attention, under_torch
from ckpt.memory.cost import time_step

LAYERS = 16
SELECTIVE = functools.partial(create_selective_checkpoint_contexts, keep_matmuls_and_attention)
CONTENDERS = {
    "none": lambda model: None,
    "torch checkpoint": lambda model: under_torch(model, LAYERS),
    "torch selective": lambda model: under_torch(model, LAYERS, context_fn=SELECTIVE),
    "ckpt selective": lambda model: ckpt.apply(model, "selective"),
    "ckpt full": lambda model: ckpt.apply(model, "full"),
}


def build(name: str) -> torch.nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 112, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, num_hidden_layers=LAYERS, vocab_size=64))
    CONTENDERS[name](model)
    return model


def step(model: torch.nn.Module) -> torch.Tensor:
    return model(torch.arange(8)[None], use_cache=False).last_hidden_state.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=60)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    models = {name: build(name) for name in CONTENDERS}
    cpu = torch.device("cpu")
    times = [{name: time_step(model, step, cpu) for name, model in models.items()} for _ in range(3 + rounds)][3:]
    for name in models:
        ratio = statistics.median(seconds[name] / seconds["torch checkpoint"] for seconds in times)
        print(f"{name:<18}{ratio:6.2f}{1000 * statistics.median(seconds[name] for seconds in times):8.1f} ms")


if __name__ == "__main__":
    main()
