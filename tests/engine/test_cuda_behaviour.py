"""What CUDA does that a CPU does not. These tests leave torch's settings at their defaults, as users do."""

import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from ckpt.engine.graph.op_info import OP_INFO, has_no_fixed_order
from tests import toys
from tests.raw_kernels import through_numpy
from tests.toys import WIDTH, Layer, Net

STEPS = 6
every_engine = pytest.mark.parametrize("engine", ["auto", "rerun"])
on_gpu = pytest.mark.parametrize("gpu", [pytest.param(torch.device("cuda"), marks=pytest.mark.gpu, id="cuda")])


def step(model):
    return toys.loss_of(model(toys.batch(device=next(model.parameters()).device)))


def assert_close_training(make, policy, **options):
    plain = toys.trace(make, toys.one_step, None, STEPS)
    checkpointed = toys.trace(make, toys.one_step, policy, STEPS, **options)
    torch.testing.assert_close(checkpointed, plain, rtol=1e-3, atol=1e-5)


# --- torch's own state moves on


def train_with_the_first_attention_call_of_a_process():
    """On Hopper that call changes torch's order of kernels, and the rerun must use the order that it ended with."""
    before = torch._C._get_sdp_priority_order()
    model = ckpt.apply(Net().to("cuda", torch.bfloat16).eval(), "full", engine="rerun")
    kernels = toys.operators_of(model, lambda model: toys.loss_of(model(toys.batch(device="cuda").bfloat16()))).calls
    print(before != torch._C._get_sdp_priority_order(), *{name for name in kernels if name.endswith("attention")})


@pytest.mark.gpu
def test_the_first_attention_call_may_change_the_order_of_kernels():
    program = f"import {__name__} as tests; tests.{train_with_the_first_attention_call_of_a_process.__name__}()"
    printed = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True).stdout
    moved, *kernels = printed.split()
    assert len(kernels) == 1
    assert (moved == "True") == ("cudnn" in kernels[0])


@on_gpu
@every_engine
@pytest.mark.parametrize("policy", ["selective", "full"])
def test_attention_in_16_bits_trains_with_torchs_default_settings(gpu, policy, engine):
    def gradient(policy):
        toys.seed()
        model = ckpt.apply(Net().to(gpu, torch.bfloat16), policy, engine=engine)
        for _ in range(STEPS):
            toys.loss_of(model(toys.batch(device=gpu).bfloat16())).backward()
        return model.embed.weight.grad.float()

    checkpointed, plain = gradient(policy), gradient("none")  # the policy first, so it may meet the first call
    assert (checkpointed - plain).norm() <= 0.02 * plain.norm()


# --- Results that need not repeat


@pytest.mark.parametrize(
    ("benchmark", "deterministic", "waived"), [(False, False, True), (True, True, True), (False, True, False)]
)
def test_a_convolution_is_compared_only_where_cudnn_must_repeat(benchmark, deterministic, waived, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    assert has_no_fixed_order(OP_INFO[torch.ops.aten.convolution.default], on_cpu=False) == waived


def test_with_deterministic_algorithms_a_scatter_is_compared_too():
    torch.use_deterministic_algorithms(True)
    try:
        assert not has_no_fixed_order(OP_INFO[torch.ops.aten.scatter_add.default], on_cpu=False)
    finally:
        torch.use_deterministic_algorithms(False)


class Convolves(Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4 * WIDTH, 4 * WIDTH, 3, padding=1)

    def act(self, h):
        return F.gelu(self.conv(h.mT).mT)


@every_engine
def test_on_cuda_a_convolution_may_take_another_algorithm_in_the_backward(engine, device):
    """A nudged bias stands for the backward thread's own choice."""

    def train(nudge):
        model = ckpt.apply(Net(Convolves).to(device), "full", engine=engine)
        loss = step(model)
        model.layers[0].conv.bias.data *= 1 + nudge
        loss.backward()

    if device.type == "cuda":
        train(1e-6)
    with pytest.raises(ckpt.RecomputeError, match=r"other values|another output"):
        train(1.0 if device.type == "cuda" else 1e-6)


@on_gpu
@every_engine
def test_convolutions_train_with_cudnns_benchmark_on(gpu, engine, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_close_training(lambda: Net(Convolves).to(gpu), "full", engine=engine)


def adding_in_no_fixed_order(kernel):
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return kernel(h)

        @staticmethod
        def backward(ctx, grad):
            return grad

    class Adds(Layer):
        def act(self, h):
            return F.gelu(Sum.apply(h)).tanh()

    return Adds


def shuffled_sum(calls):
    def kernel(h):
        out, shares = torch.zeros_like(h), (0.1, 0.2, 0.3, 0.4)
        first = next(calls) % len(shares)
        for share in shares[first:] + shares[:first]:
            through_numpy(out)[...] += share * through_numpy(h)
        return out

    return kernel


@every_engine
@pytest.mark.parametrize("policy", ["selective", "full"])
def test_a_raw_kernel_that_adds_in_no_fixed_order_trains(policy, engine):
    assert_close_training(lambda: Net(adding_in_no_fixed_order(shuffled_sum(itertools.count()))), policy, engine=engine)


def test_its_result_is_saved_on_a_cpu_and_recomputed_on_a_gpu(device):
    def kernel(h):
        shares, first = (0.1, 0.2, 0.3, 0.4), next(calls) % 4
        return sum(share * h for share in shares[first:] + shares[:first])

    calls = itertools.count()
    model = ckpt.apply(Net(adding_in_no_fixed_order(kernel)).to(device), "full")
    for _ in range(STEPS):
        toys.one_step(model)
    assert toys.paths(model) == {"steady"}
    assert ckpt.status(model).layers[0].kept == toys.batch().nbytes * (1 + 4 * (device.type == "cpu"))


@on_gpu
@every_engine
def test_atomic_adds_in_a_function_train_with_torchs_default_settings(gpu, engine):
    def kernel(h):
        rows = torch.arange(len(h), device=gpu).repeat(64)
        return torch.zeros_like(h).index_add_(
            0, rows, h[rows] * torch.linspace(0, 1 / 32, len(rows), device=gpu)[:, None, None]
        )

    assert_close_training(lambda: Net(adding_in_no_fixed_order(kernel)).to(gpu), "full", engine=engine)


# --- Graph capture


Doubles = adding_in_no_fixed_order(lambda h: 2 * h)


def warmed_up(model, steps=2):
    for _ in range(steps):
        toys.one_step(model)
    return model


def captured_step(model, warm_up):
    """Captures a whole step, replays it twice, and returns the gradients."""
    graph, stream, x = torch.cuda.CUDAGraph(), torch.cuda.Stream(), toys.batch(device="cuda")
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        warm_up()
    model.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        toys.loss_of(model(x)).backward()
    torch.cuda.synchronize()  # torch 2.11 fills in the generator's state on the capture's stream, with no wait
    toys.seed()
    for _ in range(2):
        graph.replay()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [Layer, Doubles])
def test_in_a_capture_full_keeps_only_the_input_of_layers_that_do_not_draw(layer):
    model = ckpt.apply(Net(layer).cuda().eval(), "full")
    captured_step(model, lambda: warmed_up(model))
    assert {layer.kept for layer in ckpt.status(model).layers} == {toys.batch().nbytes}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "policy", "cause"),
    [
        (Net, "full", "random numbers cannot be drawn again"),
        (lambda: Net(Doubles).eval(), "full", "Run two steps"),
        (lambda: Net().eval(), "full+offload", "a replay would use host memory"),
    ],
)
def test_a_capture_that_keeps_more_is_exact_and_says_why(make, policy, cause):
    def gradients(policy):
        toys.seed()
        model = make().cuda()
        return captured_step(model, lambda: ckpt.apply(warmed_up(model), policy))

    with pytest.warns(ckpt.RecomputeWarning, match=f"while a CUDA graph is captured.*{cause}") as warned:
        torch.testing.assert_close(gradients(policy), gradients("none"), rtol=1e-4, atol=1e-6)
    assert len([item for item in warned if item.category is ckpt.RecomputeWarning]) == 1


@on_gpu
@pytest.mark.filterwarnings("ignore:.*random numbers cannot be drawn again")
@pytest.mark.parametrize("training", [False, True], ids=["no dropout", "dropout"])
def test_graphed_layers_give_the_plain_gradients_on_every_replay(gpu, training):
    def gradients(policy):
        toys.seed()
        model = ckpt.apply(Net(Doubles).to(gpu).train(training), policy)
        graphed = torch.cuda.make_graphed_callables(model, (toys.batch(device=gpu),))
        torch.cuda.synchronize()  # as above
        toys.seed()
        warmed_up(graphed, STEPS)
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients("full"), gradients("none"), rtol=1e-4, atol=1e-6)
