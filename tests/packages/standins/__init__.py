"""What lets the real Python of Transformer Engine, Megatron and flash-attn train with no GPU.

The patches last for the whole process, so they are made only in the one that `tests/packages/run` starts.
"""

import os


def install():
    # The packages would compile their pointwise helpers, which takes minutes on a CPU.
    os.environ.setdefault("NVTE_TORCH_COMPILE", "0")
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

    from tests.packages.standins import cuda, flash_2, flash_3, flash_4

    for part in (cuda, flash_2, flash_3, flash_4):
        part.install()

    from tests.packages.standins import te_kernels  # it imports Transformer Engine, which needs those above

    te_kernels.install()
