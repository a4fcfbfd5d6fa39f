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
    settings = [{"stage": 3, "reduce_dtype": jnp.bfloat16}]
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
    found = plan(STACKS, loss, optax.sgd(1.0), "v5e-8", batch=rows(2**23), settings=[{"stage": 3}])
    (candidate,) = found.candidates
    assert (candidate.source, candidate.fits, found.recommended) == ("compiler", False, None)
    assert candidate.peak > found.memory


@pytest.mark.parametrize("chip", ["v5e", "h100"])
def test_overlap_is_read_from_the_schedule(chip):
    zero = Zero(3, targets.mesh(chip))
    step, args = zero.value_and_grad(loss), (zero.shard(STACKS), zero.shard_batch(rows(8192)))
    on, off = (
        report(zero, step, *args, compiler_options=dict.fromkeys(FLAGS[chip], value)).overlap
        for value in (True, False)
    )
    assert on > off + 0.1


FLAGS = {
    "v5e": ["xla_tpu_enable_async_collective_fusion"],
    "h100": ["xla_gpu_enable_latency_hiding_scheduler"],
}
