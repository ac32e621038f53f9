"""A training loop with Accelerate, in mixed precision and under a recompute policy.

python -m examples.accelerate_loop --recompute uniform:2
"""

import torch
from accelerate import Accelerator

import ckpt
from examples import tiny


def main(argv: list[str] | None = None) -> None:
    model = ckpt.apply(tiny.llama(), tiny.policy_from(__doc__, argv))  # before or after prepare

    accelerator = Accelerator(mixed_precision="bf16")
    loader = torch.utils.data.DataLoader(tiny.dataset(), tiny.BATCH)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3), loader)
    for step, batch in enumerate(loader, 1):
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step}: loss {loss.item():.7f}")
    tiny.print_memory(model)


if __name__ == "__main__":
    main()
