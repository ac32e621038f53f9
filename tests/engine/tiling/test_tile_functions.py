"""`+tile` with code that asks no mode: custom Functions, raw kernels, TorchScript and compiled functions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ckpt
from tests import tiles, toys
from tests.budgets import Run
from tests.engine.tiling.test_tile import net_with, peak_above_states
from tests.tiles import small_tiles  # noqa: F401 (a fixture)
from tests.toys import Layer, Net

pytestmark = pytest.mark.usefixtures("small_tiles")


def function(forward, backward, declared=False):
    """Both are given the input, and the second also its result's gradient."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *more):
            ctx.save_for_backward(x)
            return forward(x, *more)

        @staticmethod
        def backward(ctx, gradient):
            return backward(ctx.saved_tensors[0], gradient), *[None] * (len(ctx.needs_input_grad) - 1)

    return (ckpt.token_wise(Custom) if declared else Custom).apply


def raw(kernel):
    def launch(x, *more):
        result = torch.empty_like(x)
        result.numpy()[...] = kernel(x.detach().numpy(), *more)
        return result

    return launch


def in_its_gradient(x, gradient):
    gradient.numpy()[...] *= np.cos(x.detach().numpy())
    return gradient


sine = function(torch.sin, lambda x, gradient: gradient * x.cos(), declared=True)
centered = function(raw(lambda x: x - x.mean(1, keepdims=True)), lambda x, g: g - g.mean(1, keepdim=True))
TOKEN_WISE = {
    "torch calls": sine,
    "a raw kernel that writes over its gradient": function(raw(np.sin), in_its_gradient, declared=True),
    "two in a row": lambda h: sine(sine(h)),
}
WHOLE = {
    "a raw sum over tokens": centered,
    "a sum in the backward alone": function(torch.sin, lambda x, g: g * x.cos() / g.norm()),
    "a small count in the backward": function(torch.sin, lambda x, g: g * x.cos() + 1e-2 * x / x.numel()),
    "a clipped norm in the backward": function(torch.sin, lambda x, g: g * (1e-3 / g.norm()).clamp(max=1)),
    "a scale that all tokens share": function(raw(lambda x: x / np.abs(x).max()), lambda x, g: g),
    "given the number of tokens": lambda h: function(raw(lambda x, n: x / n), lambda x, g: g, True)(h, h.shape[1]),
    "given more inputs than declared": lambda h: function(torch.mul, lambda x, g: g, True)(h, h.detach().cos()),
    "refuses a few tokens": function(lambda x: x.sin() * [1][x.shape[1] % 8], lambda x, g: g * x.cos(), True),
    "straight after a tiled one": lambda h: centered(sine(h)),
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


def test_a_function_that_is_not_declared_runs_whole_whatever_it_does_later(device):
    class Decaying(torch.autograd.Function):
        """It advances a buffer, adds to the weight's gradient, and mixes tokens only after a warm-up."""

        @staticmethod
        def forward(ctx, x, weight, calls):
            calls += 1
            ctx.save_for_backward(x, weight)
            ctx.is_warm = bool(calls > 2)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            gradient = gradient - gradient.mean(1, keepdim=True) if ctx.is_warm else gradient
            return gradient * weight, (gradient * x).sum((0, 1)) + 0.01 * weight, None

    class Using(Layer):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(4 * toys.WIDTH))
            self.register_buffer("calls", torch.zeros(()))

        def act(self, h):
            return Decaying.apply(h, self.gain, self.calls)

    model = tiles.assert_same_to_rounding(lambda: Net(Using).to(device), toys.one_step, "full+tile", steps=5)
    assert all("+tile runs these whole: the Function Decaying" in layer.why for layer in ckpt.status(model).layers)


@ckpt.token_wise(inputs=2)
class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate, weight):
        ctx.save_for_backward(x, gate, weight)
        return x * gate * weight

    @staticmethod
    def backward(ctx, gradient):
        x, gate, weight = ctx.saved_tensors
        for_weight = getattr(weight, "rate", 1) * (gradient * x * gate).flatten(0, -2).sum(0)
        return gradient * gate * weight, gradient * x * weight, for_weight


class Gating(Layer):
    def __init__(self):
        super().__init__()
        self.up.bias.rate = 2

    def act(self, h):
        return Gated.apply(h, h.tanh(), self.up.bias)


def test_a_declared_function_with_two_inputs_and_a_weight(device):
    model = tiles.assert_same_to_rounding(lambda: Net(Gating).to(device), toys.one_step, "full+tile")
    assert [layer.why for layer in ckpt.status(model).layers] == [""] * 3


@ckpt.token_wise
class Swish(torch.autograd.Function):
    rows = 0  # the most that a forward has been given

    @staticmethod
    def forward(ctx, x):
        Swish.rows = max(Swish.rows, x.shape[:-1].numel())
        ctx.save_for_backward(x)
        return torch.nn.functional.silu(x)

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.aten.silu_backward(gradient, *ctx.saved_tensors)


def test_a_declared_function_runs_in_tiles_in_a_bfloat16_llama_with_lora_on_padded_batches(device):
    run, rows = Run(layers=2, precision="bf16", lora=True, config={"attn_implementation": "sdpa"}), []

    def make():
        model = run.build().to(device)
        for layer in model.get_base_model().model.layers:
            del layer.mlp.act_fn
            layer.mlp.act_fn = Swish.apply
            torch.nn.init.normal_(layer.mlp.up_proj.lora_B.default.weight, std=0.1)
        return model

    def program(model):
        Swish.rows, batch = 0, run.batch(tokens=(64, 97, 48)[len(rows) % 3], padding=3)
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        loss.backward()
        rows.append(Swish.rows / batch["input_ids"].numel())
        return loss

    tiles.assert_same_to_rounding(make, program, "full+tile", tolerance=0.05, steps=6)
    assert (min(rows[:6]), max(rows[6:]) < 0.55) == (1, True)


def test_a_declared_function_is_unchanged_with_no_tiles_and_under_the_compiler():
    toys.assert_same_training(lambda: Net(Gating), toys.one_step, "full")
    layer, x = Gating().eval(), toys.batch()
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


def test_a_subclass_does_not_inherit_the_declaration():
    class Centering(Gated):
        @staticmethod
        def backward(ctx, gradient):
            return Gated.backward(ctx, gradient - gradient.mean(1, keepdim=True))

    make = net_with(lambda h: Centering.apply(h, h.tanh(), torch.ones(h.shape[-1])))
    tiles.assert_same_to_rounding(make, toys.one_step, "full+tile")


@pytest.mark.parametrize(
    ("declare", "error"),
    [(lambda: ckpt.token_wise(Gated.apply), TypeError), (lambda: ckpt.token_wise(inputs=0), ValueError)],
)
def test_a_wrong_declaration_is_refused(declare, error):
    with pytest.raises(error, match=r"token_wise takes the class|1 or more"):
        declare()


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
