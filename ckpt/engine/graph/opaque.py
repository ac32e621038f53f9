"""Why no node can make a value again."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Opaque:
    """Such a value is kept, unless running the whole layer again would make it and the policy allows that."""

    reason: str
    rerun_helps: bool = True


SUBCLASS = Opaque("a tensor is sparse, nested, quantized or of a subclass")
UNSEEN_WRITE = Opaque("a tensor changed with no operator to account for it")
UNSEEN_MAKER = Opaque("a tensor is made by code that runs no operator")
RAW_FILL = Opaque("a tensor from `empty` is filled by a kernel that runs no operator")
SHARED_MEMORY = Opaque("a tensor's memory is shared through DLPack")
COMMUNICATES = Opaque("the layer exchanges tensors with other ranks")
EVICTED = Opaque("hooks bring its weights in for each pass")

# These are always kept.
ALTERED = Opaque("a dispatch mode around the layer changed it", rerun_helps=False)
COLLECTIVE = Opaque("it comes from a collective that is not to be repeated", rerun_helps=False)
ERRATIC = Opaque("its kernel may give other bytes when it runs again", rerun_helps=False)
HOST_COPY = Opaque("it is a copy to the host, which may be asynchronous", rerun_helps=False)
INFERENCE = Opaque("it was made in inference mode", rerun_helps=False)
NUMPY_VIEW = Opaque("NumPy may write to it at any time", rerun_helps=False)
STALE_CAST = Opaque("casting the argument again would not give autocast's copy", rerun_helps=False)
UNREPEATABLE_DRAW = Opaque("its random numbers cannot be drawn again", rerun_helps=False)
