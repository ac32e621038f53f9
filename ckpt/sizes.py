"""Numbers of bytes as text, in both directions."""

from __future__ import annotations

import numbers
import re
from fractions import Fraction

_SIZE = re.compile(r"(\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(e\+?\d{1,2})?\s*(?:([kmgt])(ib?|b)?|b|bytes?)?")


def parse_bytes(size: object, what: str, least: int = 1) -> int:
    """`GB` is 10⁹ bytes. `GiB`, `Gi` and a bare `g` are 2³⁰."""
    number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    match = _SIZE.fullmatch(str(size).strip().lower()) if number or isinstance(size, str) else None
    if match is not None:
        digits, exponent, prefix, suffix = match.groups()
        unit = (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1) if prefix else 1
        if (nbytes := int(Fraction(digits.replace("_", "") + (exponent or "")) * unit)) >= least:
            return nbytes
    raise ValueError(f"{what} must be a number of bytes above 0, or a size such as 70GiB, 70 GB or 70g, not {size!r}.")


def spell_bytes(nbytes: int) -> str:
    """Briefly, and so that `parse_bytes` gives the same number back."""
    units = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "": 1}
    return next(f"{nbytes // size}{unit}" for unit, size in units.items() if nbytes % size == 0)


def format_bytes(nbytes: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes:.0f} B"
