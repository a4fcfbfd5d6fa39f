"""`make check-hardware` on the CPU: it says so, catches wrong numbers, and outlives its checks."""

import dataclasses
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import types

import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from check_hardware import __main__ as command
from check_hardware import agreement, costs, one_chip, runner
from check_hardware.machine import Machine
from check_hardware.results import Report, Result
from check_hardware.runner import Check
from helpers import mesh, normal
from manual import ROOT

import zero_jax
from pallas_kernels import _formats

pytestmark = pytest.mark.long

CPU = Machine("cpu", "cpu", 2)
H100 = Machine("gpu", "NVIDIA H100 80GB HBM3", 1, 60 * 2**30, kernels="gpu")
T4 = Machine("gpu", "Tesla T4", 1, 11 * 2**30, "float32")
V5E = Machine("tpu", "TPU v5 lite", 8, 15 * 2**30, kernels="tpu")
MIB = 2**20


def test_the_make_target_runs_small_on_the_cpu_and_says_so(tmp_path):
    only = "'numbers: offload all' 'memory: stage 3' 'speed: stage 3' int4 gather"
    options = f"ARGS=--output {tmp_path}/out.json --only {only}"
    done = subprocess.run(
        ["make", "check-hardware", f"PYTHON={sys.executable}", "ACCELERATOR=", options],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PIP_NO_INDEX": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "No GPU or TPU was used. This is a small run on 2 simulated CPU" in done.stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["ok"], report["machine"]["software"]["jax"]) == (True, jax.__version__)
    rows = [line.split("|")[1:3] for line in done.stdout.splitlines() if line.startswith("| ")]
    statuses = {name: result["status"] for name, result in report["results"].items()}
    assert {name.strip(): status.strip() for name, status in rows[1:]} == statuses
    assert list(statuses.values()).count("passed") == 4
    assert list(statuses.values()).count("timed") == 3


def passes():
    return Result("passed", str(os.getpid()))


def raises():
    print("A line from the driver", file=sys.stderr)
    raise ValueError("The first line\nand more")


def crashes():
    os.kill(os.getpid(), signal.SIGKILL)


def is_wrong():
    return Result("failed", "off", {"error": float("nan")})


def sees(path):
    return Result("passed", json.loads(path.read_text())["results"]["first"]["status"])


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on the given checks, and returns its exit code and the results."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")

    def run(checks, *options):
        monkeypatch.setattr(command, "checks_for", lambda machine: checks)
        code = command.main(["--output", str(tmp_path / "out.json"), *options])
        text = (tmp_path / "out.json").read_text()
        return code, json.loads(text, parse_constant=pytest.fail)["results"]

    return run


def test_a_failure_costs_no_other_check(run, tmp_path, capsys):
    functions = {
        "first": passes,
        "wrong": is_wrong,
        "same process": passes,
        "raises": raises,
        "crashes": crashes,
        "written so far": functools.partial(sees, tmp_path / "out.json"),
        "later": passes,
    }
    checks = [*(Check(*x) for x in functions.items()), Check("fresh", passes, fresh=True)]
    code, results = run(checks)
    said = {name: result["summary"] for name, result in results.items()}
    assert code == 1
    assert "FAILED: 5 passed, 3 failed." in capsys.readouterr().out
    assert said["raises"] == "ValueError: The first line"
    assert "A line from the driver\nTraceback" in results["raises"]["log"]
    assert said["crashes"] == "the process crashed with exit code -9"
    assert said["written so far"] == "passed"
    assert said["first"] == said["same process"]
    for name in ("first", "later", "fresh"):  # Three processes, and none still holds a device.
        with pytest.raises(ProcessLookupError):
            os.kill(int(said[name]), 0)
    assert len({said["first"], said["later"], said["fresh"]}) == 3


def test_a_hang_is_stopped_and_the_budget_ends_the_run(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    hangs = Check("hangs", functools.partial(time.sleep, 3600))
    with runner.Worker(time.monotonic() + 3600) as worker:
        worker.start()
        with monkeypatch.context() as patch:
            patch.setattr(runner, "LONGEST", 1)
            assert dict(worker.run([hangs]))["hangs"].summary == "stopped after 1 s: it may hang"
        worker.start()
        worker._deadline = time.monotonic() + 1
        results = dict(worker.run([hangs, Check("too late", passes)]))
    assert {name: x.status for name, x in results.items()} == {"hangs": "not run"}
    assert not Report("", CPU, results).ok


@pytest.mark.parametrize(
    ("platforms", "options", "cause"),
    [("absent", [], "backend 'absent'"), ("cpu", ["--accelerator"], "sees only the CPU")],
)
def test_a_missing_accelerator_is_reported(run, monkeypatch, platforms, options, cause):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    code, results = run([Check("first", passes)], *options)
    assert (code, list(results)) == (1, ["start"])
    assert cause in results["start"]["summary"]


@pytest.mark.parametrize(
    ("optional", "code", "status"), [(True, 0, "skipped"), (False, 1, "not run")]
)
def test_only_an_optional_check_may_be_left_out(run, monkeypatch, optional, code, status):
    monkeypatch.setattr(runner.Worker, "start", lambda _: CPU)
    found, results = run([Check("late", passes, optional=optional)], "--seconds=1")
    assert (found, results["late"]["status"]) == (code, status)


@pytest.mark.parametrize(("asked", "kept"), [("cuda", "cuda,cpu"), ("tpu,cpu",) * 2, (None, None)])
def test_the_cpu_stays_available_for_the_reference(asked, kept):
    jax.config.update("jax_platforms", asked)
    try:
        kernels.keep_the_cpu()
        assert jax.config.jax_platforms == kept
    finally:
        jax.config.update("jax_platforms", "cpu")


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "dtype", "own"),
    [
        ("gpu", "Tesla T4", "7.5", "float32", None),
        ("gpu", "NVIDIA A100-SXM4-80GB", "8.0", "bfloat16", None),
        ("gpu", "NVIDIA B200", "10.0", "bfloat16", "gpu"),
        ("gpu", "AMD Instinct MI300X", "gfx942", "bfloat16", None),
        ("tpu", "TPU v5 lite", None, "bfloat16", "tpu"),
    ],
)
def test_what_a_device_can_do(platform, kind, capability, dtype, own):
    device = types.SimpleNamespace(platform=platform, device_kind=kind)
    if capability:
        device.compute_capability = capability
    machine = Machine.of(device, 1, None)
    assert (machine.dtype, machine.kernels) == (dtype, own)


def test_the_checks_suit_the_machine():
    h100, t4, v5e = ({x.name: x for x in command.checks_for(m)} for m in (H100, T4, V5E))
    assert {"numbers: stage 0", "numbers: fp8, gpu", "speed: int4, gpu"} <= set(h100)
    assert h100["collectives"].run().status == "skipped"
    assert t4["numbers: bfloat16, 2 micro-batches"].run().status == "skipped"
    assert not any("gpu" in name for name in t4)
    required = [name for name, check in v5e.items() if not check.optional]
    assert required[-2:] == ["numbers: gather, tpu_ring", "speed: gather, tpu_ring"]
    assert [x["memory: stage 3"].fresh for x in (h100, t4, v5e)] == [False, True, True]


@pytest.mark.parametrize("factor", [1.002, np.nan])
def test_a_wrong_gradient_fails(monkeypatch, factor):
    right = zero_jax.Zero.value_and_grad

    def wrong(*args, **options):
        def grad_fn(params, tokens):
            loss, grads = right(*args, **options)(params, tokens)
            grads["params"]["norm"]["scale"] *= factor
            return loss, grads

        return grad_fn

    monkeypatch.setattr(zero_jax.Zero, "value_and_grad", wrong)
    assert agreement.training(CPU, {"stage": 2, "mesh": mesh(data=2)}).status == "failed"


def test_a_step_on_disk_passes_and_leaves_no_file(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    found = one_chip.training(CPU, {"stage": 3, "offload": "disk", "mesh": mesh(data=2)})
    assert (found.status, list(tmp_path.iterdir())) == ("passed", [])


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.01, "failed")])
def test_a_base_that_the_devices_decode_wrongly_fails(monkeypatch, factor, status):
    def spoil(path, x):
        return x * factor if "scales" in jax.tree_util.keystr(path) else x

    shard = zero_jax.Zero.shard
    monkeypatch.setattr(
        zero_jax.Zero, "shard", lambda zero, tree: shard(zero, jax.tree.map_with_path(spoil, tree))
    )
    assert one_chip.qlora(CPU, "nf4", {"stage": 3, "mesh": mesh(data=2)}).status == status


def test_a_peak_that_grows_with_depth_fails(monkeypatch):
    """On a stand-in for the allocator. The step runs at one depth, to spare a compile."""
    assert one_chip.depth(CPU).status == "skipped"
    monkeypatch.setattr(costs, "allocator", lambda: {"bytes_in_use": 0, "peak_bytes_in_use": 0})
    monkeypatch.setattr(costs, "peak_of", lambda step, _: step())
    assert 0 < one_chip._peak(CPU, 2) < np.log(CPU.problem.vocabulary)  # The second step's loss.
    a_layer = 128 * (4 * 128 + 3 * 256)
    for bytes_a_weight, status in [(0.1, "passed"), (2, "failed")]:
        monkeypatch.setattr(one_chip, "_peak", lambda _, n, x=bytes_a_weight: x * n * a_layer)
        assert one_chip.depth(CPU).status == status


def _with_codes(change):
    return lambda q: dataclasses.replace(q, values=change(q.values))


@pytest.mark.parametrize(
    ("spoil_codes", "spoil_values", "named"),
    [
        (_with_codes(lambda x: x.at[5, 0].add(1)), lambda x: x, "^quantize"),
        (lambda q: q, lambda x: x.at[(0,) * x.ndim].set(jnp.nan), "^dequantize"),
        (lambda q: q, lambda x: x * 1.02, "^dequantize"),
    ],
)
def test_a_wrong_kernel_fails(monkeypatch, spoil_codes, spoil_values, named):
    pack, unpack = right = kernels.codec("int8", "reference")
    wrong = lambda x: spoil_codes(pack(x)), lambda q: spoil_values(unpack(q))
    monkeypatch.setattr(kernels, "codec", lambda _, name: right if name == "reference" else wrong)
    with pytest.raises(kernels.WrongNumbers, match=named):
        agreement.codec(CPU, "int8", "gpu")


@pytest.mark.parametrize("format", kernels.FORMATS)
def test_a_kernel_that_breaks_ties_the_other_way_passes(monkeypatch, format):
    """A GPU divides to within two units in the last place, and bfloat16 has many exact ties."""
    right, (pack, unpack) = kernels.codec(format, "reference"), kernels.codec(format, "auto")
    codes_of = _formats.codes_of

    def coarse(x, **options):
        with monkeypatch.context() as patch:
            patch.setattr(_formats, "codes_of", lambda x, *rest: codes_of(x * (1 - 4e-7), *rest))
            return pack(x, **options)

    x = normal(0, *kernels.SHAPES[0]).astype(jnp.bfloat16)
    assert np.any(coarse(x).values != right[0](x).values)
    other = coarse, unpack
    monkeypatch.setattr(kernels, "codec", lambda _, name: right if name == "reference" else other)
    assert agreement.codec(CPU, format, "gpu").status == "passed"


def test_a_gather_in_the_wrong_order_fails(monkeypatch):
    right = kernels.gather
    monkeypatch.setattr(
        kernels, "gather", lambda *args: lambda x: jnp.roll(right(*args)(x), 256, 0)
    )
    with pytest.raises(kernels.WrongNumbers, match="gather"):
        kernels.check_gather(mesh(data=2), "int8", "reference")


@pytest.mark.parametrize("reserves", [False, True], ids=["gpu", "tpu"])
@pytest.mark.parametrize(
    ("temporaries", "status"), [(300, "passed"), (500, "failed"), (100, "failed")]
)
def test_the_peak_is_the_steps_own_and_must_match_the_plan(
    monkeypatch, reserves, temporaries, status
):
    """On a stand-in for the allocator, whose mark something else has set higher than the step's."""
    stats, held = {"peak_bytes_in_use": 0, "peak_bytes_reserved": 0}, [70 * MIB]

    def use(size=0):
        stats["bytes_in_use"] = sum(held)
        stats["peak_bytes_in_use"] = max(stats["peak_bytes_in_use"], sum(held) + size)
        return dict(stats)

    class Training:
        def __init__(self, *_):
            held.append(100 * MIB)
            use(900 * MIB)

        def step(self):
            stats["peak_bytes_reserved"] = temporaries * MIB * reserves
            use(temporaries * MIB * (not reserves))

        def resident_bytes(self):
            return 100 * MIB

    def device_put(x, device):
        held.append(x.nbytes)
        return types.SimpleNamespace(delete=held.pop)

    plan = types.SimpleNamespace(parts={"params": 20 * MIB, "optimizer": 80 * MIB}, peak=400 * MIB)
    monkeypatch.setattr(costs, "planned", lambda *_: plan)
    monkeypatch.setattr(costs, "allocator", use)
    monkeypatch.setattr(costs, "Training", Training)
    monkeypatch.setattr(jax, "device_put", device_put)
    result = costs.memory(H100, {"stage": 3})
    assert (result.status, result.figures["peak"]) == (status, (100 + temporaries) * MIB)
