"""What each Python process on the software GPU loads as it starts. It imports the standard library alone."""

from __future__ import annotations

import importlib
from types import ModuleType

# Once a module on the left is imported, the one in values/ on the right gives its kernels values.
_VALUES = {
    "torch": "aten",
    "triton": "triton_kernels",
    "torch._inductor.runtime.triton_heuristics": "inductor_kernels",
    "bitsandbytes": "bitsandbytes_kernels",
}


def start(startup: ModuleType) -> None:
    """`startup` is ckpt.launch.process_start, which cannot be imported by that name yet."""

    def give_values(module: ModuleType) -> None:
        startup.load_ckpt()
        if importlib.import_module("ckpt.software_gpu").is_running():  # the program may have dropped LD_PRELOAD
            importlib.import_module(f"ckpt.software_gpu.values.{_VALUES[module.__name__]}").install(module)

    startup.after_import(_VALUES.__contains__, give_values)
