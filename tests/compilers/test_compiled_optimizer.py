"""How many bytes the optimizer's kernels for an H100 read and write. Nothing is run."""

import jax
import jax.numpy as jnp
import optax
import optimizer_pass
import pytest
import targets
from side_by_side import with_jax
from side_by_side.problem import Problem

from zero_jax import Zero

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="not compiled: the figures are 0.12's"
)


def test_the_count_is_that_of_a_program_whose_passes_are_known():
    def two_passes(x, y):
        y = jax.lax.optimization_barrier(jnp.sin(y))
        with jax.named_scope(optimizer_pass.SCOPE):
            return jnp.cos(jax.lax.optimization_barrier(x + y[: len(x)]))

    sharding = jax.NamedSharding(targets.need("1xH100").mesh(), jax.P())
    x, y = (jax.ShapeDtypeStruct((n, 1024), jnp.float32, sharding=sharding) for n in (512, 2048))
    text = jax.jit(two_passes).lower(x, y).compile().as_text()
    assert optimizer_pass.bytes_moved(text) == (3 + 2) * x.size * 4


@pytest.mark.parametrize(
    ("target", "dtype", "loss_scale", "in_step"),
    [
        ("1xH100", "bfloat16", None, False),
        ("1xH100", "float32", "dynamic", False),
        ("8xH100", "bfloat16", "dynamic", False),
        ("8xH100", "float32", None, True),
    ],
)
def test_the_norm_and_the_state_take_one_pass_each(target, dtype, loss_scale, in_step):
    zero = Zero(3, targets.need(target).mesh(), reduce_dtype=dtype, activation_memory=None)
    problem = Problem(layers=1, width=1024, hidden=2816)
    ratio = optimizer_pass.compiled_ratio(zero, problem, loss_scale, in_step=in_step)
    print(f"{target}: {ratio:.3f} times the least")
    assert 1 <= ratio <= 1.15


def test_each_weight_has_one_kernel_for_the_norm_and_one_for_the_state():
    zero = Zero(3, targets.need("8xH100").mesh())
    tx = zero.optimizer(with_jax.clipped_adamw())

    def update(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def kernels(count):
        params = zero.shard([jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)] * count)
        state = zero.shard(jax.eval_shape(tx.init, params))
        lowered = jax.jit(update, donate_argnums=(0, 1)).lower(params, state, params)
        return lowered.compile().as_text().count(" fusion(")

    assert kernels(24) - kernels(20) == 2 * 4
