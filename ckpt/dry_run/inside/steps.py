"""Following one process through its optimizer steps, and telling `ckpt dry-run` of each."""

from __future__ import annotations

import atexit
import collections
import gc
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ckpt.compat import dispatcher, torch_autograd, torch_modes
from ckpt.dry_run.inside import extensions, messages, stand_ins, weights
from ckpt.launch import hooks
from ckpt.simulation.targets import Target
from ckpt.software_gpu import library
from ckpt.software_gpu.values import observer

_MOST_BACKWARDS = 300  # with no optimizer; a calibration before the training may take some
_SAMPLES_EVERY = 8  # kernels; reading the allocator takes longer than most of them do


def follow(_: object) -> None:
    steps = _Steps()
    register_optimizer_step_post_hook(steps.after_optimizer)
    dispatcher.when_cuda_starts(steps.start)


class _Steps:
    """A step ends when the leading optimizer steps after a backward. There may be others, and ZeRO steps many times.

    The first one leads, until another has stepped after two backwards in a row and it has not.
    """

    def __init__(self) -> None:
        self.settings, self.process = messages.settings(), 0  # a forked data loader is no rank
        self.unused_marker = os.environ.get(hooks.UNUSED, "")
        self.taken = self.kernels = 0
        self.has_run_backward = False
        self.extensions, self.untimed = extensions.Extensions(self.after_kernel), 0.0
        self.backward = self.backwards = 0  # the last one's number, and how many there were
        self.leader = 0  # the `id` of the optimizer that ends a step
        self.others: dict[int, int] = {}  # those that have stepped since it did, each with `backwards` at that moment
        self.capturing = 0  # the CUDA graph of the last kernel, if that was captured and did not run
        self.graph_seconds: dict[int, float] = collections.defaultdict(float)
        self.graph_events: dict[int, list[Callable[[], None]]] = collections.defaultdict(list)

    def start(self) -> None:
        # A launcher, with no CUDA, is spared these.
        from ckpt.dry_run.inside import host_time, kernel_times, memory, rates, tokens

        card, self.process = rates.Rates(Target(**self.settings["target"])), os.getpid()
        self.memory, self.times = memory.MemoryUse(), kernel_times.KernelTimes(card)
        self.host = host_time.HostTime(counts_pauses=self.settings["gpus"] == 1)
        self.tokens = tokens.Tokens(self._on_card)
        self.kernel_takes, self.before = library.functions().software_gpu_kernel_takes, library.times()
        library.set_bus_rate(card.between_cards)
        library.allow_overdraft()
        self.leave_program, self.return_to_program = self.host.pause, self.host.resume
        observer.observers.append(self)
        atexit.register(self._at_exit)
        messages.send("cuda")

    def after_kernel(self, kernel: observer.Kernel) -> None:
        self.host.add_kernel(kernel.name)
        self.kernels, self.capturing = self.kernels + 1, kernel.graph
        if kernel.graph:
            self.graph_seconds[kernel.graph] += self.times.of(kernel)
        else:
            self.kernel_takes(kernel.device, kernel.stream, self.times.of(kernel))
        backward = torch_autograd.current_backward()
        if backward >= 0 and (backward != self.backward or not self.backwards):
            self.backward = backward
            self._on_card(self._note_backward)
        if not self.kernels % _SAMPLES_EVERY:
            self.memory.sample(kernel.device, library.times().now)
        if kernel.name in stand_ins.KERNELS:
            stand_ins.replace_results(kernel)

    def after_replay(self, graph: int, device: int, stream: int) -> None:
        self.capturing = 0
        self.kernel_takes(device, stream, self.graph_seconds[graph])
        if self.settings["gpus"] > 1:
            messages.note("The job replays CUDA graphs. Collectives inside those are missing from the step's time.")
        for event in self.graph_events[graph]:
            event()

    def _on_card(self, event: Callable[[], None]) -> None:
        """What is captured in a CUDA graph happens at each replay."""
        if self.capturing:
            self.graph_events[self.capturing].append(event)
        else:
            event()

    def _note_backward(self) -> None:
        if not self.has_run_backward and self.taken < 2:  # sharding replaces them as late as the first forward
            self.memory.find_weights()
        self.has_run_backward, self.backwards = True, self.backwards + 1
        if self.backwards == _MOST_BACKWARDS and not self.leader and not _has_an_optimizer():
            messages.send("no optimizer")

    @torch_modes.never_compiled
    def after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self.kernels:
            messages.send("no cuda")
            _wait_to_be_killed()
        self.memory.optimizers.add(optimizer)
        if not self.leader or self.others.setdefault(id(optimizer), self.backwards) < self.backwards:
            self.leader = id(optimizer)
        if id(optimizer) == self.leader:
            self.others.clear()
            observer.aside(self._on_card, self._end_step)

    def _end_step(self) -> None:
        if not self.has_run_backward:
            return
        if not self.taken:
            weights.training_has_begun()
            self.extensions.watch()  # by now the program has loaded them all
        self.taken, self.has_run_backward = self.taken + 1, False
        with dispatcher.no_torch_function():
            messages.send("step", **self._of_step(), **self.tokens.take_step(), **self._of_run())
        if self.taken >= self.settings["steps"]:
            _wait_to_be_killed()

    def _of_step(self) -> dict[str, Any]:
        before, self.before = self.before, (now := library.times())
        untimed, self.untimed = self.untimed, self.extensions.untimed()
        return {
            "seconds": now.now - before.now,
            "host_seconds": now.host_work - before.host_work,
            "card_seconds": now.kernel_work - before.kernel_work,
            "untimed_kernels": self.untimed - untimed,
            "course": [(round(moment - before.now, 6), nbytes) for moment, nbytes in self.memory.take_course()],
        }

    def _of_run(self) -> dict[str, Any]:
        in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        return self.memory.figures() | {
            "lacking": library.overdraft(),
            "ranks": min(torch.distributed.get_world_size(), self.settings["gpus"]) if in_group else 1,
            "has_evaluated": self.tokens.has_evaluated,
            "policy_is_unused": os.path.exists(self.unused_marker),
        }

    def _at_exit(self) -> None:
        """The command was shorter than the dry run. What it did after its last step counts too."""
        if os.getpid() == self.process and hasattr(sys, "last_value"):  # a shell's pipe would hide the exit status
            messages.send("crashed")
        elif os.getpid() == self.process and self.taken:
            messages.send("end", **self._of_run())


def _has_an_optimizer() -> bool:
    return any(issubclass(type(item), torch.optim.Optimizer) for item in gc.get_objects())


def _wait_to_be_killed() -> None:
    """An exit would run the program's own cleanup, and its launcher would stop the ranks that are a step behind."""
    sys.stdout.flush()
    threading.Event().wait()
