"""A Python kernel around an operator's CUDA one, which takes the values from its CPU kernel or from a formula."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import dispatcher
from ckpt.software_gpu import library
from ckpt.software_gpu.values.launch import Compute, Launch, Philox, is_inside_a_kernel, on_host, tensors_in
from ckpt.software_gpu.values.observer import aside

# Given an operator's arguments on the host by name, and `philox` if it draws, it returns the results in their order.
Formula = Callable[..., Any]

_HALVES = (torch.float16, torch.bfloat16)
# On a card these add in float32. A CPU's 16-bit kernels may not, and on many processors are very slow.
_WIDENED = re.compile(r"(^|[a-z_])mm($|_)|mv|conv|norm|softmax|loss|attention")
_CHANGED_UNDECLARED = ("running_mean", "running_var")


class Operator:
    inner_values = False

    def __init__(self, name: str, real: Callable[..., Any], formulas: Mapping[str, Formula]) -> None:
        self.name, self.real, self.op = name, real, dispatcher.operator_named(name)
        self.packet = name.partition("::")[2].partition(".")[0]
        self.formula = formulas.get(name.partition("::")[2]) or formulas.get(self.packet)
        self.has_values = self.formula is not None or dispatcher.has_cpu_kernel(name)
        schema = dispatcher.schema_of(self.op)
        self.names = [a.name for a in schema.arguments]
        self.defaults = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
        self.tensor_places = [place for place, a in enumerate(schema.arguments) if str(a.type) == "Tensor"]
        self.written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        self.outs = [a.name for a in schema.arguments if a.is_out or (a.name == "out" and a.name in self.written)]
        self.written += [name for name in _CHANGED_UNDECLARED if name in self.names and "backward" not in self.packet]
        self.new_results = [place for place, result in enumerate(schema.returns) if not result.alias_info]
        self.returns_one = len(schema.returns) == 1
        self.draws = torch.Tag.nondeterministic_seeded in self.op.tags and "backward" not in self.packet
        self.widens = bool(_WIDENED.search(self.packet))

    def __call__(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        boxed = self._with_tensors_for_numbers(args)
        if is_inside_a_kernel():
            return self.real(keys, *boxed, **kwargs)
        as_given = args if boxed is args or dispatcher.takes_numbers_for_tensors(self.packet) else boxed
        given = dict(zip(self.names, as_given, strict=False), **kwargs)
        reads = tensors_in(given.values())
        device = self._device(reads)
        generator = (given.get("generator") or torch.cuda.default_generators[device]) if self.draws else None
        with Launch(self.name, device, generator, self.inner_values) as launch:
            result = self.real(keys, *boxed, **kwargs)
        made = [result if self.returns_one else result[place] for place in self.new_results]
        writes = tensors_in([*made, *map(given.get, self.written)])
        reads = tensors_in(item for name, item in given.items() if name not in self.outs) if self.outs else reads
        launch.finish(reads, writes, lambda: self._prepare(given, made), self.op, given)
        return result

    def _device(self, tensors: list[Tensor]) -> int:
        """A copy between two cards runs on its source's stream, and its source comes last."""
        for tensor in reversed(tensors):
            if tensor.is_cuda:
                return tensor.get_device()
        return torch.cuda.current_device()

    def _with_tensors_for_numbers(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """In `x * 2`, a Python kernel is handed the number, and the real one needs the tensor that torch made of it."""
        places = [at for at in self.tensor_places if at < len(args) and isinstance(args[at], int | float | complex)]
        if not places:
            return args
        boxed, other = list(args), tensors_in(args)[-1]
        with dispatcher.bare_kernels():
            for place in places:
                number = torch.tensor(args[place], dtype=torch.float64 if type(args[place]) is float else None)
                boxed[place] = number.to(torch.result_type(other, args[place]))
        return tuple(boxed)

    def _prepare(self, given: dict[str, Any], made: list[Any]) -> Compute:
        return functools.partial(self._compute, {name: on_host(item) for name, item in given.items()}, on_host(made))

    def _compute(self, given: dict[str, Any], made: list[Any], philox: Philox | None) -> None:
        if not self.has_values:
            raise NotImplementedError(
                f"The software GPU cannot compute the values of {self.name}, which has no CPU kernel. Use --values "
                "none, which computes nothing, or a real card."
            )
        has_halves = any(tensor.dtype in _HALVES for tensor in tensors_in(given.values()))
        if not (has_halves and self.widens):
            try:
                return self._store(given, given, made, philox)
            except RuntimeError:  # CUDA takes 16-bit and mixed arguments in places where a CPU does not
                if not has_halves:
                    raise
        wide = {name: _widened(item) for name, item in given.items()}
        return self._store(wide | ({"half_to_float": False} if "half_to_float" in wide else {}), given, made, philox)

    def _store(self, arguments: dict[str, Any], given: dict[str, Any], made: list[Any], philox: Philox | None) -> None:
        """`arguments` are those that were `given`, or wider copies."""
        if self.formula is not None:
            inputs = {name: item for name, item in (self.defaults | arguments).items() if name not in self.outs}
            values = self.formula(**inputs, **({"philox": philox} if philox else {}))
            values = values if isinstance(values, tuple) else (values,)
            _copy([*(given[name] for name in self.outs), *made], values)
        else:
            if philox and any(tensor.dtype is torch.float64 for tensor in tensors_in([*given.values(), *made])):
                philox = philox._replace(seed=~philox.seed)  # a card draws other numbers for doubles
            values = self.op(**arguments | ({"generator": philox.cpu_generator()} if philox else {}))
            _copy(made, [values if self.returns_one else values[place] for place in self.new_results])
        if arguments is not given:
            changed = [name for name in self.written if not (self.formula and name in self.outs)]
            _copy(map(given.get, changed), map(arguments.get, changed))


def wrap(
    names: Iterable[str],
    operator_for: Callable[[str, Callable[..., Any]], Any],
    settings: Collection[str] = ("small", "all"),
) -> None:
    """Keeps these operators wrapped under these `settings` of the values. With none, a launch costs no Python."""
    names = list(names)
    unwraps: list[Callable[[], None]] = []

    def wrapper(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        operator = functools.cache(lambda: operator_for(name, real))  # few of them are ever called

        def run(keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            with dispatcher.no_torch_function():
                return operator()(keys, args, kwargs)

        return lambda keys, *args, **kwargs: aside(run, keys, args, kwargs)

    def follow(values: str) -> None:
        if values not in settings and unwraps:
            unwraps.pop()()
        elif values in settings and not unwraps:
            unwraps.append(dispatcher.wrap_kernels(names, wrapper, "CUDA"))

    follow(library.values())
    library.on_change.append(follow)


def _widened(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.float() if item.dtype in _HALVES else item
    if isinstance(item, list):
        return [_widened(entry) for entry in item]
    return torch.float32 if isinstance(item, torch.dtype) and item in _HALVES else item


def _copy(targets: Iterable[Any], values: Iterable[Any]) -> None:
    """A formula may leave out the last results. A result that only CUDA's kernel has is zero."""
    remaining = iter(values)
    for target in targets:
        value = next(remaining, None)
        if isinstance(target, list | tuple):
            _copy(target, value or ())
        elif isinstance(target, Tensor) and target is not value and target.numel():
            if value is None or not value.numel():
                target.zero_()
            else:
                target.copy_(value if value.shape == target.shape else value.reshape(target.shape))
