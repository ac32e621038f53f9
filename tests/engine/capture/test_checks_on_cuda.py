"""A checked call on CUDA catches what it does on a CPU, and lets rounding pass where a kernel may add in any order."""

import contextlib
import itertools
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import ckpt
from ckpt import software_gpu
from ckpt.engine.graph import checksums
from ckpt.engine.graph.sketch import sketch as sketch_of
from ckpt.engine.graph.sketch import tolerance_for
from tests import toys
from tests.toys import Layer, Net

every_engine = pytest.mark.parametrize("engine", ["replay", "rerun"])
SETTINGS = {}
LEFTOVERS = itertools.cycle([1e3, -1e4, 1e5, 0.0, 7e6, -3e7, 5e2])


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h * SETTINGS["scale"]

    @staticmethod
    def backward(ctx, grad):
        return grad


class Scales(Layer):
    def act(self, h):
        return F.gelu(Scaled.apply(h))


class ScalesFirst(Layer):
    """All that this layer makes comes after a custom Function, as in a layer with a fused norm."""

    def forward(self, x):
        return super().forward(Scaled.apply(x))


def step_with_a_change(model, dtype, change):
    SETTINGS["scale"] = 1.0
    loss = toys.loss_of(model(toys.batch(device="cuda").to(dtype)))
    change()
    loss.backward()


@pytest.mark.gpu
@every_engine
@pytest.mark.parametrize(
    ("dtype", "harmless", "harmful"), [(torch.float32, 1e-6, 0.01), (torch.bfloat16, 2**-7, 0.2)], ids=str
)
def test_a_function_may_differ_by_rounding_and_by_no_more(dtype, harmless, harmful, engine):
    def train(error):
        model = ckpt.apply(Net(Scales).to("cuda", dtype), "full", engine=engine)
        step_with_a_change(model, dtype, lambda: SETTINGS.update(scale=1 + error))

    train(harmless)
    with pytest.raises(ckpt.RecomputeError, match=r"layers.2: (applying Scaled|running the layer) again gave"):
        train(harmful)


@pytest.mark.gpu
@every_engine
def test_with_deterministic_algorithms_a_function_must_repeat_bit_for_bit(engine, deterministic):
    model = ckpt.apply(Net(Scales).cuda(), "full", engine=engine)
    with pytest.raises(ckpt.RecomputeError, match="again gave"):
        step_with_a_change(model, torch.float32, lambda: SETTINGS.update(scale=1 + 1e-6))


@pytest.mark.gpu
@every_engine
def test_what_follows_a_function_is_compared_too(engine):
    model = ckpt.apply(Net(ScalesFirst).cuda(), "full", engine=engine)
    with pytest.raises(ckpt.RecomputeError, match=r"layers.1: .*(other values|another output)"):
        step_with_a_change(model, torch.float32, lambda: model.layers[1].up.weight.data.mul_(1.05))


class Padded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        padded = h.new_empty(len(h) + 1, *h.shape[1:])
        padded[:-1], padded[-1] = 2 * h, next(LEFTOVERS)
        return padded

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad[:-1]


class Pads(Layer):
    def act(self, h):
        return F.gelu(Padded.apply(h)[:-1])


@pytest.mark.parametrize("engine", ["auto", "rerun"])
def test_padding_in_a_functions_result_may_hold_anything(engine, device):
    toys.assert_same_training(lambda: Net(Pads).to(device), toys.one_step, "full", engine=engine)


@pytest.mark.gpu
def test_what_a_16_bit_scatter_reaches_is_not_compared():
    class Pools(Layer):
        def act(self, h):
            return torch.zeros_like(h).index_add(0, torch.zeros(len(h), dtype=torch.long, device=h.device), h)

    def sketches_compared(dtype):
        model = ckpt.apply(Net(Pools).to("cuda", dtype), "full", engine="replay")
        with mock.patch.object(checksums, "fold", side_effect=checksums.fold) as compared:
            step_with_a_change(model, dtype, lambda: None)
        return compared.call_count

    assert sketches_compared(torch.bfloat16) == 0 < sketches_compared(torch.float32)


class BreaksTies(Layer):
    """Its two best scores are equal, so its output is the same whichever it picks. Its gradient is not."""

    def act(self, h):
        scores = torch.stack([h, h.detach()], -1)
        order = torch.tensor([1.0, 0.0] if SETTINGS["first"] else [0.0, 1.0], device=h.device)
        return scores.gather(-1, order.expand_as(scores).topk(1).indices).squeeze(-1)


def test_a_rerun_that_picks_other_indices_is_refused(device):
    SETTINGS["first"] = True
    model = ckpt.apply(Net(BreaksTies).to(device), "full", engine="rerun")
    loss = toys.loss_of(model(toys.batch(device=device)))
    SETTINGS["first"] = False
    with pytest.raises(ckpt.RecomputeError, match="running the layer again gave other values"):
        loss.backward()


# --- Generator trackers


class Tracker:
    """As DeepSpeed's: inside `fork` the device's generator has the tracker's own state, which moves on."""

    def __init__(self, device):
        self.generator = torch.cuda.default_generators[0] if device.type == "cuda" else torch.default_generator
        self.states_ = {"model-parallel-rng": self.generator.clone_state().manual_seed(7).get_state()}

    @contextlib.contextmanager
    def fork(self):
        before = self.generator.get_state()
        self.generator.set_state(self.states_["model-parallel-rng"])
        try:
            yield
        finally:
            self.states_["model-parallel-rng"] = self.generator.get_state()
            self.generator.set_state(before)


class Forks(ScalesFirst):
    forks = True

    def act(self, h):
        """So few units are dropped that only the mask tells two draws apart."""
        with SETTINGS["fork"]() if self.forks else contextlib.nullcontext():
            return F.dropout(F.gelu(h), 0.001)


def tracked(device, start_tracker):
    def make():
        SETTINGS.update(scale=1.0, fork=start_tracker().fork)
        return Net(Forks).to(device)

    return make


def test_a_tracker_that_is_unknown_is_refused_by_a_rerun_and_the_remedy_works(device):
    make = tracked(device, lambda: Tracker(device))
    with pytest.raises(ckpt.RecomputeError, match=r"a generator's state that is kept outside.*engine='replay'"):
        toys.trace(make, toys.one_step, "full", engine="rerun")
    toys.assert_same_training(make, toys.one_step, "full", engine="replay")


def test_one_that_comes_into_use_late_gives_one_exact_step_and_is_then_refused(device):
    def program(model):
        steps.append(None)
        for layer in model.layers:
            layer.forks = len(steps) > 3 and layer is model.layers[-1]
        return toys.one_step(model)

    def trace(policy, count, **options):
        steps.clear()
        return toys.trace(tracked(device, lambda: Tracker(device)), program, policy, count, **options)

    steps = []
    toys.assert_identical(trace(None, 4), trace("full", 4, engine="rerun"))
    with pytest.raises(ckpt.RecomputeError, match="running the layer again"):
        trace("full", 5, engine="rerun")


def test_a_copy_of_megatrons_tracker_is_rewound_whatever_its_package(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "some_fork.random", module := types.ModuleType("some_fork.random"))

    def start_tracker():
        module._CUDA_RNG_STATE_TRACKER = Tracker(device)
        return module._CUDA_RNG_STATE_TRACKER

    toys.assert_same_training(tracked(device, start_tracker), toys.one_step, "full", steps=4, engine="rerun")


@pytest.mark.gpu
def test_deepspeeds_tracker_is_rewound():
    checkpointing = pytest.importorskip("deepspeed.runtime.activation_checkpointing.checkpointing")
    tracker = checkpointing.get_cuda_rng_tracker()

    def start_tracker():
        tracker.reset()
        tracker.add("model-parallel-rng", 7)
        return tracker

    try:
        toys.assert_same_training(tracked("cuda", start_tracker), toys.one_step, "full", steps=4, engine="rerun")
    finally:
        tracker.reset()


# --- Sketches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("length", [100, 127, 50_000])
def test_a_sketch_tells_rounding_from_another_tensor(dtype, length, device):
    exact = torch.randn(length, device=device)
    tensor, last_bit = exact.to(dtype), torch.finfo(dtype).eps
    sketch = sketch_of(tensor, tolerance_for(dtype))
    assert checksums.matches((exact * (1 + last_bit * torch.randn_like(exact))).to(dtype), sketch)
    for other in (tensor.roll(1), 1.2 * tensor, F.dropout(tensor, 0.1), tensor * torch.nan):
        assert not checksums.matches(other, sketch)


def test_a_sketch_tells_apart_two_tensors_of_one_sign_with_one_mean(device):
    h = torch.randn(2**16, device=device)
    sketch = sketch_of(h.sigmoid().bfloat16(), tolerance_for(torch.bfloat16))
    assert checksums.matches((h.sigmoid() * (1 + 2**-7)).bfloat16(), sketch)
    assert not checksums.matches((-h).sigmoid().bfloat16(), sketch)


# --- Reading the answers once


@pytest.mark.gpu
@pytest.mark.software_gpu
@pytest.mark.parametrize("policy", ["selective", "full"])
@pytest.mark.parametrize("layer", [Layer, ScalesFirst])
def test_a_first_step_waits_for_the_device_at_most_twice_a_layer(layer, policy):
    def waits():
        before = software_gpu.counters()
        loss_of(model(x)).backward()
        return (software_gpu.counters() - before).waits

    SETTINGS["scale"] = 1.0
    model, x, loss_of = Net(layer, depth=6).cuda(), toys.batch(device="cuda"), toys.loss_of
    plain = waits()
    ckpt.apply(model, policy)
    assert plain + 6 <= waits() <= plain + 2 * 6
    assert toys.paths(model) == {"learning"}


def write_unseen(tensor):
    """As an extension's kernel does: no mode is told, and no version counter moves."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor.data.mul_(0.5)
    return tensor


class WritesUnseen(Layer):
    def act(self, h):
        early = h.tanh()
        if SETTINGS["where"] == "a tensor that dies":
            return early * (write_unseen(h) + 1).sin()
        if SETTINGS["where"] == "a saved tensor":
            return h.sin() * write_unseen(h).cos() * early
        if SETTINGS["where"] == "one made of a weight":
            return early * write_unseen(self.up.weight.detach()[0] * 2).sum()
        return early

    def forward(self, x):
        y = super().forward(x + 1)
        if SETTINGS["where"] == "what the input is then written with":
            mean = torch.var_mean(y, -1, keepdim=True)[1]  # a lesser result, so nothing made from it is compared
            return y + self.proj(x.sub_(write_unseen(mean)).sin())
        return y + write_unseen(x).sin() if SETTINGS["where"] == "the input" else y


@pytest.mark.parametrize("policy", ["full", "selective", "uniform:2"])
@pytest.mark.parametrize(
    "where",
    [
        "a tensor that dies",
        "a saved tensor",
        "the input",
        "what the input is then written with",
        "one made of a weight",
    ],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_write_that_only_a_checksum_shows_is_exact_though_a_gpu_tells_of_it_late(where, policy, device):
    SETTINGS["where"] = where
    toys.assert_same_training(lambda: Net(WritesUnseen).to(device), toys.one_step, policy)
    toys.one_step(model := ckpt.apply(Net(WritesUnseen).to(device), policy))
    assert all("changed with no operator" in layer.why for layer in ckpt.status(model).layers)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("length", [1, 58, 29 * 31 * 256, 300_001])
def test_a_checksum_tells_any_one_element_a_change_of_sign_and_a_shift(dtype, length, device):
    tensor = (torch.rand(length, device=device) * 100 + 1).to(dtype)
    expected = checksums.checksum(tensor)
    assert checksums.matches(tensor.clone(), expected)
    others = [tensor.index_fill(0, torch.tensor([at], device=device), 0) for at in (0, length // 2, length - 1)]
    for other in (*others, -tensor, *([tensor.roll(1), tensor.flip(0)] if length > 1 else [])):
        assert not checksums.matches(other, expected)


@pytest.mark.parametrize("tokens", [29, 31, 29 * 31, 23 * 29 * 31])
def test_a_checksum_tells_two_sequences_of_a_batch_swapped_whatever_their_length(tokens, device):
    tensor = torch.randn(4, tokens, 1 + 40_000 // tokens, 2, device=device)
    assert not checksums.matches(tensor[[0, 2, 1, 3]], checksums.checksum(tensor))


@pytest.mark.parametrize("rows", [1100, 1101])
def test_a_checksum_is_of_the_storage_whatever_the_view_and_tells_two_rows_swapped(rows, device):
    tensor = torch.randn(rows, 64, device=device)
    expected = checksums.checksum(tensor)
    assert checksums.matches(torch.view_as_complex(tensor.view(-1, 2)), expected)
    for distance in (1, 29, 31):
        swapped = tensor.clone()
        swapped[[5, 5 + distance]] = tensor[[5 + distance, 5]]
        assert not checksums.matches(swapped, expected)
