"""`plan` and `report` read what the real compilers make. Nothing is run."""

import jax
import jax.numpy as jnp
import optax
import pytest
import targets

from zero_jax import Zero, estimate, plan, report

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
    "name", ["v4-16", "v5e-1", "v5e-16", "v5p-16", "v6e-8", "8xH100", "16xH100", "2xA100", "8xB200"]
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
