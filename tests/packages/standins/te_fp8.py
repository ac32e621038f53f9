"""FP8 tensors as Transformer Engine's kernels make and read them on an H100, under per-tensor scaling."""

import torch
from transformer_engine.pytorch.constants import TE_DType_To_Torch
from transformer_engine.pytorch.tensor.float8_tensor import Float8Quantizer, Float8Tensor
from transformer_engine.pytorch.tensor.storage.float8_tensor_storage import Float8TensorStorage

from tests.packages.standins.raw import emit, hidden, write


def read(tensor):
    """Its values in float32. Call it under `hidden`."""
    if not isinstance(tensor, Float8TensorStorage):
        return tensor.float()
    codes = tensor._transpose.movedim(0, -1).contiguous() if tensor._data is None else tensor._data
    return codes.view(TE_DType_To_Torch[tensor._fp8_dtype]).float() * tensor._scale_inv


def result(value, dtype, quantizer, out=None):
    """A kernel's output, quantized if there is a quantizer."""
    if quantizer is None:
        return emit(value, dtype) if out is None else write(out, value)
    out = _allocate(value.shape, dtype, quantizer) if out is None else _refit(out, value.shape, quantizer)
    fp8 = TE_DType_To_Torch[quantizer.dtype]
    limit = torch.finfo(fp8).max
    with hidden():
        amax = value.abs().max().float()
        if isinstance(quantizer, Float8Quantizer):  # delayed scaling
            scale = quantizer.scale
            write(quantizer.amax, torch.maximum(quantizer.amax, amax))
        else:
            scale = limit / amax if amax else torch.ones(())
        codes = (value.float() * scale).clamp(-limit, limit).to(fp8).view(torch.uint8)
        write(out._scale_inv, 1 / scale)
        if out._data is not None:
            write(out._data, codes)
        if out._transpose is not None:
            write(out._transpose, codes.movedim(-1, 0))
    return out


def _allocate(shape, dtype, quantizer):
    parts = {
        "data": _codes(shape) if quantizer.rowwise_usage else None,
        "data_transpose": _codes((shape[-1], *shape[:-1])) if quantizer.columnwise_usage else None,
        "fp8_scale_inv": torch.empty(1),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return Float8TensorStorage(fake_dtype=dtype, **parts)
    return Float8Tensor(shape=shape, dtype=dtype, device=torch.device("cpu"), **parts)


def _refit(out, shape, quantizer):
    """Give a reused tensor the layouts that the quantizer asks for now."""
    for name, wanted, size in (
        ("_data", quantizer.rowwise_usage, shape),
        ("_transpose", quantizer.columnwise_usage, (shape[-1], *shape[:-1])),
    ):
        if wanted != (getattr(out, name) is not None):
            setattr(out, name, _codes(size) if wanted else None)
    out._transpose_invalid = out._transpose is None
    return out


def _codes(shape):
    return torch.empty(shape, dtype=torch.uint8)
