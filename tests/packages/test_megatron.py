"""Megatron's GPTModel under ckpt, against the same model under Megatron's own recompute."""

import pytest

import ckpt
from tests.packages.environment import require
from tests.packages.training import POLICIES, differences

require("megatron.training.arguments")

from tests.packages.megatron_models import build, forward, one_rank, parse, trained  # noqa: E402

FULL = "--recompute-granularity full --recompute-method"
FLAGS = {
    "selective:core_attn": "--recompute-granularity selective --recompute-modules core_attn",
    "full": f"{FULL} uniform --recompute-num-layers 1",
    "uniform:2": f"{FULL} uniform --recompute-num-layers 2",
    "block:2": f"{FULL} block --recompute-num-layers 2",
}
TE = "--transformer-impl transformer_engine"
SPECS = {"local": "", "te": TE}

each_flags = pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


@pytest.fixture(scope="module", autouse=True)
def process_group():
    with one_rank():
        yield


@pytest.fixture(autouse=True)
def attention_backends_allowed(monkeypatch):
    """Megatron sets these for the whole process, and refuses to find them set otherwise."""
    for name in ("FLASH", "FUSED", "UNFUSED"):
        monkeypatch.setenv(f"NVTE_{name}_ATTN", "1")


def checkpointed(spec, flags):
    return ckpt.apply(build(spec), ckpt.Policy.from_args(parse(flags)))


@pytest.mark.parametrize(("policy", "flags"), [*FLAGS.items(), ("none", ""), ("selective", "--recompute-activations")])
def test_the_namespace_of_megatrons_parser_gives_the_policy(policy, flags):
    assert ckpt.Policy.from_args(parse(flags)) == ckpt.Policy.parse(policy)


@each_spec
@each_flags
def test_megatrons_own_recompute_is_bit_identical_to_none(flags, spec):
    expected = trained(build(spec))
    assert not differences(trained(build(f"{spec} {flags}")), expected)


@each_spec
@each_flags
def test_gradients_and_tracker_are_those_of_megatrons_own_recompute(flags, spec):
    expected = trained(build(f"{spec} {flags}"))
    assert not differences(trained(checkpointed(spec, flags)), expected)


@each_spec
@each_flags
def test_keeps_no_more_bytes_than_megatrons_own_recompute(flags, spec):
    theirs = ckpt.measure(build(f"{spec} {flags}"), forward).activations
    assert ckpt.measure(checkpointed(spec, flags), forward).activations <= theirs


@pytest.mark.parametrize("engine", ["auto", "rerun"])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("spec", ["", TE, f"{TE} --te-rng-tracker"], ids=["local", "te", "te-tracker"])
def test_dropout_from_the_generator_tracker_stays_exact(spec, policy, engine):
    expected = trained(build(spec))
    assert not differences(trained(ckpt.apply(build(spec), policy, engine=engine)), expected)


@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
def test_fp8_stays_exact(recipe, policy):
    spec = f"{TE} --fp8-format hybrid --fp8-recipe {recipe} --fp8-amax-history-len 4"
    expected = trained(build(spec))
    assert not differences(trained(ckpt.apply(build(spec), policy)), expected)


@each_spec
def test_apply_finds_the_layers_of_the_decoder(spec):
    report = ckpt.measure(ckpt.apply(build(spec), "full"), forward)
    assert [(layer.name, layer.attention) for layer in report.layers] == [
        (f"decoder.layers.{index}", "unfused") for index in range(5)
    ]


@each_spec
def test_measure_leaves_no_trace_on_the_tracker(spec):
    expected = trained(build(spec))
    model = build(spec)
    ckpt.measure(model, forward)
    assert not differences(trained(model), expected)


@each_flags
def test_megatrons_own_recompute_beside_ours_is_refused(flags):
    model = build(flags)
    with pytest.raises(ckpt.PolicyError, match=r"Megatron.*recompute_granularity"):
        ckpt.apply(model, "full")
    assert not any(isinstance(module, ckpt.Checkpointed) for module in model.modules())
