"""The GPU script's dry run, so that it cannot rot between GPUs."""

import json
import subprocess
import sys
from pathlib import Path


def test_the_gpu_script_runs_on_a_cpu(tmp_path):
    output = tmp_path / "gpu.json"
    command = [sys.executable, "-m", "benchmarks.gpu", "--dry-run", "--output", output]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    results = json.loads(output.read_text())
    assert results["versions"]["torch"]
    assert results["tests"]["passed"] > 0
    case = {(row["attention"], row["policy"]): row for row in results["field_case"]}
    assert case["unfused", "selective:core_attn"]["activations"] < case["unfused", "none"]["activations"]
    assert case["fused", "selective:core_attn"]["findings"] == ["fused-attention"]
    assert all(abs(row["predicted_peak"] / row["peak"] - 1) < 0.03 for row in case.values())
    for rows in results["peers"].values():
        ratios = {row["name"]: row for row in rows}
        assert ratios["ckpt full"]["peak"] <= ratios["torch checkpoint"]["peak"] < 1
