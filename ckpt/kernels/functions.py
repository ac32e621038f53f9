"""What is known of custom autograd Functions."""

# Functions in these modules touch tensors only through operators, so the tape sees all that they do.
_TRANSPARENT = ("torch.nn.modules._functions", "torch.distributed.fsdp")


def is_transparent(function: type) -> bool:
    return function.__module__.startswith(_TRANSPARENT)
