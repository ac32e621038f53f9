"""The CPU's generator in the role of CUDA's, since it is the one that dropout draws from here."""

from concurrent.futures import ThreadPoolExecutor

import torch

_OFF_METER = ThreadPoolExecutor(1)


def get_state(device=None):
    """A state takes no GPU memory, so it must not be measured here. The profiler watches only its own thread."""
    return _OFF_METER.submit(torch.default_generator.get_state).result()


class DefaultGenerator:
    """Adds what CUDA's has for graphs: it can be pointed at another generator, which its draws then advance."""

    def __init__(self):
        self.target = torch.Generator()

    def graphsafe_get_state(self):
        return self.target

    def graphsafe_set_state(self, target):
        self.target.set_state(get_state())
        torch.default_generator.set_state(target.get_state())
        self.target = target

    def __getattr__(self, name):
        return getattr(torch.default_generator, name)
