"""Each place where ckpt makes one stream wait for another, and the means to take it out."""

import contextlib
import sys
from unittest import mock

import torch

# The method that is skipped, and the functions of ckpt that it is called from, the innermost first.
WAITS = {
    "offload-after-its-source": (torch.cuda.Stream, "wait_stream", ["StreamLink.copy", "HostCopy.__init__"]),
    "free-after-offload": (torch.cuda.Stream, "wait_event", ["StreamLink.wait", "HostCopy.release"]),
    "reload-after-last-owner": (torch.cuda.Stream, "wait_stream", ["StreamLink.copy", "HostCopy.prefetch"]),
    "use-after-reload": (torch.cuda.Stream, "wait_event", ["StreamLink.wait", "HostCopy.fetch"]),
    "free-after-unused-reload": (torch.cuda.Stream, "wait_event", ["StreamLink.wait", "HostCopy.__del__"]),
    "free-after-recompute": (torch.Tensor, "record_stream", ["Replay._fetch"]),
    "recompute-after-rebuilt-input": (torch.cuda.Stream, "wait_stream", ["Replay._fetch"]),
}


@contextlib.contextmanager
def without(wait):
    """Yields a list with an entry for each time that the wait was skipped."""
    owner, name, callers = WAITS[wait]
    real, skipped = getattr(owner, name), []

    def unless_called_there(*arguments):
        caller = sys._getframe(1)
        if [caller.f_code.co_qualname, caller.f_back.f_code.co_qualname][: len(callers)] == callers:
            return skipped.append(wait)
        return real(*arguments)

    with mock.patch.object(owner, name, unless_called_there):
        yield skipped
