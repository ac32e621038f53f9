"""The optimizers that can be named. It imports no torch, so that a command refuses a wrong name at once."""

from __future__ import annotations

import re

from ckpt.errors import suggest

# The classes of `torch.optim`, but for LBFGS, which needs a closure.
OF_TORCH = (
    "Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop",
    "SGD", "SparseAdam",
)  # fmt: skip
_NAMES = (*map(str.lower, OF_TORCH), "fused-adam", "fused-adamw", "fused-sgd", "adamw8bit", "adamw32bit", "none")
# Paged states are on the device while they fit.
_OF_BITSANDBYTES = re.compile(r"(?:paged[-_]?)?adamw(?:[-_]bnb)?[-_]?(8|32)bit")
_AS_IN_TRAINER = {"adamw_torch": "adamw", "adamw_torch_fused": "fused-adamw"}


def usual_name(text: str) -> str:
    name = text.strip().lower()
    name = f"adamw{bits[1]}bit" if (bits := _OF_BITSANDBYTES.fullmatch(name)) else _AS_IN_TRAINER.get(name, name)
    if name not in _NAMES:
        raise ValueError(f"Unknown optimizer {text!r}.{suggest(name, _NAMES)} Use one of {', '.join(_NAMES)}.")
    return name
