"""The software GPU's errors."""


class Unavailable(ValueError):
    """It cannot be built or started here. The message gives the cause and the remedy."""


class StreamRace(RuntimeError, RuntimeWarning):
    """Kernels on two streams touch the same memory with no wait between them. On a card the result would be chance.

    It is raised where all tensors have values. At real sizes, where no result matters, it is a warning.
    """
