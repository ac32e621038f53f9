"""Megatron's GPTModel on one rank, built from a command line by Megatron's own parser."""

import argparse
import contextlib
import io

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.training.argument_utils import core_transformer_config_from_args
from megatron.training.arguments import add_megatron_arguments, validate_args

from tests.packages.environment import DEVICE
from tests.packages.training import train

WIDTH, TOKENS, BATCH, VOCABULARY = 64, 64, 2, 32
# The fusions that are switched off need Apex.
_SHAPE = f"""
    --num-layers 5 --hidden-size {WIDTH} --num-attention-heads 4 --seq-length {TOKENS} --micro-batch-size {BATCH}
    --max-position-embeddings {TOKENS} --hidden-dropout 0.1 --attention-dropout 0.1 --transformer-impl local
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm --no-rope-fusion
"""


@contextlib.contextmanager
def one_rank():
    distributed = torch.distributed
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    distributed.destroy_process_group()


def parse(flags=""):
    args = add_megatron_arguments(argparse.ArgumentParser()).parse_args(f"{_SHAPE} {flags}".split())
    args.rank, args.world_size = 0, 1
    with contextlib.redirect_stdout(io.StringIO()):
        return validate_args(args)


def build(flags=""):
    args = parse(flags)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0, te_rng_tracker=args.te_rng_tracker, force_reset_rng=True)
    if args.transformer_impl == "local":
        spec = gpt_layer_specs.get_gpt_layer_local_spec()
    else:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    return GPTModel(core_transformer_config_from_args(args), spec, VOCABULARY, TOKENS).to(DEVICE)


def forward(model, index=0):
    tokens, labels = torch.randint(VOCABULARY, (2, BATCH, TOKENS), device=DEVICE)
    positions = torch.arange(TOKENS, device=DEVICE).expand(BATCH, -1)
    future = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool, device=DEVICE).triu(1)
    return torch.nn.functional.cross_entropy(model(tokens, positions, future).flatten(0, 1), labels.flatten())


def tracker_states():
    states = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {name: state if torch.is_tensor(state) else state.get_state() for name, state in states.items()}


def trained(model):
    return train(model, forward, tracker_states)
