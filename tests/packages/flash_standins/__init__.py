"""Stand-ins for flash-attn's kernels, which have no wheel and take hours to compile. All of its Python is real.

They last for the whole process, so they are installed only in the one that `tests/packages/run` starts.
"""

from tests.packages.flash_standins import flash_2, flash_3, flash_4


def install():
    for version in (flash_2, flash_3, flash_4):
        version.install()
