"""Under `torch.compile`, the compiler does the recomputing."""

import pytest
import torch

import ckpt
from tests import toys
from tests.toys import Net, batch, loss_of


def compiled(policy):
    toys.seed()
    torch.compiler.reset()
    model, x = ckpt.apply(Net().eval(), policy), batch()
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    loss_of(run(x)).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    return gradients, toys.first_step(run, lambda run: loss_of(run(x)), x.device)[0]


@pytest.mark.parametrize(("policy", "share"), [("selective", 0.8), ("full", 0.25)])
def test_a_compiled_model_trains_the_same_and_keeps_less(policy, share):
    (plain_gradients, plain), (gradients, kept) = compiled("none"), compiled(policy)
    torch.testing.assert_close(gradients, plain_gradients)
    assert kept < share * plain


@pytest.mark.parametrize(("policy", "nearest"), [("uniform:2", "full"), ("selective:norm1", "selective")])
def test_a_policy_that_the_compiler_cannot_express_runs_as_the_nearest_and_warns_once(policy, nearest):
    with pytest.warns(ckpt.RecomputeWarning, match=f"runs as {nearest}") as caught:
        kept = compiled(policy)[1]
    assert len([item for item in caught if item.category is ckpt.RecomputeWarning]) == 1
    assert kept == compiled(nearest)[1]
