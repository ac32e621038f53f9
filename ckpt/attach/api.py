"""`apply`, `wrap` and `remove`. Everything is checked before the model is touched."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ckpt.attach import (
    chunked_loss,
    final_norms,
    find,
    forward,
    head_watch,
    model_watch,
    named_parts,
    planned,
    stages,
    switches,
)
from ckpt.compat.nn_modules import unwrapped
from ckpt.engine.auto.controller import Controller
from ckpt.engine.auto.gauge import NEEDS_BUDGET
from ckpt.engine.diagnostics import Notices
from ckpt.engine.layer import Layer, Stack, nests_stages
from ckpt.engine.offload.arena import Host
from ckpt.engine.parallel.shared_weight_buffers import Places
from ckpt.engine.parallel.split import Split
from ckpt.engine.parts import Parts
from ckpt.engine.runtime.residual import SavedTensorHooks
from ckpt.errors import PolicyError, suggest
from ckpt.integrations import megatron
from ckpt.plans import Plan
from ckpt.policy import Policy
from ckpt.sizes import parse_bytes

_Module = TypeVar("_Module", bound=nn.Module)
Engine = Literal["auto", "replay", "rerun"]
Check = Literal["first", "always"]


def apply(
    model: _Module,
    policy: Policy | str,
    *,
    layers: Any = None,
    engine: Engine = "auto",
    check: Check = "first",
    group: dist.ProcessGroup | None = None,
    host_budget: int | str | None = None,
) -> _Module:
    """Put a recompute policy on a model, in place of any it has, and return the model.

    Args:
        policy: `auto`, `auto:BUDGET`, `none`, `selective`, `selective:NAME,...`, `full`, `uniform:K`, `block:K`,
            a `Policy` or a `Plan`. Text may end in `+offload` and `+tile`.
        layers: a ModuleList, a list of modules, a class or name patterns. By default every stack is found.
        engine: `auto` replays recorded calls, and reruns only layers with something that it cannot repeat.
        check: whether tensors are compared for unseen writes on a layer's `first` call, or `always`.
        group: the tensor-parallel group, for `--distribute-saved-activations`.
        host_budget: the most host memory that `+offload` may take. By default it is this rank's share of three
            quarters of the machine's.

    Raises:
        PolicyError: with the remedy. The model is then as it was.
    """
    policy = _checked(model, policy, engine, check)
    stacks = None if layers is None else find.select_stacks(model, layers)
    install(model, stacks, policy, engine, check, _split(policy, group), _host_budget(policy, host_budget))
    return model


def wrap(
    module: _Module,
    policy: Policy | str,
    *,
    engine: Engine = "auto",
    check: Check = "first",
    group: dist.ProcessGroup | None = None,
    host_budget: int | str | None = None,
) -> _Module:
    """Checkpoint one layer, or a Sequential or ModuleList of like layers, in place. The options are `apply`'s.

    The module is returned, and is now also an instance of `Checkpointed`.
    """
    policy = _checked(module, policy, engine, check)
    stack = find.stack_to_wrap(module)
    if stack is None and policy.count is not None:
        raise PolicyError(
            f"{policy} counts the layers of a stack, but this {type(module).__name__} is one layer. Use full, wrap a "
            "Sequential or ModuleList of like layers, or call ckpt.apply on the model."
        )
    stacks = [stack or [unwrapped(module)]]
    install(module, stacks, policy, engine, check, _split(policy, group), _host_budget(policy, host_budget))
    forward.mark_wrapped(module)
    return module


def remove(model: _Module) -> _Module:
    """Take every policy off a model, undo `chunk_loss`, and return the model."""
    require_module(model)
    _remove_policies(model)
    for module in model.modules():
        chunked_loss.unchunk(module)
    return model


def _remove_policies(model: nn.Module) -> None:
    for controller in filter(None, {layer.stack.controller for layer in forward.layers_in(model)}):
        controller.leave()
    for module in model.modules():
        forward.detach(module)
        final_norms.untile(module)
        model_watch.unwatch(module)
        head_watch.unwatch(module)
        forward.take_away(module, chunked_loss.ChunkedIfNeeded.attribute)
        switches.give_back(module)


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise PolicyError(
            f"The first argument must be a torch.nn.Module, not {type(model).__name__}. "
            "Put a list of layers in an nn.ModuleList, or pass it as ckpt.apply(model, policy, layers=...)."
        )


def _checked(model: object, policy: Policy | str, engine: str, check: str) -> Policy:
    require_module(model)
    for option, value, choices in (
        ("engine", engine, ("auto", "replay", "rerun")),
        ("check", check, ("first", "always")),
    ):
        if value not in choices:
            raise PolicyError(f"{option}= is one of {', '.join(choices)}, not {value!r}.{suggest(str(value), choices)}")
    policy = Policy.parse(policy)
    if policy.kind == "auto" and policy.limit is None and not torch.accelerator.is_available():
        raise PolicyError(NEEDS_BUDGET)
    return policy


def install(
    model: nn.Module,
    stacks: Sequence[find.Stack] | None,
    policy: Policy,
    engine: str = "auto",
    check: str = "first",
    split: SavedTensorHooks | None = None,
    host_budget: int | None = None,
) -> None:
    """Replace the model's policy. With no stacks, they are found. A plan names its own."""
    were_found = stacks is None and not isinstance(policy, Plan)
    if isinstance(policy, Plan):
        stacks = [planned.layers_of_plan(model, policy)]
    stacks = [] if policy.kind == "none" else stacks or find.find_stacks(model)
    by_stage = stages.by_stage(model, [layer for stack in stacks for layer in stack])
    if by_stage and nests_stages(policy):
        stacks = find.without_repeats([*by_stage, *stacks])
    names = {id(module): name or type(module).__name__ for name, module in model.named_modules()}
    members = [module for stack in stacks for module in stack]
    _require_separate_layers(members, names)
    _require_megatron_recompute_off(members, names)
    parts: dict[int, Parts] = {}
    if policy.parts:
        parts = dict(zip(map(id, members), named_parts.resolve(policy.parts, members), strict=True))
    controller = Controller(policy.limit) if policy.kind == "auto" else None
    notices, host = Notices(has_several_stacks=len(stacks) > 1), Host(host_budget) if policy.offload else None
    for stack in stacks:  # a warning may be set to raise, so these come before any change
        if stack:  # a plan for a model with no stack has no layers
            _warn_of_count(policy, len(stack), names[id(stack[0])], notices)
            switches.warn_of_lost_offload(stack[0], policy, notices)

    _remove_policies(model)
    for stack in stacks:
        in_stage = any(set(stack) <= set(stage) for stage in by_stage)
        shared = Stack(policy, engine, check, notices, split, controller, host, in_stage)
        shared.model, shared.checks_coverage = weakref.ref(model), were_found and stack is max(stacks, key=len)
        shared.state_of(Places).note(weight for module in stack for weight in module.parameters())
        for index, module in enumerate(stack[: policy.count] if policy.kind == "block" else stack):
            if not isinstance(policy, Plan) or policy.layers[index].keeps != "everything":
                forward.attach(module, Layer(names[id(module)], shared, parts.get(id(module)), index))
        if policy.tile and stack:
            final_norms.tile_norms_beside(model, stack, shared)
        if controller is not None or (isinstance(policy, Plan) and policy.small_loss):
            head_watch.watch_heads(model, members, shared)
        if controller is not None and policy.tile:
            chunked_loss.chunk_if_needed(model, shared)
        if controller is not None:
            model_watch.watch_model(unwrapped(model), shared)
    forward.note_plan(model, policy if isinstance(policy, Plan) else None)
    forward.note_controller(model, controller)
    switches.take_over(model, members)


def _require_separate_layers(layers: Sequence[nn.Module], names: dict[int, str]) -> None:
    chosen = set(map(id, layers))
    for layer in layers:
        if isinstance(layer, nn.ModuleList | nn.ModuleDict):
            raise PolicyError(f"{names[id(layer)]} is a list and is never called. Point at the layers inside it.")
        if isinstance(layer, torch.jit.ScriptModule):
            raise PolicyError(
                f"{names[id(layer)]} is TorchScript, whose forward cannot be wrapped. Use the eager module."
            )
        for inner in layer.modules():
            if inner is not layer and id(inner) in chosen:
                raise PolicyError(f"{names[id(inner)]} lies inside {names[id(layer)]}. Choose only one of the two.")


def _require_megatron_recompute_off(layers: Sequence[nn.Module], names: dict[int, str]) -> None:
    for layer in layers:
        if granularity := megatron.own_recompute(layer):
            raise PolicyError(
                f"{names[id(layer)]} is under Megatron's own recompute (recompute_granularity={granularity!r}), so it "
                "would be recomputed twice. Take ckpt.Policy.from_args(args) first, then set recompute_granularity, "
                "recompute_method and recompute_num_layers to None before the model is built."
            )


def _split(policy: Policy, group: Any) -> SavedTensorHooks | None:
    if not policy.distribute:
        return None
    group = group.get_group() if hasattr(group, "get_group") else group  # a one-dimensional DeviceMesh
    if not isinstance(group, dist.ProcessGroup) or group.size() < 2:
        raise PolicyError(
            "--distribute-saved-activations needs a tensor-parallel group of two ranks or more. "
            "Pass it as ckpt.apply(model, policy, group=...), or drop the flag."
        )
    return Split(group, group.size()).stowage()


def _host_budget(policy: Policy, given: object) -> int | None:
    if given is None:
        return policy.host_budget if isinstance(policy, Plan) else None
    if not policy.offload and not isinstance(policy, Plan):
        raise PolicyError(f"host_budget= has no effect under {policy}. Use {policy}+offload, or leave it out.")
    try:
        return parse_bytes(given, "host_budget=")
    except ValueError as error:
        raise PolicyError(str(error)) from None


def _warn_of_count(policy: Policy, depth: int, first: str, notices: Notices) -> None:
    if policy.count is None:
        return
    stack = f"the stack at {first}, which has {depth} layer{'s' * (depth != 1)}"
    if policy.kind == "uniform" and policy.count >= depth:
        notices.warn(
            "one-group",
            f"{policy} makes one group of all the layers in {stack}. The backward rebuilds them all at once, so the "
            "peak cannot fall. K is the size of a group, not the number of layers to recompute: use full.",
        )
    elif policy.count > depth:
        notices.warn("count-above-depth", f"{policy} takes all the layers in {stack}. That is the policy full.")
