"""What a tensor that is not computed yet can tell of itself. Any other question has it computed.

The tiler's `Deferred` and the chunked loss's `DeferredLogits` both answer these. They share no more, since they stand
in for a tensor in opposite ways. `Deferred` has no `__torch_function__`: a mode answers for it, and it turns into the
real tensor in place. `DeferredLogits` must pass through Dynamo, which can trace neither, and outlives any mode.
The small loss's `Pending` answers them too: it turns into the real tensor in place, and outlives any mode.
"""

# All follow from the shape, the dtype and the device.
METHODS = (
    "size", "dim", "numel", "nelement", "is_floating_point", "is_complex", "element_size", "get_device", "__len__",
)  # fmt: skip
PROPERTIES = (
    "shape", "ndim", "dtype", "device", "layout", "requires_grad", "itemsize", "nbytes",
    "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_nested", "is_sparse", "is_quantized",
)  # fmt: skip
