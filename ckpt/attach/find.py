"""Finding a model's stacks of layers, from what its library declares, from its structure, or from the user."""

from __future__ import annotations

import collections
import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn

from ckpt.attach import roles
from ckpt.compat.nn_modules import is_checkpoint_wrapper, unwrapped
from ckpt.errors import PolicyError, suggest
from ckpt.integrations import declared_blocks

Stack = list[nn.Module]

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def find_stacks(model: nn.Module) -> list[Stack]:
    stacks = without_repeats(_with_declared(model, list(_stacks_in(model, "", None))) or _already_wrapped(model))
    if not stacks:
        raise PolicyError(
            f"Found no stack of layers in {type(model).__name__}: no list of like blocks. Point at them with "
            "layers= (a ModuleList, a list, a class or a name pattern), or use ckpt.wrap for a single layer."
        )
    return stacks


def _already_wrapped(model: nn.Module) -> list[Stack]:
    """What torch's checkpoint wrappers hold."""
    return _by_parent(model, [name for name, module in model.named_modules() if is_checkpoint_wrapper(module)])


def _with_declared(model: nn.Module, guessed: list[Stack]) -> list[Stack]:
    """A guess stands unless one of its layers lies inside a declared block, or around one."""
    declared = set(_declared_in(model))
    inside = {part for block in declared for part in block.modules() if part is not block}

    def agrees(layer: nn.Module) -> bool:
        return layer in declared or (layer not in inside and declared.isdisjoint(layer.modules()))

    stacks = [stack for stack in guessed if all(map(agrees, stack))]
    left = declared.difference(*stacks)
    names = {module: name for name, module in model.named_modules()}
    stacks += _by_list(model, [name for module, name in names.items() if module in left])
    places = {module: place for place, module in enumerate(names)}
    return sorted(stacks, key=lambda stack: places[stack[0]])


def _declared_in(module: nn.Module, repeated: Collection[nn.Module] = ()) -> list[nn.Module]:
    """Where a library nests its checkpoints, the innermost blocks are taken, with what lies beside them.

    A lone block beside lists of stages is the narrow middle of a VAE. Whole, it keeps less, and does not set the peak.
    """
    handed_over = declared_blocks.handed_over(module)
    has_stages = any(_is_list(child) and any(map(is_stage, child.children())) for child in handed_over)
    repeated = {*repeated, *declared_blocks.repeated(module)} if not handed_over else set()
    found = []
    for child in module.children():
        if child in handed_over:
            found += [child] if has_stages and is_callable_block(child) else _blocks_in(child)
        elif declared_blocks.is_marked(child) or child in repeated:
            found += _declared_in(child) or ([] if is_stage(child) else [child])  # a stage's own blocks are guessed
        else:
            found += _declared_in(child, repeated)
    return found


def _blocks_in(module: nn.Module) -> list[nn.Module]:
    module = unwrapped(module)
    inner = _declared_in(module)
    if is_callable_block(module, least=1) and not inner:
        return [module]
    if module in inner or not (inner or _is_holder(module)):
        return inner
    return [block for child in module.children() for block in ([child] if child in inner else _blocks_in(child))]


def is_callable_block(module: nn.Module, least: int = 2) -> bool:
    return not _is_holder(module) and _is_composite(module) and roles.count_matrices(module) >= least


def _is_holder(module: nn.Module) -> bool:
    """It has no forward, as a ModuleList has none."""
    return type(module).forward is nn.Module.forward


def stack_to_wrap(module: nn.Module) -> Stack | None:
    """The layers of a container of like layers. None for any other module, which is one layer."""
    if not isinstance(module, _CONTAINERS):
        return None
    children = [child for _, child in _children(module)]
    if not children:
        raise PolicyError(f"This {type(module).__name__} is empty. Add its layers first, then wrap it.")
    weighted = [child for child in children if next(child.parameters(), None) is not None]
    if len(_classes(children)) == 1 or (len(weighted) > 1 and len(_classes(weighted)) == 1 and _is_block(weighted[0])):
        return weighted or children
    # A ModuleList cannot be called, so it is never one layer.
    return _like_layers(module) or (None if isinstance(module, nn.Sequential) else children)


def _stacks_in(module: nn.Module, name: str, parent: nn.Module | None) -> Iterator[Stack]:
    if isinstance(module, nn.utils.parametrize.ParametrizationList) or roles.is_experts(module, name, parent):
        return
    layers = _like_layers(module)
    stack: Stack = []
    for child_name, child in _children(module):
        if not any(child is layer for layer in layers):
            yield from _stacks_in(child, child_name, module)
        elif is_stage(child):
            yield from _stacks_in(child, child_name, None)
        elif isinstance(child, nn.ModuleList | nn.ModuleDict):  # [attention, MLP] pairs that the loop takes apart
            stack.extend(block for block in child.children() if _is_composite(block))
        else:
            stack.append(child)
    if stack:
        yield stack


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """A policy lies inside wrappers: the compiler must see it, and FSDP1's hooks must stay outside."""
    return [(name, unwrapped(child)) for name, child in module.named_children()]


def _like_layers(module: nn.Module) -> Stack:
    """The children that form a stack: numbered, made of parts, and alike."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    children = [child for name, child in _children(module) if listed or name[-1:].isdigit()]
    composite = [child for child in children if _is_composite(child)]
    counts = collections.Counter(map(type, composite))
    blocks = [child for child in composite if _is_block(child)]
    repeats = any(count > 1 for count in counts.values())
    if isinstance(module, nn.ModuleList) and (repeats or (blocks and len(blocks) == len(composite))):
        return composite  # hybrids mix classes, and a stack may have one layer
    if isinstance(module, _CONTAINERS) and composite and len(_classes(children)) == 1:
        return composite if len(composite) > 1 or blocks else []
    candidates = composite if isinstance(module, _CONTAINERS) else blocks
    alike = [index for index, child in enumerate(candidates) if counts[type(child)] > 1]
    return candidates[alike[0] : alike[-1] + 1] if alike else []  # an embedding and a head lie outside


def is_stage(module: nn.Module) -> bool:
    """A stage only holds layers. A layer may hold lists too, of experts, heads or sublayers, but it does the mixing."""
    if roles.is_attention(module, ""):
        return False
    inner = [
        layer
        for stack in _stacks_in(module, "", None)
        if max(collections.Counter(map(type, stack)).values()) > 1 or len(stack) == 1
        for layer in stack
        if _is_block(layer) and any(roles.is_norm(part) for part in layer.modules())
    ]
    lists = ((name, part) for name, part in module.named_children() if _is_list(part))
    if any(roles.is_attention(part, name) and not roles.has_mlp(part) for name, part in lists):
        return False  # a list of attention modules is a layer's own, with its MLPs beside it
    if all(roles.is_attention(layer, "") and not roles.has_mlp(layer) for layer in inner):
        return False  # so are self-attention and cross-attention
    inside = {id(part) for layer in inner for part in layer.modules()}
    outside = ((name, part) for name, part in module.named_modules() if id(part) not in inside)
    return bool(inner) and not any(roles.is_attention(part, name) for name, part in outside if not _is_list(part))


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList)


def _is_composite(module: nn.Module) -> bool:
    own = not type(module).__module__.startswith("torch.nn.") or next(module.children(), None) is not None
    return own and roles.count_matrices(module) > 0


def _is_block(module: nn.Module) -> bool:
    return _is_composite(module) and roles.count_matrices(module) > 1


def _classes(modules: Iterable[nn.Module]) -> set[type]:
    return set(map(type, modules))


def without_repeats(stacks: Iterable[Stack]) -> list[Stack]:
    """A layer that is shared belongs to the first stack that has it."""
    seen: set[int] = set()
    result = []
    for stack in stacks:
        layers = map(unwrapped, stack)
        unseen = list({id(layer): layer for layer in layers if id(layer) not in seen}.values())
        seen.update(map(id, unseen))
        if unseen:
            result.append(unseen)
    return result


def select_stacks(model: nn.Module, layers: Any) -> list[Stack]:
    """The stacks that `layers=` names."""
    if isinstance(layers, str | re.Pattern):
        stacks = _by_parent(model, _matching_names(model, layers))
    elif _is_sequence(layers) and layers and all(isinstance(item, str) for item in layers):
        named = {name for pattern in layers for name in _matching_names(model, pattern)}
        stacks = _by_parent(model, [name for name, _ in model.named_modules() if name in named])
    elif isinstance(layers, type) or (_is_sequence(layers) and layers and all(isinstance(c, type) for c in layers)):
        classes = (layers,) if isinstance(layers, type) else tuple(layers)
        names = [name for name, module in model.named_modules() if isinstance(module, classes)]
        if not names:
            wanted = " or ".join(kind.__name__ for kind in classes)
            raise PolicyError(f"{type(model).__name__} has no {wanted}. Leave layers= out to have its stacks found.")
        stacks = _by_parent(model, names)
    else:
        stacks = [_listed(model, layers)]
    return without_repeats(stacks)


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple)


def _listed(model: nn.Module, layers: Any) -> Stack:
    if isinstance(layers, _CONTAINERS):
        stack = list(layers.children())
    elif isinstance(layers, nn.Module):
        stack = [layers]
    else:
        stack = list(layers) if isinstance(layers, Iterable) else [layers]
    if not stack:
        raise PolicyError("layers= is empty. Give it some layers, or leave it out to have the stacks found.")
    members = set(map(id, model.modules()))
    for layer in stack:
        if not isinstance(layer, nn.Module):
            raise PolicyError(
                f"layers= takes a ModuleList, a list of modules, a class or name patterns; it was given {layer!r}."
            )
        if id(layer) not in members:
            raise PolicyError(
                f"layers= has a {type(layer).__name__} that is not part of this {type(model).__name__}. "
                "Pass the model that holds it."
            )
    return stack


def _matching_names(model: nn.Module, pattern: str | re.Pattern[str]) -> list[str]:
    names = [name for name, _ in model.named_modules() if name]
    if isinstance(pattern, re.Pattern):
        return [name for name in names if pattern.fullmatch(name)] or _no_match(model, pattern.pattern, names)
    # A wrapper such as DDP or PEFT puts a prefix on every name.
    for form in (pattern, f"*.{pattern}"):
        if found := [name for name in names if fnmatch.fnmatchcase(name, form)]:
            return found
    return [name for name in names if type(model.get_submodule(name)).__name__ == pattern] or _no_match(
        model, pattern, names
    )


def _no_match(model: nn.Module, pattern: str, names: list[str]) -> list[str]:
    shapes = {re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in names}
    raise PolicyError(
        f"layers={pattern!r} matches no module of {type(model).__name__}.{suggest(pattern, shapes)} "
        "Patterns are matched against the names in model.named_modules(), with * as a wildcard."
    )


def _by_parent(model: nn.Module, names: list[str]) -> list[Stack]:
    """The outermost of the named modules. Those that sit in one list form a stack, and so do a list's entries."""
    named = set(names)
    stacks: dict[str, Stack] = {}
    for name in names:
        steps = name.split(".")
        if name and any(".".join(steps[:length]) in named for length in range(len(steps))):
            continue
        module = model.get_submodule(name)
        if isinstance(module, _CONTAINERS) and not steps[-1].isdigit() and (inner := stack_to_wrap(module)):
            stacks[name] = inner
        else:
            stacks.setdefault(_list_of(name), []).append(module)
    return list(stacks.values())


def _by_list(model: nn.Module, names: list[str]) -> list[Stack]:
    stacks: dict[str, Stack] = {}
    for name in names:
        stacks.setdefault(_list_of(name), []).append(model.get_submodule(name))
    return list(stacks.values())


def _list_of(name: str) -> str:
    """The name of the innermost list that the module is in, or else of its parent."""
    steps = name.split(".")
    numbered = [index for index, step in enumerate(steps) if step.isdigit()]
    return ".".join(steps[: numbered[-1] if numbered else -1])
