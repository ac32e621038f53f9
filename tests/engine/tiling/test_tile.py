"""`+tile`: what is cut, what is left whole, and what the program around it sees."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from ckpt.memory.cost import count_flops
from tests import tiles, toys
from tests.tiles import small_tiles  # noqa: F401 (a fixture)
from tests.toys import WIDTH, Layer, Net, batch, loss_of

pytestmark = pytest.mark.usefixtures("small_tiles")


def net_with(act):
    return lambda: Net(type("Varied", (Layer,), {"act": lambda self, h: act(h)}))


def peak_above_states(make, policy, tokens=256):
    toys.seed()
    model, x = ckpt.apply(make(), policy), torch.randn(2, tokens, WIDTH)
    report = ckpt.measure(model, lambda model: loss_of(model(x)), accumulate=True)
    return report.peak - report.parameters - report.gradients


def written_through_a_view(h):
    h = h * 2
    h[..., :5].mul_(3)
    h[:, 1] = 0
    return F.gelu(h)


def written_after_it_was_read(h):
    scale = h.cumsum(1).tanh().detach()
    result = F.gelu(h + scale)
    scale.zero_()
    return result


MIXING = {
    "a sum": lambda h: h - h.mean(1, keepdim=True),
    "a sum over everything": lambda h: h / h.std(),
    "a maximum": lambda h: h - h.max(1, keepdim=True).values + h.min(),
    "a running sum": lambda h: h.cumsum(1),
    "a softmax": lambda h: h.softmax(1),
    "a shift": lambda h: torch.cat([h[:, :1] * 0, h[:, :-1]], 1),
    "a roll": lambda h: h.roll(1, 1),
    "a flip": lambda h: h.flip(1),
    "a slice that a sample would fit in": lambda h: F.pad(h[:, :20], (0, 0, 0, 4)),
    "a mean of the first few": lambda h: h + (lambda p: p.sum(1, True) / p.shape[1])(h[:, :8]),
    "two ranges": lambda h: torch.cat([h[:, :16].sin(), h[:, 16:].cos()], 1),
    "the last few": lambda h: torch.cat([h[:, -8:], h[:, 8:]], 1),
    "every other": lambda h: h[:, ::2].repeat_interleave(2, 1),
    "all of it, by its length": lambda h: h.narrow(1, 0, h.shape[1]).sin(),
    "a sum by axis=": lambda h: torch.cat([h[:, 1:], h.sum(axis=1, keepdims=True)], axis=1),
    "a norm over tokens": lambda h: F.layer_norm(h, h.shape[1:]),
    "a flatten with nothing to do": lambda h: h + torch.no_grad()(torch.flatten)(h, 2).sin(),
    "a remainder": lambda h: h + (h * 0).long() % torch.tensor([3]),
    "a count": lambda h: F.gelu(h) / h.shape[1],
    "a triangle": lambda h: h.tril(),
    "positions": lambda h: h * torch.arange(h.shape[1])[:, None].cos(),
    "pairs of tokens": lambda h: h.reshape(len(h), -1, 2 * h.shape[-1]).softmax(-1).view_as(h),
    "a view that is no transpose": lambda h: h.view(len(h), h.shape[2], -1).softmax(-1).view_as(h),
    "a matmul over tokens": lambda h: (h @ h.mT).softmax(-1) @ h,
    "a batch norm": lambda h: F.batch_norm(h.flatten(0, 1), None, None, training=True).view_as(h),
    "a convolution": lambda h: F.avg_pool1d(h.mT, 3, 1, 1).mT,
    "a branch on the values": lambda h: h.relu() if h.max() > 1 else h.tanh(),
    "detached in place": lambda h: h.sin() + h.cos().detach_(),
    "an empty slice": lambda h: torch.cat([h, h[..., :0].unflatten(-1, (2, 0)).flatten(-2)], -1),
    "a write through a view": written_through_a_view,
    "a write after a read": written_after_it_was_read,
}
TOKEN_WISE = {
    "in place": lambda h: F.relu(h, inplace=True) * 2,
    "added in place": lambda h: (2 * h).add_(h.tanh()).sin(),
    "gated": lambda h: torch.cat([F.glu(h), h.chunk(2, -1)[0]], -1),
    "by heads": lambda h: F.normalize(h.unflatten(-1, (4, -1)).transpose(1, 2), dim=-1).transpose(1, 2).flatten(2),
    "flattened": lambda h: F.gelu(h.view(-1, h.shape[-1])).view(h.shape),
    "less its maximum": lambda h: (h - h.max(-1, keepdim=True).values).exp(),
    "masked": lambda h: torch.where(h > 0, h, 0.1 * h).masked_fill(h > 2, 0),
    "einsum": lambda h: torch.einsum("bsi,ij->bsj", h, torch.eye(h.shape[-1]).roll(1, 0)),
}
TWO_PRODUCTS = {
    "einsum": lambda h, a, b: torch.einsum("bsi,ji,kj->bsk", h, a, b),
    "multi_dot": lambda h, a, b: torch.linalg.multi_dot([h.flatten(0, 1), a.T, b.T]).unflatten(0, h.shape[:2]),
}


@pytest.mark.parametrize("name", [*MIXING, *TOKEN_WISE])
def test_the_same_to_rounding(name):
    model = tiles.assert_same_to_rounding(net_with((MIXING | TOKEN_WISE)[name]), toys.one_step, "full+tile", steps=2)
    assert min(tiles.tiles_of(model)) > 1


@pytest.mark.parametrize("name", TOKEN_WISE)
def test_token_wise_calls_run_in_tiles(name):
    make = net_with(TOKEN_WISE[name])
    assert peak_above_states(make, "full+tile") < 0.65 * peak_above_states(make, "full")


@pytest.mark.parametrize("name", TWO_PRODUCTS)
def test_a_call_that_saves_its_own_product_gives_its_weights_their_gradients(name):
    class Factored(Layer):
        def mlp(self, x):
            return TWO_PRODUCTS[name](x, self.up.weight, self.down.weight)

    tiles.assert_same_to_rounding(lambda: Net(Factored), toys.one_step, "full+tile", steps=2)


@pytest.mark.parametrize("shape", [(1, 128), (32, 32), (4, 32), (3, 97), (128, 4), (96, 2)])
def test_sizes_that_coincide_with_the_width_the_heads_or_the_mlp(shape):
    def program(model):
        loss_of(model(torch.randn(*shape, WIDTH))).backward()

    assert min(tiles.tiles_of(tiles.assert_same_to_rounding(Net, program, "full+tile", steps=2))) > 1


def test_a_routers_balance_loss_is_over_all_tokens():
    class Routed(Layer):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(WIDTH, 4)
            self.register_buffer("counts", torch.zeros(4))

        def mlp(self, x):
            probabilities = self.router(x).softmax(-1)
            chosen = F.one_hot(probabilities.argmax(-1), 4).float()
            self.counts += chosen.sum((0, 1))
            self.balance = (probabilities.mean((0, 1)) * chosen.mean((0, 1))).sum()
            return super().mlp(x) * probabilities.amax(-1, keepdim=True)

    def program(model):
        (loss_of(model(batch())) + sum(layer.balance for layer in model.layers)).backward()

    assert min(tiles.tiles_of(tiles.assert_same_to_rounding(lambda: Net(Routed), program, "full+tile"))) > 1


def test_the_flops_are_fulls():
    x = batch(64)
    full, tiled = (count_flops(ckpt.apply(Net(), p), lambda model: loss_of(model(x))) for p in ("full", "full+tile"))
    assert tiled == full


def test_hooks_fire_once_and_hold_real_tensors():
    model, calls, outputs = ckpt.apply(Net(), "full+tile"), collections.Counter(), []
    for name, weight in model.named_parameters():
        weight.register_hook(lambda _, name=name: calls.update([name]))
        weight.register_post_accumulate_grad_hook(lambda _, name=name: calls.update([f"{name}.grad"]))
    model.layers[0].up.register_forward_hook(lambda module, args, output: outputs.append((args[0], output)))
    loss = loss_of(model(batch()))
    ((given, made),) = outputs
    made.retain_grad()
    loss.backward()
    assert set(calls.values()) == {1} and len(calls) == 2 * len([*model.parameters()])
    assert type(made) is torch.Tensor
    torch.testing.assert_close(made, F.linear(given, model.layers[0].up.weight, model.layers[0].up.bias))
    torch.testing.assert_close(made.grad.sum((0, 1)), model.layers[0].up.bias.grad)


def test_a_gradient_that_a_hook_holds_is_not_written_over():
    def program(model):
        held = []
        hook = model.layers[1].register_forward_hook(lambda *call: call[2].register_hook(held.append) and None)
        toys.one_step(model)
        hook.remove()
        return held

    tiles.assert_same_to_rounding(Net, program, "full+tile")


def test_weight_gradients_are_summed_in_float32():
    """Each tile adds the same to the bias's gradient. In bfloat16 such a sum drifts as soon as it needs nine bits."""

    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(16, 16, dtype=torch.bfloat16)

        def forward(self, x):
            return self.linear(x)

    layer, x = ckpt.wrap(Shift(), "full+tile"), torch.randn(1, 4096, 16, dtype=torch.bfloat16)
    layer(x).backward(torch.full_like(x, 1 + 2**-6))
    assert tiles.tiles_of(layer)[0] >= 32
    assert layer.linear.bias.grad.tolist() == [4096 * (1 + 2**-6)] * 16


def test_a_small_batch_is_left_whole_and_identical(monkeypatch):
    monkeypatch.undo()
    toys.assert_same_training(Net, toys.one_step, "full+tile")


def test_a_model_with_nothing_to_tile_warns_and_is_identical():
    class Convolving(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

        def forward(self, x):
            return x + self.convolution(x.mT).mT

    with pytest.warns(ckpt.RecomputeWarning, match="finds nothing to tile"):
        toys.assert_same_training(lambda: Net(Convolving), toys.one_step, "full+tile")


def test_the_norm_beside_the_stack_is_tiled_until_remove():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(WIDTH))

        def forward(self, x):
            return self.weight * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())

    class Normed(Net):
        def __init__(self):
            super().__init__()
            self.norm = Norm()

        def forward(self, x):
            return self.norm(super().forward(x))

    model, x = Normed(), batch()
    full, tiled = (ckpt.measure(ckpt.apply(model, p), lambda m: loss_of(m(x))) for p in ("full", "full+tile"))
    assert full.activations - tiled.activations >= x.nbytes  # the normed copy
    assert [layer.name for layer in ckpt.status(model).layers] == ["layers.0", "layers.1", "layers.2"]
    assert "forward" not in vars(ckpt.remove(model).norm)


@pytest.mark.usefixtures("no_collector")
def test_a_step_leaves_nothing_behind():
    model, x = ckpt.apply(Net(), "full+tile+offload"), batch()
    with (meter := toys.Meter(torch.device("cpu"))) as mark:
        for number in range(3):
            loss_of(model(x)).backward()
            model.zero_grad()
            mark(str(number))
    assert [reading.allocated for reading in meter.readings.values()] == [0, 0, 0]


@pytest.mark.parametrize("policy", ["full+tile", "full+offload"])
def test_the_compiler_runs_the_policy_without_them_and_warns(policy):
    model = ckpt.apply(Net(depth=2), policy)
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    with pytest.warns(ckpt.RecomputeWarning, match="runs as full, as the compiler decides where tensors lie"):
        toys.one_step(model)
    assert toys.paths(model) == {"compiled"}


def test_verify_allows_for_rounding(capsys):
    model, x = ckpt.apply(Net(), "full+tile"), batch()
    ckpt.verify(model, lambda model: loss_of(model(x)))
    assert "Under full+tile they differ by rounding alone" in capsys.readouterr().out
    ckpt.verify(model, torch.autocast("cpu")(lambda model: loss_of(model(x))))


def test_status_names_what_ran_whole():
    model = ckpt.apply(net_with(MIXING["a running sum"])(), "full+tile")
    for _ in range(3):
        toys.one_step(model)
    assert {layer.why for layer in ckpt.status(model).layers} == {"+tile runs these whole: cumsum"}


def test_a_stack_with_nothing_to_tile_is_no_reason_to_drop_it_from_another():
    class Mixing(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

        def forward(self, x):
            return self.convolution(x.mT).mT

    def two_stacks(second):
        model = Net(Mixing)
        model.embed = nn.Sequential(nn.Linear(WIDTH, WIDTH), Net(Mixing, depth=2))
        model.layers = nn.ModuleList(second() for _ in range(3))
        return ckpt.apply(model, "full+tile")

    useful, useless = two_stacks(Layer), two_stacks(type("Other", (Mixing,), {}))
    for _ in range(3):
        toys.one_step(useful)
    toys.one_step(useless)
    with pytest.warns(ckpt.RecomputeWarning, match="finds nothing to tile"):
        toys.one_step(useless)
