"""What an estimate counts for a CUDA kernel's scratch, against the allocator of the card at hand."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ckpt

pytestmark = [pytest.mark.gpu, pytest.mark.real_size]


def attention(kernel):
    def attend(q, k, v):
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), enable_gqa=True).transpose(
                1, 2
            )

    return attend


def heads(width, groups=8, tokens=1100):
    return (2, tokens, 8, width), (2, tokens, groups, width), (2, tokens, groups, width)


def embed(tokens, weight):
    return F.embedding(torch.arange(tokens, device=weight.device) % len(weight), weight)


def biased(q, k, v, bias):
    """The heads are last in the bias's memory, as in T5's. No fused kernel takes that."""
    return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), bias.permute(0, 3, 1, 2))


FLASH, EFFICIENT = attention(SDPBackend.FLASH_ATTENTION), attention(SDPBackend.EFFICIENT_ATTENTION)
HALF, FLOAT = torch.float16, torch.float32
CALLS = {
    "a bias's gradient": (torch.add, HALF, (4, 1500, 2560), (2560,)),
    "a narrow bias's": (torch.add, FLOAT, (100_000, 66), (66,)),
    "an odd bias's": (torch.add, HALF, (8192, 1001), (1001,)),
    "a bias's over few tokens": (torch.add, HALF, (1000, 4096), (4096,)),
    "an embedding": (functools.partial(embed, 6000), HALF, (8000, 1024)),
    "a small vocabulary": (functools.partial(embed, 20_000), FLOAT, (100, 512)),
    "few tokens": (functools.partial(embed, 3000), HALF, (4000, 1024)),
    "a sort": (lambda x: x.sort().values, FLOAT, (1_000_000,)),
    "flash, narrow": (FLASH, HALF, *heads(16)),
    "flash, grouped": (FLASH, HALF, *heads(80, groups=2)),
    "efficient, narrow": (EFFICIENT, FLOAT, *heads(8)),
    "efficient, 128": (EFFICIENT, HALF, *heads(128)),
    "efficient, 96 in float32": (EFFICIENT, FLOAT, *heads(96)),
    "a bias with gaps in its rows": (biased, FLOAT, *heads(16), (1, 1100, 1100, 8)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_kernels_scratch_is_in_the_peak(name):
    function, dtype, *shapes = CALLS[name]
    if function is FLASH and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no flash attention")
    model = nn.Sequential(nn.ParameterList(torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes))

    def step(model):
        return (2 * function(*model[0])).sum()

    def requested(figure):
        """The allocator may hand out a block that is up to 1 MiB larger."""
        return torch.cuda.memory_stats()[f"requested_bytes.all.{figure}"]

    predicted, before = ckpt.estimate(model, step, layers=[model[0]]), requested("current")
    torch.cuda.reset_peak_memory_stats()
    step(model).backward()
    assert predicted.peak - predicted.parameters == pytest.approx(requested("peak") - before, rel=0.02)
