"""The optimizers that can be named. It imports no torch, so that a command refuses a wrong name at once."""

from __future__ import annotations

import re

from ckpt.errors import suggest

# The classes of `torch.optim`, but for LBFGS, which needs a closure.
OF_TORCH = (
    "Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop",
    "SGD", "SparseAdam",
)  # fmt: skip
OF_BITSANDBYTES = {
    "adamw8bit": "AdamW8bit",
    "adamw32bit": "AdamW32bit",
    "paged-adamw8bit": "PagedAdamW8bit",
    "paged-adamw32bit": "PagedAdamW32bit",
}
_NAMES = (*map(str.lower, OF_TORCH), "fused-adam", "fused-adamw", "fused-sgd", *OF_BITSANDBYTES, "none")
_BITSANDBYTES_SPELLINGS = re.compile(r"(paged[-_]?)?adamw(?:[-_]bnb)?[-_]?(8|32)bit")
_AS_IN_TRAINER = {"adamw_torch": "adamw", "adamw_torch_fused": "fused-adamw"}


def usual_name(text: str) -> str:
    name = text.strip().lower()
    if parts := _BITSANDBYTES_SPELLINGS.fullmatch(name):
        return f"{'paged-' * bool(parts[1])}adamw{parts[2]}bit"
    name = _AS_IN_TRAINER.get(name, name)
    if name not in _NAMES:
        raise ValueError(f"Unknown optimizer {text!r}.{suggest(name, _NAMES)} Use one of {', '.join(_NAMES)}.")
    return name
