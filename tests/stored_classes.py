"""The classes that the pickles in tests/stored name. This module and these names must stay where they are."""

import functools
from collections import OrderedDict

import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY = 64


def layer():
    mlp = nn.Sequential(nn.Linear(4, 16, bias=False), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 4, bias=False))
    return nn.Sequential(OrderedDict(norm=nn.LayerNorm(4, elementwise_affine=False), mlp=mlp))


class Norm(nn.Module):
    """Written out, as Llama's is."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x):
        return self.weight * (x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt())


def ForCausalLMLoss(logits, labels, vocab_size, *_):
    """`ckpt.chunk_loss` knows Transformers' loss by this name."""
    return F.cross_entropy(logits.flatten(0, 1), F.pad(labels, (0, 1), value=-100)[:, 1:].flatten())


class CausalLM(nn.Module):
    """What ckpt relies on in a Transformers causal LM, so that no pickle depends on a version of that library."""

    gradient_checkpointing = False

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 4)
        self.layers = nn.ModuleList(layer() for _ in range(4))
        self.norm = Norm(self.embed.weight.new_ones(4))
        self.head = nn.Linear(4, VOCABULARY, bias=False)

    @property
    def loss_function(self):
        return getattr(self, "_loss_function", ForCausalLMLoss)

    def get_output_embeddings(self):
        return self.head

    def _set_gradient_checkpointing(self, enable=True):
        self.gradient_checkpointing = enable
        self._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)

    def forward(self, ids, labels):
        x = self.embed(ids)
        for block in self.layers:
            x = self._gradient_checkpointing_func(block, x) if self.gradient_checkpointing else block(x)
        logits = self.head(self.norm(x))
        return {"loss": self.loss_function(logits, labels, VOCABULARY), "logits": logits}


class TimmNet(nn.Sequential):
    """It has timm's switch, which sets only a flag."""

    def set_grad_checkpointing(self, enable=True):
        self.grad_checkpointing = enable
