"""Entering a simulation, in which a model's tensors are simulated, and leaving it with the model as it was."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ckpt.compat import dataless, nn_modules, torch_modes
from ckpt.engine.runtime.generators import Generators
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.snapshot import Snapshot
from ckpt.errors import RecomputeWarning
from ckpt.integrations import bitsandbytes
from ckpt.simulation import autocast, quantized, raw_kernels
from ckpt.simulation.functions import Functions
from ckpt.simulation.kernels import Kernels
from ckpt.simulation.outcomes import Outcomes
from ckpt.simulation.variations import Variation
from ckpt.undo import Undo


@contextlib.contextmanager
def simulating(model: nn.Module, outcomes: Outcomes, attention: str | None, variation: Variation) -> Iterator[Kernels]:
    """The modules get copies of their attributes, so hooks, policies and counters that are set inside go with them."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("This model has lazy parameters, whose shapes are not known yet. Run one forward first.")
    kernels = Kernels(outcomes, variation)
    kernels.host_is_apart = any(not (weight.is_cpu or weight.is_meta) for weight in model.parameters())
    kernels.paths = {id(module): name for name, module in model.named_modules()}
    if not all(map(bitsandbytes.is_packed, bitsandbytes.linears_in(model))):
        raise ValueError(
            "This model has bitsandbytes linears whose weights are not quantized yet. Move it to a device first, or "
            "estimate its config with ckpt estimate --model CONFIG --load-in-4bit."
        )
    roles = {"parameters": [*model.parameters(), *bitsandbytes.scales_of(model)], "buffers": list(model.buffers())}
    with Undo() as undo, contextlib.ExitStack() as stack:
        stack.enter_context(dataless.without_fake_mode())
        stack.enter_context(Unwatched())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings(action="ignore", category=RecomputeWarning))  # they are findings
        if gc.isenabled():  # when it runs is a matter of chance, and a prediction must not be
            undo.callback(gc.enable)
            gc.disable()
        snapshot = Snapshot(model, None, lambda tensor: tensor, Tensor)
        stack.enter_context(Generators((), snapshot.stateful).restored())
        for role, tensors in roles.items():
            for tensor in tensors:
                kernels.simulate(tensor, role)
        stack.enter_context(snapshot.restored(kernels.simulate))
        quantized.prepare(model, kernels.simulate, kernels.is_cuda)
        for module in filter(nn_modules.is_compiled_module, model.modules()):
            nn_modules.uncompile(module)
            kernels.assumptions.add("The model is compiled, but is traced as it runs uncompiled.")
        if outcomes.target.is_cuda:
            stack.enter_context(autocast.cuda_means_cpu())
        stack.enter_context(raw_kernels.skipping_triton())
        stack.enter_context(raw_kernels.naming_untraceable())
        stack.enter_context(Functions(kernels, attention))
        torch_modes.push_mode(kernels)
        stack.callback(torch_modes.pop_mode)
        kernels.in_step = True
        yield kernels
