"""A Llama with Triton's kernels in its layers: Liger's, which also write over their arguments, and two of our own."""

import contextlib
import functools

import peft
import pytest
import torch
import transformers as hf

import ckpt
from benchmarks.gpu_parts.kernels import using
from benchmarks.real_jobs import RealJob
from benchmarks.stock import transformers_switch
from ckpt.engine.tiling import sizes
from tests import tiles, toys

pytestmark = pytest.mark.gpu
pytest.importorskip("triton")
CONFIG = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 3}


@pytest.fixture(params=["liger", toys.long("triton")])
def family(request):
    if request.param == "liger":
        pytest.importorskip("liger_kernel")
    return request.param


def llama(dtype=torch.bfloat16, dropout=0.05):
    toys.seed()
    model = hf.AutoModel.from_config(hf.LlamaConfig(**CONFIG, vocab_size=64, use_cache=False), dtype=dtype)
    adapters = peft.LoraConfig(target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
    return peft.get_peft_model(model, adapters).cuda().train()


def padded_step(model):
    """Triton compiles a kernel anew for sizes that 16 divides, so there are none."""
    length = int(torch.randint(3, 7, ()))
    ids, mask = torch.randint(64, (2, length)), torch.arange(length) < torch.tensor([[length], [length - 1]])
    loss = toys.loss_of(model(input_ids=ids.cuda(), attention_mask=mask.long().cuda()).last_hidden_state)
    loss.backward()
    return loss


@pytest.mark.parametrize(("dtype", "tolerance"), [toys.long(torch.float32, 1e-4), (torch.bfloat16, 0.05)], ids=str)
def test_the_kernels_give_the_gradients_of_torchs_operators(family, dtype, tolerance):
    def gradients(kernels):
        with kernels:
            padded_step(model := llama(dtype, dropout=0.0))
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])

    actual, expected = gradients(using(family)), gradients(contextlib.nullcontext())
    assert 0 < (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("policy", ["full", toys.long("selective"), toys.long("uniform:2"), toys.long("full+offload")])
@pytest.mark.filterwarnings("ignore:.*peak cannot fall")
def test_six_padded_steps_with_lora_in_bf16_are_bit_identical_and_steady(family, policy):
    def make():
        models.append(llama())
        return models[-1]

    models = []
    with using(family):
        toys.assert_same_training(make, padded_step, policy, steps=6)
    assert [(layer.path, layer.why) for layer in ckpt.status(models[-1]).layers] == [("steady", "")] * 2


@pytest.mark.real_size
def test_full_keeps_each_layers_input_and_peaks_as_transformers_checkpointing_does(family):
    job = RealJob("Llama 3.2 1B", {"num_hidden_layers": 4, "vocab_size": 256}, lora=16, padded=True)
    measure = functools.partial(ckpt.measure, step=job.step(4, 2048, torch.device("cuda")))
    with using(family):
        model = job.build(torch.device("cuda"))
        model.enable_input_require_grads()
        ours, kept = measure(ckpt.apply(model, "full")), [layer.kept for layer in ckpt.status(model).layers]
        transformers_switch(ckpt.remove(model))
        stock = measure(model)
    one_input, mask_and_rotation = 2 * 4 * 2048 * 2048, 4 * 2048 * 2048 + 2 * 2 * 2048 * 64
    assert max(kept) <= one_input + mask_and_rotation
    # An unknown kernel might write to its argument, so each input is kept as a copy. Autograd holds the first one too.
    assert ours.peak <= stock.peak + one_input * (family == "triton")


@pytest.mark.real_size
def test_an_estimate_knows_that_the_first_forward_holds_more_and_does_not_say_that_it_fits():
    pytest.importorskip("liger_kernel")
    job = RealJob("Llama 3.2 1B", {"num_hidden_layers": 3}, lora=16, chunk_loss=True)
    step = job.step(4, 2048, device := torch.device("cuda"))
    with using("liger"):
        step(model := job.build(device)).backward()  # cuBLAS takes its workspaces
        model.zero_grad()
        estimate = ckpt.estimate(ckpt.apply(model, "full"), step)
        first, steady = (estimate.parameters + toys.first_step(model, step, device)[1] for _ in range(2))
        between = {"like": "a100", "context": 0, "memory": (first + steady) // 2}
        verdict = ckpt.estimate(model, step, target=between)
    assert (estimate.first_peak, estimate.peak) == pytest.approx((first, steady), rel=0.01)
    assert (verdict.fits, verdict.findings[0].code) == ("no", "does-not-fit")


def test_ligers_kernels_run_in_tiles_with_lora_and_dropout_and_are_left_as_they_were(monkeypatch):
    liger = pytest.importorskip("liger_kernel.ops.rms_norm")
    monkeypatch.setattr(sizes, "_LEAST_ON_ACCELERATOR", 1)
    config = hf.LlamaConfig(**CONFIG | {"hidden_size": 12}, vocab_size=64, use_cache=False)

    def make():
        adapters = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
        return peft.get_peft_model(hf.AutoModel.from_config(config), adapters).cuda().train()

    def program(model):
        toys.loss_of(model(input_ids=torch.randint(64, (1, 13)).cuda()).last_hidden_state).backward()

    with using("liger"):
        model = tiles.assert_same_to_rounding(make, program, "full+tile", steps=2)
    assert [(layer.tiles, "whole" in layer.why) for layer in ckpt.status(model).layers] == [(2, False)] * 2
    assert "apply" not in vars(liger.LigerRMSNormFunction)
