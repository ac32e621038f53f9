"""What CUDA does that a CPU does not. Each behaviour is played on a CPU, and run for real where there is a GPU.

The GPU tests here leave torch's settings at their defaults, as users do.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend

import ckpt
from ckpt.compat import internals
from ckpt.engine.capture import naming, trial
from ckpt.engine.graph.op_info import OP_INFO, has_no_fixed_order
from ckpt.engine.runtime import saved
from tests import toys
from tests.conftest import NEEDS_GPU
from tests.raw_kernels import through_numpy
from tests.toys import WIDTH, Layer, Net

STEPS = 6
every_engine = pytest.mark.parametrize("engine", ["auto", "rerun"])
on_gpu = pytest.mark.parametrize("gpu", [pytest.param(torch.device("cuda"), marks=NEEDS_GPU, id="cuda")])


def step(model):
    return toys.loss_of(model(toys.batch(device=next(model.parameters()).device)))


def assert_close_training(make, policy, **options):
    plain = toys.trace(make, toys.one_step, None, STEPS)
    checkpointed = toys.trace(make, toys.one_step, policy, STEPS, **options)
    torch.testing.assert_close(checkpointed, plain, rtol=1e-3, atol=1e-5)


# --- torch's own state moves on


@pytest.fixture
def attend_as_on_hopper():
    """Its first call changes torch's order of attention kernels, and the kernel that comes first rounds its own way."""
    before, cudnn = torch._C._get_sdp_priority_order(), int(SDPBackend.CUDNN_ATTENTION)
    calls = []

    def attend(h):
        if not calls:
            torch._C._set_sdp_priority_order([cudnn, *(kernel for kernel in before if kernel != cudnn)])
        calls.append(None)
        return h.tanh() * (1.001 if torch._C._get_sdp_priority_order()[0] == cudnn else 1)

    def start_process():
        calls.clear()
        torch._C._set_sdp_priority_order(before)

    attend.start_process = start_process
    yield attend
    start_process()


@pytest.mark.parametrize("where", ["layer", "function"])
def test_the_first_attention_call_may_change_the_order_of_kernels(attend_as_on_hopper, where):
    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return attend_as_on_hopper(h.clone())

        @staticmethod
        def backward(ctx, grad):
            return grad

    class Attends(Layer):
        def act(self, h):
            return attend_as_on_hopper(h) if where == "layer" else Attend.apply(h)

    def make():
        attend_as_on_hopper.start_process()
        models.append(Net(Attends))
        return models[-1]

    models, engine = [], "rerun" if where == "layer" else "auto"
    toys.assert_same_training(make, toys.one_step, "full", STEPS, engine=engine)
    assert toys.paths(models[-1]) == {"rerun" if where == "layer" else "steady"}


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
def test_a_convolution_may_take_another_algorithm_in_the_backward(engine, monkeypatch):
    """A nudged bias stands for the backward thread's own choice, which only a GPU may make."""

    def train():
        model = ckpt.apply(Net(Convolves), "full", engine=engine)
        loss = step(model)
        model.layers[0].conv.bias.data *= 1 + 1e-6
        loss.backward()

    with pytest.raises(ckpt.RecomputeError, match=r"other values|another output"):
        train()
    monkeypatch.setattr(naming, "has_no_fixed_order", lambda info, on_cpu: has_no_fixed_order(info, on_cpu=False))
    train()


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


@pytest.mark.parametrize("played", ["cpu", "cuda"])
def test_its_result_is_saved_on_a_cpu_and_recomputed_on_a_gpu(played, monkeypatch):
    judge = trial._judge
    monkeypatch.setattr(trial, "_judge", lambda verdict, gap, _: judge(verdict, gap, torch.device(played)))
    model = ckpt.apply(Net(adding_in_no_fixed_order(shuffled_sum(itertools.count()))), "full")
    if played == "cuda":  # where no Function's result is compared
        monkeypatch.setattr(ckpt.engine.graph.storage, "matches", lambda tensor, expected: True)
    for _ in range(STEPS):
        toys.one_step(model)
    assert toys.paths(model) == {"steady"}
    assert ckpt.status(model).layers[0].kept == toys.batch().nbytes * (1 + 4 * (played == "cpu"))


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


@pytest.fixture
def start_capture(monkeypatch):
    def start():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        monkeypatch.setattr(ckpt.engine.graph.storage, "matches", None)  # the device cannot be read

    return start


Doubles = adding_in_no_fixed_order(lambda h: 2 * h)


def warmed_up(model, steps=2):
    for _ in range(steps):
        toys.one_step(model)
    return model


@pytest.mark.parametrize("layer", [Layer, Doubles])
def test_in_a_capture_full_keeps_only_the_input_of_layers_that_do_not_draw(layer, start_capture):
    model = warmed_up(ckpt.apply(Net(layer).eval(), "full"))
    start_capture()
    toys.one_step(model)
    assert {layer.kept for layer in ckpt.status(model).layers} == {toys.batch().nbytes}


@pytest.mark.parametrize(
    ("make", "cause"), [(Net, "random numbers cannot be drawn again"), (lambda: Net(Doubles).eval(), "Run two steps")]
)
def test_a_capture_that_keeps_more_is_exact_and_says_why(make, cause, start_capture):
    start_capture()
    with pytest.warns(ckpt.RecomputeWarning, match=f"while a CUDA graph is captured.*{cause}") as warned:
        toys.assert_same_training(make, toys.one_step, "full", STEPS)
    assert len(warned) == 1


@on_gpu
@pytest.mark.filterwarnings("ignore:.*random numbers cannot be drawn again")
@pytest.mark.parametrize("training", [False, True], ids=["no dropout", "dropout"])
def test_graphed_layers_give_the_plain_gradients_on_every_replay(gpu, training):
    def gradients(policy):
        toys.seed()
        model = ckpt.apply(Net(Doubles).to(gpu).train(training), policy)
        graphed = torch.cuda.make_graphed_callables(model, (toys.batch(device=gpu),))
        toys.seed()
        warmed_up(graphed, STEPS)
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients("full"), gradients("none"), rtol=1e-4, atol=1e-6)


# --- Streams


def test_the_allocator_is_told_of_each_kept_activation_that_a_recompute_reads(monkeypatch):
    told, start_group = [], saved.Group.__init__

    def start_with_streams(group):
        start_group(group)
        group.device = torch.device("cpu")

    monkeypatch.setattr(saved.Group, "__init__", start_with_streams)
    monkeypatch.setattr(internals, "current_stream", lambda device: 1)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "side stream")
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: told.append((tensor.data_ptr(), stream)))
    model, inputs = ckpt.apply(Net(), "full"), []
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append((args[0].data_ptr(), "side stream")))
    toys.one_step(model)
    assert set(told) == set(inputs)


@on_gpu
@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
def test_a_branch_on_a_slow_side_stream_trains_the_same(gpu, policy):
    side = torch.cuda.Stream(gpu)

    class Branches(Layer):
        def forward(self, x):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                branch = self.mlp(x)
                branch.register_hook(lambda grad: torch.cuda._sleep(20_000_000))
            attended = self.attend(x)
            torch.cuda.current_stream().wait_stream(side)
            branch.record_stream(torch.cuda.current_stream())
            x.record_stream(side)
            return x + attended + branch

    assert_close_training(lambda: Net(Branches).to(gpu), policy)
