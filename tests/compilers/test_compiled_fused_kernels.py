"""A model's own kernels, compiled for 8 H100s. Nothing is run."""

import fused
import hlo
import jax
import jax.numpy as jnp
import pytest
import targets

from zero_jax import Zero

pytestmark = pytest.mark.filterwarnings("ignore:.*Triton.*:DeprecationWarning")
ROWS, WIDTH = 1024, 128


def largest_gather(block):
    zero = Zero(3, targets.mesh("h100"))
    params = zero.shard(jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32))
    x = zero.shard_batch(jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32))
    model = zero.apply(lambda w, x: fused.elementwise(jnp.square, x @ w, False, block=block))
    with jax.sharding.use_abstract_mesh(zero.mesh.abstract_mesh):
        compiled = jax.jit(model).lower(params, x).compile()
    return max(c.elements for c in hlo.collectives(compiled) if c.kind == "all-gather")


def test_only_the_weight_is_gathered():
    assert largest_gather(block=8) == WIDTH * WIDTH


def test_an_unproven_kernel_runs_on_the_whole_batch_with_a_warning():
    with pytest.warns(UserWarning, match="cannot share its 4 blocks"):
        assert largest_gather(block=ROWS // 4) == ROWS * WIDTH
