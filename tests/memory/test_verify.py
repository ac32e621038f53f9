"""`verify` starts each run from the same state, and sees first calls and late steps."""

import pytest
import torch
from torch import nn

import ckpt
from tests import raw_kernels, toys
from tests.toys import WIDTH, Layer, Net, batch, loss_of


def spoiling(when):
    """A layer with a planted fault: on the calls that `when` picks, its gradient is doubled if it has a policy."""

    class Spoiling(Layer):
        calls = 0

        def forward(self, x):
            self.calls += 1
            y = super().forward(x)
            if when(self) and ckpt.status(self).layers:
                y.register_hook(lambda grad: 2 * grad)
            return y

    return Spoiling


def verify(model, **options):
    x = batch()
    ckpt.verify(model, lambda model: loss_of(model(x)), **options)


def lazy_cache(layer):
    first, layer.table = not hasattr(layer, "table"), torch.ones(3)
    return first


def on_a_weight(layer):
    first, layer.up.weight.prepared = not hasattr(layer.up.weight, "prepared"), True
    return first


@pytest.mark.parametrize("is_first", [lazy_cache, on_a_weight])
def test_it_sees_a_fault_of_the_first_call_alone_and_leaves_that_call_to_come(is_first):
    model = ckpt.apply(Net(spoiling(is_first), depth=1), "full", layers="layers")
    with pytest.raises(ckpt.RecomputeError, match=r"layers\.0: the gradient of .* on step 1;"):
        verify(model)
    assert is_first(model.layers[0])
    verify(model)


def test_it_sees_the_engines_first_call_even_after_training_has_begun():
    model = ckpt.apply(Net(spoiling(lambda layer: toys.paths(layer) == {"none"}), depth=1), "full", layers="layers")
    toys.one_step(model)
    with pytest.raises(ckpt.RecomputeError, match="on step 1;"):
        verify(model)


def test_it_leaves_the_first_real_call_to_be_checked():
    verify(model := ckpt.apply(Net(), "full"))
    assert toys.paths(model) == {"none"}
    assert toys.dispatched(lambda: toys.one_step(model)) > 0


def test_it_sees_a_fault_of_a_late_step_if_it_runs_that_many():
    model = ckpt.apply(Net(spoiling(lambda layer: layer.calls == 6), depth=1), "full", layers="layers")
    verify(model, steps=5)
    with pytest.raises(ckpt.RecomputeError, match=r"layers\.0: the gradient of .* on step 6;"):
        verify(model, steps=6)
    assert model.layers[0].calls == 0


def test_it_sees_an_extension_that_starts_to_write_on_a_late_step():
    class Late(Layer):
        calls = 0

        def act(self, h):
            self.calls += 1
            if self.calls == 4:
                raw_kernels.through_extension(h)[...] *= 0.5
            return super().act(h)

    verify(ckpt.apply(Net(Late), "full"), steps=3)
    with pytest.raises(ckpt.RecomputeError, match="on step 4;"):
        verify(ckpt.apply(Net(Late), "full"), steps=4)
    verify(ckpt.apply(Net(Late), "full", check="always"), steps=4)


def test_steps_may_draw_their_batches_from_torchs_generator():
    ckpt.verify(ckpt.apply(Net(), "full"), lambda model: loss_of(model(batch())), steps=6)


def test_8_bit_linears_make_their_first_call_in_every_run_and_again_afterwards():
    bnb, firsts = pytest.importorskip("bitsandbytes"), []

    def make():
        model = Net()
        model.embed = nn.Sequential(model.embed, bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False).to("cpu"))
        model.embed[1].register_forward_pre_hook(lambda linear, _: firsts.append(linear.weight.CB is not None))
        return model

    def verified():
        model = ckpt.apply(make(), "full")
        with torch.random.fork_rng():
            verify(model)
        assert firsts == [True, False] * 3  # two plain runs and one under the policy
        return ckpt.remove(model)

    toys.assert_identical(*(toys.trace(build, toys.one_step, None, steps=6) for build in (verified, make)))


@pytest.mark.parametrize("steps", [0, 1.5, "2", True])
def test_a_bad_number_of_steps_is_refused(steps):
    with pytest.raises(ValueError, match="1 or more"):
        verify(Net(), steps=steps)
