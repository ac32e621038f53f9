"""A chunked loss whose head is sharded: with the model, by itself, or by columns."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import ckpt
from tests import toys
from tests.attach.test_chunk_loss_promises import batch, llama
from tests.ranks import layouts


def gradients(layout, chunked):
    toys.seed()
    model, mesh, found = llama().to(layouts.device()), layouts.mesh(), []
    if layout == "columns":
        parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))
    else:
        units = {"alone": [model.lm_head], "with the norm": [[model.model.norm, model.lm_head]]}.get(layout, [])
        for module in [*units, *model.model.layers, model]:
            fully_shard(module, mesh=mesh)
    if chunked:
        ckpt.chunk_loss(model)
    for _ in range(6):
        tokens = 3 if layout != "columns" and mesh.get_rank() else None  # so the ranks have other numbers of chunks
        output = model(**{name: ids[:, :tokens].to(layouts.device()) for name, ids in batch().items()})
        assert (output.logits is None) == chunked
        output.loss.backward()
        found += layouts.gradients(model)
        model.zero_grad()
    return found


def compare(layout):
    torch.testing.assert_close(gradients(layout, True), gradients(layout, False))


@pytest.mark.parametrize("layout", ["with the model", "alone", "with the norm", "columns"])
def test_a_sharded_head_gets_the_same_gradients(two_ranks, layout):
    two_ranks(compare, layout)
