"""The formula, against the ZeRO paper, real buffers and compiled steps."""

import json

import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import device_bytes, mesh, train_step

from zero_jax import Zero, estimate, report

# Table 1 of the paper, in GB: stages 1, 2 and 3 of each model. Some cells are truncated.
TABLE = """
1 120 120 120 2048 2048 2048 16000 16000 16000
4 52.5 41.3 30 896 704 512 7000 5500 4000
16 35.6 21.6 7.5 608 368 128 4750 2875 1000
64 31.4 16.6 1.88 536 284 32 4187 2218 250
256 30.4 15.4 0.47 518 263 8 4046 2054 62.5
1024 30.1 15.1 0.12 513 257 2 4011 2013 15.6
"""


def test_the_papers_table():
    columns = [(weights, stage) for weights in (7.5e9, 128e9, 1e12) for stage in (1, 2, 3)]
    for devices, *cells in map(str.split, TABLE.strip().splitlines()):
        for (weights, stage), cell in zip(columns, cells, strict=True):
            last_digit = 10.0 ** -len(cell.partition(".")[2])
            off = estimate(weights, int(devices), stage).total / 1e9 - float(cell)
            assert -last_digit / 1.999 <= off < last_digit
    assert estimate(7.5e9, 64, 0).total == 120e9


PARAMS = {"a": np.ones((256, 1024), np.float32), "b": np.ones((1024, 256), np.float32)}
PARAMS["bias"] = np.ones(1024, np.float32)
WEIGHTS = 2 * 256 * 1024 + 1024
TWO = {"shard_axes": ("data", "secondary")}
ZEROPP = {"quantize_weights": "int8", "quantize_grads": "int4"}


def loss(params, x):
    return jnp.sin(jnp.tanh(x @ params["a"] + params["bias"]) @ params["b"]).mean()


@pytest.mark.parametrize(
    ("stage", "sizes", "options", "same"),
    [
        *((stage, {}, {}, {}) for stage in range(4)),
        (3, {}, {"min_size": 2000}, {"whole": 1024}),
        (3, {"replica": 2, "data": 4}, {"replica_axes": "replica"}, {"replicas": 2}),
        (2, {}, {"offload": "optimizer"}, {"offload": "optimizer"}),
        (3, {}, {"offload": "all"}, {"offload": "all"}),
        (
            3,
            {"data": 4, "model": 2},
            {"model_specs": lambda path, shape: jax.P("model")},
            {"tensor_parallel": 2},
        ),
    ],
)
@pytest.mark.parametrize(("dtype", "moments"), [(jnp.bfloat16, 2), (jnp.float32, 1)])
def test_real_buffers(stage, sizes, options, same, dtype, moments):
    zero = Zero(stage, mesh(**sizes), reduce_dtype=dtype, **options)
    params = zero.shard(PARAMS, dtype)
    state = zero.optimizer(optax.adam(1.0) if moments == 2 else optax.lion(1.0)).init(params)
    grads = jax.tree.map(
        lambda w, spec: jax.device_put(w.astype(dtype), jax.NamedSharding(zero.mesh, spec)),
        PARAMS,
        zero.specs(params).grads,
    )
    arrays = jax.tree.leaves((params, state, grads))
    on_host = [x for x in arrays if x.sharding.memory_kind == "pinned_host"]
    host = device_bytes(on_host) if on_host else 0
    found = estimate(
        WEIGHTS, 8, stage, param_dtype=dtype, reduce_dtype=dtype, moments=moments, **same
    )
    assert found.total == pytest.approx(device_bytes(arrays) - host, rel=0.03)
    assert found.host == pytest.approx(host, rel=0.03)


@pytest.mark.parametrize(
    ("stage", "sizes", "options", "same", "microbatches"),
    [
        (0, {}, {}, {}, 1),
        (1, {}, {}, {}, 2),
        (1, {}, {"offload": "optimizer"}, {"offload": "optimizer"}, 2),
        (2, {}, {}, {}, 2),
        (3, {"replica": 2, "data": 4}, {"replica_axes": "replica"}, {"replicas": 2}, 2),
        (
            3,
            {"data": 2, "secondary": 4},
            TWO | ZEROPP | {"secondary_axes": "secondary"},
            ZEROPP | {"secondary_size": 4},
            1,
        ),
    ],
)
def test_compiled_traffic(stage, sizes, options, same, microbatches):
    zero = Zero(stage, mesh(**sizes), **options)
    params, tx = zero.shard(PARAMS), zero.optimizer(optax.sgd(1.0, momentum=0.9))
    # The input's gradient is needed too, or the first weight would not be gathered again.
    grad_fn = zero.value_and_grad(
        lambda p, x: loss(p, x * p["bias"][:256]), microbatches=microbatches
    )
    args = params, tx.init(params), zero.shard_batch(np.ones((16, 256), np.float32))
    dtypes = {"param_dtype": jnp.float32, "reduce_dtype": jnp.float32}
    expected = estimate(WEIGHTS, 8, stage, microbatches=microbatches, **dtypes, **same).traffic
    found = report(zero, train_step(grad_fn, tx), *args, compiler_options=hlo.LEAN)
    # The formula gathers every weight twice, but the last may still be gathered from its first use.
    axis = "secondary" if "secondary" in sizes else "data"
    last = PARAMS["b"].size * (1 + 4 / 128 if "quantize_weights" in options else 4)
    spared = microbatches * last * (1 - 1 / sizes[axis]) if stage == 3 else 0
    fewer = expected | {axis: expected[axis] - spared}
    assert found.traffic in [pytest.approx(x, rel=0.03) for x in (expected, fewer)]


def test_secondary_shards_and_frozen_weights():
    assert estimate(1024, 16, 3, secondary_size=4).secondary == 2 * 1024 / 4
    assert estimate(1024, 16, 3, secondary_size=4, quantize_weights="int8").secondary == 264
    assert estimate(1000, 1, 0, trainable=10).total == 2 * 1000 + 14 * 10


def test_the_disk_has_the_gradients_too_and_at_stage_3_the_params():
    found = [estimate(1000, 4, stage, offload="disk") for stage in (2, 3)]
    assert [(x.total, x.host, x.disk) for x in found] == [(2000, 0, 14_000 / 4), (0, 0, 16_000 / 4)]


def test_it_prints_and_converts():
    found = estimate(7.5e9, 64, 3)
    assert "total        1.75 GiB" in str(found)
    assert "1.75 GiB</td>" in found._repr_html_()
    assert json.loads(found.to_json())["total"] == 1.875e9


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (("7B", 8, 3), {}, "n_params must be a number"),
        ((float("nan"), 8, 3), {}, "n_params must be between"),
        ((1e9, 0, 3), {}, "devices must be a whole number"),
        ((1e9, 8, 4), {}, "stage must be 0, 1, 2 or 3"),
        ((1e9, 8, 3), {"replicas": 3}, "a multiple of replicas"),
        ((1e9, 8, 3), {"trainable": 2e9}, "trainable must be between"),
        ((1e9, 8, 3), {"param_dtype": int}, "floating-point"),
        ((1e9, 8, 2), {"quantize_weights": "int8"}, "Use stage=3"),
        ((1e9, 8, 2), {"offload": "nvme"}, "offload must be"),
    ],
)
def test_bad_input(args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimate(*args, **options)
