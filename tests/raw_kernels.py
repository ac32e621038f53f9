"""Layers whose kernels no mode can see. NumPy stands in for Triton, and `unseen` for a C++ extension."""

import contextlib
import ctypes
import weakref

import numpy as np
import torch
import torch.nn.functional as F

from tests.toys import WIDTH, Layer


@contextlib.contextmanager
def unseen():
    """As in C++, no Python mode hears of what happens inside."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def through_numpy(tensor):
    return tensor.detach().numpy()


def through_pointer(tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())).reshape(
        tensor.shape
    )


def through_dlpack(tensor):
    return np.from_dlpack(tensor.detach())


def through_capsule(tensor):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor.detach())).numpy()


def through_extension(tensor):
    with unseen():
        return through_pointer(tensor)


def filling(allocate, view):
    class RawTanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = allocate(x)
            np.tanh(view(x), out=view(out))
            ctx.save_for_backward(out)
            return out

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 - ctx.saved_tensors[0] ** 2)

    class Filling(Layer):
        def act(self, h):
            return F.silu(RawTanh.apply(h))

    return Filling


def halving(view, dirty):
    class RawHalve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            view(x)[...] *= 0.5
            if dirty:
                ctx.mark_dirty(x)
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad * 0.5

    return RawHalve.apply


def overwriting(view, dirty):
    halve = halving(view, dirty)

    class Overwriting(Layer):
        def act(self, h):
            before = (h + 1).sin()
            return F.gelu(halve(h)) * before

    return Overwriting


def overwriting_the_layers_input(view):
    halve = halving(view, dirty=True)

    class OverwritingInput(Layer):
        def forward(self, x):
            before = (x + 1).sin()
            return super().forward(halve(x)) + before

    return OverwritingInput


def clamping(view, limits, in_function=False):
    """Clamps outside autograd, to each of `limits` in turn. A high one changes nothing."""

    class RawClamp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, limit):
            np.clip(view(x), -limit, limit, out=view(x))
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    class Clamping(Layer):
        calls = 0

        def act(self, h):
            limit = limits[min(self.calls, len(limits) - 1)]
            self.calls += 1
            if in_function:
                h = RawClamp.apply(h, limit)
            elif limit is not None:
                np.clip(view(h), -limit, limit, out=view(h))
            return F.gelu(h)

    return Clamping


class NumpyTanh(torch.autograd.Function):
    """Allocates its result and its saved tensor with no operator."""

    @staticmethod
    def forward(ctx, x):
        out = np.tanh(through_numpy(x))
        ctx.save_for_backward(torch.from_numpy(1 - out**2))
        return torch.from_numpy(out)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class ClampWithNoContext(torch.autograd.Function):
    """Its forward has a decorator, returns another tensor than it overwrites, and bites from the third call."""

    @staticmethod
    @torch.no_grad()
    def forward(x, limit):
        np.clip(through_extension(x), -limit, limit, out=through_extension(x))
        return torch.ones(())

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output)


class ClampingOnTheSide(Layer):
    calls = 0

    def act(self, h):
        self.calls += 1
        return ClampWithNoContext.apply(h, 99 if self.calls < 3 else 0.3) * F.gelu(h)


class AllocatingUnseen(Layer):
    def act(self, h):
        self.made = weakref.ref((out := NumpyTanh.apply(h)).untyped_storage())
        return F.silu(out)


class HoldingThePointer(Layer):
    """Takes the pointer early and writes late, with a read in between."""

    def act(self, h):
        raw = through_numpy(h)
        before = (h + 1).sin()
        raw *= 0.5
        return F.gelu(h) * before


class RawStatistics(Layer):
    """Keeps a running mean through a NumPy view that is older than the call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4 * WIDTH))
        self.raw_mean = self.mean.numpy()

    def act(self, h):
        self.raw_mean += 0.5 * through_numpy(h).mean((0, 1))
        return F.gelu(h - self.mean)


class RawWeightDecay(Layer):
    def mlp(self, x):
        through_numpy(self.up.bias)[...] *= 0.5
        return super().mlp(x)


class RawNoise(Layer):
    def act(self, h):
        noise = torch.empty_like(h)
        through_extension(noise)[...] = np.random.rand(*h.shape)
        return F.gelu(h * noise)


@torch.library.custom_op("ckpt_tests::noisy_double", mutates_args=())
def noisy_double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x + torch.rand_like(x)


noisy_double.register_autograd(lambda ctx, grad: 2 * grad)


class CustomOperator(Layer):
    def act(self, h):
        return F.gelu(noisy_double(h))


ALLOCATORS = {"empty_like": torch.empty_like, "zeros_like": torch.zeros_like, "clone": torch.clone}
VIEWS = {"numpy": through_numpy, "data_ptr": through_pointer, "dlpack": through_dlpack, "capsule": through_capsule}
WITH_EXTENSION = {"numpy": through_numpy, "extension": through_extension}
LAYERS = {
    **{f"fills {a} by {v}": filling(ALLOCATORS[a], view) for a in ALLOCATORS for v, view in WITH_EXTENSION.items()},
    **{f"overwrites by {v}, dirty {d}": overwriting(view, d) for v, view in WITH_EXTENSION.items() for d in (0, 1)},
    **{f"overwrites the input by {v}": overwriting_the_layers_input(view) for v, view in WITH_EXTENSION.items()},
    **{f"bare clamp by {v}": clamping(view, [0.3]) for v, view in (VIEWS | WITH_EXTENSION).items()},
    **{f"bare clamp by {v} that bites later": clamping(view, [99, 99, 0.3]) for v, view in VIEWS.items()},
    "clamp in a Function that bites later": clamping(through_extension, [99, 99, 0.3], in_function=True),
    "clamp in a Function with no context": ClampingOnTheSide,
    "holds the pointer": HoldingThePointer,
    "raw statistics": RawStatistics,
    "raw weight decay": RawWeightDecay,
    "raw noise": RawNoise,
    "custom operator": CustomOperator,
}
