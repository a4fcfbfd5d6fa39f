"""`plan` and `report` read what the real compilers make. Nothing is run."""

import jax
import jax.numpy as jnp
import optax
import pytest
import targets

from zero_jax import Zero, estimate, plan, report
from zero_jax._core.chips import memory_of
from zero_jax._planning.candidates import ON_DISK

WIDTH, LAYERS = 1024, 4
STACKS = [jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), jnp.bfloat16)] * 2
WEIGHTS = 2 * LAYERS * WIDTH**2


def loss(stacks, x):
    def layer(x, w):
        return jnp.tanh(x @ w[0]) @ w[1], None

    return jax.lax.scan(layer, x, stacks)[0].astype(jnp.float32).mean()


def rows(count):
    return jax.ShapeDtypeStruct((count, WIDTH), jnp.bfloat16)


@pytest.mark.parametrize(
    "name",
    [
        "v4-16",
        "v5e-1",
        "v5e-16",
        "v5p-16",
        "v6e-8",
        "tpu7x-8",
        "8xH100",
        "16xH100",
        "2xA100",
        "8xB200",
    ],
)
def test_plan_agrees_with_the_formula(name):
    devices = targets.need(name).count
    settings = [{"stage": 3, "reduce_dtype": jnp.bfloat16, "activation_memory": None}]
    found = plan(STACKS, loss, optax.sgd(1.0), name, batch=rows(128 * devices), settings=settings)
    (candidate,), expected = found.candidates, estimate(WEIGHTS, devices, 3, moments=0)
    assert (candidate.source, candidate.fits) == ("compiler", True)
    held = candidate.parts["params"] + candidate.parts["optimizer"]
    assert held == pytest.approx(expected.params + expected.optimizer, rel=0.03)
    # Some TPUs all-reduce so small a gradient, which makes four passes of the three.
    sent, three_passes = sum(candidate.traffic.values()), sum(expected.traffic.values())
    assert sent in [pytest.approx(three_passes * n / 3, rel=0.05) for n in (3, 4)]


@pytest.mark.parametrize("chip", ["T4", "L4", "A10G", "RTX3090", "RTX4090", "A100-40GB"])
def test_a_share_is_raised_only_if_needed_and_auto_then_has_the_plans_budget(chip, monkeypatch):
    target = targets.need(chip)
    params = {"table": rows(target.memory // (2 * WIDTH)), "trained": rows(WIDTH)}
    tokens = jax.ShapeDtypeStruct((8,), jnp.int32)

    def loss(params, tokens):
        return (params["table"][tokens] @ params["trained"]).astype(jnp.float32).mean()

    options = {"batch": tokens, "settings": [{"stage": 0}], "wrt": "trained"}
    found = plan(params, loss, optax.sgd(1.0), chip, **options)
    best = found.recommended
    assert found.memory == memory_of(target.mesh()) < best.peak <= best.memory
    for name, value in best.environment.items():
        monkeypatch.setenv(name, value)
    assert memory_of(target.mesh()) == best.memory


def test_the_formula_for_offload_is_near_the_compiler_and_the_disk_is_labelled():
    targets.need("L4")
    stacks = [jax.ShapeDtypeStruct((32, WIDTH, WIDTH), jnp.bfloat16)] * 2
    settings = [{"stage": 3, "offload": "all"}, ON_DISK]
    host, disk = plan(
        stacks, loss, optax.adam(1.0), "L4", batch=rows(8), settings=settings
    ).candidates
    weights = 64 * WIDTH**2
    assert host.host == disk.disk == pytest.approx(18 * weights, rel=0.02)
    assert (host.disk, disk.host, host.peak) == (0, 0, disk.peak)
    assert host.peak < 4 * weights  # The gradients alone would be that.
    assert "standing for the disk" in disk.note


def test_a_t4_is_told_that_it_has_no_bfloat16_attention():
    def attention(w, x):
        return jax.nn.dot_product_attention(*[(x @ w).reshape(1, -1, 8, 128)] * 3).sum()

    targets.need("T4")
    with pytest.raises(ValueError, match="Tesla T4 has no bfloat16 matmul"):
        plan(rows(WIDTH), attention, optax.sgd(1.0), "T4", batch=rows(8))


def test_activations_that_do_not_fit():
    targets.need("v5e-8")
    found = plan(
        STACKS,
        loss,
        optax.sgd(1.0),
        "v5e-8",
        batch=rows(2**23),
        settings=[{"stage": 3, "activation_memory": None}],
    )
    (candidate,) = found.candidates
    assert (candidate.source, candidate.fits, found.recommended) == ("compiler", False, None)
    assert candidate.peak > found.memory


SPARSE_CORES = {
    "xla_tpu_enable_sparse_core_collective_offload_all_gather": True,
    "xla_tpu_enable_sparse_core_collective_offload_reduce_scatter": True,
}
# Those in docs/performance.md.
FLAGS = {
    "v4": {"xla_enable_async_all_gather": True},
    "v5e": {},
    "v5p": SPARSE_CORES,
    "v6e": SPARSE_CORES,
    "h100": {},
}


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="not compiled: the flags are 0.12's")
@pytest.mark.parametrize("chip", FLAGS)
def test_flags_for_overlap(chip):
    @jax.checkpoint
    def layer(x, matrices):
        for w in matrices:
            x = jnp.tanh(x @ w)
        return x, None

    zero = Zero(3, targets.mesh(chip), reduce_dtype=jnp.bfloat16, activation_memory=None)
    step = zero.value_and_grad(lambda p, x: jax.lax.scan(layer, x, p)[0].astype(float).mean())
    params = zero.shard([jax.ShapeDtypeStruct((4, 2048, 2048), jnp.bfloat16)] * 4)
    args = params, zero.shard_batch(jax.ShapeDtypeStruct((8192, 2048), jnp.bfloat16))
    usual = report(zero, step, *args).overlap
    print(f"{chip}: {usual:.0%} by default")
    if FLAGS[chip]:
        flagged = report(zero, step, *args, compiler_options=FLAGS[chip]).overlap
        print(f"{chip}: {flagged:.0%} with the flags")
        assert flagged > usual + 0.1
    else:
        assert usual > 0.4


def test_a_gpu_keeps_no_transposed_copy_of_a_stack():
    shapes = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(32, 512, 2048), (32, 2048, 512)]]

    def temporaries(**options):
        zero = Zero(
            3, targets.mesh("h100"), reduce_dtype=jnp.bfloat16, activation_memory=None, **options
        )
        x = zero.shard_batch(jax.ShapeDtypeStruct((8, 512), jnp.bfloat16))
        return report(zero, zero.value_and_grad(loss), zero.shard(shapes), x).memory.temporaries

    longest = temporaries(shard_dims=lambda path, shape: shape.index(2048))
    shard_of_a_stack = 32 * 512 * 2048 * 2 / 8
    assert temporaries() < 1.5 * shard_of_a_stack
    assert longest > 2 * shard_of_a_stack


def test_the_rings_traffic_is_reported_and_unpadded_on_256_chips():
    mesh = targets.need("v5e-256").mesh()
    zero = Zero(3, mesh, quantize_weights="int8", kernels="tpu_ring")
    w = zero.shard(jax.ShapeDtypeStruct((WIDTH, 256 * 43), jnp.bfloat16))
    found = report(zero, zero.apply(lambda w, x: x @ w), w, zero.shard_batch(rows(256)))
    assert {c.kind for c in found.collectives} == {"ring"}
    # Its 8 groups of 43 columns travel as 384 columns.
    assert found.traffic["data"] == 255 * 384 * (128 + 4)
