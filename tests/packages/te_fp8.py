"""Reading and filling Transformer Engine's tensors on the host. FP8 ones have one scale each, as on an H100."""

import torch
from transformer_engine.pytorch.constants import TE_DType_To_Torch
from transformer_engine.pytorch.tensor.float8_tensor import Float8Quantizer
from transformer_engine.pytorch.tensor.storage.float8_tensor_storage import Float8TensorStorage

from ckpt.software_gpu.values.launch import on_host


def parts_of(items):
    """The plain tensors in nested lists of plain and FP8 ones."""
    found = []
    for item in items:
        if isinstance(item, Float8TensorStorage):
            found += parts_of([item._data, item._transpose, item._scale_inv])
        elif isinstance(item, list | tuple):
            found += parts_of(item)
        elif isinstance(item, torch.Tensor):
            found.append(item)
    return found


def read(item):
    """An FP8 tensor's values in float32, and any other argument as it is on the host."""
    if not isinstance(item, Float8TensorStorage):
        return on_host(item)
    codes = on_host(item._transpose).movedim(0, -1).contiguous() if item._data is None else on_host(item._data)
    return codes.view(TE_DType_To_Torch[item._fp8_dtype]).float() * on_host(item._scale_inv)


def write(target, value, quantizer):
    if not isinstance(target, Float8TensorStorage):
        on_host(target).copy_(value.reshape(target.shape))
        return
    fp8 = TE_DType_To_Torch[quantizer.dtype]
    limit, amax = torch.finfo(fp8).max, value.abs().max().float()
    if isinstance(quantizer, Float8Quantizer):  # delayed scaling
        scale = on_host(quantizer.scale)
        on_host(quantizer.amax).clamp_(min=amax)
    else:
        scale = limit / amax if amax else torch.ones(())
    codes = (value.float() * scale).clamp(-limit, limit).to(fp8).view(torch.uint8)
    on_host(target._scale_inv).copy_(1 / scale)
    for part, layout in ((target._data, codes), (target._transpose, codes.movedim(-1, 0))):
        if part is not None:
            write(part, layout, None)
