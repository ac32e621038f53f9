"""Calling a head so that its logits are deferred, whatever it is made of."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.attach import forward
from ckpt.attach.deferred_logits import DeferringMatmuls, deferred
from ckpt.compat import distributed, nn_modules, torch_modes
from ckpt.undo import Undo

_NOT_TOKENWISE = (nn.Dropout, nn.BatchNorm1d, nn.SyncBatchNorm)


def obstacle(head: nn.Module) -> str | None:
    """Why this head's logits cannot be deferred, with the remedy."""
    if not torch.compiler.is_compiling() and torch_modes.under_transform():
        return "torch.func and forward-mode AD do not allow saved tensors to be dropped. Take smaller batches there."
    for module in head.modules():
        if forward.layer_of(module) is not None:
            return "the head is under a policy of its own. Call ckpt.remove on the head."
        if distributed.fsdp_units(module) and not (module is head and _can_gather_once(head)):
            return (
                "FSDP frees the head's weight when the head returns, and hooks or the compiler keep the loss out of "
                "that call. Shard the head with the model, not alone."
            )
        if isinstance(module, torch.jit.ScriptModule):
            return "TorchScript in the head takes its tensors whole. Use the module that was scripted."
        if nn_modules.has_backward_hooks(module):
            return "a backward hook on the head needs the gradient of all logits. Hook its input or its weight."
        if _is_quantized(module) and _separates_outliers(module):
            return "an 8-bit head finds its outliers among all tokens. Leave it in 16 bits, or set its threshold to 0."
        if any(hasattr(weight, "ds_id") for weight in module.parameters(recurse=False)):
            return "ZeRO-3 frees the head's weight when the head returns. Shard with FSDP2, or ZeRO stage 1 or 2."
        varies = isinstance(module, _NOT_TOKENWISE) and module.training and getattr(module, "p", 1) > 0
        if varies and _is_sealed(head):
            return (
                f"a head that is sharded or compiled by itself is called on each chunk, where its "
                f"{type(module).__name__} would give other results. Shard or compile the head with the model."
            )
    return None


def deferred_logits(head: nn.Module, hidden: Tensor) -> Tensor:
    """`head(hidden)`, deferred if it ends in a matmul. See NOTE [The head runs once]."""
    if _is_sealed(head):
        return deferred(head, _width_of(head), hidden)
    # torch's FLOP counter hooks the gradient of every module's output, for which it would have the logits computed.
    watched = not torch.compiler.is_compiling() and torch_modes.user_modes() and nn_modules.is_called_bare(head)
    quantized = [module for module in head.modules() if _is_quantized(module)]
    changes = [(each, "forward", functools.partial(deferred, each.forward, _width_of(each))) for each in quantized]
    with shadowed(changes), DeferringMatmuls():
        logits: Tensor = (head.forward if watched else head)(hidden)
    return logits


def while_gathered(head: nn.Module, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """`function(*tensors)`, which may call the head many times.

    If the head is its own FSDP unit, the function runs in place of its forward, between FSDP's hooks. So the weight is
    gathered once in each pass, however many chunks each rank has.
    """
    if not distributed.fsdp_units(head):
        return function(*tensors)
    with_hooks = getattr(head, nn_modules.CALL)
    with shadowed([(head, nn_modules.CALL, head.forward), (head, "forward", function)]):
        result: Tensor = with_hooks(*tensors)
    return result


def _can_gather_once(head: nn.Module) -> bool:
    """Any hook but FSDP's own two would be handed the loss in place of the logits."""
    compiled = torch.compiler.is_compiling() or nn_modules.is_compiled_module(head)
    return not compiled and nn_modules.count_forward_hooks(head) == 2


@contextlib.contextmanager
def shadowed(changes: Sequence[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    """Set attributes for a while."""
    with Undo() as undo:
        for module, name, value in changes:
            nn_modules.set_for_now(undo, module, name, value)
        yield


def _is_sealed(head: nn.Module) -> bool:
    """Its weights or its matmul exist only inside its own call, so that call is what each chunk must make."""
    if distributed.fsdp_units(head) or any(map(nn_modules.is_compiled_module, head.modules())):
        return True
    return any(hasattr(weight, "device_mesh") for weight in head.parameters())


def _is_quantized(module: nn.Module) -> bool:
    """bitsandbytes' linears, whose matmul is a custom Function."""
    return isinstance(module, nn.Linear) and type(module).__module__.startswith("bitsandbytes.")


def _separates_outliers(module: Any) -> bool:
    """When it trains on a CPU, bitsandbytes multiplies in floating point."""
    threshold = getattr(getattr(module, "state", None), "threshold", 0)
    return bool(threshold) and not (module.training and module.weight.is_cpu)


def _width_of(head: nn.Module) -> int:
    widths = [module.out_features for module in head.modules() if isinstance(module, nn.Linear)]
    return widths[-1] if widths else max((size for weight in head.parameters() for size in weight.shape), default=1)
