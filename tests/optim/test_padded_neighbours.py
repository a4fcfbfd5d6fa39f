"""A transformation outside `zero.optimizer` never counts the padding of `pad=True`."""

import jax
import optax
import pytest
from helpers import assert_close, normal, optimize

from zero_jax import Zero

zero = Zero(3, pad=True)
START = {"w": normal(0, 21, 53), "v": normal(1, 7, 15)}
GRADS = [jax.tree.map(lambda p, i=i: normal(i, *p.shape), START) for i in range(2, 4)]
SGD = optax.sgd(0.1)

PLACES = {
    "before": optax.chain,
    "after": lambda other, tx: optax.chain(tx, other),
    "beside": lambda other, tx: optax.partition({"w": other, "v": tx}, {"w": "w", "v": "v"}),
}
COUNTING = {
    "block RMS": optax.clip_by_block_rms(0.01),
    "noise": optax.add_noise(0.1, 0.5, 0),
    "centralize": optax.centralize(),
    "factored": optax.scale_by_factored_rms(min_dim_size_to_factor=2),
}
INDIFFERENT = {
    "global norm": optax.clip_by_global_norm(0.1),
    "adamw": optax.adamw(0.1),
    "trust ratio": optax.scale_by_trust_ratio(),
    "sm3": optax.sm3(0.1),
    "frozen": optax.set_to_zero(),
}


def trained(tx):
    return zero.unshard(optimize(tx, zero.shard(START), list(map(zero.shard, GRADS)))[0])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", COUNTING)
def test_one_that_would_is_refused_and_is_right_inside(name, place):
    with pytest.raises(ValueError, match=r"would count the padding\. Move it inside"):
        trained(PLACES[place](COUNTING[name], zero.optimizer(SGD)))
    tx = PLACES[place](COUNTING[name], SGD)
    assert_close(trained(zero.optimizer(tx)), optimize(tx, START, GRADS)[0])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", INDIFFERENT)
def test_others_give_what_they_give_without_padding(name, place):
    found = trained(PLACES[place](INDIFFERENT[name], zero.optimizer(SGD)))
    assert_close(found, optimize(PLACES[place](INDIFFERENT[name], SGD), START, GRADS)[0])
