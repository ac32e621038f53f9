"""What each way of making room costs on the card at hand, by its roofline."""

from __future__ import annotations

import functools

import torch

from ckpt.simulation.roofline import BANDWIDTH_SHARE, LAUNCH, MATMUL_SHARE
from ckpt.simulation.targets import TARGETS, Target, find_target

# What the small loss reads and writes beyond the usual one: the cast and the softmax again, and the gradient's copy.
_BYTES_PER_LOGIT, _KERNELS_PER_CHUNK = 18, 12


@functools.cache
def _card(device: torch.device) -> Target:
    return find_target(device) if device.type in ("cpu", "cuda", "meta") else TARGETS["a100-80gb"]


def of_flops(device: torch.device, flops: float, itemsize: int) -> float:
    card = _card(device)
    return flops / (1e12 * MATMUL_SHARE * (card.tflops if itemsize <= 2 else card.tflops_fp32))


def of_recomputing(device: torch.device, nbytes: float, width: int, itemsize: int) -> float:
    """Of that many bytes of matmuls' results, in a layer of this width."""
    return of_flops(device, 2 * width * nbytes / itemsize, itemsize) + _of_moving(device, nbytes)


def of_small_loss(device: torch.device, logits: int, chunks: int) -> float:
    return _of_moving(device, _BYTES_PER_LOGIT * logits) + LAUNCH * _KERNELS_PER_CHUNK * chunks


def link_rate(device: torch.device) -> float:
    """In bytes a second, to the host."""
    return 1e9 * _card(device).link


def _of_moving(device: torch.device, nbytes: float) -> float:
    return nbytes / (1e9 * BANDWIDTH_SHARE * _card(device).bandwidth)
