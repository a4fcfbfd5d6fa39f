"""`specs`, `shard`, `init`, `shard_batch` and `unshard`."""

import flax.linen as nn
import hlo
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import (
    STAGES,
    assert_close,
    assert_same_bits,
    device_bytes,
    layout,
    mesh,
    normal,
    optimize,
    whole_bytes,
)
from jax import P

import zero_jax
from zero_jax import Zero


def abstract(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (0, (P(), P(), P())),
        (1, (P(), P(), P("data"))),
        (2, (P(), P("data"), P("data"))),
        (3, (P("data"), P("data"), P("data"))),
    ],
)
def test_specs_follow_the_stage(stage, expected):
    specs = Zero(stage).specs({"w": abstract(32, 16), "scalar": abstract()})
    assert (specs.params["w"], specs.grads["w"], specs.state["w"]) == expected
    assert {tree["scalar"] for tree in specs} == {P()}


@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((16, 64), P(None, "data")),
        ((17, 16), P(None, "data")),
        ((64, 16, 8), P(None, "data")),  # Not the layer axis, though it is the longest.
        ((8, 17, 13), P("data")),
        ((3,), P()),
        ((0, 8), P()),
    ],
)
def test_choice_of_dimension(shape, spec):
    assert Zero(3).specs(abstract(*shape)).params == spec


def test_shard_dims_overrides_the_choice():
    zero = Zero(3, shard_dims=lambda path, shape: -1 if path[-2:] == ("layers", "b") else None)
    specs = zero.specs({"layers": {"b": abstract(32, 16)}, "w": abstract(32, 16)})
    assert specs.params == specs.state == {"layers": {"b": P(None, "data")}, "w": P("data")}
    with pytest.raises(ValueError, match=r"shard_dims returned 2 for 'w'.*\(32, 16\)"):
        Zero(3, shard_dims=lambda *_: 2).specs({"w": abstract(32, 16)})


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_shard_and_unshard(stage, explicit):
    zero = Zero(stage, mesh(explicit))
    tree = {"w": normal(0, 32, 16), "steps": np.arange(8, dtype=np.int32), "name": "kept"}
    for placed in (zero.shard(tree), {**jax.jit(zero.shard)({"w": tree["w"]})}):
        assert placed["w"].sharding == jax.NamedSharding(zero.mesh, zero.specs(tree).params["w"])
        assert device_bytes(placed["w"]) == tree["w"].nbytes // (8 if stage == 3 else 1)
    back = zero.unshard(zero.shard(tree))
    assert type(back["w"]) is np.ndarray
    assert_same_bits(back, tree)


@pytest.mark.parametrize("stage", [0, 3])
def test_donating_a_sharded_tree_spares_the_original(stage):
    zero = Zero(stage)
    for original in (jnp.ones((8, 8)), zero.shard(np.ones((8, 8), np.float32))):
        jax.jit(lambda x: x + 1, donate_argnums=0)(zero.shard(original)).block_until_ready()
        np.testing.assert_array_equal(original, 1)


def test_dtype_casts_only_params():
    variables = jax.jit(models.LINEN["conv"].init)() | {"constants": {"rotary": jnp.ones(8)}}
    params = variables["params"]
    tree = {"variables": variables, "adam": optax.adam(1.0).init(params), "count": jnp.arange(8)}
    placed = Zero(3, min_size=100).shard(tree, dtype=jnp.bfloat16)
    assert {x.dtype for x in jax.tree.leaves(placed["variables"].pop("params"))} == {
        jnp.dtype("bfloat16")
    }
    variables.pop("params")
    assert_same_bits(placed, tree)


def test_dtype_rule_and_nnx_state():
    rule = lambda path, leaf: jnp.bfloat16 if leaf.ndim > 1 else None  # noqa: E731
    model = Zero(3).init(lambda: models.NnxConvNet(nnx.Rngs(0)), dtype=rule)
    assert model.conv.kernel.dtype == jnp.bfloat16
    assert model.norm.scale.dtype == jnp.float32
    model = Zero(3).shard(model, dtype=jnp.bfloat16)
    assert model.norm.scale.dtype == jnp.bfloat16
    assert model.norm.mean.dtype == jnp.float32
    assert model.norm.mean[...].is_fully_replicated


@pytest.mark.parametrize("dtype", [jnp.int8, "bf16", lambda path, leaf: int])
def test_bad_dtype(dtype):
    with pytest.raises(ValueError, match=r"must be a floating-point dtype such as jnp\.bfloat16"):
        Zero(3).shard({"w": np.ones(8, np.float32)}, dtype)


def test_shared_nnx_variables_stay_shared():
    zero = Zero(3)
    model = zero.shard(zero.unshard(zero.init(models.NNX["looped"].init)))
    assert model.head.embedding is model.embed.embedding
    assert zero.specs(model).params["embed"]["embedding"].get_value() == P("data")


def test_init_matches_one_device_and_takes_any_arguments():
    def create(key, width, *, name):
        return {name: nn.Dense(width).init(key, jnp.ones((1, 16)))}

    key = jax.random.key(3)
    params = Zero(3).init(create, key, 32, name="layer")
    assert_close(params, create(key, 32, name="layer"), rtol=1e-6)
    assert device_bytes(params) == whole_bytes(params) // 8


def test_init_advances_the_random_streams_it_is_given():
    rngs = nnx.Rngs(0)
    first, second = (Zero(3).init(nnx.Linear, 8, 8, rngs=rngs) for _ in range(2))
    assert not np.allclose(first.kernel[...], second.kernel[...])


@pytest.mark.parametrize("scan", [False, True])
def test_init_never_holds_the_whole_model(scan):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            return nn.Dense(256, use_bias=False)(x), None

    stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=8)
    model = stack() if scan else nn.Sequential([Layer() for _ in range(8)])
    create = lambda key: Zero(3).init(model.init, key, jnp.ones((8, 256)), None)  # noqa: E731
    memory = hlo.compile_lean(create, jax.random.key(0)).memory_analysis()
    model_bytes = 8 * 256 * 256 * 4
    assert memory.output_size_in_bytes < 1.01 * model_bytes / 8
    assert memory.temp_size_in_bytes < model_bytes / 4


def test_init_builds_a_whole_train_state():
    zero, model = Zero(2), nn.Dense(16)
    tx = zero.optimizer(optax.adam(1e-3))

    def create(key):
        params = zero.init(model.init, key, jnp.ones((1, 8)), dtype=jnp.bfloat16)["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    state = zero.init(create, jax.random.key(0))
    stepped = jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)
    assert layout(stepped) == layout(state)
    assert state.opt_state.master["kernel"].sharding.spec == P(None, "data")


def test_a_cast_that_would_leave_weights_without_masters_is_refused():
    zero, params = Zero(2), {"w": jnp.ones(8)}
    with pytest.raises(
        ValueError, match=r"cast '0/w' from float32 to bfloat16.*then call `tx\.init`"
    ):
        zero.init(
            lambda: (params, zero.optimizer(optax.adam(0.1)).init(params)), dtype=jnp.bfloat16
        )


def test_state_moves_between_meshes_through_the_host():
    params, grads = {"odd": normal(0, 17, 13)}, [{"odd": normal(i, 17, 13)} for i in (1, 2)]
    first, second = Zero(2), Zero(1, mesh(data=3))
    tx = optax.adam(0.1)
    halfway = first.unshard(
        optimize(first.optimizer(tx), first.shard(params, jnp.bfloat16), grads[:1])
    )
    assert halfway[1].master["odd"].shape == halfway[1].inner[0].mu["odd"].shape == (17, 13)

    moved, state = second.shard(halfway)
    assert layout(state) == layout(second.optimizer(tx).init(moved))
    _, state = second.optimizer(tx).update(grads[1], state, moved)
    expected, _ = optimize(
        tx, jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(x.dtype), params), grads
    )
    assert_close(second.unshard(state).master, expected)


def test_undivided_weights_give_one_warning():
    params = {"a": abstract(17, 13), "b": abstract(13, 19), "c": abstract(16, 16)}
    with pytest.warns(UserWarning, match=r"a \(17, 13\), b \(13, 19\).*pad=True") as caught:
        placed = Zero(3).shard(params)
    assert [warning.filename for warning in caught] == [__file__]
    assert placed["a"].sharding.is_fully_replicated
    assert isinstance(Zero(3, pad=True).shard(params)["a"], zero_jax.Padded)


@pytest.mark.parametrize("explicit", [False, True])
def test_shard_batch(explicit):
    zero = Zero(1, mesh(explicit))
    batch = {"x": normal(0, 16, 3), "scale": 2.0, "key": jax.random.PRNGKey(0), "none": None}
    for placed in (zero.shard_batch(batch), jax.jit(zero.shard_batch)(batch)):
        np.testing.assert_array_equal(placed["x"].addressable_shards[3].data, batch["x"][6:8])
        assert placed["scale"].is_fully_replicated
        assert placed["key"].is_fully_replicated


@pytest.mark.parametrize(("rows", "suggestion"), [(12, 16), (4, 8), (0, 8)])
def test_batch_that_does_not_divide(rows, suggestion):
    batch = {"good": np.ones((8, 2)), "bad": {"x": np.ones((rows, 2))}}
    with pytest.raises(
        ValueError, match=rf"'bad/x' has {rows} rows.*8 devices.*such as {suggestion}"
    ):
        Zero(0).shard_batch(batch)


def test_a_list_of_numbers_is_not_taken_for_a_tree_of_scalars():
    with pytest.raises(TypeError, match=r"'labels' is a Python list.*np\.asarray"):
        Zero(0).shard_batch({"labels": list(range(8))})


def test_unshard_under_jit():
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(Zero(3).unshard)(jnp.ones(8))


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_a_loader_may_refill_its_buffer(dtype):
    zero, rows = Zero(3), np.zeros((8, 4), dtype)
    for step in range(3):
        rows[:] = step
        np.testing.assert_array_equal(zero.shard_batch(rows), rows)
