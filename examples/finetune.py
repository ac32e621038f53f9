"""Fine-tune distilgpt2 on a little text, with the recompute policy chosen by flags.

    python examples/finetune.py --recompute selective
    python examples/finetune.py --recompute-granularity full --recompute-method uniform --recompute-num-layers 2

The losses are the same under every policy; the memory is not.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckpt

TEXT = """The keeper of the lighthouse could store only so much oil, so she did not keep every lamp burning.
She wrote down how each was lit, let it go dark, and lit it again from her notes when a ship came near.
The ships saw the same light either way, and the cellar was never empty.
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on; default: three built-in sentences")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seq-length", type=int, default=128)
    parser.add_argument("--micro-batch-size", type=int, default=2)
    ckpt.add_arguments(parser)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        policy = ckpt.Policy.from_args(args)
        text = args.text.read_text(encoding="utf-8-sig") if args.text else TEXT
        tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text).input_ids, device=device)
        if not len(tokens) or min(args.seq_length - 1, args.micro_batch_size) < 1:
            raise ValueError("Training needs some text, a sequence of at least 2 and a batch of at least 1.")
        model = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
        ckpt.apply(model, policy)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {' '.join(str(error).split())}\n")

    def step(model: torch.nn.Module) -> torch.Tensor:
        starts = torch.randint(len(tokens), (args.micro_batch_size, 1))
        batch = tokens[(starts + torch.arange(args.seq_length)) % len(tokens)]
        # The cache would keep every layer's keys and values, whatever the policy.
        return model(batch, labels=batch, use_cache=False).loss

    torch.manual_seed(0)
    print(ckpt.measure(model, step))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for number in range(1, args.steps + 1):
        loss = step(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {number}: loss {loss.item():.7f}")


if __name__ == "__main__":
    main()
