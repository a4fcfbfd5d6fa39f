"""The side-by-side benchmark runs, and its check of the losses can fail. Nothing is timed."""

import os
import subprocess
import sys

import pytest
from side_by_side import problem, results


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="not run: the benchmark needs Linux")
def test_the_contenders_in_jax_agree():
    tiny = "--layers 1 --width 64 --hidden 64 --vocabulary 128 --rows 1 --length 8"
    short = "--stages 3 --dtypes float32 --rounds 1 --steps 1 --contenders ours jit"
    done = subprocess.run(
        [sys.executable, "-m", "side_by_side", *tiny.split(), *short.split()],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    assert [row[0] for row in rows[1:]] == ["| zero_jax", "| plain jit"]
    assert rows[1][-2] == rows[2][-2]  # The last loss.


@pytest.mark.parametrize("loss", [1.001, float("nan")])
def test_a_contender_that_strays_is_named(loss):
    losses = {problem.PLAIN: 1.0, problem.OURS: 1.00001, "FSDP2": loss, problem.ALONE: 5.0}
    records = {name: results.Record(losses=[2.0, x]) for name, x in losses.items()}
    assert results.disagreements(records, "float32") == ["FSDP2"]
