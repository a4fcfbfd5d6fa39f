"""`global_sum` counts each element once, whatever the layouts and the number of arrays."""

import jax
import numpy as np
import pytest
from backends import on
from helpers import mesh

from zero_jax import Zero
from zero_jax._sharding.sums import global_sum

# Shards of whole rows and of none, a padded array, a replicated one and an empty one.
SHAPES = [(64, 128), (128, 64), (16, 64), (8, 6), (53,), (), (0, 4)]


def summed(zero, arrays):
    layouts = [zero._partitioner.by_shape(x.shape) for x in arrays]
    return jax.jit(lambda arrays: global_sum(arrays, layouts, zero._axes))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_each_element_counts_once(platform, dtype):
    zero, rng = on(platform, Zero(3, mesh(a=2, b=4), shard_axes="b")), np.random.default_rng(0)
    arrays = [rng.integers(0, 3, shape).astype(dtype) for shape in SHAPES * 2]
    assert summed(zero, arrays)(arrays) == sum(x.sum() for x in arrays)


def test_many_arrays_share_one_all_reduce_but_not_one_shard_map():
    arrays = [np.full(8, i, np.float32) for i in range(200)]
    total = summed(Zero(3), arrays)
    assert total(arrays) == 8 * sum(range(200))
    text = total.lower(arrays).as_text()
    assert (text.count("stablehlo.all_reduce"), text.count("sdy.manual_computation")) == (1, 3)
