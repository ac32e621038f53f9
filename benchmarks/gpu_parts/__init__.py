"""The parts of `python -m benchmarks.gpu`.

Each part has a function `cases(device)`, which names its cases and runs none. On a CPU they are small: that is the dry
run. A case returns its figures, ready for JSON. Two keys are special: `skipped` says why the case could not run, and
`problems` lists the promises that it found broken, which makes the script fail.
"""

from collections.abc import Callable
from typing import Any

Case = Callable[[], dict[str, Any]]
Cases = dict[str, Case]
