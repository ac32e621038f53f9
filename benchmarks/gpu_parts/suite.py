"""The tests marked `gpu`, in three shares, so that each ends in time."""

import collections
import functools
import importlib.util
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from benchmarks.gpu_parts import Cases

ROOT = Path(__file__).parent.parent.parent
SECONDS = 440
_MODELS = ["tests/engine/test_architectures.py", "tests/engine/test_operators.py"]
_RANKS = ["tests/ranks"]
_WORKERS = ["-n", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
SHARES = {
    "tests": ["tests", *(f"--ignore={path}" for path in _MODELS + _RANKS)],
    "tests-models": _MODELS,
    "tests-ranks": _RANKS,
}


def run_pytest(arguments: list[str]) -> dict[str, Any]:
    problems = []
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={results}", *arguments]
        process = subprocess.Popen(command, cwd=ROOT)
        try:
            process.wait(SECONDS)
        except subprocess.TimeoutExpired:
            problems.append(f"The tests were stopped after {SECONDS} seconds.")
            process.send_signal(signal.SIGINT)  # as at Ctrl-C, pytest still reports the tests that have run
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        entries = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    tests = [entry for entry in entries if entry.get("name")]  # the test that was interrupted has no name
    failed = [test.get("name") for test in tests if test.find("failure") is not None or test.find("error") is not None]
    skips = [reason.get("message") for test in tests for reason in test.iter("skipped")]
    if process.returncode:
        problems.append(f"pytest ended with status {process.returncode}, and {len(failed)} tests failed.")
    return {
        "passed": len(tests) - len(failed) - len(skips),
        "failed": failed,
        "skips": collections.Counter(skips),
        "problems": problems,
    }


def cases(share: str, device: torch.device) -> Cases:
    if device.type == "cuda":
        workers = _WORKERS if importlib.util.find_spec("xdist") else []
        return {"pytest": functools.partial(run_pytest, ["-m", "gpu", *SHARES[share], *workers])}
    if share == "tests":
        return {"pytest": functools.partial(run_pytest, ["tests/memory/test_measure.py", "-k", "counted_by_hand"])}
    return {"pytest": lambda: {"skipped": "the dry run starts pytest only once, in the part `tests`"}}
