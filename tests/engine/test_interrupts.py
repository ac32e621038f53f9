"""An interrupt at any line leaves the model able to train on, and the next step bit-identical."""

import copy
import functools
import gc
import linecache
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from ckpt import undo
from ckpt.attach.forward import hosts_in
from ckpt.compat import torch_autograd, torch_modes
from tests import interrupts, toys
from tests.budgets import Run
from tests.tiles import small_tiles  # noqa: F401 (a fixture)

# Python reports an interrupt in a finalizer, and goes on.
pytestmark = [pytest.mark.usefixtures("small_tiles"), pytest.mark.filterwarnings("ignore")]
WIDTH = 16


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        with torch.autocast(x.device.type, torch.bfloat16):
            h = self.up(x)
        return x + F.dropout(self.down(Cube.apply(h.float().tanh())), 0.1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 20)
        self.chunks = False

    def forward(self, x):
        labels = torch.zeros(x.shape[:2], dtype=torch.long, device=x.device)
        for layer in self.layers:
            x = layer(x)
        if self.chunks:
            return ckpt.chunked_cross_entropy(self.norm(x), self.head, labels)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())


def loss_of(model):
    return model(torch.linspace(-1, 1, 32 * WIDTH, device=model.head.weight.device).view(2, 16, WIDTH).sin())


def step(model):
    torch.manual_seed(0)
    model.zero_grad()
    calls = [float(layer.calls) for layer in model.layers]
    loss = loss_of(model)
    loss.backward()
    advanced = [float(layer.calls) - before for layer, before in zip(model.layers, calls, strict=True)]
    return [loss.detach(), *(weight.grad for weight in model.parameters()), torch.get_rng_state(), advanced]


def state_of_thread():
    return (
        torch_modes.function_modes(),
        torch_modes.count_modes(),
        torch_autograd.outer_saved_hooks(),
        torch.is_grad_enabled(),
        torch._C._is_fwd_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch._C._get_torch_function_state(),
        str(torch._C._dispatch_tls_local_exclude_set()),
        ckpt.is_recomputing(),
        undo.depth(),
        gc.isenabled(),
        torch.autocast.__init__,
        torch.cuda.current_stream() if torch.cuda.is_initialized() else None,
    )


def assert_trains_on(make, action, trials, step=step):
    """Each trial takes a line at random, so that rare lines count as much as common ones, and one of its runs.

    Half are in a model's first step. A notebook holds the traceback, so this does too.
    """
    chance, expected, before = random.Random(0), step(make()), state_of_thread()
    action(make())  # some lines run once in a process
    trained = make()
    first = interrupts.lines_of(lambda: action(trained))
    action(trained)
    later = interrupts.lines_of(lambda: action(trained))
    raised = 0
    for trial in range(trials):
        model, lines = (trained, later) if trial % 2 else (make(), first)
        line = chance.choice([*lines])
        error = interrupts.interrupted(lambda: action(model), line, chance.randint(1, lines[line]))  # noqa: B023
        place = f"{line[0].co_filename}:{line[1]}"
        assert error is None or isinstance(error, KeyboardInterrupt), (place, error)
        assert state_of_thread() == before, place
        assert toys.same(step(model), expected), place
        assert all(layer.kept is not None or "budget" in layer.why for layer in ckpt.status(model).layers), place
        raised, error = raised + (error is not None), None
        assert state_of_thread() == before, place
    assert raised > 0.8 * trials
    model.zero_grad()
    gc.collect()
    assert not any(host.in_use for host in hosts_in(trained))


KINDS = {
    "selective": ("selective", {}),
    "full": ("full", {}),
    "uniform": ("uniform:2", {}),
    "block": ("block:1", {}),
    "auto": ("auto:64KiB", {}),
    "plan": (None, {}),
    "rerun": ("full", {"engine": "rerun"}),
    "offload": ("selective+offload", {}),
    "tile": ("full+tile", {}),
    "chunked loss": ("full", {}),
    "small loss": ("auto:1KiB", {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_step_is_bit_identical(kind, device, request):
    plain, (policy, options) = Model().to(device), KINDS[kind]
    plain.chunks = kind == "chunked loss"
    if policy is None:
        on_cpu = Model()  # on CUDA a plan's margin is more than this model could save
        peaks = [ckpt.estimate(on_cpu, loss_of, policy=each).peak for each in ("none", "full")]
        policy = ckpt.plan(on_cpu, loss_of, sum(peaks) // 2)
    trials = request.config.getoption("--interrupts")
    assert_trains_on(lambda: ckpt.apply(copy.deepcopy(plain), policy, **options), step, trials)


def test_a_context_manager_that_is_cut_short_inside_a_function_leaves_forward_mode_on():
    """It ends late, and puts back what it found there. In a Function's forward, forward-mode AD is off."""
    model, before = ckpt.apply(Model(), "full+tile"), state_of_thread()
    step(model)
    expected, lines = step(model), interrupts.lines_of(lambda: loss_of(model))
    (line,) = (line for line in lines if linecache.getline(line[0].co_filename, line[1]).strip() == "next(self.gen)")
    for time in range(1, lines[line] // len(model.layers) + 1):
        assert isinstance(interrupts.interrupted(lambda: loss_of(model), line, time), KeyboardInterrupt)
        assert state_of_thread() == before, time
    assert toys.same(step(model), expected)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("policy", ["selective", "full+offload", "full+tile", "auto:1KiB"])
def test_the_next_step_is_bit_identical_on_a_bfloat16_llama_with_lora_on_padded_batches(policy, deterministic, request):
    run = Run(layers=2, precision="bf16", lora=True)
    plain = run.build().cuda()
    short, long = ({name: ids.cuda() for name, ids in run.batch(tokens=n, padding=3).items()} for n in (24, 41))

    def step_on(batch, model):
        model.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        return [loss.detach(), *(weight.grad for weight in model.parameters())]

    interrupted, after = functools.partial(step_on, long), functools.partial(step_on, short)
    trials = request.config.getoption("--interrupts")
    assert_trains_on(lambda: ckpt.apply(copy.deepcopy(plain), policy), interrupted, trials, after)


@pytest.mark.parametrize(
    "action",
    [
        lambda model: ckpt.estimate(model, loss_of, policy="full", target="h100", optimizer="sgd"),
        toys.long(lambda model: ckpt.measure(model, loss_of, optimizer="sgd")),
        toys.long(lambda model: ckpt.verify(model, loss_of, steps=1)),
        lambda model: ckpt.apply(ckpt.remove(model), "selective"),
    ],
    ids=["estimate", "measure", "verify", "apply"],
)
def test_the_next_step_is_bit_identical_after_an_interrupt_in_one_of_ckpts_functions(action, request):
    plain = Model()
    trials = max(request.config.getoption("--interrupts") // 10, 6)
    assert_trains_on(lambda: ckpt.apply(copy.deepcopy(plain), "selective"), action, trials)


def test_an_error_in_the_users_handler_of_an_interrupt_stays_that_error():
    model = ckpt.apply(Model(), "full")
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.zeros(2, 16, 2 * WIDTH))
