"""How many bytes the optimizer's kernels for an H100 read and write. Nothing is run."""

import jax
import jax.numpy as jnp
import optimizer_pass
import pytest
import targets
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
