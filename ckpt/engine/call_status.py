"""What a finished call leaves behind: what the layer's next call should be ready for, its status, and any warning."""

from __future__ import annotations

from ckpt.compat import nn_modules
from ckpt.engine import overrun
from ckpt.engine.capture.recorder import DISTRIBUTED, Recorder
from ckpt.engine.capture.recording import Recording
from ckpt.engine.diagnostics import LastCall, Path
from ckpt.engine.finalize import Finalizer
from ckpt.engine.graph import storage
from ckpt.engine.layer import Layer
from ckpt.engine.runtime.function_node import FunctionNode
from ckpt.engine.runtime.randomness import is_capturing
from ckpt.integrations.attention import UNFUSED
from ckpt.plans import LayerSizes
from ckpt.sizes import format_bytes


def report(layer: Layer, recorder: Recorder, ending: Finalizer) -> None:
    _prepare_next_call(layer, recorder, ending)
    recording, engine = recorder.recording, "replay" if ending.rerun is None else "rerun"
    tape, state, size_of = recording.tape, layer.state, recording.tape.sizes.__getitem__
    kept = {value for value, residual in ending.kept.items() if not residual.resident}
    kept.update([handle.slot.value for handle in ending.undropped if handle.group is None])
    dropped = ending.saved.keys() - kept
    dropped.update(recording.dropped)
    kept.difference_update(ending.offloaded)
    own_bytes = sum(map(size_of, kept & tape.names.keys()))
    state.inputs_kept = 1 + own_bytes / max(ending.inputs[0].nbytes, 1) if ending.inputs else 0
    state.hits, state.misses = state.hits + ending.was_cached, state.misses + (not ending.was_cached)
    if layer.spec.planned and ending.inputs:
        made = sum(map(size_of, kept.difference([slot.first for slot in recording.storages.entered])))
        overrun.check(layer, ending.inputs[0], LayerSizes(ending.inputs[0].nbytes, made, sum(map(size_of, dropped))))
    if layer.stack.engine == engine:
        why = f"engine={engine!r} was asked for"
    elif ending.waste is not None:
        why = ending.waste if ending.rerun else f"{ending.waste}, and what that touches is kept"
    else:
        why = "each call in it can be repeated"
    path, cause = _path(layer, recorder) if ending.rerun is None else (Path.RERUN, why)
    if ending.rerun is None and ending.waste is not None:
        cause = "; ".join(filter(None, (cause, f"{ending.waste}, so it keeps more")))
    if nn_modules.CALL in vars(ending.module) and (held := _evicted_bytes(ending)):
        cause = "; ".join(filter(None, (cause, _warn_of_evicted(layer, held))))
    moved, tiles = sum(map(size_of, ending.offloaded)), ending.tiling.tiles if ending.tiling else 0
    layer.note(LastCall(path, cause, sum(map(size_of, kept)), sum(map(size_of, dropped)), moved, tiles), engine, why)
    if ending.tiling is not None:
        stack = layer.stack
        stack.has_tiled = stack.has_tiled or bool(ending.tiling.tiles)
        if not stack.has_tiled and layer.index == max(stack.states):
            warn_of_no_tiles(layer, "its layers have no linear or run of other calls that treats each token alone")
    _warn(layer, recording, ending, bool(dropped))


def warn_of_no_tiles(layer: Layer, cause: str) -> None:
    if layer.stack.controller is None:  # `auto` only may tile
        message = f"{layer.name}: {layer.stack.policy} finds nothing to tile, as {cause}. Drop +tile."
        layer.stack.notices.warn("nothing-to-tile", message)


def _evicted_bytes(ending: Finalizer) -> int:
    """Of weights that were there before the layer's hooks ran, were read by it, and are the layer's no more."""
    storages = ending.storages
    present = {storages.find(weight) for weight in ending.module.parameters() if storage.is_plain(weight)}
    evicted = (slot.value for slot in storages.entered if slot.parameter and slot not in present)
    return sum(ending.tape.sizes[value] for value in evicted if value in ending.kept and storages.is_read(value))


def _warn_of_evicted(layer: Layer, nbytes: int) -> str:
    cause = f"it holds {format_bytes(nbytes)} of weights that were brought in ahead of its own hooks"
    layer.stack.notices.warn(
        "moving-weights",
        f"{layer.name}: evicting frees nothing until the backward, as {cause}. Bring a layer's weights in from its own "
        "pre-hook, with no prefetching.",
    )
    return cause


def _prepare_next_call(layer: Layer, recorder: Recorder, ending: Finalizer) -> None:
    state, recording = layer.state, recorder.recording
    storages, partitioner = recording.storages, recording.partitioner
    if recording.checked or recording.needs_check:
        state.checks_next_call = layer.stack.checks_next_call = recording.needs_check
    state.always_check = state.always_check or storages.caught_write
    state.saves = len(recording.saves)
    state.evicts = bool(recording.evicted)
    state.needs_spares = storages.needed_spare
    state.needs_snapshot = ending.waste is not None or storages.needed_spare
    state.distributed = recorder.operator_mode.met_wrappers
    state.set_to_themselves = frozenset(map(id, storages.set_to_themselves))
    state.needs_operators = recording.needs_operators or (storages.met_unseen_maker and not recorder.sees_operators)
    state.attention = state.attention if ending.attention is None else ending.attention
    novel = partitioner.needs_names and not state.seen.issuperset(recording.counts)
    if novel:
        state.seen.update(recording.counts)
    if partitioner.needs_names and not partitioner.solving and ending.rerun is None:
        schedule, sites = ending.schedule, recording.tape.sites
        redone = [sites[schedule.makers[value] or 0] for value in recording.redone if value in schedule.recomputable]
        novel = novel or any(map(partitioner.never_recomputes, redone))
    state.stale = novel and not state.stale


def _path(layer: Layer, recorder: Recorder) -> tuple[Path, str]:
    recording = recorder.recording
    if recorder.by_operator is not None or recorder.distributed:
        return Path.OPERATORS, DISTRIBUTED if recorder.distributed else recorder.by_operator or ""
    if recorder.watchers:
        return Path.OPERATORS, "a dispatch mode around the layer must see each operator"
    if layer.stack.check == "always":
        return Path.LEARNING, "check='always' compares every tensor on every call"
    if layer.state.always_check:
        return Path.LEARNING, "a tensor was once changed with no operator, so every call is checked"
    if recording.checked:
        return Path.LEARNING, "this call was checked"
    if recorder.sees_operators:
        return Path.OPERATORS, "the last call ran code that only the dispatch mode can see"
    if recording.learnt or recording.partitioner.solving:
        return Path.LEARNING, "it met a new kind of call" if recording.learnt else "it chose anew what to save"
    return Path.STEADY, ""


def _warn(layer: Layer, recording: Recording, ending: Finalizer, dropped_any: bool) -> None:
    stack, spec = layer.stack, layer.spec
    if recording.altered:
        layer.stand_aside(
            "outer-mode",
            "a dispatch mode around the layer changes results, so they are kept and not recomputed",
            "Enter that mode inside the layer, or leave it off while training.",
        )
    elif (recording.drew_in_graph or (ending.waste and not spec.selective)) and is_capturing():
        _warn_of_capture(layer, ending.waste)
    elif ending.waste and not spec.selective and not ending.rerun and (ending.snapshot or stack.engine == "replay"):
        remedy = "Leave engine='auto'" if stack.engine == "replay" else "Write to buffers with torch's operators"
        stack.notices.warn(
            "kept-opaque",
            f"{layer.name}: {stack.policy} keeps more than the layer's input, as {ending.waste}. "
            f"{remedy}, so that the layer can be run again.",
        )
    dropped_any = dropped_any or bool(ending.tiling and ending.tiling.tiles)
    if spec.selective and spec.parts is None and spec.listed is None and not dropped_any and not ending.rerun:
        nodes = (node for node in recording.tape.nodes if isinstance(node, FunctionNode) and node.traits.verdict)
        functions = (f"{node.traits.label} is a matmul" for node in nodes)
        if recording.saves and (cause := recording.storages.opaque or next(functions, None)):
            stack.notices.warn(
                "nothing-reachable",
                f"{layer.name}: {stack.policy} saves nothing here, as all that the layer saves comes from custom "
                f"kernels that it does not redo ({cause}). Use full or block:K, which run them again.",
            )
    if spec.parts is not None and spec.parts.core and ending.attention is not None and UNFUSED not in ending.attention:
        _warn_of_no_core(layer, sorted(ending.attention))


def _warn_of_capture(layer: Layer, waste: str | None) -> None:
    start = f"{layer.name}: {layer.stack.policy} keeps more while a CUDA graph is captured"
    if waste is None:
        advice = "as random numbers cannot be drawn again there. To keep less, switch dropout off or do not capture"
    elif layer.state.checks_next_call:
        advice = "as custom Functions cannot be tried out there. Run two steps before the capture"
    else:
        advice = f"as {waste}, and a layer cannot be run again there. To keep less, do not capture"
    layer.stack.notices.warn("graph-capture", f"{start}, {advice}.")


def _warn_of_no_core(layer: Layer, kernels: list[str]) -> None:
    remedy = "Use selective, which drops norms and activations, or full."
    start = f"{layer.name}: recomputing core_attn saves nothing, as"
    if kernels:
        cause = f"attention ran fused ({', '.join(kernels)}) and never stores the score matrix"
        layer.stack.notices.warn("fused-attention", f"{start} {cause}. {remedy}")
    else:
        layer.stack.notices.warn(
            "no-attention", f"{start} the layer ran no softmax attention that can be seen. {remedy}"
        )
