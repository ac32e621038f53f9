"""`+tile` with code that asks no mode: custom Functions, raw kernels, TorchScript and compiled functions."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ckpt
from tests import tiles, toys
from tests.engine.tiling.test_tile import net_with, peak_above_states
from tests.tiles import no_dropout, small_tiles  # noqa: F401 (fixtures)
from tests.toys import Layer, Net

pytestmark = pytest.mark.usefixtures("small_tiles", "no_dropout")


def function(forward, backward):
    """Both are given the input, and the second also its result's gradient."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *more):
            ctx.save_for_backward(x)
            return forward(x, *more)

        @staticmethod
        def backward(ctx, gradient):
            return backward(ctx.saved_tensors[0], gradient), *[None] * (len(ctx.needs_input_grad) - 1)

    return Custom.apply


def raw(kernel):
    def launch(x, *more):
        result = torch.empty_like(x)
        result.numpy()[...] = kernel(x.detach().numpy(), *more)
        return result

    return launch


def in_its_gradient(x, gradient):
    gradient.numpy()[...] *= np.cos(x.detach().numpy())
    return gradient


sine = function(torch.sin, lambda x, gradient: gradient * x.cos())
centered = function(raw(lambda x: x - x.mean(1, keepdims=True)), lambda x, g: g - g.mean(1, keepdim=True))
TOKEN_WISE = {
    "torch calls": sine,
    "a raw kernel that writes over its gradient": function(raw(np.sin), in_its_gradient),
    "two in a row": lambda h: sine(sine(h)),
}
WHOLE = {
    "a raw sum over tokens": centered,
    "a sum in the backward alone": function(torch.sin, lambda x, g: g * x.cos() / g.norm()),
    "a small count in the backward": function(torch.sin, lambda x, g: g * x.cos() + 1e-2 * x / x.numel()),
    "a clipped norm in the backward": function(torch.sin, lambda x, g: g * (1e-3 / g.norm()).clamp(max=1)),
    "a scale that all tokens share": function(raw(lambda x: x / np.abs(x).max()), lambda x, g: g),
    "given the number of tokens": lambda h: function(raw(lambda x, n: x / n), lambda x, g: g)(h, h.shape[1]),
    "returns its input": function(lambda x: x, lambda x, g: 2 * g),
    "draws": function(lambda x: x + torch.rand_like(x), lambda x, g: g),
    "TorchScript": torch.jit.CompilationUnit("def act(h):\n    return h * torch.sigmoid(h)\n").act,
    "compiled": torch.compile(lambda h: h * h.sigmoid(), backend="aot_eager"),
}


@pytest.mark.parametrize("name", [*TOKEN_WISE, *WHOLE])
def test_the_same_to_rounding(name):
    model = tiles.assert_same_to_rounding(net_with((TOKEN_WISE | WHOLE)[name]), toys.one_step, "full+tile+offload")
    assert min(tiles.tiles_of(model)) > 1


@pytest.mark.parametrize("name", TOKEN_WISE)
def test_a_function_that_treats_each_token_alone_runs_in_tiles(name):
    make = net_with(TOKEN_WISE[name])
    assert peak_above_states(make, "full+tile") < 0.65 * peak_above_states(make, "full")


def test_a_function_that_counts_tokens_in_an_object_counts_them_all_once():
    def count(x, counts):
        counts["tokens"] += x.shape[1]
        return x.sin()

    counting, counts = function(count, lambda x, gradient: gradient * x.cos()), {"tokens": 0}
    toys.one_step(ckpt.apply(net_with(lambda h: counting(h, counts))(), "full+tile"))
    assert counts == {"tokens": 3 * toys.TOKENS}


def test_a_function_that_reads_a_changing_global_is_an_error_once():
    class Reversing(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x):
            ctx.strength = Reversing.strength
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -ctx.strength * gradient

    def program(model):
        Reversing.strength = 1.0
        loss = toys.loss_of(model(toys.batch()))
        Reversing.strength = 2.0
        loss.backward()

    def gradients(model):
        toys.seed()
        model.zero_grad()
        program(model)
        return [weight.grad for weight in model.parameters()]

    plain = net_with(Reversing.apply)()
    model = ckpt.apply(copy.deepcopy(plain), "full+tile")
    with pytest.raises(ckpt.RecomputeError, match=r"ctx.strength to 1.0 in the forward, and to 2.0.*step again"):
        program(model)
    assert tiles.is_close(gradients(plain), gradients(model), 1e-4)


def test_attention_as_a_function_gets_real_tensors_and_passes_its_gradients_on():
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            assert all(tensor.data_ptr() for tensor in tensors)
            return F.scaled_dot_product_attention(*tensors)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                tensors = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
                return torch.autograd.grad(F.scaled_dot_product_attention(*tensors), tensors, gradient)

    class Fused(Layer):
        def attend(self, x, mask=None):
            q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).movedim(-3, 0).transpose(-2, -3)
            return self.proj(Attention.apply(q, k, v).transpose(-2, -3).flatten(-2))

    model = tiles.assert_same_to_rounding(lambda: Net(Fused), toys.one_step, "full+tile+offload")
    assert [layer.kept for layer in ckpt.status(model).layers[:2]] == [0, 0]
    assert toys.paths(model) == {"steady"}


def test_a_whole_function_straight_after_a_tiled_one_is_an_error_once():
    model = ckpt.apply(net_with(lambda h: centered(sine(h)))(), "full+tile")
    with pytest.raises(ckpt.RecomputeError, match="run the step again"):
        toys.one_step(model)
    toys.one_step(model)
    assert min(tiles.tiles_of(model)) > 1
