"""Ways to spread a model over ranks, and what a rank can observe of its training."""

import contextlib
import functools
import gc
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import ckpt
from ckpt.attach.planned import weights_digest
from ckpt.memory.meter import Meter
from ckpt.models.shape import Shape
from ckpt.models.transformer import Transformer
from ckpt.plans import LayerPlan
from tests import toys

SHAPE = Shape("gpt", 4, 32, 4, 64, 4, dropout=0.1)
INPUT = 4 * SHAPE.seq * SHAPE.batch * SHAPE.hidden  # a layer's, in bytes
POLICIES = ("selective", "full", "uniform:2")


def device():
    over_nccl = dist.is_initialized() and dist.get_backend() == "nccl"
    return torch.device("cuda", dist.get_rank()) if over_nccl else torch.device("cpu")


@functools.cache
def mesh(name="all"):
    if name == "all":
        return init_device_mesh(device().type, (dist.get_world_size(),))
    return _grid()[name]


@functools.cache
def _grid():
    return init_device_mesh(device().type, (2, 2), mesh_dim_names=("data", "tensor"))


class Model(Transformer):
    """The paper's layers. It returns its loss, which keeps nothing."""

    def __init__(self, shape=SHAPE):
        toys.seed()
        super().__init__(shape)
        self.shape = shape
        self.shift = nn.Parameter(torch.zeros(shape.hidden))
        self.enter = self.leave = lambda x: x
        self.to(device(), shape.dtype)

    def forward(self, x):
        return toys.loss_of(self.leave(super().forward(self.enter(x + self.shift))))


def ddp(model, **options):
    return nn.parallel.DistributedDataParallel(model, **options)


def ddp_with_unused_weights(model):
    model.layers[1].unused = nn.Linear(4, 4, device=device())
    return ddp(model, find_unused_parameters=True)


def ddp_with_shared_layers(model):
    model.layers[3] = model.layers[0]
    return ddp(model)


def fsdp(model, over="all", inner=lambda layer: (), **options):
    for layer in model.layers:
        for module in (*inner(layer), layer):
            fully_shard(module, mesh=mesh(over), **options)
    return fully_shard(model, mesh=mesh(over), **options)


def fsdp_mixed(model):
    return fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def fsdp_frozen(model):
    for module in (model.layers[0], model.layers[2].mlp):
        module.requires_grad_(False)
    return fsdp(model)


def fsdp_unresharded(model):
    return fsdp(model, reshard_after_forward=False)


def fsdp_nested(model):
    return fsdp(model, inner=lambda layer: (layer.attention, layer.mlp))


def tensor(model, over="all"):
    columns = ("attention.query", "attention.key", "attention.value", "mlp.up")
    for layer in model.layers:
        styles = {name: ColwiseParallel() for name in columns}
        parallelize_module(layer, mesh(over), styles | {n: RowwiseParallel() for n in ("attention.output", "mlp.down")})
    return model


def sequence(model, over="all", local=True):
    """Between layers a rank has a part of the sequence: as a plain tensor if `local`, or else as a DTensor."""
    columns = ("attention.query", "attention.key", "attention.value", "mlp.up")
    for layer in model.layers:
        styles = {name: ColwiseParallel() for name in columns}
        styles |= {name: SequenceParallel() for name in ("attention_norm", "mlp_norm")}
        for name, rest in (("attention", (None, None)), ("mlp", ())):
            styles[name] = PrepareModuleInput(
                input_layouts=(Shard(1), *rest), desired_input_layouts=(Replicate(), *rest)
            )
        for name in ("attention.output", "mlp.down"):
            styles[name] = RowwiseParallel(output_layouts=Shard(1), use_local_output=local)
        parallelize_module(layer, mesh(over), styles)

    def enter(x):
        part = x.chunk(mesh(over).size(), 1)[mesh(over).get_local_rank()].clone(memory_format=torch.contiguous_format)
        return part if local else DTensor.from_local(part, mesh(over), [Shard(1)])

    model.enter, model.leave = enter, local_part
    return model


def sequence_of_dtensors(model):
    return sequence(model, local=False)


def fsdp_and_tensor(model):
    return fsdp(tensor(model, "tensor"), "data")


def fsdp_and_sequence(model):
    return fsdp(sequence(model, "tensor", local=False), "data")


def data_rank(layout):
    """Tensor-parallel ranks share their batch and their dropout."""
    if layout in (fsdp_and_tensor, fsdp_and_sequence):
        return mesh("data").get_local_rank()
    return dist.get_rank() if layout.__name__.startswith(("ddp", "fsdp")) else 0


def local_part(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def batch(shape=SHAPE):
    return torch.randn(shape.batch, shape.seq, shape.hidden, dtype=shape.dtype, device=device())


def gradients(model):
    return [None if p.grad is None else local_part(p.grad).clone() for p in model.parameters()]


def collectives():
    """Counted by the backend, so that none escapes."""
    groups = [mesh(name).get_group() for name in (("all",) if dist.get_world_size() == 2 else ("data", "tensor"))]
    return sum(group._get_sequence_number_for_group() for group in groups)


def plan_of(*layers):
    """Each layer is given as the arguments of its LayerPlan."""
    entries = tuple(LayerPlan(f"layers.{index}", **layer) for index, layer in enumerate(layers))
    return ckpt.Plan(layers=entries, weights=weights_digest(Model()))


@dataclass
class Run:
    gradients: list
    activations: int
    collectives: int  # in a steady step


def train(layout, policy, shape=SHAPE, first=False, **options):
    """A checked step and a steady one, with the policy applied `first` or after the layout."""
    model = Model(shape)
    model = layout(ckpt.apply(model, policy, **options)) if first else ckpt.apply(layout(model), policy, **options)
    toys.seed(1 + data_rank(layout))
    found = []
    for _ in range(2):
        before = collectives()
        model(batch(shape)).backward()
        found += gradients(model)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    local_part(parameter).sub_(local_part(parameter.grad), alpha=0.1)
        model.zero_grad()
    count, x, meter = collectives() - before, batch(shape), Meter(device())
    gc.collect()  # CUDA's allocator would count an earlier model's bytes, if they were freed during the forward
    if x.is_cuda:
        # DDP replaces its buckets after step 1, and NCCL holds the old one until the next collective starts.
        # Start one now, so that it is not freed during the measured forward.
        with contextlib.suppress(RuntimeError):  # torch 2.16's NCCL backend lacks this call
            dist.group.WORLD._wait_for_pending_works()
        dist.barrier(device_ids=[x.device.index])
    with meter as mark:
        loss = model(x)
        mark("forward")
    del loss
    # The loss and the 32 or 64 weights of `loss_of` take a few bytes on a CPU, and a block each on CUDA.
    return Run(found, meter.readings["forward"].allocated - 2 * 512 * x.is_cuda, count)


@functools.cache
def plain(layout, shape):
    if layout is fsdp_and_sequence:  # on CUDA, DTensor's first draw in a process gives every rank rank 0's generator
        train(layout, "none", shape)
    return train(layout, "none", shape)


def train_exactly(layout, policy, shape=SHAPE, **options):
    """The activations, and how many collectives the policy adds."""
    expected, run = plain(layout, shape), train(layout, policy, shape, **options)
    assert toys.same(expected.gradients, run.gradients)
    return run.activations, run.collectives - expected.collectives
