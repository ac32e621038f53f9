"""Running a user's step for real, and then restoring the model, its gradients and the random generators."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import distributed, torch_tensors
from ckpt.compat.autograd_graph import nodes_behind
from ckpt.engine.graph.storage import is_plain, layout_of
from ckpt.engine.runtime.generators import Generators
from ckpt.engine.runtime.pending_residuals import steps_undone
from ckpt.engine.runtime.snapshot import Snapshot
from ckpt.undo import Undo

StepFunction = Callable[[Any], Tensor]


def require_step(model: object, step: object) -> None:
    if not isinstance(model, nn.Module) or not callable(step):
        raise TypeError("Pass a torch.nn.Module and a step, as in (model, lambda model: model(**batch).loss).")


def require_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"The step must return the loss, one number, but gave {found}. Take its .loss or .sum().")
    if not loss.requires_grad:
        raise ValueError("The step's loss needs no gradient. Unfreeze some parameters, and do not detach the loss.")
    return loss


class IsolatedStep:
    """Remembers a model's state. Each `with isolated.running():` starts from it, with no gradients, and ends in it."""

    def __init__(self, model: nn.Module, step: StepFunction) -> None:
        require_step(model, step)
        self.model, self.step = model, step
        held: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            held.append(tensor)
            return tensor

        if not any(p.is_meta for p in model.parameters()):
            distributed.start_fsdp(model)  # inside the snapshot, its hooks would be lost
        self._snapshot = Snapshot(model, None, note, Tensor)
        if any(nn.parameter.is_lazy(tensor) for tensor in held) or any(p.is_meta for p in model.parameters()):
            raise ValueError(
                "The step really runs, but this model has meta or lazy parameters. Materialise them first."
            )
        self._tensors = [
            inner.detach()
            for tensor in held
            if tensor.grad_fn is None and not tensor.is_inference() and tensor.layout is torch.strided
            for inner in torch_tensors.inner_tensors(tensor)
            if inner.untyped_storage().nbytes() and not inner.is_meta
        ]
        plain = (tensor for tensor in held if tensor.grad_fn is None and is_plain(tensor) and not tensor.is_inference())
        self._identities = [(tensor, tensor.detach(), tensor.requires_grad) for tensor in plain]
        self._contents = [tensor.to("cpu", copy=True) for tensor in self._tensors]
        self.generators = Generators({tensor.device for tensor in held}, self._snapshot.stateful)
        self._gradients: dict[Tensor, Tensor | None] = {}
        self._forwards = 0

    @property
    def leaves(self) -> list[Tensor]:
        """The parameters, and the step's own inputs that have had a gradient."""
        return list(self._gradients)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        versions = [torch_tensors.version_of(tensor) for tensor in self._tensors]
        with Undo() as undo:
            undo.callback(self._restore, versions)
            for parameter in self.model.parameters():
                self._set_gradient_aside(parameter)
            with (
                self._snapshot.restored(lambda tensor: tensor),
                self.generators.restored(),
                torch.enable_grad(),
                steps_undone(),
            ):
                yield

    def _restore(self, versions: list[int]) -> None:
        for tensor, data, requires_grad in self._identities:
            if tensor.untyped_storage() is not data.untyped_storage() or layout_of(tensor) != layout_of(data):
                tensor.data = data
            tensor.requires_grad = requires_grad
        for tensor, content in zip(self._tensors, self._contents, strict=True):
            if 0 not in tensor.stride() or tensor.numel() < 2:  # an expanded tensor cannot be written to
                tensor.copy_(content)
        torch_tensors.set_versions(self._tensors, versions)
        for leaf, gradient in self._gradients.items():
            leaf.grad = gradient
        self._gradients = {}

    def forward(self) -> Tensor:
        loss = require_loss(self.step(self.model))
        if not self._forwards and any(leaf.grad is not None for leaf in self._gradients):
            raise ValueError("The step ran a backward. It should only run the forward and return the loss.")
        self._forwards += 1
        for node in nodes_behind([loss]):
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                self._set_gradient_aside(leaf)
        return loss

    def _set_gradient_aside(self, leaf: Tensor) -> None:
        if leaf not in self._gradients:
            self._gradients[leaf], leaf.grad = leaf.grad, None
