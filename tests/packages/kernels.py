"""Values for a package's C++ kernels on the software GPU. As on a card, no mode sees their reads and writes."""

import functools

import torch

from ckpt.compat import dispatcher
from ckpt.software_gpu.values.launch import Launch, Philox, on_host, tensors_in
from tests.packages.environment import launches


def launched(name, real, compute, reads, writes, draws=False):
    """Calls `real()`, and then `compute(result, philox)` below every mode. `writes(result)` lists what it fills."""
    launches[name] += 1
    with Launch(name, 0, torch.cuda.default_generators[0] if draws else None, inner_values=True) as launch:
        result = real()
    with dispatcher.no_torch_function():
        launch.finish(reads, writes(result), lambda: functools.partial(compute, result))
    return result


def stand_in(formula):
    """For a kernel whose binary we lack. `formula` gets its tensors on the host, and returns new ones or those."""

    @functools.wraps(formula)
    def kernel(*args, **kwargs):
        def compute(_, philox):
            given = on_host(args)
            originals.update((id(host), (host, tensor)) for host, tensor in zip(given, args, strict=True))
            values.extend(formula(*given, **{name: on_host(item) for name, item in kwargs.items()}))

        values, originals = [], {}
        with dispatcher.no_torch_function():  # C++ never passes through torch function modes
            launched(formula.__name__, lambda: None, compute, tensors_in(args), lambda _: [])
            return tuple(originals[id(value)][1] if id(value) in originals else _result(value) for value in values)

    return kernel


def _result(value):
    """It is allocated in plain sight, and filled unseen."""
    if value is None:
        return None
    result = torch.empty(value.shape, dtype=value.dtype, device="cuda")
    with dispatcher.bare_kernels():
        on_host(result).copy_(value)
    return result


def draw(dropout):
    """A fused attention kernel takes its seed and offset from the default generator, and only with dropout."""
    generator = torch.cuda.default_generators[0]
    state = Philox.of(generator) if dropout else (0, 0)
    if dropout:
        generator.set_offset(state.offset + 4)
    return torch.tensor(state)
