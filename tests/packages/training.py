"""A few training steps, written down so that two runs can be compared bit for bit."""

import torch

from tests.packages.environment import DEVICE

POLICIES = ["none", "selective", "full", "uniform:2", "block:2"]


def train(model, loss_of, state=dict, steps=3):
    """Steps of two micro-batches. `loss_of(model, index)` runs one's forward, and `state()` names more to compare."""
    record = {}
    for step in range(steps):
        for index in range(2):
            loss = loss_of(model, index)
            loss.backward()
            record |= _copies({"loss": loss, **state()}, f"step {step}, micro-batch {index}")
        record |= _copies(gradients(model), f"step {step}")
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad.sign()
        model.zero_grad()
    return record | {"the next draw": torch.rand(4, device=DEVICE)}


def gradients(model):
    return {f"gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}


def differences(actual, expected):
    assert actual.keys() == expected.keys()
    return [name for name in expected if not torch.equal(actual[name], expected[name])]


def weighted_mean(output):
    """A loss that saves next to nothing, and gives each channel another gradient."""
    return (output.float().mean((0, 1)) * torch.linspace(-1, 2, output.shape[-1], device=DEVICE)).sum()


def _copies(tensors, when):
    return {f"{when}: {name}": tensor.detach().clone() for name, tensor in tensors.items()}
