"""A slow or a wasteful path is never a secret: `ckpt.status`, the logger, and the self-check."""

import json
import logging

import pytest
import torch

import ckpt
from ckpt.compat import frames, self_check, torch_autograd, torch_tensors
from tests import raw_kernels, toys
from tests.toys import BATCH, TOKENS, WIDTH, Net, batch, loss_of

INPUT = 4 * BATCH * TOKENS * WIDTH


@pytest.mark.parametrize("policy", ["selective", "selective:up", "full", "uniform:2"])
def test_kept_and_dropped_are_the_allocators_bytes(policy):
    model, x = Net(), batch()

    def activations():
        return ckpt.measure(model, lambda model: loss_of(model(x))).activations

    plain = activations()
    ckpt.apply(model, policy)
    measured, layers = activations(), ckpt.status(model).layers
    assert sum(layer.kept for layer in layers) == pytest.approx(measured, abs=1024)
    if policy != "selective":  # which also keeps tensors that autograd did not save
        assert sum(layer.dropped for layer in layers) == pytest.approx(plain - measured, abs=1024)


def test_it_prints_a_table_and_json_and_changes_nothing():
    model = ckpt.apply(Net(), "full")
    assert [(layer.path, layer.kept) for layer in ckpt.status(model).layers] == [("none", None)] * 3
    for _ in range(2):
        toys.one_step(model)
    status = ckpt.status(model)
    assert status == ckpt.status(model)
    assert str(status).splitlines()[2].split()[:6] == ["layers.0", "to", "2", "steady", "12.00", "KiB"]
    stored = json.loads(status.to_json())
    assert (stored["version"], stored["policy"]) == (1, "full")
    assert [(layer["name"], layer["path"], layer["kept"], layer["why"]) for layer in stored["layers"]] == [
        (f"layers.{index}", "steady", INPUT, "") for index in range(3)
    ]


def test_with_no_policy_it_says_so_and_anything_but_a_model_is_refused():
    assert str(ckpt.status(Net())) == "policy none: no layer is recomputed"
    with pytest.raises(ckpt.PolicyError, match=r"must be a torch\.nn\.Module"):
        ckpt.status("full")


@pytest.mark.parametrize(
    ("layer", "policy", "options", "path", "why"),
    [
        (toys.Layer, "full", {"engine": "rerun"}, "rerun", "was asked for"),
        (toys.Layer, "full", {"check": "always"}, "learning", "check='always'"),
        (raw_kernels.HoldingThePointer, "full", {}, "rerun", "exposed through numpy"),
        (raw_kernels.HoldingThePointer, "selective", {}, "steady", "exposed through numpy, so it keeps more"),
        (raw_kernels.LAYERS["bare clamp by extension"], "selective", {}, "learning", "every call is checked"),
    ],
)
def test_a_slow_or_wasteful_path_has_its_reason(layer, policy, options, path, why):
    model = ckpt.apply(Net(layer), policy, **options)
    for _ in range(3):
        toys.one_step(model)
    assert all(layer.path == path and why in layer.why for layer in ckpt.status(model).layers), ckpt.status(model)


def test_the_logger_hears_of_each_change_of_path_once(caplog):
    model = ckpt.apply(Net(), "full")
    with caplog.at_level(logging.INFO, "ckpt"):
        for _ in range(3):
            toys.one_step(model)
        assert not caplog.records
        with model.layers[1].up.register_forward_hook(lambda module, args, output: output.data_ptr() and None):
            for _ in range(3):
                toys.one_step(model)
        toys.one_step(model)
    assert [record.getMessage() for record in caplog.records] == [
        "layers.1 takes the path steady, as a tensor's memory is exposed through data_ptr, so it keeps more",
        "layers.1 takes the path rerun, as a tensor's memory is exposed through data_ptr",
    ]
    assert toys.paths(model) == {"steady"}


def test_the_installed_torch_passes_the_self_check_under_any_mode():
    assert self_check.failures() == []
    with toys.Operators() as seen, torch.device("meta"), torch.autocast("cpu"), torch.no_grad():
        assert self_check.failures() == []
    assert seen.calls == []


def test_where_a_modules_frame_is_not_found_training_is_exact_and_warns(monkeypatch):
    monkeypatch.setattr(frames, "MODULE_CALL", (lambda: None).__code__)
    with pytest.warns(ckpt.RecomputeWarning, match="module's call is not found.*named parts"):
        toys.assert_same_training(Net, toys.one_step, "selective:up")


@pytest.mark.parametrize(
    ("owner", "name", "broken", "cause"),
    [
        (frames, "FUNCTION_APPLY", (lambda: None).__code__, "Function's call is not found"),
        (torch_autograd, "outside_function", lambda: True, "Function's call is not found"),
        (torch_tensors, "version_of", lambda tensor: 0, "version counter"),
    ],
)
def test_where_anything_else_has_changed_it_raises_before_the_layer_runs(owner, name, broken, cause, monkeypatch):
    monkeypatch.setattr(owner, name, broken)
    model = ckpt.apply(Net(), "full")
    with pytest.raises(ckpt.RecomputeError, match=rf"layers\.0: torch .*{cause}.*ckpt\.remove"):
        toys.one_step(model)
    toys.one_step(ckpt.remove(model))
