"""Host time: a step on a Llama too small to hide it, as a ratio to torch's checkpoint, interleaved in one run.

python -m benchmarks.host [--rounds N]
"""

import argparse
import re
import statistics

import torch
import transformers

from benchmarks.peers import contenders
from ckpt.memory.cost import time_step

LAYERS = 16
CONTENDERS = {name: setting for name, setting in contenders(LAYERS).items() if not re.search(r"\d", name)}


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
