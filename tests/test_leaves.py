"""`zero.shard` and `zero.init` tell weights from settings, scales and statistics."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import device_bytes

from zero_jax import Zero

BF16 = jnp.bfloat16


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    """As in Equinox, every field is a leaf."""

    weight: jax.Array
    rate: float = 0.1
    heads: int = 2
    limits: tuple = (0.5, {"upper": 2.0})


@pytest.fixture(params=["shard", "init"])
def place(request):
    if request.param == "shard":
        return Zero(3).shard
    return lambda tree, dtype: Zero(3).init(lambda: tree, dtype=dtype)


def test_the_settings_of_a_module_stay_python_numbers(place):
    placed = place({"layer": Module(jnp.ones((8, 8))), "gain": 2.0}, BF16)
    weight, *settings = jax.tree.leaves(placed["layer"])
    assert (weight.dtype, device_bytes(weight)) == (BF16, 16)
    assert [(type(x), x) for x in settings] == [(float, 0.1), (int, 2), (float, 0.5), (float, 2.0)]
    assert len(placed["gain"].devices()) == 8


def test_the_counter_of_a_training_state_is_no_setting(place):
    params = {"layer": Module(jnp.ones(8))}
    placed = place(TrainState.create(apply_fn=None, params=params, tx=optax.identity()), None)
    assert len(placed.step.devices()) == 8
    assert type(placed.params["layer"].rate) is float


def test_lookahead_params_are_params(place):
    placed = place(optax.LookaheadParams.init_synced(np.ones((8, 8), np.float32)), BF16)
    assert [(x.dtype, device_bytes(x)) for x in placed] == [(BF16, 16)] * 2
