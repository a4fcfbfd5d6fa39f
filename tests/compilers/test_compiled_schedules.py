"""How much of stage 3's traffic the real compilers overlap with compute. Nothing is run."""

import jax
import jax.numpy as jnp
import pytest
import targets

from zero_jax import Zero, report

WIDTH, LAYERS, MATRICES = 2048, 16, 6


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="not compiled: the figure is 0.12's")
@pytest.mark.parametrize("chip", ["v5e", "h100"])
def test_four_fifths_overlap_and_no_less_than_under_plain_jit(chip):
    @jax.checkpoint
    def layer(x, matrices):
        for w in matrices:
            x = jnp.tanh(x @ w)
        return x, None

    def loss(stacks, x):
        return jax.lax.scan(layer, x, stacks)[0].astype(float).mean()

    zero = Zero(3, targets.mesh(chip), reduce_dtype=jnp.bfloat16)
    params = zero.shard([jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), jnp.bfloat16)] * MATRICES)
    x = zero.shard_batch(jax.ShapeDtypeStruct((8192, WIDTH), jnp.bfloat16))
    ours = report(zero, zero.value_and_grad(loss), params, x).overlap
    plain = report(zero, jax.value_and_grad(loss), params, x).overlap
    print(f"{chip}: {ours:.0%}, and {plain:.0%} under plain jit")
    assert ours >= max(0.8, plain)
