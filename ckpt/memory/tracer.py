"""Running a whole training step, with the real engine, on simulated tensors."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.attach import api, forward, head_watch, stages
from ckpt.attach.status import describe_choice
from ckpt.compat import dataless, torch_autograd, torch_modes
from ckpt.compat.autograd_graph import nodes_behind
from ckpt.engine.diagnostics import Notices
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.layer import Stack
from ckpt.engine.parallel.split import Split
from ckpt.engine.tiling.deferred import Tiled
from ckpt.errors import PolicyError
from ckpt.integrations import bitsandbytes
from ckpt.memory import layer_skipping
from ckpt.memory.fsdp import FsdpSharding
from ckpt.memory.isolated_step import StepFunction, require_loss, require_step
from ckpt.memory.layer_hooks import LayerHooks, stacks_of
from ckpt.memory.optimizers import MakeOptimizer, gradients_of, state_of
from ckpt.memory.policy_state import PolicyState
from ckpt.memory.splice import Gap, LayersDiffer, splice
from ckpt.memory.survey import Survey
from ckpt.memory.timeline import Mark
from ckpt.memory.trace import States, Trace
from ckpt.memory.zero import ZeroSharding
from ckpt.memory.zero_settings import Zero
from ckpt.policy import Policy
from ckpt.simulation import quantized
from ckpt.simulation.allocation_log import NEVER, Block
from ckpt.simulation.gauge import WatchingLogits, simulated_gauge
from ckpt.simulation.kernels import OTHERS, Kernels
from ckpt.simulation.link import SimulatedLink
from ckpt.simulation.outcomes import Outcomes
from ckpt.simulation.session import simulating
from ckpt.simulation.simulated_tensor import SimulatedTensor, block_of
from ckpt.simulation.targets import Target
from ckpt.simulation.variations import Variation
from ckpt.sizes import format_bytes

ATTENTION = ("fused", "unfused")
_AUTO_STEPS = 3  # it learns from the first, and may try the small loss in the second


@dataclass(frozen=True)
class Job:
    """A training step on one device: everything that a trace depends on, except the policy."""

    model: nn.Module
    step: StepFunction
    target: Target
    optimizer: MakeOptimizer | None = None
    accumulate: bool = False
    attention: str | None = None
    layers: Any = None
    fsdp: int = 1
    in_flight: int = 1  # forwards before the first backward, as on a pipeline stage
    tensor_parallel: int = 1  # the ranks that `+distribute` splits a layer's input over
    assumptions: tuple[str, ...] = field(default=())
    zero: Zero | None = None
    unmodelled: tuple[str, ...] = ()  # what the real run has and this job lacks, and could change whether it fits
    is_megatron: bool = False  # so remedies are to be given in its flags
    names_optimizer: bool = True  # if only as "none"
    small_loss: bool = False  # whatever the policy, as for a plan that is being made

    def __post_init__(self) -> None:
        require_step(self.model, self.step)
        if self.attention is not None and self.attention not in ATTENTION:
            raise ValueError(f"attention= is fused or unfused, not {self.attention!r}. Leave it out for the target's.")
        if type(self.fsdp) is not int or self.fsdp < 1:
            raise ValueError(f"fsdp= is the number of ranks, a whole number of at least 1, not {self.fsdp!r}.")
        if self.zero is not None and self.fsdp > 1:
            raise ValueError("ZeRO and FSDP2 are two ways to shard a model. Give one of the two.")

    def optimizer_allowance(self) -> int:
        """If the optimizer was left out: the most that AdamW would add, with its two states and a temporary."""
        ranks = self.zero.ranks if self.zero else self.fsdp
        trained = (weight for weight in self.model.parameters() if weight.requires_grad)
        # ZeRO keeps a float32 copy as well, and all in that dtype.
        each = (weight.numel() * (16 if self.zero else 3 * weight.itemsize) for weight in trained)
        return 0 if self.names_optimizer else sum(each) // ranks

    @property
    def is_sharded(self) -> bool:
        return self.fsdp > 1 or self.zero is not None


class Tracer:
    def __init__(self, job: Job, skips_layers: bool = False) -> None:
        """With `skips_layers` it runs only a few of many identical layers, for the same figures: layer_skipping.py."""
        self.job, self.variation = job, Variation()
        self.outcomes = Outcomes(job.target)
        # The first step omits its backward, unless the model stores an output: only a backward frees that one's graph.
        self._stores_results = False
        self.stacks = stacks_of(job.model, job.layers)
        self.layers = [layer for stack in self.stacks for layer in stack]
        # On a CPU, one block counts the scalar tensors of all layers, so it cannot be copied for the skipped ones.
        can_skip = skips_layers and job.target.is_cuda and job.zero is None and job.in_flight == 1
        can_skip = can_skip and not stages.by_stage(job.model, self.layers)  # they rebuild each other's inputs
        self._structure_ids = layer_skipping.structure_ids(self.layers) if can_skip else None

    def varied(self, variation: Variation) -> Tracer:
        """A tracer for the same step on other data, such as a padded batch or uneven routing to experts."""
        other = Tracer(self.job)
        other.variation, other.outcomes = variation, self.outcomes
        return other

    @functools.cached_property
    def plain(self) -> Trace:
        return self.trace(Policy())

    @contextlib.contextmanager
    def _simulating(self, policy: Policy | None, engine: str = "auto") -> Iterator[Kernels]:
        """Simulate the model under `policy`. With None, under a fresh copy of the policy that the model has."""
        job = self.job
        with forward.renewed(job.model), simulating(job.model, self.outcomes, job.attention, self.variation) as kernels:
            if policy is not None:
                if policy.distribute and job.tensor_parallel < 2:
                    raise PolicyError(f"{policy} splits inputs over tensor-parallel ranks, and this step has one.")
                split = Split(None, job.tensor_parallel).stowage() if policy.distribute else None
                api.install(job.model, self.stacks or None, policy, engine, split=split)
            link = SimulatedLink(kernels)
            for host in forward.hosts_in(job.model):
                host.link_for, host.budget = link.serving, host.budget or NEVER  # the target's host is not this one
            for layer in self.layers:  # the engine must meet the same tensors as the operators do
                layer.register_forward_pre_hook(lambda _, *call: kernels.simulate_all(call), with_kwargs=True)
            _note_inputs(job.model, self.layers, kernels)
            if job.small_loss:
                head_watch.watch_heads(job.model, self.layers, Stack(Policy(), engine, "first", Notices()))
            if (controller := forward.controller_of(job.model)) is not None:
                gauge = simulated_gauge(kernels.log, job.target)
                controller.gauge_for = lambda device: gauge
                controller.modules.add(job.model)
            with WatchingLogits() if any(map(head_watch.is_watched, job.model.modules())) else contextlib.nullcontext():
                yield kernels

    @contextlib.contextmanager
    def after_forward(self, policy: Policy, engine: str) -> Iterator[tuple[Tensor, Kernels]]:
        """Yields the loss, with the function modes off as they are for a recompute."""
        with self._simulating(policy, engine) as kernels:
            losses = [require_loss(self.job.step(self.job.model)) for _ in range(self.job.in_flight)]
            loss = functools.reduce(torch.add, losses)
            with torch_modes.only_function_modes():
                yield loss, kernels

    def trace(self, policy: Policy | None) -> Trace:
        """Trace two steps. The first lets the engine check the layers, and the figures are the second's.

        Under `auto` they are those of the step in which it has settled.
        """
        kinds, sharded = self._structure_ids, self.job.is_sharded
        if kinds and policy is not None and (gaps := layer_skipping.gaps_in(self.stacks, kinds, policy, sharded)):
            with contextlib.suppress(LayersDiffer):
                return self._trace(policy, gaps)
        return self._trace(policy, ())

    def _trace(self, policy: Policy | None, gaps: Sequence[Gap]) -> Trace:
        with self._simulating(policy) as kernels:
            run = _SimulatedTraining(self.job, self.layers, kernels, gaps)
            with run.hooks.hooked(), run.restoring_gradients():
                if forward.controller_of(self.job.model) is not None:
                    for _ in range(_AUTO_STEPS):
                        run.step(whole=True)
                    return run.close()
                run.step(whole=self._stores_results)
                if self._stores_results or not run.stored():
                    run.step(whole=True)
                    return run.close()
        self._stores_results, self._structure_ids = True, None
        return self.trace(policy)


def _note_inputs(model: nn.Module, layers: Sequence[nn.Module], kernels: Kernels) -> None:
    """Treat every tensor that the step passes to the model as batch data, even a mask that it has just made."""
    depth = 0

    def enter(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal depth
        for tensor in tensors_in([args, kwargs]) if depth == 0 and not kernels.in_backward else ():
            if type(tensor) is SimulatedTensor:  # any other is noted when it is first used
                kernels.note_input(tensor)
        depth += 1

    def leave(*call: Any) -> None:
        nonlocal depth
        depth -= 1

    chosen = set(layers)

    def leads_to_layers(module: nn.Module) -> bool:
        """The step may call any module that the layers lie in."""
        found = module in chosen or any([*map(leads_to_layers, module.children())])
        if found or module is model:
            module.register_forward_pre_hook(enter, with_kwargs=True)
            module.register_forward_hook(leave, always_call=True)
        return found

    leads_to_layers(model)


class _SimulatedTraining:
    def __init__(self, job: Job, layers: Sequence[nn.Module], kernels: Kernels, gaps: Sequence[Gap]) -> None:
        self.job, self.kernels, self.log = job, kernels, kernels.log
        self.gaps, self.skipping = gaps, layer_skipping.LayerSkipper(layers, gaps)
        self.read_outside: set[Block] = set()  # blocks that the forward reads between or after the layers
        self.places = {id(weight): place for place, weight in enumerate(job.model.parameters())}
        self.hooks = LayerHooks(job.model, layers, self.mark)
        self.sharding: FsdpSharding | ZeroSharding | None = None
        if job.zero is not None:
            self.sharding = ZeroSharding(job.model, job.zero, job.accumulate, self.log, kernels.is_cuda)
        elif job.fsdp > 1:
            self.sharding = FsdpSharding(job.model, layers, job.fsdp, self.log, kernels.is_cuda)
        self.scales = bitsandbytes.scales_of(job.model)  # no library shards them
        self.weights: list[Any] = self.sharding.shards if self.sharding else list(job.model.parameters())
        self.leaves: dict[Tensor, Tensor | None] = dict.fromkeys(self.weights)  # each with the gradient that it had
        self.paged = 0  # bytes of the optimizer's state
        self.optimizer = self._make_optimizer()
        self.reasons: dict[Any, str] = {}
        self.inputs: list[Any] = []
        self.hosts, self.on_host = forward.hosts_in(job.model), dict[int, int]()  # the bytes there as each layer began
        self.workspace = self.log.allocate(job.target.workspace, "cuBLAS")
        self.workspace.role = "workspaces"
        self.older = len(self.log.blocks)  # how many blocks were there before the first step

    def mark(self, mark: Mark) -> None:
        self.log.mark(mark)
        self.kernels.reads = self.read_outside if self.gaps and mark.event == "exit" else None
        if mark.event == "enter":  # now, since an input that the layer does not save is gone after the forward
            self.inputs.append(_block_in(self.hooks.input and self.hooks.input()))
            self.on_host[mark.layer] = sum(host.in_use for host in self.hosts)
        if self.sharding is not None:
            self.sharding.on(mark)

    def step(self, whole: bool) -> None:
        job, kernels = self.job, self.kernels
        with torch_modes.no_torch_function():
            for leaf in () if job.accumulate else self.leaves:
                leaf.grad = None
            self.resident = _bytes([*self.weights, *self.scales, *job.model.buffers(), *gradients_of(self.leaves)])
        self.inputs.clear()
        self.resident += _bytes(state_of(self.optimizer)) + self.workspace.nbytes
        self.left_over = self.stored()
        self.mark(Mark("start"))
        self.log.advance()
        kernels.numbers = None if kernels.is_cuda else self.log.allocate(0, "numbers")
        with self.skipping.running_model():
            losses = [require_loss(job.step(job.model)) for _ in range(job.in_flight)]
        self.mark(Mark("forward"))
        with torch_modes.no_torch_function():
            self.hooks.note_losses(losses)
        reached = dict.fromkeys(self._prepare_backward(losses))
        skipped = [weight for weight, like in self.skipping.weights.items() if like in reached]
        kernels.in_backward = True
        if whole:
            self._survey(losses)
            with self.skipping.running_model():
                while losses:
                    dataless.run_backward(losses.pop(0))
            logged = len(self.log.blocks)
            self._allocate_gradients([weight for weight in skipped if weight.grad is None])
            del self.log.blocks[logged:]  # they are logged as copies of the sample's
        else:
            losses.clear()
            self._allocate_gradients(sorted([*reached, *skipped], key=lambda leaf: -self.places.get(id(leaf), 0)))
        kernels.in_backward, kernels.finished_node = False, None
        self.mark(Mark("optimizer"))
        if kernels.numbers is not None:
            self.log.free(kernels.numbers)
        if self.optimizer is not None:
            kernels.in_optimizer = True
            self.optimizer.step()
            kernels.in_optimizer = False
        self.mark(Mark("end"))
        with torch_modes.no_torch_function():
            gradients = gradients_of(self.weights)
        for role, tensors in (("gradients", gradients), ("optimizer", state_of(self.optimizer))):
            for block in _blocks_of(kernels.simulate_all(tensors)):
                block.role = role

    def stored(self) -> list[Block]:
        """The blocks that earlier steps left allocated, other than weights, buffers, gradients and optimizer state."""
        tensors = *self.weights, *self.job.model.buffers(), *gradients_of(self.leaves), *state_of(self.optimizer)
        states = _blocks_of(tensors)
        alive = (block for block in self.log.blocks[self.older :] if block.died == NEVER and block.nbytes)
        return [block for block in alive if not block.role and block not in states]

    def close(self) -> Trace:
        weights = [*self.weights, *self.scales]
        tensors = weights, self.job.model.buffers(), gradients_of(self.weights), state_of(self.optimizer)
        others = sum(block.nbytes for block in self.kernels.others if block.role == OTHERS)
        states = States._make([*map(_bytes, tensors), others, self.resident + others, self.left_over])
        notes = (*self.job.assumptions, *sorted(self.kernels.assumptions), *filter(None, [self.job.target.note]))
        notes += (quantized.PAGED.format(format_bytes(self.paged)),) if self.paged else ()
        attached = PolicyState.of(self.job.model)
        if attached.policy.kind == "auto":
            attached.notices["auto"] = describe_choice(self.job.model)
        if self.gaps:
            attached = self._fill_gaps(attached)
        return Trace(self.log, states, self.hooks, attached, self.inputs, self.reasons, notes, self.kernels.reads_batch)

    def _fill_gaps(self, attached: PolicyState) -> PolicyState:
        if self.hooks.cache:
            raise LayersDiffer
        for gap in self.gaps:
            splice(self.log, gap, self.inputs, self.reasons, self.read_outside)
        names, reports = self.hooks.names, {report.name: report for report in attached.layers}
        for index, like in (pair for gap in self.gaps for pair in gap.skipped() if names[pair[1]] in reports):
            reports[names[index]] = dataclasses.replace(reports[names[like]], name=names[index])
        offloaded = sum(gap.count * (self.on_host[gap.twin] - self.on_host[gap.sample]) for gap in self.gaps)
        return attached._replace(layers=tuple(reports.values()), host=attached.host + offloaded)

    @contextlib.contextmanager
    def restoring_gradients(self) -> Iterator[None]:
        """Restore every leaf's `.grad`. Custom Functions bypass the simulation, so a real input may get one."""
        try:
            yield
        finally:
            with torch_modes.no_torch_function():
                for leaf, gradient in self.leaves.items():
                    leaf.grad = gradient

    def _make_optimizer(self) -> torch.optim.Optimizer | None:
        make, trained = self.job.optimizer, [weight for weight in self.weights if weight.requires_grad]
        optimizer = self.sharding.optimizer(make) if self.sharding else make(trained) if make else None
        for group in optimizer.param_groups if optimizer else ():
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = self.kernels.is_cuda
        if self.kernels.is_cuda:
            quantized.page_states(optimizer, self._leave_out_paged)
        return optimizer

    def _leave_out_paged(self, state: Tensor) -> None:
        (block,) = _blocks_of([state])
        self.paged, block.nbytes = self.paged + block.nbytes, 0

    def _prepare_backward(self, losses: Sequence[Tensor]) -> list[Tensor]:
        """Returns the leaves that will get a gradient."""
        reached, producers = [], collections.defaultdict(list)
        with torch_modes.no_torch_function():
            for node in nodes_behind(losses):
                for edge in node.next_functions:
                    producers[edge].append(node)
                if isinstance(leaf := getattr(node, "variable", None), Tensor):
                    reached.append(leaf)
                    if leaf not in self.leaves:
                        self.leaves[leaf], leaf.grad = leaf.grad, None
        summed = {node for (source, _), nodes in producers.items() if source and len(nodes) > 1 for node in nodes}
        for node in summed:
            if torch_autograd.function_of(node) is not Tiled:  # a hook would hold the gradient whose memory that reuses
                node.register_hook(self._after_node)
        return reached

    def _after_node(self, *gradients: Any) -> None:
        self.kernels.finished_node = dataless.current_node()

    def _allocate_gradients(self, leaves: Sequence[Tensor]) -> None:
        with torch_modes.no_torch_function():
            for leaf in leaves:
                if type(leaf) is SimulatedTensor and not hasattr(leaf, "main_grad"):
                    leaf.grad = self.kernels.new_like(leaf)
                    if self.sharding is not None:
                        self.sharding.on_gradient(leaf)

    def _survey(self, losses: Sequence[Tensor]) -> None:
        with torch_modes.no_torch_function():
            survey = Survey(losses)
        self.reasons = {_block_in(held): "" for held in survey.kept}
        self.reasons |= {_block_in(held): node for held, node in survey.saved_for.items()}


def _bytes(tensors: Any) -> int:
    return sum(block.nbytes for block in _blocks_of(tensors))


def _blocks_of(tensors: Iterable[Tensor]) -> set[Block]:
    with torch_modes.no_torch_function():
        return {block_of(tensor) for tensor in tensors if type(tensor) is SimulatedTensor}


def _block_in(held: Any) -> Any:
    """The log's block for a simulated storage. None for a storage that is freed or real."""
    return held.lease.block if hasattr(held, "lease") else None
