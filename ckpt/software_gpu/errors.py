"""The software GPU's errors."""


class Unavailable(ValueError):
    """It cannot be built or started here. The message gives the cause and the remedy."""


class StreamRace(RuntimeError):
    """Kernels on two streams touch the same memory with no wait between them. On a card the result would be chance."""
