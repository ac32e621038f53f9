"""The ways in which another batch of the same shape can send a step down another path.

A model may skip its attention mask when nothing is padded, and an expert's tensors are as large as its share of the
tokens. So one traced batch says too little about the next. A variation changes values and no code: the model takes its
own branches on them, and all its questions get answers that agree with each other.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch
from torch import Tensor


class Padding(enum.Enum):
    AS_GIVEN = enum.auto()
    ONE_TOKEN = enum.auto()  # enough to need a mask, and the least that a model which strips padding could strip
    NONE = enum.auto()


class Routing(enum.Enum):
    """Experts run one after another, so it matters which of them are the busy ones."""

    EVEN = enum.auto()
    MOST_TO_LAST = enum.auto()  # every other expert gets one token, and so has gradients too
    MOST_TO_FIRST = enum.auto()
    ALL_TO_FIRST = enum.auto()


class Variation(NamedTuple):
    padding: Padding = Padding.AS_GIVEN
    routing: Routing = Routing.EVEN
    masks_only: bool = False  # token ids and positions stay as given, for a model that checks them


def could_hold_padding(tensor: Tensor) -> bool:
    """It has at most one value for each token of each sequence."""
    return tensor.dim() > 0 and tensor.numel() > 1 and sum(size > 1 for size in tensor.shape) <= 2


def is_mask(values: Tensor) -> bool:
    """Zeros and ones, but not the triangle of a causal mask, which is the same for every batch."""
    if not ((values == 0) | (values == 1)).all():
        return False
    if values.dim() < 2 or values.shape[-1] != values.shape[-2]:
        return True
    causal = torch.ones(values.shape[-2:], dtype=torch.bool, device="cpu").tril()
    return not ((values == causal).all() or (values != causal).all())


def pad_mask(mask: Tensor, padding: Padding) -> Tensor:
    """Some masks mark real tokens with 1 and some with 0. A row with no padding shows which."""
    rows = mask.reshape(-1, mask.shape[-1]).bool()
    unpadded = rows[(rows == rows[:, :1]).all(1)]
    is_real = bool((unpadded if len(unpadded) else rows).float().mean() >= 0.5)
    return where_padded(mask, padding) != is_real


def where_padded(like: Tensor, padding: Padding) -> Tensor:
    padded = torch.zeros(like.shape, dtype=torch.bool, device="cpu")
    padded.view(-1)[-1] = padding is Padding.ONE_TOKEN
    return padded


def is_positions(values: Tensor) -> bool:
    counting = torch.arange(values.shape[-1], device="cpu")
    return not values.is_floating_point() and bool((values == counting).all())


def route(tokens: int, each: int, experts: int, routing: Routing) -> Tensor:
    """For each token, `each` different experts."""
    if routing is Routing.EVEN:
        return torch.arange(tokens * each, device="cpu").view(tokens, each) % experts
    chosen = torch.arange(each, device="cpu").repeat(tokens, 1)
    if routing is not Routing.ALL_TO_FIRST and each:
        others = torch.arange(each, experts, device="cpu")[:tokens]
        chosen[: len(others), -1] = others
    return experts - 1 - chosen if routing is Routing.MOST_TO_LAST else chosen
