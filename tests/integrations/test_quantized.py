"""QLoRA with the real bitsandbytes, whose linears are custom Functions around custom operators."""

import functools

import peft
import pytest
import torch
import transformers as hf
from torch.utils.checkpoint import checkpoint

import ckpt
from ckpt.engine.tiling import sizes
from ckpt.memory.cost import count_flops
from tests import tiles, toys

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
QUANTIZATIONS = {
    "nf4": NF4,
    "nf4, nested": NF4 | {"bnb_4bit_use_double_quant": True},
    "nf4 in float32": NF4 | {"bnb_4bit_compute_dtype": torch.float32},
    "8 bits": {"load_in_8bit": True},
}
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
CONFIGS = {
    "llama": hf.LlamaConfig(**SMALL, vocab_size=64, use_cache=False),
    "experts": hf.Qwen3MoeConfig(
        **SMALL,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        vocab_size=64,
        use_cache=False,
    ),
    "larger": hf.LlamaConfig(
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=6,
        num_attention_heads=4,
        vocab_size=64,
        use_cache=False,
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Transformers quantizes weights as it loads them, so they go through a folder."""

    @functools.cache
    def folder(name):
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(CONFIGS[name]).save_pretrained(path := tmp_path_factory.mktemp(name))
        return path

    return folder


@pytest.fixture
def load(folder, device):
    def load(name, quantization, dtype=torch.bfloat16, dropout=0.05):
        config = hf.BitsAndBytesConfig(**QUANTIZATIONS[quantization])
        options = {"quantization_config": config, "dtype": dtype, "device_map": {"": device.type}}
        model = hf.AutoModelForCausalLM.from_pretrained(folder(name), **options)
        toys.seed()
        targets = ["q_proj", "v_proj"] if name == "experts" else "all-linear"
        adapters = peft.LoraConfig(target_modules=targets, lora_dropout=dropout, init_lora_weights=False)
        return peft.get_peft_model(model, adapters).train()

    return load


def padded_step(model):
    length = int(torch.randint(5, 30, ()))
    ids, mask = torch.randint(64, (2, length)), torch.arange(length) < torch.tensor([[length], [length - 3]])
    loss = model(ids.to(model.device), mask.long().to(model.device), labels=ids.masked_fill(~mask, -100)).loss
    loss.backward()
    return loss


@pytest.mark.parametrize("quantization", ["nf4", toys.long("nf4, nested"), "8 bits"])
def test_training_on_padded_batches_is_bit_identical_and_steady(load, quantization):
    make = functools.partial(load, "llama", quantization)
    plain = toys.trace(make, padded_step, None, steps=6)
    for policy in ("selective", "full", "uniform:2", "full+offload"):
        toys.assert_identical(plain, toys.trace(make, padded_step, policy, steps=6))
        padded_step(model := ckpt.apply(make(), policy))
        toys.assert_steady(model, lambda: padded_step(model))


@pytest.mark.parametrize(("name", "engine"), [("llama", "rerun"), ("experts", "auto"), toys.long("experts", "rerun")])
def test_8_bit_weights_that_move_their_state_on_the_first_call_are_exact(load, name, engine):
    toys.assert_same_training(functools.partial(load, name, "8 bits"), padded_step, "full", steps=6, engine=engine)


@pytest.mark.long
@pytest.mark.real_size
def test_nf4_peaks_no_higher_than_under_torchs_checkpoint_and_selective_halves_it(load, device):
    model, ids = load("larger", "nf4"), torch.randint(64, (2, 512), device=device)

    def peak():
        report = ckpt.measure(model, lambda model: model(ids, labels=ids).loss)
        return report.peak - report.parameters

    plain = peak()
    ckpt.apply(model, "selective")
    assert peak() <= 0.55 * plain
    ckpt.apply(model, "full")
    full = peak()
    for layer in ckpt.remove(model).base_model.model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    assert full <= peak()


def long_padded_step(model):
    length = int(torch.randint(130, 200, ()))
    ids, mask = torch.randint(64, (2, length)), torch.arange(length) < torch.tensor([[length], [length - 9]])
    model(ids.to(model.device), mask.long().to(model.device), labels=ids.masked_fill(~mask, -100)).loss.backward()


@pytest.mark.parametrize(
    ("quantization", "dtype", "tolerance"),
    [
        ("nf4 in float32", torch.float32, 1e-4),
        ("nf4, nested", torch.bfloat16, 0.05),
        toys.long("8 bits", torch.bfloat16, 0.05),
    ],
)
def test_quantized_weights_under_tiles_match_to_rounding(load, quantization, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(sizes, "_LEAST_ON_ACCELERATOR", sizes._LEAST_ON_CPU)
    make = functools.partial(load, "llama", quantization, dtype)
    model = tiles.assert_same_to_rounding(make, long_padded_step, "full+tile+offload", tolerance)
    assert min(tiles.tiles_of(model)) > 1


@pytest.mark.real_size
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.long])], indirect=True
)
def test_nf4_linears_run_in_tiles_from_the_first_step_with_fulls_flops(load, device):
    ids, figures = torch.randint(64, (8 if device.type == "cpu" else 128, 256), device=device), {}

    def step(model):
        return model(ids, labels=ids).loss

    for policy in ("full", "full+tile+offload"):
        model = ckpt.apply(load("larger", "nf4 in float32", torch.float32), policy)
        first = toys.first_step(model, step, device)[1]
        figures[policy] = first, toys.first_step(model, step, device)[1], count_flops(model, step)
    (_, peak, flops), (first, steady, tiled_flops) = figures.values()
    assert tiled_flops < 1.02 * flops
    assert max(first, steady) < 0.3 * peak


@pytest.mark.long
@pytest.mark.parametrize("quantization", ["8 bits", "nf4"])
def test_a_plan_stays_within_its_budget(load, quantization, device):
    model, ids = load("larger", quantization, dropout=0.0), torch.randint(64, (2, 256), device=device)

    def step(model):
        return model(ids, labels=ids).loss

    most, least = (ckpt.estimate(model, step, policy=policy).peak for policy in ("none", "full"))
    for share in (0.1, 0.5):
        budget = int(least + share * (most - least))
        assert ckpt.measure(ckpt.apply(model, ckpt.plan(model, step, budget)), step).peak <= budget
