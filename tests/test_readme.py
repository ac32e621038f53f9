"""The README's Python runs as pasted, and does what its comments say."""

import re
from pathlib import Path

import ckpt
from tests import toys

README = Path(__file__).parent.parent / "README.md"
FIRST, *LATER = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)


def test_the_snippets_run_in_order_with_no_warning(capsys, recwarn):
    names = {}
    exec(FIRST, names)
    model, status = names["model"], ckpt.status(names["model"])
    assert status.policy.kind == "auto"
    assert toys.paths(model) == {"steady"}
    assert 0 < status.recomputed < status.full_recomputes
    assert "budget 70.00 MiB" in capsys.readouterr().out
    for snippet in LATER:
        exec(snippet, names)
    assert "predicted for h100" in capsys.readouterr().out
    assert ckpt.measure(model, names["step"]).peak <= 60 * 2**20 < ckpt.measure(ckpt.remove(model), names["step"]).peak
    assert not [warning for warning in recwarn if warning.category is ckpt.RecomputeWarning]
