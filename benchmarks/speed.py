"""How long `ckpt estimate` and `ckpt plan` take, from the start of the process, and how much memory they need.

python -m benchmarks.speed
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_3 = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 64, 80), "405B": (16384, 53248, 128, 126)}
RUNS = (
    ("8B", "estimate"),
    ("405B", "estimate"),
    ("70B", "plan --fsdp 64 --num-layers 8 --budget 26GiB"),
    ("70B", "plan --fsdp 64"),
)


def config(size: str) -> str:
    keys = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
    shared = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256, "dtype": "bfloat16"}
    return json.dumps(shared | dict(zip(keys, LLAMA_3[size], strict=True)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for size, command in RUNS:
            Path(folder, "config.json").write_text(config(size))
            arguments = [sys.executable, "-m", "ckpt", *command.split(), "--model", folder, "--seq-length", "8192"]
            start = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(arguments, stdout=subprocess.DEVNULL).pid, 0)
            figures = f"{time.perf_counter() - start:6.1f} s {usage.ru_maxrss * 1024 / 1e9:5.2f} GB"
            print(f"{size:<5}{command:<52}{figures}{'  failed' * bool(status)}", flush=True)


if __name__ == "__main__":
    main()
