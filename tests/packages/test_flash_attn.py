"""Layers of torch's modules around flash-attn 2, 3 and 4."""

import pytest

import ckpt
from tests.packages.environment import launches, require
from tests.packages.training import POLICIES, differences, train

require("flash_attn")

from tests.packages.flash_models import BATCH, DEPTH, FORMS, TOKENS, WIDTH, build, forward  # noqa: E402

each_form = pytest.mark.parametrize("attend", FORMS.values(), ids=FORMS)


@each_form
@pytest.mark.parametrize("engine", ["auto", "rerun"])
@pytest.mark.parametrize("policy", POLICIES)
def test_dropout_in_and_after_the_kernel_stays_exact(policy, engine, attend):
    expected = train(build(attend), forward)
    assert not differences(train(ckpt.apply(build(attend), policy, engine=engine), forward), expected)


@pytest.mark.software_gpu
@each_form
@pytest.mark.parametrize("engine", ["auto", "rerun"])
def test_selective_never_redoes_the_kernel(engine, attend):
    model = ckpt.apply(build(attend), "selective", engine=engine)
    for _ in range(3):
        launches.clear()
        forward(model).backward()
        assert sum(count for name, count in launches.items() if "fwd" in name) == DEPTH


@each_form
def test_selective_drops_the_norms_and_the_activation(attend):
    plain = ckpt.measure(build(attend), forward).activations
    dropped = DEPTH * (1 + 1 + 4) * BATCH * TOKENS * WIDTH * 2
    assert ckpt.measure(ckpt.apply(build(attend), "selective"), forward).activations <= plain - dropped


@each_form
def test_full_keeps_only_the_input_of_each_layer(attend):
    inputs = DEPTH * BATCH * TOKENS * WIDTH * 2
    assert ckpt.measure(ckpt.apply(build(attend), "full"), forward).activations <= 1.1 * inputs


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("policy", ["selective", "full"])
def test_report_names_the_kernel(policy, form):
    report = ckpt.measure(ckpt.apply(build(FORMS[form]), policy), forward)
    assert [layer.attention for layer in report.layers] == [f"flash-attn {form[0]}"] * DEPTH


@each_form
def test_core_attn_says_that_it_saves_nothing(attend):
    with pytest.warns(ckpt.RecomputeWarning, match="flash-attn"):
        forward(ckpt.apply(build(attend), "selective:core_attn"))
