"""Hooks that mark where each layer's forward and backward lie in a step, and that notice logits and caches."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.attach import find
from ckpt.attach.chunked_loss import is_chunked
from ckpt.attach.deferred_logits import is_deferred
from ckpt.attach.forward import layer_of
from ckpt.compat import torch_autograd, torch_modes
from ckpt.compat.autograd_graph import nodes_behind
from ckpt.engine.graph.storage import is_plain, tensors_in
from ckpt.engine.tiling.tiler import tokens_in
from ckpt.errors import PolicyError
from ckpt.memory.timeline import Mark

_OBJECT_DEPTH = 4


def stacks_of(model: nn.Module, layers: Any = None) -> list[find.Stack]:
    """The stacks that `layers=` names, or else those that `apply` finds or the model's policy is on. May be empty."""
    if layers is not None:
        return find.select_stacks(model, layers)
    attached = [module for module in model.modules() if layer_of(module) is not None]
    with contextlib.suppress(PolicyError):
        found = find.find_stacks(model)
        if set(attached).issubset(layer for stack in found for layer in stack):
            return found
    return find.select_stacks(model, attached) if attached else []


def layer_names(model: nn.Module, layers: Sequence[nn.Module]) -> list[str]:
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    return [names[layer] for layer in layers]


class LayerHooks:
    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], mark: Callable[[Mark], None]) -> None:
        self.model, self.layers, self.mark = model, layers, mark
        self.names = layer_names(model, layers)
        self.input: weakref.ref[torch.UntypedStorage] | None = None  # the hidden states of the latest layer call
        self.logits: tuple[torch.Size, torch.dtype] | None = None
        self.cache = 0  # bytes that the layers put in a key-value cache, or on themselves
        self.one_sequence = self.is_long = False
        self.is_cross_entropy = True  # nothing else in the loss reads the logits
        self._results: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._width = 0  # of the last layer's output
        self._output: weakref.ref[Tensor] | None = None
        self._given: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._cached: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        inside = {module for layer in self.layers for module in layer.modules()}
        heads = [module for module in self.model.modules() if isinstance(module, nn.Linear) and module not in inside]
        if any(map(is_chunked, self.model.modules())):
            heads = []  # with a hook on it, the head would be computed in another way
        with contextlib.ExitStack() as stack:
            for index, layer in enumerate(self.layers):
                enter, leave = (functools.partial(hook, index) for hook in (self._enter, self._exit))
                stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(leave, with_kwargs=True))
            for module in (*heads, self.model):
                stack.enter_context(module.register_forward_hook(self._after_head))
            yield

    def _enter(self, index: int, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if _is_original_forward():
            with torch_modes.no_torch_function():
                main = _hidden_states(args, kwargs)
                self.input = weakref.ref(main.untyped_storage()) if main is not None and is_plain(main) else None
                if (
                    main is not None
                    and torch_autograd.grad_fn_of(main)
                    and (self._output and self._output()) is not main
                ):
                    main.register_hook(functools.partial(self._passed, Mark("done", index)))
                if index == 0:
                    # The batch is the first dimension, or the second as in Megatron.
                    self.one_sequence = main is not None and main.dim() > 2 and 1 in main.shape[:2]
                    self.is_long = tokens_in(main) is not None
                    self._given.update(_held_by([args, kwargs]))
            self.mark(Mark("enter", index))

    def _exit(self, index: int, module: nn.Module, args: Any, kwargs: dict[str, Any], outputs: Any) -> None:
        if _is_original_forward():
            self.mark(Mark("exit", index))
            with torch_modes.no_torch_function():
                main = _hidden_states(outputs, {})
                if main is not None and torch_autograd.grad_fn_of(main):
                    main.register_hook(functools.partial(self._passed, Mark("backward", index)))
                    self._output, self._width = weakref.ref(main), main.size(-1) if main.dim() else 0
                self._results.update(_held_by([outputs]))
                self._cached.update(_held_by(vars(module).values()))
                if index == len(self.layers) - 1:
                    objects = [item for item in (*args, *kwargs.values()) if not isinstance(item, Tensor | tuple)]
                    self._cached.update(_held_by(objects))
                    self.cache = sum(held.nbytes() for held in self._cached if held not in self._given)

    def _after_head(self, module: nn.Module, args: Any, outputs: Any) -> None:
        """Note the logits: the largest output of a head or the model that is wider than the last layer's output."""
        if _is_original_forward():
            with torch_modes.no_torch_function():
                self._results.update(_held_by([outputs]))
        if _is_original_forward() and self._width:
            for tensor in tensors_in(outputs):
                if is_deferred(tensor):  # never computed whole
                    continue
                wide = tensor.requires_grad and tensor.dim() > 1 and tensor.size(-1) > self._width
                if wide and (self.logits is None or tensor.numel() > self.logits[0].numel()):
                    self.logits = tensor.shape, tensor.dtype

    def note_losses(self, losses: Sequence[Tensor]) -> None:
        """A cross-entropy ends in `nll_loss`. Any other way back from the loss to the vocabulary's width is not one."""
        if self.logits is not None:
            nodes = nodes_behind(losses, stops_at=lambda node: node.name().startswith("NllLoss"))
            shapes = (
                shape for node in nodes if node.next_functions for shape, _ in torch_autograd.results_of_node(node)
            )
            self.is_cross_entropy = not any(len(shape) > 1 and shape[-1] == self.logits[0][-1] for shape in shapes)

    def stored(self) -> set[torch.UntypedStorage]:
        """The storages from the last forward that the program may still hold: its outputs, and modules' attributes."""
        attributes = (value for module in self.model.modules() for value in vars(module).values())
        return {*self._results, *_held_by(attributes)}

    def _passed(self, mark: Mark, gradient: Tensor) -> None:
        self.mark(mark)


def _is_original_forward() -> bool:
    """False while `torch.compile` traces, and during a recompute in the backward."""
    return not torch.compiler.is_compiling() and torch_autograd.current_backward() < 0


def _hidden_states(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    return next((tensor for tensor in tensors_in([args, kwargs]) if tensor.is_floating_point()), None)


def _held_by(items: Any, depth: int = 0) -> Iterator[torch.UntypedStorage]:
    """The storages of the tensors that have a `grad_fn`, found in containers and in objects' attributes."""
    for item in items:
        if isinstance(item, Tensor):
            if torch_autograd.grad_fn_of(item) and is_plain(item):
                yield item.untyped_storage()
        elif depth < _OBJECT_DEPTH and not callable(item):
            inner = item if isinstance(item, list | tuple | dict) else getattr(item, "__dict__", ())
            yield from _held_by(inner.values() if isinstance(inner, dict) else inner, depth + 1)
