"""A LightningModule under a recompute policy.

python -m examples.lightning_module --recompute full
"""

import lightning
import torch

import ckpt
from examples import tiny


class LanguageModel(lightning.LightningModule):
    def __init__(self, policy: ckpt.Policy) -> None:
        super().__init__()
        self.model = ckpt.apply(tiny.llama(), policy)  # or in configure_model, if the model is built there

    def training_step(self, batch: dict[str, torch.Tensor], index: int) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.print(f"step {index + 1}: loss {loss.item():.7f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(argv: list[str] | None = None) -> None:
    module = LanguageModel(tiny.policy_from(__doc__, argv))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_epochs=1, devices=1, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(tiny.dataset(), tiny.BATCH))
    tiny.print_memory(module.model)


if __name__ == "__main__":
    main()
