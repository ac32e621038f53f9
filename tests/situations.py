"""Programs in which checkpointing tends to go wrong. Each gives a model and a step that runs its own backward."""

import dataclasses
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.toys import TOKENS, WIDTH, Layer, Net, batch, loss_of, one_step

SITUATIONS = {}


def program(function):
    """A situation that is the ordinary model, used in some way."""
    SITUATIONS[function.__name__] = Net, function
    return function


def layer(kind):
    """A situation that is a kind of layer, in the ordinary step or in its own `program`."""
    SITUATIONS[kind.__name__] = (lambda: Net(kind)), getattr(kind, "program", one_step)
    return kind


def two_forwards(model):
    (loss_of(model(batch())) + loss_of(model(batch()))).backward()


# --- The world changes before the backward


@program
def hook_removed_when_the_forward_ends(model):
    with model.layers[1].up.register_forward_hook(lambda module, args, output: output * 1.5):
        loss = loss_of(model(batch()))
    loss.backward()


@program
def functional_call_with_other_weights(model):
    weights = {name: weight * 1.1 for name, weight in model.named_parameters()}
    loss_of(torch.func.functional_call(model, weights, batch())).backward()


@program
def eval_before_the_backward(model):
    loss = loss_of(model.train()(batch()))
    model.eval()
    loss.backward()


@program
def forward_under_another_attention_backend(model):
    with sdpa_kernel(SDPBackend.MATH):
        loss = loss_of(model(batch()))
    loss.backward()


@program
def backward_under_autocast(model):
    loss = loss_of(model(batch()))
    with torch.autocast("cpu"):
        loss.backward()


@program
def weights_frozen_before_the_backward(model):
    loss = loss_of(model.requires_grad_(True)(batch()))
    model.layers[1].requires_grad_(False)
    loss.backward()


@program
def a_submodule_replaced_before_the_backward(model):
    loss = loss_of(model(batch()))
    model.layers[0].up = nn.Linear(WIDTH, 4 * WIDTH)
    loss.backward()


@layer
class DefaultDtypeChanges(Layer):
    def act(self, h):
        return F.gelu(h * (torch.arange(h.shape[-1]) / 7).sin().float())

    def program(model):
        x = batch()
        torch.set_default_dtype(torch.float64)
        try:
            loss = model(x).square().mean()
        finally:
            torch.set_default_dtype(torch.float32)
        loss.backward()
        return str(torch.get_default_dtype())


@layer
class AttributeChanges(Layer):
    temperature = 1.0

    def act(self, h):
        return F.gelu(h / self.temperature)

    def program(model):
        loss = loss_of(model(batch()))
        for block in model.layers:
            block.temperature *= 0.5
        loss.backward()


# --- The layer writes state


@layer
class BatchNorm(Layer):
    program = two_forwards

    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(4 * WIDTH)

    def act(self, h):
        return F.gelu(self.statistics(h.mT).mT)


@layer
class TokenCounter(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("tokens", torch.zeros(4 * WIDTH, dtype=torch.long))
        self.calls, self.history = 0, []

    def act(self, h):
        self.tokens += h.argmax(-1).flatten().bincount(minlength=4 * WIDTH)
        self.calls += 1
        self.history.append(h.max().item())
        return F.gelu(h * (1 + 0.1 * len(self.history)))


@layer
class SpectralNorm(Layer):
    program = two_forwards

    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.up)
        nn.utils.spectral_norm(self.down)


@layer
class MovingAverageThroughData(Layer):
    program = two_forwards

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(4 * WIDTH))

    def act(self, h):
        self.center.data.lerp_(h.detach().mean((0, 1)), 0.5)
        return F.gelu(h - self.center)


@layer
class BufferReadThenWritten(Layer):
    program = two_forwards

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(4 * WIDTH))

    def act(self, h):
        out = F.gelu(h - self.center)
        self.center.add_(h.detach().mean((0, 1)))
        return out


@layer
class WeightsClampedInTheForward(Layer):
    def mlp(self, x):
        self.up.weight.data.mul_(0.9)
        return super().mlp(x)


@layer
class DataSwappedInTheForward(Layer):
    def mlp(self, x):
        full = self.up.bias.data
        self.up.bias.data = full.sign() * 0.1
        out = super().mlp(x)
        self.up.bias.data = full
        return out


@layer
class ForwardUnderNoGradBeforeTheBackward(SpectralNorm):
    def program(model):
        loss = loss_of(model(batch()))
        with torch.no_grad():
            model(batch())
        loss.backward()


@layer
class DataAssignedAfterASave(Layer):
    def act(self, h):
        early = h.sin()
        h.data = h.data.round()
        return early + F.gelu(h)


@layer
class WritesThroughDataToWhatTheLastLayerSaved(Layer):
    def forward(self, x):
        x.data.mul_(0.5)
        return super().forward(x).tanh()


@layer
class Lazy(Layer):
    def __init__(self):
        super().__init__()
        self.down = nn.LazyLinear(WIDTH)


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


@layer
class ContainerSubclasses(Layer):
    def __init__(self):
        super().__init__()
        self.options, self.extremes = Frozen(scale=2), torch.randn(3, 1).max(0)

    def act(self, h):
        return F.gelu(h * self.options["scale"] + self.extremes.values)


# --- Randomness


@layer
class OwnPythonAndNumpyGenerators(Layer):
    def __init__(self):
        super().__init__()
        self.python, self.numpy, self.count = random.Random(1), np.random.default_rng(1), np.zeros(1)

    def act(self, h):
        self.count += 1
        return F.gelu(h * (self.python.random() + self.numpy.random() + self.count.item()))


@layer
class OwnGenerator(Layer):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(3)

    def act(self, h):
        return F.gelu(h * (torch.rand(h.shape, generator=self.generator) > 0.3))


@layer
class EndsInRRelu(Layer):
    def forward(self, x):
        return F.rrelu(super().forward(x), training=True)


@layer
class TiedRouterScores(Layer):
    """Python's generator breaks the ties, as a kernel with no fixed order would."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4 * WIDTH, 4 * WIDTH) for _ in range(3))

    def act(self, h):
        rows = h.flatten(0, 1)
        chosen = torch.tensor([[random.random() for _ in self.experts] for _ in rows]).topk(1).indices[:, 0]
        out = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            mine = (chosen == index).nonzero()[:, 0]
            out.index_add_(0, mine, expert(F.gelu(rows[mine])))
        return out.view_as(h)


@layer
class ReseedsAndForks(Layer):
    def act(self, h):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            noise = torch.randn_like(h)
        return F.gelu(h + noise) * torch.randn_like(h)


@layer
class StochasticDepth(Layer):
    def forward(self, x):
        return x if torch.rand(()) < 0.3 else super().forward(x)


# --- Arguments


@layer
class AddsToItsInput(Layer):
    def forward(self, x):
        x += self.attend(x.clone())
        x += self.mlp(x.clone())
        return x


@layer
class ReshapesInPlace(Layer):
    def act(self, h):
        early = (h + 1).sin()
        return F.gelu(h.unsqueeze_(0)).squeeze(0) * early


@dataclasses.dataclass
class Stream:
    hidden: torch.Tensor
    shared: dict


class StreamLayer(Layer):
    def forward(self, stream, *, scale):
        keys = stream.shared.setdefault("keys", self.norm1(stream.hidden).tanh())
        return Stream(super().forward(stream.hidden) + scale["factor"] * keys.sin(), stream.shared)


def dataclass_and_shared_keys(model):
    stream = Stream(model.embed(batch()), {})
    for block in model.layers:
        stream = block(stream, scale={"factor": torch.tensor(0.5)})
    loss_of(stream.hidden).backward()


SITUATIONS["dataclass_and_shared_keys"] = (lambda: Net(StreamLayer)), dataclass_and_shared_keys


@program
def frozen_embeddings(model):
    model.embed.requires_grad_(False)
    one_step(model)


@program
def one_layer_called_three_times(model):
    x = batch()
    for _ in range(3):
        x = model.layers[0](x)
    loss_of(x).backward()


@program
def output_changed_in_place_between_layers(model):
    x = model.embed(batch())
    for block in model.layers:
        x = block(x).mul_(0.9)
    loss_of(x).backward()


@program
def mask_made_in_inference_mode(model):
    with torch.inference_mode():
        bias = torch.randn(WIDTH)
    with model.layers[0].proj.register_forward_hook(lambda module, args, output: output + bias):
        one_step(model)


@program
def empty_batch(model):
    model(batch(tokens=0)).sum().backward()


# --- Autograd


@program
def second_backward_with_retain_graph(model):
    loss = loss_of(model(batch()))
    loss.backward(retain_graph=True)
    loss.backward()


@program
def gradient_penalty(model):
    x = batch().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernel has no second derivative
        loss = loss_of(model(x))
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    (loss + 100 * gradient.square().sum()).backward()


@program
def gradients_of_some_weights_only(model):
    return torch.autograd.grad(loss_of(model(batch())), [model.layers[1].up.weight])


@program
def batched_gradients(model):
    x = batch().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        output = model(x)
    return torch.autograd.grad(output, x, torch.randn(2, *output.shape), is_grads_batched=True)


@program
def backwards_in_another_order_than_the_forwards(model):
    losses = [loss_of(model(batch(tokens))) for tokens in (5, TOKENS, 9)]
    for index in (1, 0, 2):
        losses[index].backward()


@program
def two_forwards_in_one_autocast_block(model):
    with torch.autocast("cpu"):
        loss = loss_of(model(batch())) + loss_of(model(batch()))
    loss.backward()


@layer
class MaskedFillOnAMatmulResult(Layer):
    def act(self, h):
        return F.gelu(h.masked_fill_(h > 0.5, 0.0))


@layer
class ConstantBuiltOnTheFirstCall(Layer):
    def act(self, h):
        if not hasattr(self, "table"):
            self.table = torch.randn(TOKENS, 3) @ torch.randn(3, 4 * WIDTH)
        return F.gelu(h + self.table)


@layer
class GradientInsideTheForward(Layer):
    def act(self, h):
        (force,) = torch.autograd.grad((2 * h).sin().sum(), h, create_graph=True)
        return F.gelu(h + force)


@layer
class TorchCheckpointInside(Layer):
    def mlp(self, x):
        return torch.utils.checkpoint.checkpoint(super().mlp, x, use_reentrant=False)


@layer
class ReturnsAViewThatWasWrittenOver(Layer):
    """Autograd refuses any use of such a view, even a look at its `grad_fn`. The program makes none."""

    def forward(self, x):
        h = super().forward(x)
        halves = h.chunk(2, -1)
        halves[0].sin()  # saved, for a result that is not used
        return halves[1], h.add_(1)

    def program(model):
        x = batch()
        for each in model.layers:
            x = each(x)[1]
        loss_of(x).backward()


@layer
class ComplexNumbers(Layer):
    def act(self, h):
        z = torch.view_as_complex(h.unflatten(-1, (-1, 2)))
        return torch.view_as_real(z.conj() * z.sin()).flatten(-2) * z.conj().imag.repeat(1, 1, 2)


@layer
class VmapInside(Layer):
    def act(self, h):
        return torch.func.vmap(lambda sample: F.gelu(sample) * sample.mean())(h)


@layer
class Recurrent(Layer):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def attend(self, x, mask=None):
        return self.lstm(self.norm1(x))[0]


@layer
class SparseMatmul(Layer):
    def act(self, h):
        return F.gelu(torch.sparse.mm(torch.eye(h.shape[-1]).to_sparse(), h.flatten(0, 1).T).T.reshape(h.shape))


@layer
class AuxiliaryLoss(Layer):
    def act(self, h):
        self.auxiliary = h.square().mean()
        return F.gelu(h)

    def program(model):
        (loss_of(model(batch())) + sum(block.auxiliary for block in model.layers)).backward()
