"""The parts of the torchtune benchmark that need no torchtune."""

import sys

import pytest
import torch
from torch import nn

import ckpt
from benchmarks import published, published_torchtune


def test_without_torchtune_the_benchmark_prints_only_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torchtune", None)
    monkeypatch.setattr(sys, "argv", ["published", "torchtune"])
    with pytest.raises(SystemExit, match=r"^.*pip install torchtune==\S+ torchao==\S+$"):
        published.main()
    assert not capsys.readouterr().out


def test_an_optimizer_in_the_backward_has_all_its_state_and_one_gradient_at_a_time():
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False, device="meta") for _ in range(8)))
    inputs, weight = torch.ones(1, 2048), 2048 * 2048 * 4
    after, inside = (
        ckpt.estimate(model, lambda model: model(inputs).sum(), target="a100", optimizer=optimizer)
        for optimizer in (published_torchtune.fused_adamw, published_torchtune.adamw_in_backward)
    )
    assert inside.optimizer == pytest.approx(2 * 8 * weight, rel=0.01)
    assert after.peak - inside.peak == pytest.approx(7 * weight, rel=0.01)


@pytest.mark.long
def test_the_stand_in_for_the_compiled_loss_has_the_peak_of_inductors_code():
    model, inputs, labels = nn.Linear(8, 16384), torch.ones(256, 8), torch.zeros(256, dtype=torch.long)

    def step_with(loss):
        return lambda model: sum(loss(model(inputs).bfloat16(), labels) for _ in range(8))

    compiled = torch.compile(
        lambda logits, labels: nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
    )
    step_with(compiled)(model).backward()
    model.zero_grad()
    predicted = ckpt.estimate(model, step_with(published_torchtune.CompiledCrossEntropy.apply))
    assert predicted.peak == pytest.approx(ckpt.measure(model, step_with(compiled)).peak, rel=0.01)
