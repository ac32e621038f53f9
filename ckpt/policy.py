"""A policy as a plain value, and its spelling as text."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ckpt.errors import PolicyError, suggest
from ckpt.sizes import parse_bytes, spell_bytes

_KINDS = ("none", "selective", "full", "uniform", "block", "auto")
_SPELLINGS = "Use auto, auto:BUDGET, none, selective, selective:NAME,..., full, uniform:K or block:K."
_OPTIONS = ("distribute", "tile", "offload")  # each follows a plus sign


@dataclass(frozen=True, repr=False, eq=False)
class Policy:
    """What stays allocated for the backward. Make one with `parse` or `from_args`.

    Equal policies compare equal however they were spelled: `uniform:1` is `full`, and names have no order or case.
    A policy also equals its own text.
    """

    kind: str = "none"
    count: int | None = None
    parts: tuple[str, ...] = ()
    distribute: bool = False
    limit: int | float | None = field(default=None, kw_only=True)  # auto's budget: bytes, or a share of the device
    offload: bool = field(default=False, kw_only=True)
    tile: bool = field(default=False, kw_only=True)
    # flags.py sets this, since it may return a Plan, which is a subclass. Importing any part of ckpt imports flags.py.
    from_args: ClassVar[Callable[[object], Policy]]

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise PolicyError(f"Unknown policy {self.kind!r}.{suggest(str(self.kind), _KINDS)} {_SPELLINGS}")
        if self.limit is not None and self.kind != "auto":
            raise PolicyError(f"{self.kind} takes no budget. Use auto:BUDGET.")
        if self.kind in ("uniform", "block"):
            if self.count is None:
                raise PolicyError(f"{self.kind} needs a number of layers, as in {self.kind}:2.")
            object.__setattr__(self, "count", parse_count(self.count, f"K in {self.kind}:K"))
        elif self.count is not None:
            raise PolicyError(f"{self.kind} takes no count. Use uniform:{self.count} or block:{self.count}.")
        if self.parts and self.kind != "selective":
            raise PolicyError(f"{self.kind} takes no names. Use selective:{','.join(self.parts)}.")
        if self.distribute and self.kind in ("none", "selective", "auto"):
            raise PolicyError(
                f"--distribute-saved-activations splits the layer inputs that full, uniform:K and block:K keep, "
                f"and has no effect under {self.kind}. Use one of those, or drop the flag."
            )
        if self.kind == "none" and (self.offload or self.tile):
            raise PolicyError(
                f"none attaches nothing, so {self._options} would have no effect. Use full{self._options}."
            )
        object.__setattr__(self, "parts", tuple(sorted({part.lower() for part in self.parts})))
        if self.kind == "uniform" and self.count == 1:
            object.__setattr__(self, "kind", "full")
            object.__setattr__(self, "count", None)

    @staticmethod
    def parse(text: str | Policy) -> Policy:
        """Read `auto`, `auto:BUDGET`, `none`, `selective`, `selective:NAME,...`, `full`, `uniform:K` or `block:K`.

        Any of them but `none` may be followed by `+offload` and `+tile`, in either order.
        """
        if isinstance(text, Policy):
            return text
        if not isinstance(text, str):
            raise PolicyError(
                f"A policy is text or a ckpt.Policy, not {type(text).__name__}. {_SPELLINGS} "
                "For parsed flags or a config use ckpt.Policy.from_args(args)."
            )
        spelled = text.strip().lower()
        if spelled.startswith("plan:") or spelled.endswith(".json"):
            raise PolicyError(f"{text!r} names a plan. Read its file with --recompute-plan FILE, or ckpt.Plan.load.")
        spelled, options = _split_options(spelled)
        kind, colon, rest = (piece.strip() for piece in spelled.partition(":"))
        if not colon or kind not in _KINDS:
            return Policy(kind, **options)
        if kind == "auto":
            return Policy(kind, limit=_parse_limit(rest), **options)
        if kind in ("uniform", "block") or rest.isdecimal():
            return Policy(kind, parse_count(rest, f"K in {kind}:K"), **options)
        parts = tuple(split_names(rest))
        if not parts:
            raise PolicyError(f"Nothing follows the colon in {text!r}. {_SPELLINGS}")
        return Policy(kind, parts=parts, **options)

    @property
    def _options(self) -> str:
        return "".join(f"+{option}" for option in _OPTIONS if getattr(self, option))

    @property
    def name(self) -> str:
        """What `parse` reads, and what reports and messages call it."""
        detail = ",".join(self.parts) or self.count or _spell_limit(self.limit)
        return self.kind + (f":{detail}" if detail else "") + self._options

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)

    def __eq__(self, other: object) -> bool:
        return self.name == f"{other}" if isinstance(other, Policy | str) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Policy.parse({self.name!r})"


def _split_options(text: str) -> tuple[str, dict[str, Any]]:
    first, *options = (piece.strip() for piece in re.split(r"\+(?!\d)", text))  # the sign of a number stays
    if first in _OPTIONS or (options and not first):
        added = "".join(f"+{option}" for option in (first, *options) if option)
        raise PolicyError(f"{text!r} does not say what to keep. Put a policy first, as in full{added}.")
    for option in options:
        if option not in _OPTIONS:
            raise PolicyError(
                f"Unknown option {'+' + option!r} in {text!r}.{suggest(option, _OPTIONS)} A policy may be followed by "
                "+offload and +tile, as in uniform:2+tile+offload."
            )
        if options.count(option) > 1:
            raise PolicyError(f"+{option} is given twice in {text!r}. Keep one.")
    return first, dict.fromkeys(options, True)


def _parse_limit(text: str) -> int | float:
    if share := re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{0,4})?)\s*%", text):
        if not 0 < float(share[1]) <= 100:
            raise PolicyError(f"A share of the device is above 0% and at most 100%, not {text}. Use auto:80%.")
        return float(share[1]) / 100
    try:
        nbytes = parse_bytes(text, "The budget in auto:BUDGET")
    except ValueError as error:
        raise PolicyError(f"{error} A share of the device is written auto:80%.") from None
    if nbytes < 1024:
        raise PolicyError(
            f"auto:{text} would be a budget of {nbytes} bytes. Give a unit, as in auto:70GiB or auto:80%."
        )
    return nbytes


def _spell_limit(limit: int | float | None) -> str:
    return "" if limit is None else spell_bytes(limit) if isinstance(limit, int) else f"{100 * limit:.7g}%"


def parse_count(value: object, what: str) -> int:
    """A number of layers, given as a number or as text."""
    if not re.fullmatch(r"[+-]?[0-9]{1,18}(\.0*)?", spelled := str(value).strip()):
        raise PolicyError(f"{what} must be a whole number of layers, such as 2, not {value!r}.")
    count = int(spelled.partition(".")[0])
    if count < 1:
        raise PolicyError(f"{what} must be at least 1, not {count}. To recompute nothing use the policy none.")
    return count


def split_names(text: str) -> list[str]:
    return [name for name in re.split(r"[,\s]+", text) if name]
