"""What a finished call leaves behind: what the layer's next call should be ready for, its status, and any warning."""

from __future__ import annotations

from ckpt.compat import nn_modules
from ckpt.engine.capture.recorder import DISTRIBUTED, Recorder
from ckpt.engine.diagnostics import LastCall, Path
from ckpt.engine.graph import storage
from ckpt.engine.layer import Layer
from ckpt.engine.result import CallResult
from ckpt.engine.runtime.function_node import FunctionNode
from ckpt.engine.runtime.randomness import is_capturing
from ckpt.integrations.attention import UNFUSED
from ckpt.sizes import format_bytes


def report(recorder: Recorder, result: CallResult, could_rerun: bool) -> None:
    layer, state, engine = result.layer, result.layer.state, "rerun" if result.is_rerun else "replay"
    _prepare_next_call(layer, recorder, result)
    dropped = result.dropped(kept := result.on_device())
    own_bytes = result.bytes_of(kept & result.tape.names.keys())
    state.inputs_kept = 1 + own_bytes / max(result.inputs[0].nbytes, 1) if result.inputs else 0
    state.hits, state.misses = state.hits + result.was_cached, state.misses + (not result.was_cached)
    if layer.stack.engine == engine:
        why = f"engine={engine!r} was asked for"
    elif result.waste is not None:
        why = result.waste if result.is_rerun else f"{result.waste}, and what that touches is kept"
    else:
        why = "each call in it can be repeated"
    path, cause = (Path.RERUN, why) if result.is_rerun else _path(layer, recorder)
    if result.waste is not None and not result.is_rerun:
        cause = "; ".join(filter(None, (cause, f"{result.waste}, so it keeps more")))
    if nn_modules.CALL in vars(result.module) and (held := _evicted_bytes(result)):
        cause = "; ".join(filter(None, (cause, _warn_of_evicted(layer, held))))
    tiles = result.tiling.tiles if result.tiling else 0
    if result.tiling and result.tiling.untiled:
        cause = "; ".join(filter(None, (cause, f"+tile runs these whole: {', '.join(result.tiling.untiled)}")))
    sizes = result.bytes_of(kept), result.bytes_of(dropped), result.bytes_of(result.moved)
    layer.note(LastCall(path, cause, *sizes, tiles), engine, why)
    _warn(layer, result, bool(dropped or tiles), could_rerun)


def _evicted_bytes(result: CallResult) -> int:
    """Of weights that were there before the layer's hooks ran, were read by it, and are the layer's no more."""
    storages = result.recording.storages
    present = {storages.find(weight) for weight in result.module.parameters() if storage.is_plain(weight)}
    evicted = (slot.value for slot in storages.entered if slot.parameter and slot not in present)
    return sum(result.tape.sizes[value] for value in evicted if value in result.kept and storages.is_read(value))


def _warn_of_evicted(layer: Layer, nbytes: int) -> str:
    cause = f"it holds {format_bytes(nbytes)} of weights that were brought in ahead of its own hooks"
    layer.stack.notices.warn(
        "moving-weights",
        f"{layer.name}: evicting frees nothing until the backward, as {cause}. Bring a layer's weights in from its own "
        "pre-hook, with no prefetching.",
    )
    return cause


def _prepare_next_call(layer: Layer, recorder: Recorder, result: CallResult) -> None:
    state, recording = layer.state, recorder.recording
    storages, partitioner = recording.storages, recording.partitioner
    if recording.checked or recording.needs_check:
        state.checks_next_call = layer.stack.checks_next_call = recording.needs_check
    state.always_check = state.always_check or storages.caught_write
    state.saves = len(recording.saves)
    state.evicts = bool(recording.evicted)
    state.needs_spares = storages.needed_spare
    state.needs_snapshot = result.waste is not None or storages.needed_spare
    state.distributed = recorder.operator_mode.met_wrappers
    state.set_to_themselves = frozenset(map(id, storages.set_to_themselves))
    state.needs_operators = recording.needs_operators or (storages.met_unseen_maker and not recorder.sees_operators)
    state.attention = state.attention if result.attention is None else result.attention
    novel = partitioner.needs_names and not state.seen.issuperset(recording.counts)
    if novel:
        state.seen.update(recording.counts)
    if partitioner.needs_names and not partitioner.solving and not result.is_rerun:
        schedule, sites = result.schedule, recording.tape.sites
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


def _warn(layer: Layer, result: CallResult, dropped_any: bool, could_rerun: bool) -> None:
    stack, spec, recording = layer.stack, layer.spec, result.recording
    could_rerun = could_rerun and not recording.needs_check  # the next call is checked, and may well be rerun
    if recording.altered:
        layer.stand_aside(
            "outer-mode",
            "a dispatch mode around the layer changes results, so they are kept and not recomputed",
            "Enter that mode inside the layer, or leave it off while training.",
        )
    elif (recording.drew_in_graph or (result.waste and not spec.keeps_values)) and is_capturing():
        _warn_of_capture(layer, result.waste)
    elif result.waste and not spec.keeps_values and not result.is_rerun and (could_rerun or stack.engine == "replay"):
        remedy = "Leave engine='auto'" if stack.engine == "replay" else "Write to buffers with torch's operators"
        stack.notices.warn(
            "kept-opaque",
            f"{layer.name}: {stack.policy} keeps more than the layer's input, as {result.waste}. "
            f"{remedy}, so that the layer can be run again.",
        )
    if spec.keeps_values and spec.parts is None and spec.listed is None and not dropped_any and not result.is_rerun:
        nodes = (node for node in recording.tape.nodes if isinstance(node, FunctionNode) and node.traits.verdict)
        functions = (f"{node.traits.label} is a matmul" for node in nodes)
        if recording.saves and (cause := recording.storages.rerun_reason or next(functions, None)):
            stack.notices.warn(
                "nothing-reachable",
                f"{layer.name}: {stack.policy} saves nothing here, as all that the layer saves comes from custom "
                f"kernels that it does not redo ({cause}). Use full or block:K, which run them again.",
            )
    if spec.parts is not None and spec.parts.core and result.attention is not None and UNFUSED not in result.attention:
        _warn_of_no_core(layer, sorted(result.attention))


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
