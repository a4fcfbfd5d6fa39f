"""The side-by-side benchmark runs, and its checks of losses and caps can fail. Nothing is timed."""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tiny_llama
from side_by_side import __main__ as bench
from side_by_side import problem, real_results, results, runs, source
from side_by_side.real_problem import Savings
from side_by_side.teams import Machine, OverCapError, Team, Turn
from side_by_side.worker import Job

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="not run: the benchmark needs Linux")
CPU = Machine("cpu", 2, "cpu")


def rows_and_progress(options):
    done = subprocess.run(
        [sys.executable, "-m", "side_by_side", "--dtypes", "float32", *options.split()],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    return rows, done.stderr


@pytest.fixture
def tiny(tmp_path):
    tiny_llama.write_model(tmp_path / "model")
    return source.problem_of(tmp_path / "model", tmp_path, devices=2, rows=1, length=24)


@pytest.mark.long
@on_linux
def test_the_contenders_in_jax_agree():
    sizes = "--layers 1 --width 64 --hidden 64 --vocabulary 128 --rows 1 --length 8"
    short = "--stages 3 --rounds 1 --steps 1 --contenders ours jit"
    rows, _ = rows_and_progress(f"--parts small {sizes} {short}")
    assert [row[0] for row in rows[1:]] == ["| zero_jax", "| plain jit"]
    assert rows[1][-2] == rows[2][-2]  # The last loss.


@pytest.mark.long
@on_linux
def test_the_real_model_runs_under_one_cap_and_is_stopped_under_another(tiny):
    options = f"--model {tiny.folder} --tokens 24 --real-steps 1 --caps 2000 1 --contenders ours"
    (_, roomy, _, tight, _, longest), progress = rows_and_progress(f"--parts real {options}")
    assert 0 < int(roomy[4]) <= 2000
    assert tight[1] == longest[1] == "Does not fit"
    losses = []
    for (ids,) in (tiny.tokens(0, device) for device in range(2)):
        logits = tiny_llama.reference_logits(tiny_llama.TENSORS, ids[:-1])
        losses += [np.log(np.exp(logits).sum(-1)) - logits[range(24), ids[1:]]]
    first = re.search(r"losses of ([\d.]+)", progress)[1]
    assert float(first) == pytest.approx(np.mean(losses), abs=2e-5)


@on_linux
def test_a_process_is_stopped_while_it_is_over_its_cap(tiny, tmp_path):
    stand_in = tmp_path / "python"
    code = "print('{\"imported\": 0}', flush=True); x = b'x' * 2**27; input(); input()"
    stand_in.write_text(f"#!{sys.executable}\n{code}\n")
    stand_in.chmod(0o755)
    job = Job(tiny, problem.Entry(problem.OURS, 3, "float32"), Savings(), 2**26)
    with contextlib.closing(Team(str(stand_in), job, CPU)) as team, pytest.raises(OverCapError):
        team.take(1)


def test_devices_read_the_text_in_turn(tiny):
    rows = [tiny.tokens(step, device) for step in range(2) for device in range(2)]
    np.testing.assert_array_equal(np.concatenate(rows, None), np.load(tiny.text)[:100])


@pytest.mark.parametrize("loss", [1.001, float("nan")])
def test_a_contender_that_strays_is_named(loss):
    losses = {problem.PLAIN: 1.0, problem.OURS: 1.00001, "FSDP2": loss, problem.ALONE: 5.0}
    records = {name: results.Record(losses=[2.0, x]) for name, x in losses.items()}
    assert results.disagreements(records, "float32") == ["FSDP2"]


def test_bfloat16_is_left_out_on_a_cpu_that_lacks_it(capsys):
    assert bench.usable_dtypes(None, CPU, "flags : avx2 avx512_bf16") == ["bfloat16", "float32"]
    assert bench.usable_dtypes(None, Machine("gpu", 1, ""), "") == ["bfloat16", "float32"]
    assert bench.usable_dtypes(["bfloat16"], CPU, "flags : avx2") == ["bfloat16"]
    assert not capsys.readouterr().out
    assert bench.usable_dtypes(None, CPU, "flags : avx2 avx512f") == ["float32"]
    assert "no instructions" in capsys.readouterr().out


def run_of(checkpointed, peak, seconds=1.0):
    return runs.Run(Savings(checkpointed), Turn([9.0, seconds], [1.0, 1.0], peak, ""))


def test_a_peer_checkpoints_no_more_than_its_cap_needs():
    fast, lean = run_of(0, 400, 1.0), run_of(30, 100, 2.0)
    assert runs.fewest_checkpoints(fast, lean, 255).checkpointed == 15
    assert [runs.fewest_checkpoints(fast, lean, cap) for cap in (99, 105, 400)] == [None] * 3
    assert [runs.fastest([fast, lean], cap) for cap in (99, 399, 400)] == [None, lean, fast]


@pytest.mark.parametrize("limit", [8, 11, 16, 37, 100])
@pytest.mark.parametrize("slope", [0, 3])
def test_the_search_ends_between_a_row_that_ran_and_one_that_did_not(limit, slope):
    def peak_at(length):
        return 1000 + slope * (length - limit) if length <= limit else None

    found = runs.Longest({8: peak_at(8)})
    found.search(peak_at, cap=1000, guess=16, unit=2, tries=20)
    assert (found.ran, found.stopped) == (limit // 2 * 2, limit // 2 * 2 + 2)


def test_mfu_is_given_for_a_known_chip(tiny):
    tiny, best = dataclasses.replace(tiny, length=2048), {problem.OURS: run_of(0, 1)}
    matrices = sum(x.size for x in tiny_llama.TENSORS.values() if x.ndim == 2)
    attention = 3 * 2 * 2 * tiny.layers * tiny.heads * tiny.head_size * 2048 // 2
    best[problem.OURS] = run_of(0, 1, seconds=2048 * (6 * matrices + attention) / 989e12 * 4)
    h100, all_runs = Machine("gpu", 2, "NVIDIA H100 80GB HBM3"), {x: [y] for x, y in best.items()}
    header, _, row = real_results.speeds(best, all_runs, tiny, h100, "bfloat16")
    assert (header.split(" | ")[3], row.split(" | ")[3]) == ("MFU", "25.0%")
