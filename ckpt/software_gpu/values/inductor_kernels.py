"""Values for the Triton kernels that torch.compile writes, which have a launcher of their own."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from ckpt.compat import dispatcher
from ckpt.software_gpu.values.triton_kernels import with_values


def install(heuristics: ModuleType) -> None:
    real = heuristics.CachingAutotuner.run

    @functools.wraps(real)
    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        launch = functools.partial(real, tuner, *args, **kwargs)
        return with_values(launch, tuner.inductor_meta["kernel_name"], lambda: dispatcher.inductor_call(tuner, args))

    heuristics.CachingAutotuner.run = run
