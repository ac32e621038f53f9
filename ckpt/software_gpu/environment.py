"""The environment variables that put a process on the software GPU."""

from __future__ import annotations

import os

from ckpt.launch.process_start import put_first, variables_to_load
from ckpt.simulation.targets import SOFTWARE_GPU, TARGETS, Target
from ckpt.software_gpu import build, startup

_MOST_GPUS = 64  # MOST_DEVICES in c/device.h


def for_card(target: Target, gpus: int = 1, values: str = "all") -> dict[str, str]:
    """This process's environment, with what a child needs. Builds the library if it is not cached."""
    if not target.is_cuda:
        cards = ", ".join(name for name, known in TARGETS.items() if known.is_cuda)
        raise ValueError(f"The software GPU plays a CUDA card, which {target.name} is not. Use one of {cards}.")
    if gpus > _MOST_GPUS:
        raise ValueError(f"The software GPU has {_MOST_GPUS} cards at most, not {gpus}.")
    folder = str(build.library_folder())
    card = {
        "NAME": f"NVIDIA {target.name.upper()[:200]}{SOFTWARE_GPU}",
        "CAPABILITY": f"{target.capability:.1f}",
        "PROCESSORS": target.processors,
        "MEMORY": target.memory,
        "CONTEXT": target.context,
        "COUNT": gpus,
        "VALUES": values,
    }
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}  # of real cards
    return {
        # Autotuners store their choices, and those made here must not reach a real card of the same kind.
        "TRITON_CACHE_DIR": str(build.cache_folder() / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(build.cache_folder() / "inductor"),
        # Transformers would fetch C++ kernels from the Hub, whose values nothing here can compute.
        **({"USE_HUB_KERNELS": "0"} if values == "all" else {}),
        **inherited,
        **{f"CKPT_SOFTWARE_GPU_{name}": str(value) for name, value in card.items()},
        **variables_to_load(startup.__file__),
        # By name, since LD_PRELOAD cannot hold a path with a space in it.
        "LD_PRELOAD": put_first(" ".join(build.PRELOADED), "LD_PRELOAD"),
        "LD_LIBRARY_PATH": put_first(folder, "LD_LIBRARY_PATH"),
        "TRITON_LIBCUDA_PATH": folder,
    }
