"""Computing as a pybind kernel does: a dispatch mode sees its allocations, and nothing sees its reads and writes."""

import collections
import contextlib
import functools

import torch

launches = collections.Counter()


def kernel(function):
    """Marks an entry point of an extension. C++ never passes through torch function modes."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        launches[function.__name__] += 1
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return launch


@contextlib.contextmanager
def hidden():
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def write(target, value):
    """As through a pointer, which leaves the version counter alone."""
    with hidden():
        target.data.copy_(value)
    return target


def emit(value, dtype=None):
    """A result: allocated in plain sight, and filled unseen."""
    return write(torch.empty(value.shape, dtype=dtype or value.dtype), value)
