"""`auto` drops first what is cheapest to redo, and `status` counts that work as torch's FLOP counter does."""

import pytest
import torch

import ckpt
from tests import toys
from tests.budgets import Run
from tests.engine.auto.test_auto import budget_for, flops_of, windowed_stack
from tests.toys import Net, batch


@pytest.mark.parametrize(("attention", "most"), [("eager", 0), ("sdpa", 0.5)])
def test_unfused_attention_is_spared_while_there_is_room_and_status_counts_the_rest(attention, most):
    """With dropout, SDPA is unfused on a CPU. Its scores are redone, and not their product with the values."""
    run = Run("gpt2", layers=6, config={"attn_implementation": attention})
    model, step = run.build(), run.step(run.batch(padding=3))
    (plain,), (selective,), (full,) = (flops_of(ckpt.apply(model, p), [step]) for p in ("none", "selective", "full"))
    budget = int(0.95 * ckpt.measure(ckpt.remove(model), step).peak)
    flops = flops_of(ckpt.apply(model, f"auto:{budget}"), [step] * 4)
    status = ckpt.status(model)
    assert status.layers[0].path != "none"
    assert flops[-1] - plain <= most * (selective - plain)
    share = (sum(flops) / 4 - plain) / (full - plain)
    assert status.recomputed / status.full_recomputes == pytest.approx(share, abs=0.05)


# Four groups of four heads is no grouping. torch 2.11 cannot count the FLOPs of SDPA with grouped heads.
@pytest.mark.parametrize(("attention", "groups"), [toys.long("eager", 2), ("eager", 4), ("sdpa", 4)])
@pytest.mark.parametrize(("first", "later"), [((2, 16), (2, 256)), ((2, 256), (16, 32)), ((2, 24), (96, 24))])
def test_attention_counts_for_what_it_costs_at_each_length(attention, groups, first, later):
    """It is under a tenth of a layer's work at 16 tokens, and half at 256. Values are ranked on the first batch."""
    run = Run(layers=6, hidden=32, config={"attn_implementation": attention, "num_key_value_heads": groups})
    model, early, step = run.build(), run.step(run.batch(*first)), run.step(run.batch(*later))
    budget = max(budget_for(model, step, 2), budget_for(model, early, 1.05))
    steps, policy = [early, early, step, step, step], f"auto:{budget}"
    plain, full = (sum(flops_of(ckpt.apply(model, fixed), steps)) for fixed in ("none", "full"))
    flops = flops_of(ckpt.apply(model, policy), steps)
    status = ckpt.status(model)
    assert status.recomputed / status.full_recomputes == pytest.approx((sum(flops) - plain) / (full - plain), abs=0.01)
    if first[1] < later[1]:
        assert flops[-1] <= flops_of(ckpt.apply(ckpt.remove(model), policy), [step] * 3)[-1]


def test_status_counts_queries_and_keys_at_their_own_size_where_one_projection_makes_them():
    run = Run("gpt2", layers=6, config={"attn_implementation": "eager"})
    model, step = run.build(), run.step(run.batch())
    policy = f"auto:{budget_for(model, step, 2)}"
    (plain,), (full,) = (flops_of(ckpt.apply(model, fixed), [step]) for fixed in ("none", "full"))
    share = (sum(flops_of(ckpt.apply(model, policy), [step] * 3)) / 3 - plain) / (full - plain)
    status = ckpt.status(model)
    assert 0.4 < share < 0.9
    assert status.recomputed / status.full_recomputes == pytest.approx(share, abs=0.01)


def test_dropping_a_softmax_redoes_query_times_key_and_neither_projection():
    rows, tokens, hidden = 2, 256, 32
    run = Run(layers=6, hidden=hidden, config={"attn_implementation": "eager", "num_key_value_heads": 4})
    model, step = run.build(), run.step(run.batch(rows, tokens))
    budget, (plain,) = budget_for(model, step, 2.5), flops_of(ckpt.remove(model), [step])
    extra = flops_of(ckpt.apply(model, f"auto:{budget}"), [step] * 3)[-1] - plain
    assert extra / (2 * rows * tokens * tokens * hidden) in range(1, 7)


CHAINS = {
    "einsum": lambda h: torch.einsum("bik,bjk,bjl->bil", h, h.sin(), h.cos()),
    "multi_dot": lambda h: torch.linalg.multi_dot([h[0], h[1].T, h[0].cos()]).expand_as(h),
    "matrix_power": lambda h: h @ torch.linalg.matrix_power(h.mT @ h / h.numel(), 3),
}


@pytest.mark.parametrize("name", CHAINS)
def test_one_call_may_save_the_product_of_two_of_its_operands(name):
    class Chained(toys.Layer):
        def act(self, h):
            return CHAINS[name](h.tanh()) / h.numel()

    def make():
        made.append(Net(Chained))
        return made[-1]

    x, made = batch(), []
    budget = budget_for(Net(Chained), lambda model: toys.loss_of(model(x)), 1.3)
    toys.assert_same_training(make, toys.one_step, f"auto:{budget}")
    first = ckpt.status(made[-1]).layers[0]
    assert first.path == "steady" and first.dropped


@pytest.mark.parametrize(
    "early", [[(2, 32)] * 2, [(16, 64)] * 2, [(2, 32), (2, 32), (0, 16)], [(0, 16), (2, 32), (2, 32)]]
)
def test_attention_in_windows_does_not_grow_with_the_length_and_an_empty_batch_changes_no_figure(early):
    model, step_of = windowed_stack()
    steps = [step_of(*shape) for shape in (*early, *[(2, 2048)] * 3)]
    policy = f"auto:{budget_for(model, steps[-1], 1.6)}"
    plain, full = (sum(flops_of(ckpt.apply(model, fixed), steps)) for fixed in ("none", "full"))
    flops = sum(flops_of(ckpt.apply(model, policy), steps))
    status = ckpt.status(model)
    assert status.recomputed / status.full_recomputes == pytest.approx((flops - plain) / (full - plain), abs=0.03)
