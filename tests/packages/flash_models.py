"""A transformer of torch's modules around each of flash-attn's entry points."""

import functools

import flash_attn
import torch
import torch.nn.functional as F
from torch import nn

from tests.packages.environment import DEVICE, UNDER_RUN, require
from tests.packages.training import weighted_mean

WIDTH, HEADS, TOKENS, BATCH, DEPTH = 64, 4, 64, 2, 3
OPTIONS = {"dropout_p": 0.2, "causal": True, "deterministic": True}


def _ragged():
    """The batch cut anew into sequences of unequal length: their starts, and the longest."""
    return torch.tensor([0, 24, 64, BATCH * TOKENS], dtype=torch.int32, device=DEVICE), TOKENS


def _varlen(qkv):
    starts, longest = _ragged()
    return flash_attn.flash_attn_varlen_func(*qkv.flatten(0, 1).unbind(1), starts, starts, longest, longest, **OPTIONS)


def _version(number):
    if number == 4:
        return require("flash_attn.cute.interface")
    return require("hopper.flash_attn_interface" if UNDER_RUN else "flash_attn_interface")


def _later_dense(number, qkv):
    return _first(_version(number).flash_attn_func(*qkv.unbind(2), causal=True, deterministic=True))


def _later_varlen(number, qkv):
    starts, longest = _ragged()
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
    attend = _version(number).flash_attn_varlen_func
    return _first(attend(*qkv.flatten(0, 1).unbind(1), **lengths, causal=True, deterministic=True))


def _first(result):
    return result[0] if isinstance(result, tuple) else result


# A name starts with the version, and only version 2 has dropout. Each takes [batch, token, 3, head, dimension].
FORMS = {
    "2-dense": lambda qkv: flash_attn.flash_attn_func(*qkv.unbind(2), **OPTIONS),
    "2-qkv-packed": lambda qkv: flash_attn.flash_attn_qkvpacked_func(qkv, **OPTIONS),
    "2-kv-packed": lambda qkv: flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:, :2], **OPTIONS),
    "2-varlen": _varlen,
    "2-varlen-packed": lambda qkv: flash_attn.flash_attn_varlen_qkvpacked_func(
        qkv.flatten(0, 1), *_ragged(), **OPTIONS
    ),
    "3-dense": functools.partial(_later_dense, 3),
    "3-packed": lambda qkv: _version(3).flash_attn_qkvpacked_func(qkv, causal=True, deterministic=True),
    "3-varlen": functools.partial(_later_varlen, 3),
    "4-dense": functools.partial(_later_dense, 4),
    "4-varlen": functools.partial(_later_varlen, 4),
}


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        context = self.attend(self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1))).reshape(x.shape)
        x = x + F.dropout(self.proj(context), 0.1)  # its mask depends on the kernel's having drawn
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def build(attend, depth=DEPTH):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(attend) for _ in range(depth))).to(DEVICE, torch.bfloat16)


def forward(model, index=0):
    return weighted_mean(model(torch.randn(BATCH, TOKENS, WIDTH, dtype=torch.bfloat16, device=DEVICE)))
