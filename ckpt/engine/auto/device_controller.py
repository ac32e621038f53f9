"""Deciding, as each layer runs, how much it keeps.

NOTE [Keep, then drop]
A recorded layer keeps its matmuls' results. At its end, values are dropped, its own or earlier ones, until what is in
use leaves room for the largest thing still to come: the next layer, the head and the loss, or a layer's backward. So
the choice rests on this batch's real sizes, and a forward that runs fuller than any before just drops more.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ckpt.compat import backends, torch_autograd, torch_modes
from ckpt.engine.auto import learning, offload_and_tile, ranking, shortfall, unrecorded
from ckpt.engine.auto.batch import Batch
from ckpt.engine.auto.forecast import Forecast, Needs
from ckpt.engine.auto.head import Head, leaving_out_drops
from ckpt.engine.auto.loss import USUAL_BYTES, Loss
from ckpt.engine.auto.memory import MARGIN, Memory
from ckpt.engine.auto.ranking import Ranking, RankingPartitioner, Rankings
from ckpt.engine.auto.ranks import Peers
from ckpt.engine.auto.roomy import RoomySteps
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
from ckpt.engine.runtime.randomness import is_capturing
from ckpt.engine.tiling.extension import TilingState
from ckpt.engine.tiling.tiler import tokens_in

_FITS = "it fits the budget with nothing recomputed"
_LOOKS_AGAIN_AFTER = 64  # runs; the loss, or the memory that is free, may change while the batches do not


@dataclasses.dataclass
class Work:
    """So far. A layer's forward without its attention counts as the bytes of its input."""

    forward: float = 0
    recomputed: float = 0
    by_full: float = 0  # what `full` would have recomputed

    def add_layers(self, rankings: list[Ranking], shape: Sequence[int], input_bytes: int) -> None:
        """Count the work of layers that run unrecorded, and so recompute nothing."""
        forward = sum([ranked.forward.at(shape) for ranked in rankings])
        by_full = sum([ranked.full.at(shape) for ranked in rankings])
        self.add(forward * input_bytes, 0, by_full * input_bytes)

    def add(self, forward: float, recomputed: float, by_full: float) -> None:
        self.forward, self.recomputed, self.by_full = (
            self.forward + forward,
            self.recomputed + recomputed,
            self.by_full + by_full,
        )


class _AtEnd(Extension):
    def __init__(self, callback: Callable[[CallResult], None]) -> None:
        self.callback = callback

    def after(self, result: CallResult) -> None:
        self.callback(result)


class DeviceController:
    """For a model's layers on one device."""

    def __init__(self, memory: Memory, runs_elsewhere: Callable[[], list[ForwardPass]]) -> None:
        self.memory, self.head, self._runs_elsewhere = memory, Head(memory), runs_elsewhere
        self.work = Work()
        # For each stack, by the first of its layers here and by whether they are tiled.
        self._forecasts: weakref.WeakKeyDictionary[Stack, dict[tuple[int, bool], Forecast]]
        self._forecasts = weakref.WeakKeyDictionary()
        self._rankings: dict[int, Ranking] = {}
        self._known_needs: dict[Hashable, tuple[Needs, Needs]] = {}
        self.last: ForwardPass | None = None
        self._count = 0  # of runs
        self._most_waiting = 0  # runs through one stack, as in DPO or a pipeline
        self._left_over = 0
        self._measured = -1  # the last backward whose peak was asked for

    def leave(self) -> None:
        for forecasts in self._forecasts.values():
            self.memory.gauge.pool.forecasts.difference_update(forecasts.values())

    def run_with(self, layer: Layer) -> ForwardPass | None:
        """The forward that this call is a part of, unless it begins one."""
        last = self.last
        goes_on = last is not None and last.stack is layer.stack and last.index < layer.index < last.layers.stop
        return last if goes_on and last and not last.is_done else None

    def run_at_head(self) -> ForwardPass | None:
        last = self.last
        is_waiting = last is not None and not last.is_done and last.index == last.layers[-1]
        return last if is_waiting and torch_autograd.current_backward() < 0 else None

    def run(
        self,
        run: ForwardPass,
        layer: Layer,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        broken: bool,
    ) -> Any:
        run.index, first, state = layer.index, torch_autograd.nodes_created(), layer.state
        run.is_plain = run.is_plain or (layer.index >= run.plain_from and self._goes_plain(run, layer))
        if run.is_plain:
            outputs = forward(*args, **kwargs)
            if run.counters is None and run.unit is None and not run.forecast.has_seen(run.batch):
                self._correct_guess(run, learning.saved_by_layer(outputs, first))
            if state.why is not _FITS:
                layer.note(LastCall(Path.NONE, _FITS), "none", _FITS)
        else:
            if not run.spans:
                self.head.set_block_aside(run)
            reruns = state.needs_snapshot or layer.stack.engine == "rerun"
            is_bound = run.is_agreed or layer.index in layer.stack.state_of(Peers).layers
            holds = run.is_foreseen and run.has_room and not (reruns or is_bound)
            run.could_keep_less, run.has_recorded = run.could_keep_less or holds, True
            partitioner = RankingPartitioner(
                ranking.of(layer), holds, state.stale, self._rankings, run.gauge.card, run.batch.shape
            )
            offloads = offload_and_tile.offloads_for(self.memory, run, layer)
            at_end = _AtEnd(functools.partial(self._after_layer, run, partitioner))
            choices = Choices(partitioner, offloads, run.is_tiled, at_end)
            try:
                outputs = run_layer(layer, module, forward, args, kwargs, broken, choices)
            except BaseException:
                run.block = None  # a program that catches an out-of-memory error should find it free
                raise
        run.spans.append(range(first, torch_autograd.nodes_created()))
        is_last = layer.index + 1 == run.layers.stop
        if is_last or not run.is_anchored:
            node = self._anchor(run, outputs)
            if is_last:
                self.head.begin(run, node, args, kwargs)
        return outputs

    def before_inference(self, layer: Layer, args: Any, kwargs: Any) -> None:
        """A forward with no gradients, such as a reference model's, may come while another waits for its backward."""
        for run in self.memory.gauge.pool.waiting() if self.last and layer.index == self.last.layers.start else ():
            main = next(map(local_of, inputs_of(args, kwargs)), None)
            if run.stack is layer.stack and main is not None and main.ndim == len(run.batch.shape):
                growth = run.batch._replace(shape=main.shape).growth_from(run.batch)
                work = run.forecast.needs(layer.index, (run.unit or 0) * growth).work
                with leaving_out_drops(run):
                    self.memory.make_room(run, max(work, run.head * growth) + run.outside.after * (not run.is_left))

    # --- The start of a run

    def is_roomy(self, layer: Layer, module: nn.Module, inputs: list[Tensor]) -> bool:
        """Whether the forward that begins here is a roomy one, which is not followed. See `roomy.py`."""
        stack, is_due = layer.stack, (self._count + 1) % _LOOKS_AGAIN_AFTER < 2  # one step measures, the next foresees
        if is_due or not inputs or layer.state.why is not _FITS or (self.last and not self.last.is_done):
            return False
        roomy, main = stack.state_of(RoomySteps), local_of(inputs[0])
        if layer.index != roomy.first_layer or self._most_waiting > 1:
            return False
        batch = self._batch_of(module, main, inputs)
        if not roomy.has_room_for(batch, len(roomy.rankings) * main.nbytes, self.memory):
            return False
        self._count += 1
        self.work.add_layers(roomy.rankings, batch.shape, main.nbytes)
        return True

    def _batch_of(self, module: nn.Module, main: Tensor, inputs: list[Tensor]) -> Batch:
        setting = main.dtype, module.training, self.memory.trainable, backends.autocast_state()
        other_sides = tuple([side for tensor in inputs[1:] for side in _shape_of(local_of(tensor))])
        return Batch(setting, tuple([tensor.ndim for tensor in inputs]), _shape_of(main), other_sides)

    def begin(self, layer: Layer, module: nn.Module, inputs: list[Tensor], layers: range) -> ForwardPass:
        self._close_last()
        memory, stack = self.memory, layer.stack
        main = local_of(inputs[0]) if inputs else next(module.parameters())
        self._count += 1
        memory.take_stock(anew=self._count == 2 or not self._count % _LOOKS_AGAIN_AFTER)
        batch = self._batch_of(module, main, inputs)
        forecasts = self._forecasts.setdefault(stack, collections.defaultdict(Forecast))
        run = ForwardPass(stack, layers, forecasts[layers.start, False], batch, main, memory.gauge)
        may_tile = stack.policy.tile and tokens_in(main) is not None
        if may_tile and offload_and_tile.must_tile(memory, run, tiled := forecasts[layers.start, True]):
            run.forecast, run.is_tiled, run.plain_from = tiled, True, math.inf
        if (tiling := stack.state_of(TilingState)).auto_tiles != run.is_tiled:  # values have other names in tiles
            tiling.auto_tiles = run.is_tiled
            for state in stack.states.values():
                state.stale = True
        self.head.end()
        run.pool.enter(run)
        self.head.foresee(run)
        run.began_with, run.left_over = memory.counted(run), self._left_over
        waiting = sum(other.stack is stack for other in run.pool.waiting())
        self._most_waiting = max(self._most_waiting, waiting)
        run.more_forwards = self._most_waiting - waiting
        if run.pool.heap:  # of an earlier forward, or of another model
            unit = run.forecast.unit(batch)  # a generous guess, so it is no figure for `status`
            memory.drop_for(run, math.inf if unit is None else MARGIN * run.forecast.needs(layer.index, unit).work)
        if (peers := stack.state_of(Peers)).layers:
            self._agree(run, layer, peers)
        self.last = run
        return run

    def _close_last(self) -> None:
        """If its graph is gone, it now goes too."""
        last, self.last = self.last, None
        if last is not None and not last.is_done:
            self.memory.note_failure(last)
        elif last is not None and last.counters is None:  # an allocator counts them itself
            self._left_over = last.outside.largest

    def _agree(self, run: ForwardPass, layer: Layer, peers: Peers) -> None:
        """See `ranks.py`."""
        unit, first = run.forecast.unit(run.batch), run.layers.stop
        if peers.must_recompute or is_capturing():
            run.plain_from = math.inf
            return
        if unit is not None and run.is_foreseen and not run.is_tiled:
            first = unrecorded.first_that_fits(layer.index, run, self.memory, unit)
        run.plain_from, run.is_agreed = peers.largest(first, self.memory.gauge.device), True

    def _anchor(self, run: ForwardPass, outputs: Any) -> Any:
        """Have the graph hold the run, if it does not yet. Returns the node of the layer's output."""
        with torch_modes.no_torch_function():
            node = next(filter(None, map(torch_autograd.grad_fn_of, tensors_in(outputs))), None)
        if node is not None and not run.is_anchored:
            node.register_prehook(functools.partial(self._in_backward, run))
            run.is_anchored = True
        return node

    # --- Choosing

    def _goes_plain(self, run: ForwardPass, layer: Layer) -> bool:
        """Whether the remaining layers fit with nothing recomputed. If so, they are counted as if they had run."""
        is_bound = layer.stack.state_of(Peers).layers and not run.is_agreed  # they have only just communicated
        if is_bound or not run.is_foreseen or (unit := run.unit or run.forecast.unit(run.batch)) is None:
            return False
        room = math.inf if run.is_agreed else self.memory.room(run)
        # Where the card is the limit, dropped values leave holes between the others, in which no logits fit.
        droppable = 0 if self.memory.limit is None else run.pool.droppable()
        if (rest := unrecorded.rest_from(layer.index, run, self.memory, unit, room, droppable)).lacking > 0:
            run.plain_from = layer.index + rest.lacking / (rest.each or 1)
            return False
        run.foresee(self.memory.in_use(), rest.kept + rest.later)
        run.unrecorded, run.could_keep_less = rest.kept, True
        rankings = layer.stack.state_of(Rankings)
        ranked = [rankings.get(at, ranking.UNRANKED) for at in range(layer.index, run.layers.stop)]
        self.work.add_layers(ranked, run.batch.shape, run.input_bytes)
        if len(run.layers) == len(layer.stack.states) and not (run.spans or run.is_agreed):
            for_usual = 0 if run.expected is Loss.USUAL else USUAL_BYTES * run.forecast.logits * run.batch.elements
            layer.stack.state_of(RoomySteps).note(layer.index, run.batch, rest.with_spare + for_usual, ranked)
        return True

    def _correct_guess(self, run: ForwardPass, saved: int) -> None:
        """A batch longer than any before was taken to grow with the square. With no counters, `status` would say so."""
        fixed, with_one = (run.forecast.needs(run.index, unit).saved for unit in (0, 1))
        run.unit, run.unrecorded, run.peak = max(saved - fixed, 1) / (with_one - fixed or 1), 0, 0
        rest = unrecorded.rest_from(run.index, run, self.memory, run.unit, math.inf)
        run.foresee(self.memory.in_use(), rest.kept + rest.later)
        run.unrecorded = rest.kept

    def _after_layer(self, run: ForwardPass, partitioner: RankingPartitioner, result: CallResult) -> None:
        memory, layer, forecast = self.memory, result.layer, run.forecast
        index = layer.index
        layer.stack.state_of(Rankings)[index] = partitioner.ranking
        if partitioner.solving:
            memory.modules.add(result.module)
            forecast.gradients[index] = trainable_bytes(result.module)
        layer.stack.state_of(Peers).note(result)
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

        needs: list[float] = [run.head, run.after_layers]
        needs += [
            other.backward + memory.missing * (other.stack not in self._forecasts)  # another model's comes after ours
            for other in run.pool.waiting()
            if other is not run
        ]
        if index + 1 in run.layers:
            beside = max(self._gradients_by(forecast, index + 1), run.left_over)
            needs.append(forecast.needs(index + 1, run.unit).work + max(beside, run.set_aside))
        else:
            forecast.leanest = max(forecast.leanest, run.all_inputs + max(run.head, work))
        run.has_room = memory.make_room(run, max(needs))
        run.block = run.block if run.has_room else None
        if not run.pool.heap and index + 1 not in run.layers:
            run.shortfall = shortfall.at_leanest(memory, run, result)
            # A head that is only taken to grow with the square gives no lower bound. Its backward will tell.
            is_guess = run.outside.pairs and forecast.heads[run.expected].surveyed_like(run.batch) is None
            run.shortfall.warn_if_over(0 if is_guess else run.outside.largest)

    def _gradients_by(self, forecast: Forecast, index: int) -> int:
        """Those that are allocated by the end of this layer's backward."""
        if not self.memory.missing or self._most_waiting > 1:
            return self.memory.missing
        return max(self.memory.missing - sum([nbytes for at, nbytes in forecast.gradients.items() if at < index]), 0)

    def _offer(self, run: ForwardPass, layer: Layer, ranked: Ranking, result: CallResult) -> None:
        """Put in the pool what the layer holds and could recompute."""
        tape, shape = result.tape, run.batch.shape
        spared: dict[Hashable, float] = {}  # the work of each matmul, until a value that it lies behind is dropped
        on_drop = functools.partial(_on_drop, weakref.ref(self), weakref.ref(layer), spared)
        for value in sorted(result.kept.keys() & result.schedule.recomputable):
            if (name := tape.names.get(value)) is not None:
                worth = ranked.worth.get(name) or ranking.UNKNOWN
                for matmul, work in worth.matmuls.items():
                    spared[matmul] = work.at(shape) * run.input_bytes
                if value not in result.moved:
                    dropped = functools.partial(on_drop, worth.matmuls)
                    run.pool.add(result.kept[value], tape.sizes[value], worth.rank(shape), dropped)
        by_full = ranked.full.at(shape) * run.input_bytes
        self.work.add(ranked.forward.at(shape) * run.input_bytes, max(by_full - sum(spared.values()), 0), by_full)

    def note_drop(self, layer: Layer, work: float, nbytes: int) -> None:
        self.work.recomputed += work
        kept, dropped = layer.state.last.kept, layer.state.last.dropped
        if kept is not None and dropped is not None and kept > nbytes:
            layer.state.last = layer.state.last._replace(kept=kept - nbytes, dropped=dropped + nbytes)

    # --- Learning from the backward

    def _in_backward(self, run: ForwardPass, gradients: tuple[Tensor, ...]) -> None:
        backward, runs = torch_autograd.current_backward(), [other for other in run.pool.waiting() if other.spans]
        if backward != run.pool.surveyed:
            run.pool.surveyed, is_due = backward, self._count % _LOOKS_AGAIN_AFTER < len(runs)
            if is_due or learning.has_news(runs):
                learning.survey(runs, self._runs_elsewhere())
                if run.shortfall is not None and run.counters is None and run.outside.pairs:
                    run.shortfall.warn_if_over(run.outside.largest)
        if backward != self._measured and run.counters is not None and runs:
            self._measured = backward
            torch_autograd.after_backward(functools.partial(self._after_backward, runs))
        if not run.is_done:
            learning.note_measures(run)
            self.memory.note_forecast(run)
        run.is_done = run.is_done or not torch_autograd.keeps_graph()

    def _after_backward(self, runs: list[ForwardPass]) -> None:
        peak, lean = self.memory.after_backward(runs), runs[-1].shortfall
        if peak is not None and lean is not None and not any(run.unrecorded for run in runs):
            lean.warn_if_over(runs[-1].outside.largest, peak)


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.numel(),) if tensor.is_nested or not tensor.ndim else tuple(tensor.shape)


def _on_drop(
    device: weakref.ref[DeviceController],
    ref: weakref.ref[Layer],
    spared: dict[Hashable, float],
    matmuls: Iterable[Hashable],
    nbytes: int,
) -> None:
    """The pool belongs to the device, so it must not keep a model's controller alive."""
    if (layer := ref()) is not None and (controller := device()) is not None:
        controller.note_drop(layer, sum([spared.pop(matmul, 0) for matmul in matmuls]), nbytes)
