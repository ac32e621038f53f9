"""Each differentiable operator in torch's own database is exact inside a checkpointed layer.

Every tenth runs by default, with a few that are hard, and all of them with --all-operators.
"""

import itertools
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import ckpt
from tests import toys

pytest.importorskip("expecttest", reason="torch's operator database needs expecttest")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    # Importing the database otherwise locks torch.backends' flags for every other test.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

SAMPLES = 6
DIFFER_UNDER_MODES = "nn.functional.ctc_loss", "linalg.svdvals", "linalg.eigvalsh"
OPERATORS = [op for op in op_db if op.supports_autograd]


def pytest_generate_tests(metafunc):
    chosen = OPERATORS[:: 1 if metafunc.config.getoption("--all-operators") else 10]
    chosen += [op for op in OPERATORS if op.full_name in DIFFER_UNDER_MODES and op not in chosen]
    metafunc.parametrize("op", chosen, ids=[op.full_name for op in chosen])


def differentiable(item):
    return isinstance(item, torch.Tensor) and item.requires_grad


class Around(torch.nn.Module):
    """Makes the operator's inputs inside the layer and saves its results, so that both must be rebuilt."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        first, args, kwargs = tree_map(lambda item: item.clone() if differentiable(item) else item, arguments)
        results = filter(differentiable, tree_leaves(self.function(first, *args, **kwargs)))
        dense = (result.to_dense() for result in results)
        return sum((result * result.conj()).real.sum() for result in dense)


def gradients(layer, sample):
    torch.manual_seed(0)
    arguments = sample.input, sample.args, sample.kwargs
    loss = layer(*arguments)
    found = torch.autograd.grad(loss, list(filter(differentiable, tree_leaves(arguments))), allow_unused=True)
    return [loss.detach(), torch.get_rng_state(), *(None if grad is None else grad.to_dense() for grad in found)]


@pytest.mark.filterwarnings("ignore")
def test_the_operator_is_exact(op, device, repeatable):
    supported = op.supported_backward_dtypes(device.type)
    dtype = next((dtype for dtype in (torch.float32, torch.complex64) if dtype in supported), None)
    samples = itertools.islice(op.sample_inputs(device.type, dtype, requires_grad=True), SAMPLES) if dtype else ()
    compared = 0
    for sample, function in itertools.product(samples, filter(None, (op.op, op.inplace_variant))):
        try:
            plain = gradients(Around(function), sample)
        except (RuntimeError, AttributeError, TypeError, IndexError):  # not differentiable here, or not in place
            continue
        layers = [ckpt.wrap(Around(function), policy, engine="replay") for policy in ("selective", "full")]
        if all(
            toys.same(plain, gradients(layer, sample)) for layer in layers for _ in ("first", "steady", "steady again")
        ):
            compared += 1
        else:
            repeats = (gradients(Around(function), sample) for _ in range(200))
            assert not all(toys.same(plain, again) for again in repeats), f"only plain autograd is repeatable: {sample}"
    if not compared:
        pytest.skip("plain autograd gives no repeatable gradient for its samples")
