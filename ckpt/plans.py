"""A plan as a plain value: a choice for each layer, and its file."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import json
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ckpt.errors import PolicyError
from ckpt.overwriting import require_replaceable
from ckpt.policy import Policy
from ckpt.sizes import format_bytes

FORMAT, FORMAT_VERSION = "ckpt plan", 3  # a plan is written in the oldest version that can hold it
SIGNATURE = rb'"format"\s*:\s*"ckpt plan"'  # also of a plan that is cut off, and so has to be made again
# A module's path in the layer, an operator, its occurrence in that module, and which of its results.
ValueName = tuple[str, str, int, int]
_KEEPS_IN_WORDS = {
    "everything": "everything",
    "selective": "the input and the results of matmuls and attention",
    "listed": "only the input",  # with nothing listed
    "input": "only the input",
}
_KEEPS = tuple(_KEEPS_IN_WORDS)
_UNSPOKEN_STEPS = ("", "base_layer", "default")  # PEFT's
_MAX_FILE = 2**26


@dataclass(frozen=True)
class LayerPlan:
    """`keeps` is everything (no policy), selective, the `listed` values, or the input alone (full).

    The input itself is kept unless one of two things is set. A `grouped` layer is rebuilt together with the one before,
    as under `uniform`. Otherwise, with `rebuilds` = n, its input is rebuilt from earlier layers and kept the nth time.

    A layer that `offloads` moves what it keeps to the host, but for the values in `stays`. A `tiled` one runs as under
    `+tile`.
    """

    name: str
    keeps: str = "everything"
    listed: tuple[ValueName, ...] = ()
    grouped: bool = False
    rebuilds: int = 0
    offloads: bool = False
    stays: tuple[ValueName, ...] = ()
    tiled: bool = False

    @property
    def drops_input(self) -> bool:
        return self.grouped or self.rebuilds > 0

    def in_words(self) -> str:
        """What it keeps."""
        if self.drops_input:
            return "nothing"
        if self.keeps != "listed" or not self.listed:
            return _KEEPS_IN_WORDS[self.keeps]
        results, lesser = (
            [*dict.fromkeys(_place_of(value) for value in self.listed if _is_costly(value) is costly)]
            for costly in (True, False)
        )
        parts = [f"the results of {_joined(results)}"] * bool(results) + [f"some tensors of {_joined(lesser)}"] * bool(
            lesser
        )
        return printable(
            " and ".join(["the input", *parts]) if len(parts) < 2 else f"the input, {parts[0]}, and {parts[1]}"
        )


def _is_costly(value: ValueName) -> bool:
    """Attention or a matmul, which a quantized linear's Function is too."""
    return re.search(r"^attention$|mm\.|matmul|gemm|linear", value[1].lower()) is not None


def _place_of(value: ValueName) -> str:
    """As q_proj, or q_proj.lora_A."""
    module, operator = value[:2]
    steps = [step for step in module.split(".") if step not in _UNSPOKEN_STEPS and not step.isdecimal()]
    return (
        "attention"
        if operator == "attention"
        else ".".join(steps[-1 - ("lora_" in module) :]) or "the layer's own forward"
    )


def _joined(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


class LayerSizes(NamedTuple):
    """Of one call, in bytes."""

    input: int = 0
    kept: int = 0  # besides its arguments
    dropped: int = 0


class Sizes(NamedTuple):
    """What a plan was made for, in bytes, so that a step that outgrows it can be told."""

    activations: int  # the part of the peak that is not weights, gradients or optimizer state
    layers: tuple[LayerSizes, ...]


@dataclass(frozen=True, repr=False, eq=False)
class Plan(Policy):
    """What `ckpt.plan` chose for one model. `peak`, `extra_time` and `extra_flops` are predicted for `target`."""

    kind: str = "plan"
    layers: tuple[LayerPlan, ...] = ()
    model: str = ""  # the class's name, for messages
    weights: str = ""  # a digest of the parameters' shapes
    target: str = ""
    budget: int = 0
    peak: int = 0
    extra_time: float = 0.0
    extra_flops: float = 0.0
    sizes: Sizes | None = None  # optional in a file
    host: int = 0  # the most bytes that it offloads at once
    host_budget: int | None = None
    caveat: str = ""  # on what the peak leaves out; it is not in the file
    small_loss: bool = False  # see NOTE [The small loss]

    def __post_init__(self) -> None:
        object.__setattr__(self, "offload", any(layer.offloads for layer in self.layers))
        if self.distribute:
            raise PolicyError("--distribute-saved-activations cannot go with a plan. Drop the flag.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON. An earlier plan is replaced whole or not at all, and any other file never."""
        path = Path(os.path.realpath(path))
        if not path.parent.is_dir() or path.is_dir():
            raise OSError(f"A plan cannot be written to {path}. Name a file in a folder that exists.")
        require_replaceable(path, "plan", SIGNATURE)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".ckpt-") as folder:
            (draft := Path(folder, "plan")).write_text(self._as_text(), encoding="utf-8")
            draft.replace(path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        """Raises `PolicyError` for a file that is missing, cut off, not a plan, or of a newer version."""
        try:
            with Path(path).expanduser().open("rb") as file:
                stored = json.loads(file.read(_MAX_FILE))
        except OSError as error:
            raise PolicyError(f"The plan {path} cannot be read: {error.strerror}. Make one with ckpt plan.") from None
        except (ValueError, RecursionError) as error:
            raise PolicyError(f"The plan {path} is cut off, or is not JSON ({error}). Make it again.") from None
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise PolicyError(f"{path} is not a plan. Make one with plan.save(path), or ckpt plan --output FILE.")
        if type(version := stored.get("version")) is int and version > FORMAT_VERSION:
            raise PolicyError(
                f"The plan {path} has version {version}, newer than the {FORMAT_VERSION} that this ckpt reads. "
                "Upgrade ckpt, or make the plan again."
            )
        try:
            return _from_dict(stored)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise PolicyError(f"The plan {path} is damaged: {printable(str(cause))}. Make it again.") from None

    def to_dict(self) -> dict[str, Any]:
        version = 3 if self.small_loss else 2 if self.offload or self.tile else 1
        return {
            "format": FORMAT,
            "version": version,
            **{name: getattr(self, name) for name in _FIELDS[version]},
            **({"host_budget": self.host_budget} if self.offload and self.host_budget else {}),
            **({"sizes": [self.sizes.activations, [*map(list, self.sizes.layers)]]} if self.sizes else {}),
            "layers": [_layer_to_dict(layer) for layer in self.layers],
        }

    def describe(self) -> str:
        """A sentence on what the layers keep."""
        counts = collections.Counter(layer.in_words() for layer in self.layers)
        kept = "; ".join(f"{count} keep{'s' * (count == 1)} {what}" for what, count in counts.items())
        loss = ["The loss is the small one."] * self.small_loss
        if not kept:
            return " ".join(["There are no layers to recompute.", *loss])
        sentences = [f"Of {len(self.layers)} layers, {kept}."]
        if self.offload:
            offloading = sum(layer.offloads for layer in self.layers)
            sentences.append(f"{offloading} move {format_bytes(self.host)} of that to the host.")
        if self.tile:
            sentences.append(f"{sum(layer.tiled for layer in self.layers)} run in tiles, as does the final norm.")
        return " ".join([*sentences, *loss])

    def _as_text(self) -> str:
        """A line for each layer."""
        stored = self.to_dict()
        layers = ",\n".join(f"    {json.dumps(layer)}" for layer in stored.pop("layers"))
        fields = "".join(f"  {json.dumps(name)}: {json.dumps(value)},\n" for name, value in stored.items())
        return f'{{\n{fields}  "layers": [\n{layers}\n  ]\n}}\n'

    @functools.cached_property
    def _digest(self) -> str:
        fields = None if self.offload or self.tile else _LAYER_FIELDS_OF_VERSION_1
        rows = [dataclasses.astuple(layer)[:fields] for layer in self.layers]
        return hashlib.sha256(repr([self.weights, *rows, *["small loss"] * self.small_loss]).encode()).hexdigest()[:12]

    @property
    def name(self) -> str:
        return f"plan:{self._digest}"

    def __str__(self) -> str:
        return f"{repr(self)[1:-1]} Use it with ckpt.apply(model, plan), and keep it with plan.save(path)."

    def __repr__(self) -> str:
        return (
            f"<{self.name} for {printable(self.model)} on {printable(self.target)}: "
            f"a peak of {format_bytes(self.peak)} in a budget of "
            f"{format_bytes(self.budget)}, {self.extra_time:.1%} extra time (predicted). {self.describe()}"
            f"{' ' * bool(self.caveat)}{self.caveat}>"
        )


_FIELDS_OF_VERSION_1: dict[str, type] = {
    **dict.fromkeys(("model", "weights", "target"), str),
    **dict.fromkeys(("budget", "peak"), int),
    **dict.fromkeys(("extra_time", "extra_flops"), float),
}
_FIELDS = {1: _FIELDS_OF_VERSION_1, 2: {**_FIELDS_OF_VERSION_1, "host": int, "tile": bool}}
_FIELDS[3] = {**_FIELDS[2], "small_loss": bool}
_LAYER_FIELDS_OF_VERSION_1 = 5


def _layer_to_dict(layer: LayerPlan) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(layer).items() if value or name == "name"}


def _typed(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind and not (kind is float and type(value) is int):
        raise ValueError(f"{what} is {value!r}, not of type {kind.__name__}")
    return value


def _from_dict(stored: dict[str, Any]) -> Plan:
    if stored["version"] not in (1, 2, 3):
        raise ValueError(f"its version is {stored['version']!r}")
    layers = tuple(
        _layer_from_dict(_typed(entry, dict, "a layer")) for entry in _typed(stored["layers"], list, "layers")
    )
    if len({layer.name for layer in layers}) < len(layers):
        raise ValueError("a layer is named twice")
    fields = {name: _typed(stored[name], kind, name) for name, kind in _FIELDS[stored["version"]].items()}
    if "host_budget" in stored:
        fields["host_budget"] = _typed(stored["host_budget"], int, "host_budget")
    if not fields.get("tile") and any(layer.tiled for layer in layers):
        raise ValueError("a layer is tiled, but tile is not true")
    return Plan(layers=layers, sizes=_sizes_from(stored.get("sizes"), len(layers)), **fields)


def _sizes_from(entry: Any, count: int) -> Sizes | None:
    match entry:
        case None:
            return None
        case [int(activations), list(rows)] if len(rows) == count:
            if all([*map(type, _typed(row, list, "a layer's sizes"))] == [int] * 3 for row in rows):
                return Sizes(activations, tuple(map(LayerSizes._make, rows)))
    raise ValueError("sizes is not a number, and three numbers for each layer")


def printable(text: str) -> str:
    """For a message. A file's text may hold a terminal's control codes or line breaks."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _layer_from_dict(entry: dict[str, Any]) -> LayerPlan:
    name = _typed(entry["name"], str, "a layer's name")
    for key in entry.keys() - {field.name for field in dataclasses.fields(LayerPlan)}:
        raise ValueError(f"{name} has the unknown field {key!r}")
    if entry["keeps"] not in _KEEPS:
        raise ValueError(f"{name} keeps {entry['keeps']!r}, which is none of {', '.join(_KEEPS)}")
    fields: dict[str, Any] = {key: _typed(entry.get(key, False), bool, key) for key in ("grouped", "offloads", "tiled")}
    fields |= {key: _value_names(_typed(entry.get(key, []), list, key), name) for key in ("listed", "stays")}
    return LayerPlan(name, entry["keeps"], rebuilds=_typed(entry.get("rebuilds", 0), int, "rebuilds"), **fields)


def _value_names(entries: list[Any], layer: str) -> tuple[ValueName, ...]:
    for value in entries:
        if list(map(type, _typed(value, list, f"a value of {layer}"))) != [str, str, int, int]:
            raise ValueError(f"{layer} lists {value!r}, which is not a module, an operator and two numbers")
    return tuple(map(tuple, entries))
