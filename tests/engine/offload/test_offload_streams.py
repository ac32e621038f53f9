"""The order of `+offload`'s copies and the compute, on CUDA's streams.

The software GPU raises on any two kernels that race. A real card has one stream held back, so that a race would show.
"""

import functools
import gc

import pytest
import torch

import ckpt
from ckpt import software_gpu
from ckpt.engine.offload import link
from tests import toys, waits
from tests.toys import Net, batch, loss_of

pytestmark = pytest.mark.gpu
POLICIES = ["full+offload", "selective+offload", toys.long("uniform:2+offload"), toys.long("block:3+offload")]
LAYER_INPUT = 4 * toys.BATCH * toys.TOKENS * toys.WIDTH


def deep():
    return Net(depth=6).cuda()


def changing_lengths(model):
    for tokens in (24, 40, 16):
        loss_of(model(batch(tokens, "cuda"))).backward()


def two_forwards_and_a_second_backward(model):
    first, second = (loss_of(model(batch(device="cuda"))) for _ in range(2))
    first.backward(retain_graph=True)
    (first + second).backward()


def backward_of_the_last_layers_alone(model):
    """The layer below them is prefetched, and never asked for. New tensors then take all the memory that is free."""
    gradient = torch.autograd.grad(loss_of(model(batch(device="cuda"))), model.layers[2].up.weight)
    gc.collect()
    return [*gradient, len([batch(device="cuda") for _ in range(200)])]


def backward_on_another_stream(model):
    """As FSDP and graph capture have it: the stream is not the one of the step before."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        changing_lengths(model)
    torch.cuda.current_stream().wait_stream(stream)
    torch.cuda.synchronize()  # the gradients are freed on the main stream


PROGRAMS = [
    changing_lengths,
    two_forwards_and_a_second_backward,
    backward_of_the_last_layers_alone,
    backward_on_another_stream,
]
each_program = pytest.mark.parametrize("program", PROGRAMS)
each_policy = pytest.mark.parametrize("policy", POLICIES)


@each_program
@each_policy
def test_training_is_identical(policy, program, deterministic):
    toys.assert_same_training(deep, program, policy, steps=2)


@pytest.mark.software_gpu
@pytest.mark.parametrize(
    ("wait", "program"),
    [
        *((wait, program) for wait in list(waits.WAITS)[:4] for program in PROGRAMS),
        ("free-after-unused-reload", backward_of_the_last_layers_alone),
    ],
)
@each_policy
def test_no_wait_can_be_left_out(policy, wait, program):
    with waits.without(wait) as skipped, pytest.raises(software_gpu.StreamRace, match="no wait puts them in order"):
        model = ckpt.apply(deep(), policy)
        for _ in range(2):
            program(model)
    assert skipped


@pytest.mark.software_gpu
def test_an_input_leaves_during_its_own_layer_and_comes_back_one_layer_ahead():
    model, moved = ckpt.apply(Net(depth=4).cuda(), "full+offload"), []

    def note(*_):
        moved.append(tuple(nbytes / LAYER_INPUT for nbytes in (software_gpu.counters() - start)[2:]))

    toys.one_step(model)
    for layer in model.layers:
        layer.up.register_forward_hook(note)
        layer.up.weight.register_hook(note)
    start = software_gpu.counters()
    toys.one_step(model)
    assert moved == [(1, 0), (2, 0), (3, 0), (3, 0), (3, 1), (3, 2), (3, 3), (3, 3)]  # to the host, and back
    assert (software_gpu.counters() - start).waits == 0


def test_selective_holds_two_layers_tensors_at_most():
    model, x = ckpt.apply(deep(), "selective+offload"), batch(device="cuda")
    report = ckpt.measure(model, lambda model: loss_of(model(x)))
    one_layer = ckpt.status(model).layers[-1].kept
    assert one_layer > 8 * LAYER_INPUT
    assert report.activations <= one_layer + 2 * LAYER_INPUT


@pytest.mark.real_card("only a card's streams run at different speeds; here every race is found by its order")
@pytest.mark.parametrize("slow", ["side", "compute"])
@each_program
@each_policy
def test_with_one_stream_held_back(monkeypatch, policy, program, slow, deterministic):
    """Each copy, or each layer, first spins for about a millisecond, while the host runs far ahead."""
    move, spin = link.StreamLink.move, functools.partial(torch.cuda._sleep, 2_000_000)

    def make():
        model = deep()
        for layer in model.layers if slow == "compute" else ():
            layer.down.register_forward_pre_hook(lambda *_: spin())
            layer.down.weight.register_hook(lambda _: spin())
        return model

    if slow == "side":
        monkeypatch.setattr(link.StreamLink, "move", lambda *arguments: (spin(), move(*arguments)))
    with torch.cuda.stream(torch.cuda.Stream()):
        toys.assert_same_training(make, program, policy, steps=8)
