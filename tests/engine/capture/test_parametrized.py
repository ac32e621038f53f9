"""PEFT adapts a bank of experts by registering a parametrization in each forward."""

import copy

import peft
import pytest
import torch

import ckpt
from tests import budgets, toys
from tests.attach.test_switches import on

RUN = budgets.Run("mixtral", layers=3, tokens=16, config={"num_local_experts": 8})


def adapted():
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=experts, init_lora_weights=False)
    return peft.get_peft_model(RUN.build(), adapters)


def test_full_keeps_no_copy_of_the_experts():
    model, step = adapted(), RUN.step(RUN.batch())
    stock, full = (ckpt.measure(each, step) for each in (on(copy.deepcopy(model)), ckpt.apply(model, "full")))
    assert full.activations <= stock.activations
    assert full.peak <= 1.03 * stock.peak
    assert ckpt.estimate(model, step).peak == pytest.approx(full.peak, rel=0.03)


@pytest.mark.parametrize("policy", ["full", "selective", "uniform:2"])
def test_other_forwards_may_come_before_the_backward(policy):
    def program(model):
        first, second = (RUN.step(RUN.batch(tokens=tokens, padding=2))(model) for tokens in (16, 12))
        with torch.no_grad():
            third = RUN.step(RUN.batch())(model)
        (first + second * third).backward()

    toys.assert_same_training(adapted, program, policy)


@pytest.mark.parametrize("policy", ["full", "selective"])
def test_six_steps_in_bfloat16_on_padded_batches_of_changing_length(policy):
    def program(model):
        RUN.step(RUN.batch(tokens=int(torch.randint(8, 24, ())), padding=3))(model).backward()

    toys.assert_same_training(lambda: adapted().bfloat16(), program, policy, steps=6)
