"""Whatever is asked of a deferred tensor's gradient is honoured or raises, under `+tile` and in the chunked loss."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from tests import tiles, toys
from tests.engine.tiling.test_tile_functions import centered
from tests.tiles import small_tiles  # noqa: F401 (a fixture)
from tests.toys import WIDTH, Layer, Net, batch, loss_of

pytestmark = pytest.mark.usefixtures("small_tiles")
REMEDY = r"Call retain_grad\(\) on it as soon as it is made"
# Each is given the tensor, and returns a function from the loss to what it found out.
ASKS = {
    "register_hook": lambda t: (t.register_hook(lambda g: 2 * g), lambda loss: None)[1],
    "retain_grad": lambda t: (t.retain_grad(), lambda loss: (loss.backward(retain_graph=True), t.grad)[1])[1],
    "register_prehook": lambda t: (t.grad_fn.register_prehook(lambda g: (2 * g[0],)), lambda loss: None)[1],
    "autograd.grad": lambda t: lambda loss: torch.autograd.grad(loss, t, retain_graph=True, allow_unused=True)[0],
    "backward": lambda t: lambda loss: (loss.backward(inputs=[t], retain_graph=True), t.grad)[1],
}
# Each passes over a deferred `h`.
USES = {
    "a whole call": lambda h: F.gelu(h).mean(-1, keepdim=True).cumsum(1),
    "a Function": centered,
    "a Function of something made from it": lambda h: centered(F.gelu(h)),
    "TorchScript": torch.jit.CompilationUnit("def act(h):\n    return h * torch.sigmoid(h)\n").act,
}


def asking(ask, use, when, retains=False):
    """A model and its program. The request is about a tensor inside the last layer, which uses it a second time."""
    held = {}

    class Asking(Layer):
        def act(self, h):
            h = held["tensor"] = h.sin()
            if retains:
                h.retain_grad()
            early = h * 2
            if when == "before":
                held["finish"] = ask(h)
            result = use(h) + use(early)
            if when == "after":
                held["finish"] = ask(h)
            return result + h

    def program(model):
        loss = loss_of(model(batch()))
        found = (ask(held["tensor"]) if when == "after the forward" else held["finish"])(loss)
        loss.backward()
        return [found]

    return lambda: Net(Asking, depth=2), program


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("ask", ["register_hook", "retain_grad", "register_prehook"])
def test_a_request_before_the_first_use_is_honoured(ask, use):
    model = tiles.assert_same_to_rounding(*asking(ASKS[ask], USES[use], "before"), "full+tile", steps=2)
    assert min(tiles.tiles_of(model)) > 1


@pytest.mark.parametrize("when", ["after", "after the forward"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("ask", ASKS)
def test_a_later_one_raises_and_its_remedy_works(ask, use, when):
    make, program = asking(ASKS[ask], USES[use], when)
    with pytest.raises(ckpt.RecomputeError, match=REMEDY):
        program(ckpt.apply(make(), "full+tile"))
    tiles.assert_same_to_rounding(*asking(ASKS[ask], USES[use], when, retains=True), "full+tile", steps=2)


def test_a_prehook_gets_its_own_tensors_gradient_where_several_are_computed_together():
    class Hooking(Layer):
        def mlp(self, x):
            first, second = (part.sin() for part in self.up(x).chunk(2, -1))
            mixed = torch.cat([first, second], 1).roll(1, 1)
            second.grad_fn.register_prehook(lambda gradients: (3 * gradients[0], *gradients[1:]))
            return self.down(torch.cat(mixed.chunk(2, 1), -1))

    tiles.assert_same_to_rounding(lambda: Net(Hooking), toys.one_step, "full+tile", steps=2)


def test_a_hook_on_a_nodes_inputs_is_refused():
    with pytest.raises(ckpt.RecomputeError, match="Use register_hook on the tensor"):
        ckpt.apply(Net(), "full+tile")(batch()).grad_fn.register_hook(lambda *gradients: None)


def test_a_tensor_that_was_passed_over_is_otherwise_ordinary():
    model, held = ckpt.apply(Net(), "full+tile"), []
    model.layers[0].norm1.register_forward_hook(lambda module, args, output: held.append((args[0], output)))
    model(batch())
    ((given, made),) = held
    torch.testing.assert_close(made, model.layers[0].norm1(given))
    assert {type(made + 1), type(made.detach()), type(pickle.loads(pickle.dumps(made)))} == {torch.Tensor}


class Head(nn.Linear):
    def __init__(self, then):
        super().__init__(WIDTH, 50)
        self.then = then

    def forward(self, hidden):
        return self.then(self, super().forward(hidden))


def losses_and_gradients(then):
    """Of the chunked loss, and of the plain one."""
    hidden, labels, found = batch(), torch.randint(50, (toys.BATCH, toys.TOKENS)), []
    for head in (first := Head(then), copy.deepcopy(first)):
        if head is first:
            loss = ckpt.chunked_cross_entropy(hidden, head, labels)
        else:
            loss = F.cross_entropy(head(hidden).flatten(0, 1), labels.flatten())
        loss.backward()
        found.append([loss, head.weight.grad, head.bias.grad])
    return found


@pytest.mark.filterwarnings("ignore:.*saves nothing")
@pytest.mark.parametrize("ask", ["register_hook", "retain_grad", "register_prehook"])
def test_logits_follow_the_same_rule(ask):
    with pytest.raises(ckpt.RecomputeError, match=REMEDY):
        losses_and_gradients(lambda head, logits: (logits * 2, ASKS[ask](logits))[0])
    torch.testing.assert_close(*losses_and_gradients(lambda head, logits: (ASKS[ask](logits), logits * 2)[1]))
    retained = losses_and_gradients(lambda head, logits: (logits.retain_grad(), logits * 2, ASKS[ask](logits))[1])
    torch.testing.assert_close(*retained)


@pytest.mark.parametrize("ask", ASKS)
def test_and_so_do_logits_that_the_loss_has_used(ask):
    held, labels = [], torch.randint(50, (toys.BATCH, toys.TOKENS))
    loss = ckpt.chunked_cross_entropy(batch(), Head(lambda head, logits: held.append(logits) or logits), labels)
    with pytest.raises(ckpt.RecomputeError, match=REMEDY):
        ASKS[ask](held[0])(loss)


def test_a_write_through_data_to_the_bias_after_its_use_changes_nothing():
    write = lambda head, logits: (head.bias.data.add_(torch.arange(50.0)), logits)[1]  # noqa: E731
    torch.testing.assert_close(*losses_and_gradients(write))


def test_one_to_the_weight_has_the_logits_computed_first():
    with pytest.warns(ckpt.RecomputeWarning, match=r"takes the \.data"):
        torch.testing.assert_close(*losses_and_gradients(lambda head, logits: (head.weight.data.mul_(2), logits)[1]))


class ReturnsTwo(Layer):
    """As flash-attn's and Mamba's blocks return their residual stream."""

    returns_the_norm = False

    def forward(self, x, residual):
        residual = (x + residual).float()
        normed = self.norm1(residual)
        return self.down(self.up(normed).cumsum(1) / 10), normed if self.returns_the_norm else residual


class Pairs(Net):
    def forward(self, x, after_each=lambda second: second):
        x = second = self.embed(x)
        for layer in self.layers:
            x, second = layer(x, second)
            second = after_each(second)
        return x + second


def test_a_residual_stream_that_a_layer_returns_is_not_passed_over():
    def program(model):  # FSDP2 too hooks every output
        loss_of(model(batch(), lambda second: (second.register_hook(lambda g: 2 * g), second)[1])).backward()

    tiles.assert_same_to_rounding(lambda: Pairs(ReturnsTwo), program, "full+tile")


@pytest.mark.parametrize("engine", ["auto", "rerun"])
def test_another_output_that_is_passed_over_goes_on_like_any_tensor(engine):
    layer, compiled = (
        type("Normed", (ReturnsTwo,), {"returns_the_norm": True}),
        torch.compile(torch.sin, backend="eager"),
    )

    def program(model):
        loss_of(model(batch(), lambda second: (compiled(second), second)[1])).backward()

    model = tiles.assert_same_to_rounding(lambda: Pairs(layer), program, "full+tile", engine=engine)
    assert toys.paths(model) == {"rerun" if engine == "rerun" else "steady"}


def test_logits_that_were_read_since_are_still_guarded():
    held, labels = [], torch.randint(50, (toys.BATCH, toys.TOKENS))
    ckpt.chunked_cross_entropy(batch(), Head(lambda head, logits: held.append(logits) or logits), labels)
    held[0].mean()
    with pytest.raises(ckpt.RecomputeError, match=REMEDY):
        held[0].float().retain_grad()


def test_a_tensor_that_is_only_compared_gets_no_backward():
    backwards = []

    class Comparing(Layer):
        def act(self, h):
            (judge := h.cumsum(1)).grad_fn.register_prehook(backwards.append)
            return torch.where(judge > 0, h, 0.5 * h)

    model = ckpt.apply(Net(Comparing), "full+tile")
    loss_of(model(batch())).backward()
    assert (backwards, all(tiles.tiles_of(model))) == ([], True)
