"""Deciding, as each layer runs, how much it keeps.

NOTE [Keep, then drop]
A recorded layer keeps its matmuls' results. At its end, values are dropped, its own or earlier ones, until what is in
use leaves room for the largest thing still to come: the next layer, the head and the loss, or a layer's backward. So
the choice rests on this batch's real sizes, and a forward that runs fuller than any before just drops more.

If the rest of the stack fits with nothing recomputed, it is not recorded at all. What it keeps can then not be
dropped, so that takes room to spare for one more forward.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from ckpt.compat import backends, frames, internals
from ckpt.engine.auto import head_memory, offload_and_tile, ranking, shortfall
from ckpt.engine.auto.batch import Batch
from ckpt.engine.auto.forecast import Forecast, Needs
from ckpt.engine.auto.gauge import gauge_for
from ckpt.engine.auto.head import USUAL_LOSS, Head
from ckpt.engine.auto.memory import MARGIN, Memory
from ckpt.engine.auto.ranking import Ranking, RankingPartitioner, Rankings
from ckpt.engine.auto.run import ForwardPass
from ckpt.engine.auto.sizing import sizes_of
from ckpt.engine.auto.states import trainable_bytes
from ckpt.engine.call import inputs_of
from ckpt.engine.diagnostics import LastCall, Path
from ckpt.engine.extension import Extension
from ckpt.engine.features import Choices, run_layer
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.layer import Layer, Stack
from ckpt.engine.parallel.wrappers import local_of
from ckpt.engine.result import CallResult
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.tiling.extension import TilingState
from ckpt.engine.tiling.tiler import tokens_in

_FITS = "it fits the budget with nothing recomputed"
_NO_ROOTS = (
    "The loss is not found from inside the backward, as that was not begun by Tensor.backward or torch.autograd on a "
    "tested torch. So auto cannot size the head and the loss, and keeps what full does. Use a plan or a fixed policy."
)
_LOOKS_AGAIN_AFTER = 64  # runs; the loss, or the memory that is free, may change while the batches do not


class _AtEnd(Extension):
    def __init__(self, callback: Callable[[CallResult], None]) -> None:
        self.callback = callback

    def after(self, result: CallResult) -> None:
        self.callback(result)


class Controller:
    """One for each model. A copy of it learns anew."""

    def __init__(self, limit: int | float | None) -> None:
        self.memory = Memory(limit)
        self.head = Head(self.memory)
        self._work = self._recomputed = self._full_recomputes = 0.0  # in bytes of the layers' inputs
        self._forecasts: weakref.WeakKeyDictionary[Stack, Forecast] = weakref.WeakKeyDictionary()
        self._tiled_forecasts: weakref.WeakKeyDictionary[Stack, Forecast] = weakref.WeakKeyDictionary()
        self._rankings: dict[int, Ranking] = {}
        self._known_needs: dict[Hashable, tuple[Needs, Needs]] = {}
        self._last: ForwardPass | None = None
        self._count = 0  # of runs
        self._most_waiting = 0  # runs through one stack, as in DPO or a pipeline
        self._left_over = 0  # the last step's logits, which the program may hold until this forward returns
        self._measured = -1  # the last backward whose peak was asked for

    def leave(self) -> None:
        """The policy is taken off, so other models need leave no room for this one."""
        if self._last is not None:
            self._last.pool.forecasts.difference_update([*self._forecasts.values(), *self._tiled_forecasts.values()])

    def figures(self) -> tuple[int | None, int, bool, float, float, int]:
        """For `Status`."""
        memory, work = self.memory, self._work or 1
        peak = memory.measured or memory.foreseen
        shares = self._recomputed / work, self._full_recomputes / work
        return memory.usable, peak, bool(memory.measured), *shares, self.head.small_losses

    def run(
        self, layer: Layer, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, broken: bool
    ) -> Any:
        run = self._run_of(layer, module, args, kwargs)
        run.index, first, state = layer.index, internals.nodes_created(), layer.state
        run.is_plain = run.is_plain or (layer.index >= run.plain_from and self._goes_plain(run, layer))
        if run.is_plain:
            outputs = forward(*args, **kwargs)
            if state.why is not _FITS:
                layer.note(LastCall(Path.NONE, _FITS), "none", _FITS)
        else:
            reruns = state.needs_snapshot or layer.stack.engine == "rerun"
            holds = run.is_foreseen and run.has_room and not reruns and layer.index not in run.forecast.communicating
            run.could_keep_less, run.has_recorded = run.could_keep_less or holds, True
            partitioner = RankingPartitioner(ranking.of(layer), holds, state.stale, self._rankings)
            offloads = offload_and_tile.offloads_for(self.memory, run, layer)
            at_end = _AtEnd(functools.partial(self._after_layer, run, partitioner))
            choices = Choices(partitioner, offloads, run.is_tiled, at_end)
            outputs = run_layer(layer, module, forward, args, kwargs, broken, choices)
        run.spans.append(range(first, internals.nodes_created()))
        is_last = layer.index + 1 not in layer.stack.states
        if is_last or not run.is_anchored:
            self._anchor(run, outputs, is_last)
        if is_last:
            self.head.begin(run)
        return outputs

    def run_head(self, width: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a module outside the layers that makes `width` logits of each row of its first argument."""
        run = self._last
        if run is None or run.is_done or run.index + 1 in run.stack.states or internals.current_backward() >= 0:
            return forward(*args, **kwargs)
        with internals.no_torch_function(), Unwatched():
            self.head.before_logits(run, args[0], width)
        self.head.after_logits(run, logits := forward(*args, **kwargs))
        return logits

    def before_inference(self, layer: Layer, args: Any, kwargs: Any) -> None:
        """A forward with no gradients, such as a reference model's, may come while another waits for its backward."""
        for run in self._last.pool.waiting() if layer.index == 0 and self._last else ():
            main = next(map(local_of, inputs_of(args, kwargs)), None)
            if run.stack is layer.stack and main is not None and main.ndim == len(run.batch.shape):
                growth = run.batch._replace(shape=main.shape).growth_from(run.batch)
                work = run.forecast.needs(0, (run.unit or 0) * growth).work
                self.memory.make_room(run, max(work, run.head * growth) + run.outside.after * (not run.is_left))

    # --- The start of a run

    def _run_of(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> ForwardPass:
        last = self._last
        if last is not None:
            if last.stack is layer.stack and last.index < layer.index and not last.is_done:
                return last
            if not last.is_done:
                self.memory.note_failure(last)
            if last.is_done and last.counters is None:  # an allocator counts them itself
                self._left_over = last.outside.largest
        self._last = last = None  # if its graph is gone, it now goes too
        with internals.no_torch_function(), Unwatched():
            self._last = self._begin(layer, module, [*map(local_of, inputs_of(args, kwargs))])
        return self._last

    def _begin(self, layer: Layer, module: nn.Module, inputs: list[Tensor]) -> ForwardPass:
        memory, main = self.memory, inputs[0] if inputs else next(module.parameters())
        self._count += 1
        memory.modules.add(module)
        memory.take_stock(gauge_for(main.device), anew=self._count == 2 or not self._count % _LOOKS_AGAIN_AFTER)
        setting = main.dtype, module.training, memory.trainable, backends.autocast_state()
        other_sides = tuple(side for tensor in inputs[1:] for side in _shape_of(tensor))
        batch = Batch(setting, tuple(tensor.ndim for tensor in inputs), _shape_of(main), other_sides)
        forecast = self._forecasts.setdefault(layer.stack, Forecast())
        run = ForwardPass(layer.stack, forecast, batch, main, self.head.may_be_small)
        if layer.stack.policy.tile and tokens_in(main) is not None:
            tiled = self._tiled_forecasts.setdefault(layer.stack, Forecast())
            if offload_and_tile.must_tile(memory, run, tiled):
                run = ForwardPass(layer.stack, forecast := tiled, batch, main, self.head.may_be_small)
                run.is_tiled, run.plain_from = True, math.inf
        if (tiling := layer.stack.state_of(TilingState)).auto_tiles != run.is_tiled:  # values have other names in tiles
            tiling.auto_tiles = run.is_tiled
            for state in layer.stack.states.values():
                state.stale = True
        for other in run.pool.waiting():
            self.head.end(other)
        run.pool.enter(run)
        run.began_with = memory.counted(run)
        self._most_waiting = max(self._most_waiting, sum(other.stack is run.stack for other in run.pool.waiting()))
        if run.pool.heap:  # of an earlier forward, or of another model
            unit = forecast.unit(batch)  # a generous guess, so it is no figure for `status`
            memory.drop_for(run, math.inf if unit is None else MARGIN * forecast.needs(layer.index, unit).work)
        return run

    def _anchor(self, run: ForwardPass, outputs: Any, is_last: bool) -> None:
        with internals.no_torch_function():
            node = next(filter(None, map(internals.grad_fn_of, tensors_in(outputs))), None)
        if node is not None and is_last:
            node.register_prehook(functools.partial(self._after_head, run))
        if node is not None and not run.is_anchored:
            node.register_prehook(functools.partial(self._in_backward, run))
            run.is_anchored = True

    # --- Choosing

    def _goes_plain(self, run: ForwardPass, layer: Layer) -> bool:
        """Whether the remaining layers fit with nothing recomputed. If so, they are counted as if they had run."""
        memory, forecast, states = self.memory, run.forecast, layer.stack.states
        if not run.is_foreseen or forecast.communicating or (unit := run.unit or forecast.unit(run.batch)) is None:
            return False
        last, room = forecast.needs(len(states) - 1, unit), memory.room(run)
        if (lacking := last.work + last.saved * (len(states) - layer.index) - room) > 0:  # the usual case, told quickly
            run.plain_from = layer.index + lacking / (last.saved or 1)
            return False
        saved = [forecast.needs(index, unit).saved for index in range(len(states))]
        remaining = range(layer.index, len(states))
        kept = sum(saved[layer.index :])
        # In the backward, gradients take the place of what each layer kept.
        replaced = sum(min(saved[index], forecast.gradients.get(index, 0)) for index in remaining)
        later = max(memory.missing - replaced, 0) + max(
            run.head, run.outside.after + self._left_over, last.work - last.saved
        )
        expected = self._most_waiting - sum(other.stack is run.stack for other in run.pool.waiting())
        spare = expected * (sum(saved) + run.head) + run.all_inputs + run.outside.after + last.work
        spare += USUAL_LOSS * max(forecast.all_logits - forecast.logits, 0) * run.batch.elements  # a head may grow
        spare += 2 * sum(other.leanest for other in run.pool.forecasts if other is not forecast)
        if (lacking := MARGIN * (kept + later) + spare - room) > 0:
            run.plain_from = layer.index + lacking / (MARGIN * max(saved) or 1)
            return False
        memory.foresee(run, kept + later)
        run.unrecorded, run.could_keep_less = kept, True
        for index in remaining:
            self._count_work(run, layer.stack.state_of(Rankings).get(index, ranking.UNRANKED).full, 0)
        return True

    def _after_layer(self, run: ForwardPass, partitioner: RankingPartitioner, result: CallResult) -> None:
        memory, layer, forecast = self.memory, result.layer, run.forecast
        index = layer.index
        layer.stack.state_of(Rankings)[index] = partitioner.ranking
        if partitioner.solving:
            memory.modules.add(result.module)
            forecast.gradients[index] = trainable_bytes(result.module)
        if result.recording.peers or result.weights.inner_units or result.recording.evicted:
            forecast.communicating.add(index)
        is_sharded = bool(result.weights.units)
        sizes = sizes_of(result, run.gauge, is_sharded, self._known_needs)
        run.unit = forecast.note_layer(index, sizes.fixed, sizes.scaled, run.unit)
        if result.tiling is not None:
            forecast.whole_inputs[run.batch.place] = result.tiling.whole / run.input_bytes
        own = sum(map(result.tape.sizes.__getitem__, result.kept.keys() & result.schedule.recomputable))
        forecast.held_inputs = max(forecast.held_inputs, 1 + own / max(run.input_bytes, 1))
        work = sizes.fixed.work + sizes.scaled.work
        # First for its own backward. That mostly needs what this layer has kept anyway, so its values go last.
        fits = memory.make_room(run, work + self._gradients_by(forecast, index), counted=sizes.left)
        run.backward = work + memory.missing
        self._offer(run, layer, partitioner.ranking, result)
        if not fits:
            run.pool.drop(math.inf)

        needs: list[float] = [run.head, run.outside.after + self._left_over]
        needs += [
            other.backward + memory.missing * (other.stack not in self._forecasts)  # another model's comes after ours
            for other in run.pool.waiting()
            if other is not run
        ]
        if index + 1 in layer.stack.states:
            beside = max(self._gradients_by(forecast, index + 1), self._left_over)
            needs.append(forecast.needs(index + 1, run.unit).work + beside)
        else:
            forecast.leanest = max(forecast.leanest, run.all_inputs + max(run.head, work))
        run.has_room = memory.make_room(run, max(needs))
        if not run.pool.heap and index + 1 not in layer.stack.states:
            run.shortfall = shortfall.at_leanest(memory, run, result)
            run.shortfall.warn_if_over(run.shortfall.least)

    def _gradients_by(self, forecast: Forecast, index: int) -> int:
        """Those that are allocated by the end of this layer's backward."""
        if not self.memory.missing or self._most_waiting > 1:
            return self.memory.missing
        return max(self.memory.missing - sum([nbytes for at, nbytes in forecast.gradients.items() if at < index]), 0)

    def _offer(self, run: ForwardPass, layer: Layer, ranked: Ranking, result: CallResult) -> None:
        """Put in the pool what the layer holds and could recompute."""
        tape, spared = result.tape, 0.0
        for value in sorted(result.kept.keys() & result.schedule.recomputable):
            if (name := tape.names.get(value)) is not None:
                rank, share = ranked.worth.get(name) or ranking.UNKNOWN
                if value not in result.moved:
                    on_drop = functools.partial(_on_drop, weakref.ref(layer), share * run.input_bytes)
                    run.pool.add(result.kept[value], tape.sizes[value], rank, on_drop)
                spared += share
        self._count_work(run, ranked.full, max(ranked.full - spared, 0))

    def note_drop(self, layer: Layer, work: float, nbytes: int) -> None:
        self._recomputed += work
        kept, dropped = layer.state.last.kept, layer.state.last.dropped
        if kept is not None and dropped is not None and kept > nbytes:
            layer.state.last = layer.state.last._replace(kept=kept - nbytes, dropped=dropped + nbytes)

    def _count_work(self, run: ForwardPass, full: float, recomputed: float) -> None:
        self._work += run.input_bytes
        self._full_recomputes += full * run.input_bytes
        self._recomputed += recomputed * run.input_bytes

    # --- Learning from the backward

    def _after_head(self, run: ForwardPass, gradients: tuple[Tensor, ...]) -> None:
        for other in run.pool.waiting():
            self.head.end(other)
        self.head.after_loss(run)

    def _in_backward(self, run: ForwardPass, gradients: tuple[Tensor, ...]) -> None:
        backward, runs = internals.current_backward(), [other for other in run.pool.waiting() if other.spans]
        if backward != run.pool.surveyed:
            run.pool.surveyed, is_due = backward, self._count % _LOOKS_AGAIN_AFTER < len(runs)
            if is_due or not all(map(_is_known, runs)) or _head_has_grown(runs):
                self._survey(runs)
        if backward != self._measured and run.counters is not None and runs:
            self._measured = backward
            internals.after_backward(functools.partial(self._after_backward, runs))
        if (meter := run.meter) is not None and not meter.is_running and not run.is_done:
            run.forecast.heads[run.is_small].note_measure(run.batch, meter.bound, meter.is_exact)
        run.is_done = run.is_done or not internals.keeps_graph()

    def _after_backward(self, runs: list[ForwardPass]) -> None:
        peak, lean = self.memory.after_backward(runs), runs[-1].shortfall
        if peak is not None and lean is not None and not any(run.unrecorded for run in runs):
            lean.warn_if_over(peak)

    def _survey(self, runs: list[ForwardPass]) -> None:
        spans, shapes = [run.spans for run in runs], [run.batch.shape for run in runs]
        if not (roots := frames.backward_roots()) and runs:
            runs[0].stack.notices.warn("self-check", _NO_ROOTS)
        for index, found in head_memory.survey(roots, spans, shapes).items():
            run = runs[index]
            if (unit := run.unit or run.forecast.unit(run.batch)) is not None:
                run.forecast.note_batch(run.batch, unit)
                run.forecast.heads[run.is_small].note_survey(run.batch, found)
            if not run.is_foreseen or run.is_small > run.counts_on_small:
                run.learn(found)
                self.memory.foreseen = max(self.memory.foreseen, int(run.peak))


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.numel(),) if tensor.is_nested or not tensor.ndim else tuple(tensor.shape)


def _is_known(run: ForwardPass) -> bool:
    return run.forecast.has_seen(run.batch) and run.forecast.heads[run.is_small].has_surveyed(run.batch)


def _head_has_grown(runs: list[ForwardPass]) -> bool:
    """A head that runs only on the labelled tokens can grow while the batch's shape stays the same."""
    if not runs or runs[-1].is_plain:  # there was room to spare
        return False
    largest = head_memory.largest_after(frames.backward_roots(), runs[-1].spans[-1].stop)
    return largest > MARGIN * runs[-1].outside.largest


def _on_drop(ref: weakref.ref[Layer], work: float, nbytes: int) -> None:
    """The pool belongs to the device, so it must not keep a model's controller alive."""
    if (layer := ref()) is not None and layer.stack.controller is not None:
        layer.stack.controller.note_drop(layer, work, nbytes)
