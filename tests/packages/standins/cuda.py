"""Tells the three packages that they run on an H100, and sends their `cuda` tensors and draws to the CPU.

Torch and ckpt still get true answers, so the meter and the generators that they use are the CPU's. A torch function
mode would be shorter than patching each factory, but ckpt would see it, and it would not reach into the backward.
"""

import functools
import logging
import sys
from types import SimpleNamespace

import torch

from tests.packages.standins import generator

_PACKAGES = ("transformer_engine", "megatron", "flash_attn", "hopper")
_FACTORIES = ("empty", "empty_like", "zeros", "zeros_like", "ones", "full", "arange", "tensor", "rand", "randn")
_H100 = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, total_memory=80 * 2**30)
_STREAM = SimpleNamespace(cuda_stream=0, wait_stream=lambda other: None, synchronize=lambda: None)


def install():
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": _H100,
        "get_device_capability": (_H100.major, _H100.minor),
        "is_current_stream_capturing": False,
        "current_stream": _STREAM,
        "synchronize": None,
        "_lazy_init": None,
    }
    for name, answer in answers.items():
        _for_packages(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    _for_packages(torch.cuda.nvtx, "range_push", lambda message: None)
    _for_packages(torch.cuda.nvtx, "range_pop", lambda: None)
    torch.Tensor.is_cuda = property(lambda tensor: _called_by_package())
    _share_the_generator()
    _redirect_allocations()


def _called_by_package():
    return sys._getframe(2).f_globals.get("__name__", "").startswith(_PACKAGES)


def _for_packages(owner, name, pretence):
    truth = getattr(owner, name)

    @functools.wraps(truth)
    def either(*args, **kwargs):
        return (pretence if _called_by_package() else truth)(*args, **kwargs)

    setattr(owner, name, either)


def _share_the_generator():
    torch.cuda.default_generators = (generator.DefaultGenerator(),)
    _for_packages(torch.cuda, "_lazy_call", lambda call, **kwargs: call())
    _for_packages(torch.cuda, "manual_seed", torch.default_generator.manual_seed)
    for owner in (torch, torch.cuda, torch.cuda.random):
        _for_packages(owner, "get_rng_state", generator.get_state)
    # Megatron warns of every draw from the CPU's generator inside its tracker, which here is every draw.
    logging.getLogger("megatron.core.tensor_parallel.random").setLevel(logging.ERROR)


def _redirect_allocations():
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    move = torch.Tensor.to

    def to(tensor, *args, **kwargs):
        return _on_cpu(move)(tensor, *map(_cpu_for_cuda, args[:1]), *args[1:], **kwargs)

    torch.Tensor.to = to
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor


def _on_cpu(function):
    @functools.wraps(function)
    def redirected(*args, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = _cpu_for_cuda(kwargs["device"])
        return function(*args, **kwargs)

    return redirected


def _cpu_for_cuda(device):
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if named or type(device) is int else device
