"""Each layout under each policy: the gradients of the same layout with none, and activations by count."""

import contextlib
import itertools

import pytest
import torch.distributed as dist

import ckpt
from tests import toys
from tests.ranks import layouts
from tests.ranks.layouts import INPUT, POLICIES, SHAPE, Model, train_exactly

# In layer inputs of one device: a layer's input, and all that selective keeps of it. That is the input and the
# residual sum, q, k, v and the MLP's first matmul. With sequence parallelism it is the two gathered norms as well.
WHOLE, HALF_PRECISION = (1, 2 + 7), (1 / 2, (2 + 7) / 2)
TENSOR, SEQUENCE = (1, 2 + 7 / 2), (1 / 2, 2 / 2 + 7 / 2 + 2)
KEEPS = {
    layouts.ddp: WHOLE,
    layouts.ddp_with_unused_weights: WHOLE,
    layouts.ddp_with_shared_layers: WHOLE,
    layouts.fsdp: WHOLE,
    layouts.fsdp_mixed: HALF_PRECISION,
    layouts.fsdp_frozen: WHOLE,
    layouts.fsdp_nested: WHOLE,
    layouts.tensor: TENSOR,
    layouts.sequence: SEQUENCE,
    layouts.sequence_of_dtensors: SEQUENCE,
}
COMBINED = {layouts.fsdp_and_tensor: TENSOR, layouts.fsdp_and_sequence: SEQUENCE}


def check(pool, layout, policy, **options):
    """Returns how many collectives the policy adds."""
    layer_input, selective = (KEEPS | COMBINED)[layout]
    each = {"selective": selective, "full": layer_input, "uniform:2": layer_input / 2}[policy]
    kept, added = zip(*pool(train_exactly, layout, policy, **options), strict=True)
    mask = 2 * SHAPE.seq**2 if layout is layouts.fsdp_mixed else 0  # FSDP casts it anew for each layer
    assert min(kept) == pytest.approx(SHAPE.layers * (each * INPUT + mask), rel=0.04)
    return max(added)


@pytest.mark.parametrize(("layout", "policy"), toys.sampled(itertools.product(KEEPS, POLICIES), 2))
def test_a_rank_has_the_plain_gradients_and_keeps_what_one_device_would(two_ranks, layout, policy):
    added = check(two_ranks, layout, policy)
    if policy == "selective" or (KEEPS[layout] in (WHOLE, HALF_PRECISION) and layout is not layouts.fsdp_nested):
        assert added == 0


@pytest.mark.parametrize(
    ("layout", "policy"),
    [*((layouts.fsdp_and_tensor, policy) for policy in POLICIES), (layouts.fsdp_and_sequence, "uniform:2")],
)
@pytest.mark.long
def test_fsdp_with_tensor_parallelism_on_four_ranks(four_ranks, layout, policy):
    added = check(four_ranks, layout, policy)
    assert (added == 0) == (policy == "selective")


@pytest.mark.parametrize(
    ("layout", "policy"), [(layouts.ddp, "full"), (layouts.fsdp, "uniform:2"), (layouts.sequence, "selective")]
)
def test_the_policy_may_be_applied_before_sharding(two_ranks, layout, policy):
    check(two_ranks, layout, policy, first=True)


@pytest.mark.parametrize("layout", [layouts.fsdp, layouts.fsdp_nested, layouts.sequence_of_dtensors])
def test_rerun_groups_span_units_and_dtensors(two_ranks, layout):
    check(two_ranks, layout, "uniform:2", engine="rerun")


def test_fsdp_that_does_not_reshard_gathers_nothing_for_a_group(two_ranks):
    assert [added for _, added in two_ranks(train_exactly, layouts.fsdp_unresharded, "uniform:3")] == [0, 0]


def accumulated(policy):
    """The gradients before and after the micro-batch that synchronises them."""
    model, found = ckpt.apply(layouts.ddp(Model()), policy), []
    toys.seed(1 + dist.get_rank())
    for context in (model.no_sync, model.no_sync, contextlib.nullcontext):
        with context():
            model(layouts.batch()).backward()
        found += layouts.gradients(model)
    return found


def accumulate_exactly():
    expected = accumulated("none")
    for policy in POLICIES:
        assert toys.same(expected, accumulated(policy)), policy


def test_ddp_accumulates_under_no_sync(two_ranks):
    two_ranks(accumulate_exactly)
