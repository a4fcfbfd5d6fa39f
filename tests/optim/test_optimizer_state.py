"""`zero.optimizer` lets a transform's state, closures and params be what plain optax allows."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import assert_close, assert_same_bits, layout, mesh, normal, optimize

import zero_jax
from zero_jax import Zero, master_params, metrics, seed_masters

BF16 = jnp.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:These weights stay whole")


def tree(seed, *examples):
    """Float32 values that bfloat16 holds exactly. Eight devices do not divide `odd`."""
    shapes = {"even": (16, 8), "odd": (17, 13), "bias": (13,)}
    return {
        name: normal([seed, *shape], *examples, *shape).astype(BF16).astype(np.float32)
        for name, shape in shapes.items()
    }


GRADS = [tree(seed) for seed in (1, 2, 3)]


def assert_trains_alike(zero, tx, reference, grads=GRADS, start=None):
    start = tree(0) if start is None else start
    params, state = optimize(tx, zero.shard(start, BF16), grads)
    expected, expected_state = optimize(reference, start, grads)
    assert_close(zero.unshard(master_params(state, params)), expected)
    return zero.unshard(state), expected_state


def divide_by_mean_norm(first):
    def update(grads, mean, params=None):
        mean = 0.9 * mean + 0.1 * optax.tree.norm(grads)
        return optax.tree.scale(-1 / mean, grads), mean

    return optax.GradientTransformation(lambda _: first, update)


def momentum(init):
    def update(grads, trace, params=None):
        trace = grads if trace is None else jax.tree.map(lambda g, t: g + t / 2, grads, trace)
        return optax.tree.scale(-0.1, trace), trace

    return optax.GradientTransformation(init, update)


CHANGING = {
    "Python integer": divide_by_mean_norm(0),
    "int32": divide_by_mean_norm(np.zeros((), np.int32)),
    "bfloat16": momentum(lambda p: optax.tree.zeros_like(p, BF16)),
    "scalars": momentum(lambda p: jax.tree.map(lambda _: 0, p)),
    "None": momentum(lambda _: None),
    "snapshot": optax.chain(optax.snapshot("norm", optax.tree.norm), optax.sgd(0.1, 0.9)),
}


@pytest.mark.parametrize("offload", [None, "optimizer"])
@pytest.mark.parametrize("name", CHANGING)
def test_state_may_change_its_dtype_shape_and_structure(name, offload):
    zero, tx = Zero(2, offload=offload), CHANGING[name]
    state, expected = assert_trains_alike(zero, zero.optimizer(tx), tx)
    assert_close(state.inner, expected)
    assert [x.dtype for x in jax.tree.leaves(state.inner)] == [
        x.dtype for x in jax.tree.leaves(expected)
    ]


@pytest.mark.parametrize("name", ["Python integer", "scalars", "None"])
def test_a_skipped_first_step_leaves_no_trace_in_a_state_that_changes(name):
    zero, tx = Zero(1), CHANGING[name]
    bad = optax.tree.full_like(tree(0), np.nan)
    params, state = optimize(zero.optimizer(tx), zero.shard(tree(0)), [bad, *GRADS])
    assert_close(params, optimize(tx, tree(0), GRADS)[0])
    assert metrics(state).skipped == 1


@pytest.mark.parametrize("name", ["Python integer", "None"])
def test_a_state_that_has_changed_can_be_restored(name, tmp_path):
    zero = Zero(1)
    tx, params = zero.optimizer(CHANGING[name]), zero.shard(tree(0))
    _, state = optimize(tx, params, GRADS)
    zero_jax.checkpoint.save(tmp_path / "run", state)
    like = zero.shard(jax.eval_shape(tx.update, params, tx.init(params), params)[1])
    assert_same_bits(zero_jax.checkpoint.restore(tmp_path / "run", like), state)


def test_a_python_integer_may_become_a_float_within_a_scan():
    def run(tx, params):
        def step(carry, _):
            updates, state = tx.update(tree(1), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), length=3)[0][0]

    zero, tx = Zero(1), CHANGING["Python integer"]
    assert_close(run(zero.optimizer(tx), zero.shard(tree(0))), run(tx, tree(0)))


@pytest.mark.parametrize("kind", [float, jnp.float32, lambda x: np.full(8, x, np.float32)])
@pytest.mark.parametrize("jitted", [False, True])
def test_a_rate_is_read_anew_at_every_trace(kind, jitted):
    zero, settings = Zero(3), {}
    tx = zero.optimizer(optax.stateless(lambda g, _: g * settings["rate"]))
    params = zero.shard(np.ones(8, np.float32))
    state = tx.init(params)
    for rate in (1.0, 1.0, 1 + 2**-23, 0.25, 1.0):
        settings["rate"] = kind(rate)
        update = jax.jit(lambda *args: tx.update(*args)) if jitted else tx.update
        updates, state = update(params, state, params)
        np.testing.assert_array_equal(updates, np.float32(rate))


def test_calls_outside_jit_compile_once(caplog):
    def scale(grads, state, params, *, factors, unused):
        return grads * factors["by"](2), state

    zero = Zero(3)
    tx = zero.optimizer(optax.GradientTransformationExtraArgs(lambda _: (), scale))
    params = zero.shard(np.ones(8, np.float32))
    state = tx.init(params)
    with jax.log_compiles():
        for step in range(3):
            updates, state = tx.update(
                params, state, params, factors={"by": lambda x: x}, unused=step
            )
    assert caplog.text.count("Compiling jit(update)") == 1
    np.testing.assert_array_equal(updates, 2)


def test_a_rate_may_be_traced_while_the_arrays_are_not():
    zero = Zero(3)
    params = zero.shard(np.ones(8, np.float32))
    state = zero.optimizer(optax.sgd(1.0)).init(params)
    update = jax.jit(lambda rate: zero.optimizer(optax.sgd(rate)).update(params, state, params)[0])
    np.testing.assert_array_equal(update(0.25), -0.25)


@pytest.mark.parametrize(
    "zero", [Zero(1), Zero(3, pad=True, offload="optimizer")], ids=["stage 1", "padded"]
)
def test_lookahead_trains(zero):
    tx = optax.lookahead(optax.adam(1e-3), sync_period=2, slow_step_size=0.5)
    start = optax.LookaheadParams.init_synced(tree(0))
    assert_trains_alike(zero, zero.optimizer(tx), tx, start=start)


@pytest.mark.parametrize("wrap", [Zero(3).optimizer, zero_jax.master_weights])
def test_params_without_a_gradient_are_passed_over(wrap):
    """As in Equinox, where a model holds settings and functions."""
    model = {"w": jnp.ones(8, BF16), "rate": 0.1, "activation": jnp.tanh, "ids": jnp.arange(8)}
    grads = dict.fromkeys(model) | {"w": jnp.ones(8, BF16)}
    tx = optax.chain(wrap(optax.adamw(0.25, weight_decay=1.0)), optax.identity())
    updates, _ = tx.update(grads, tx.init(grads), model)
    np.testing.assert_array_equal(updates.pop("w"), -0.5)
    assert set(updates.values()) == {None}


def test_gradients_may_be_per_example():
    zero, tx = Zero(3), optax.contrib.dpsgd(0.1, 1.0, 0.5, jax.random.key(0))
    assert_trains_alike(zero, zero.optimizer(tx), tx, [tree(1, 4), tree(2, 4)])
    with pytest.raises(
        ValueError, match=r"\(4, 13\) in the updates.*without the leading dimension"
    ):
        optimize(zero.optimizer(optax.sgd(0.1)), zero.shard(tree(0)), [tree(1, 4)])


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn])
@pytest.mark.parametrize("wrap", [Zero(3).optimizer, zero_jax.master_weights])
def test_8_bit_floats_can_only_be_frozen(wrap, dtype):
    params = {"codes": jnp.full(8, jnp.finfo(dtype).max, dtype), "w": jnp.ones(8)}
    grads = [{"codes": jnp.zeros(8, dtype), "w": jnp.ones(8)}]
    with pytest.raises(TypeError, match=rf"'codes' is {dtype.dtype}.*freeze it"):
        optimize(wrap(optax.sgd(0.5)), params, grads)
    groups = {"codes": optax.set_to_zero(), "w": wrap(optax.sgd(0.5))}
    new, _ = optimize(optax.partition(groups, {name: name for name in groups}), params, grads)
    assert_same_bits(new, {"codes": params["codes"], "w": np.full(8, 0.5, np.float32)})


def by_rank(params):
    return jax.tree.map(lambda p: "matrix" if p.ndim > 1 else "vector", params)


def with_flags(flags, use):
    return optax.stateless(lambda grads, _: jax.tree.map(use, grads, flags))


MAPPED = {
    "mask": lambda p: optax.adamw(
        0.1, weight_decay=0.5, mask=jax.tree.map(lambda x: x.ndim > 1, p)
    ),
    "labels": lambda p: optax.partition(
        {"matrix": optax.adam(0.1), "vector": optax.sgd(0.1, 0.9)}, by_rank(p)
    ),
    "freeze": lambda p: optax.selective_transform(
        optax.adam(0.1), freeze_mask=jax.tree.map(lambda x: x.ndim > 1, p)
    ),
    "rates": lambda p: with_flags(jax.tree.map(lambda x: x.ndim / 8, p), lambda g, x: g * x),
    "tested": lambda p: with_flags(
        jax.tree.map(lambda x: x.ndim < 2, p), lambda g, x: g if x else -g
    ),
    "compared": lambda p: with_flags(by_rank(p), lambda g, x: g if x == "matrix" else -g),
    "paths": lambda _: optax.add_decayed_weights(
        0.5, lambda p: jax.tree.map_with_path(lambda path, _: path[-1].key == "odd", p)
    ),
}


class TestMappedOverPaddedParams:
    zero = Zero(3, pad=True)

    @pytest.mark.parametrize("name", MAPPED)
    def test_inside(self, name):
        tx = self.zero.optimizer(MAPPED[name](self.zero.shard(tree(0))))
        state, expected = assert_trains_alike(self.zero, tx, MAPPED[name](tree(0)))
        assert [x.shape for x in jax.tree.leaves(state.inner)] == [
            x.shape for x in jax.tree.leaves(expected)
        ]

    @pytest.mark.parametrize("trained", ["matrix", "vector"])
    def test_outside(self, trained):
        def partition(tx, params):
            groups = dict.fromkeys(["matrix", "vector"], optax.set_to_zero()) | {trained: tx}
            return optax.partition(groups, by_rank(params))

        zero, adam = self.zero, optax.adam(0.1)
        params = zero.shard(tree(0), BF16)
        tx = partition(zero.optimizer(adam), params)
        params, state = optimize(tx, params, zero.shard(GRADS))
        expected, _ = optimize(partition(adam, tree(0)), tree(0), GRADS)
        assert_close(zero.unshard(master_params(state, params)), expected)
        assert layout(zero.shard(zero.unshard(state))) == layout(state)


WRAPPERS = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 2),
    "momentum before": lambda tx: optax.chain(optax.trace(0.5, accumulator_dtype="float32"), tx),
    "flags after": lambda tx: optax.chain(tx, optax.zero_nans()),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.long
def test_the_state_of_a_wrapper_can_be_placed(name, pad):
    zero, adam = Zero(3, mesh(explicit=pad), offload="optimizer", pad=pad), optax.adam(0.1)
    tx = WRAPPERS[name](zero.optimizer(adam))
    placed = optax.GradientTransformation(lambda p: zero.shard(tx.init(p)), tx.update)
    params, state = optimize(placed, zero.shard(tree(0), BF16), zero.shard(GRADS))
    expected, _ = optimize(WRAPPERS[name](adam), tree(0), GRADS)
    assert_close(zero.unshard(master_params(state, params)), expected)
    assert optax.tree.get(state, "mu")["even"].sharding.memory_kind == "pinned_host"


@pytest.mark.parametrize("name", ["MultiSteps", "apply_if_finite"])
def test_with_offloaded_params_a_branching_wrapper_goes_inside(name):
    zero, tx = Zero(3, offload="all"), WRAPPERS[name](optax.adam(0.1))
    with pytest.raises(ValueError, match=rf"{name} cannot go around.*Move it inside"):
        WRAPPERS[name](zero.optimizer(optax.adam(0.1))).init(zero.shard(tree(0), BF16))
    assert_trains_alike(zero, zero.optimizer(tx), tx)


def test_offloaded_params_can_be_frozen_inside():
    zero = Zero(3, offload="all")
    tx = MAPPED["freeze"](tree(0))
    assert_trains_alike(zero, zero.optimizer(tx), tx)


def test_a_rate_within_a_nested_jit_is_read_anew():
    zero, settings = Zero(3), {}
    tx = zero.optimizer(optax.stateless(lambda g, _: jax.jit(lambda g: g * settings["rate"])(g)))
    params = zero.shard(np.ones(8, np.float32))
    for rate in (1.0, 0.25):
        settings["rate"] = np.full(8, rate, np.float32)
        np.testing.assert_array_equal(tx.update(params, tx.init(params), params)[0], rate)


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_a_state_may_be_zeroed_or_grown_by_mapping_over_it(jit):
    def grow(x):
        return np.pad(x, [(0, 16), (0, 0)]) if x.ndim == 2 else x

    zero = Zero(1)
    tx, params = zero.optimizer(optax.sgd(1.0, 0.5)), np.ones((48, 3), np.float32)
    state = tx.init(zero.shard(params))
    for change, like in ((grow, grow(params)), (jnp.zeros_like, params)):
        assert_close(jit(tx.update)(like, jax.tree.map(change, state), like)[0], -like)


@pytest.mark.parametrize("jit", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("rows", [50, 56])
class TestStateOfOtherParams:
    """50, 53 and 56 rows are all stored as 56."""

    zero = Zero(3, pad=True)
    tx = zero.optimizer(optax.adam(0.1))

    def made_for(self, rows, dtype=BF16):
        params = self.zero.shard({"w": np.ones((rows, 3), np.float32)}, dtype)
        return params, self.tx.init(params)

    @pytest.mark.parametrize("dtype", [BF16, jnp.float32])
    def test_update(self, jit, rows, dtype):
        (params, own), (_, other) = self.made_for(53, dtype), self.made_for(rows, dtype)
        assert layout(own) == layout(other)
        update = jit(self.tx.update)
        update(params, own, params)
        with pytest.raises(ValueError, match=rf"\({rows}, 3\) in this state, \(53, 3\) in a new"):
            update(params, other, params)

    @pytest.mark.parametrize("fn", [master_params, seed_masters])
    def test_readers(self, jit, rows, fn):
        with pytest.raises(ValueError, match=rf"master of shape \({rows}, 3\).*shape \(53, 3\)"):
            jit(fn)(self.made_for(rows)[1], self.made_for(53)[0])

    def test_shard(self, jit, rows):
        both = self.made_for(53)[0], self.made_for(rows)[1]
        for tree in (both, self.zero.unshard(both)):
            with pytest.raises(ValueError, match=rf"\({rows}, 3\) where '0/w' has \(53, 3\)"):
                jit(self.zero.shard)(tree)

    def test_after_serialization(self, jit, rows):
        (params, own), (_, other) = self.made_for(53), self.made_for(rows)
        stored = flax.serialization.to_bytes(other)
        restored = self.zero.shard(flax.serialization.from_bytes(own, stored))
        for state in (restored, pickle.loads(pickle.dumps(jax.device_get(other)))):
            with pytest.raises(ValueError, match=rf"\({rows}, 3\) in this state"):
                jit(self.tx.update)(params, state, params)


def through_msgpack(tree, like, _):
    return flax.serialization.from_bytes(like, flax.serialization.to_bytes(tree))


def through_orbax(tree, like, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()
        return jax.block_until_ready(checkpointer.restore(path, like))


def through_leaves(tree, like, _):
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))


@pytest.mark.parametrize("restore", [through_msgpack, through_orbax, through_leaves])
def test_a_plain_restore_into_the_state_of_other_params_is_refused(restore, tmp_path):
    zero, adam, start = Zero(1), optax.adam(0.1), np.ones((53, 3), np.float32)
    tx, params = zero.optimizer(adam), zero.shard(start)
    own, other = jax.block_until_ready((tx.init(params), tx.init(zero.shard(start[:50]))))
    update = jax.jit(tx.update)
    updates, _ = update(params, restore(own, own, tmp_path / "own"), params)
    assert_close(updates, adam.update(start, adam.init(start))[0])
    with pytest.raises(ValueError, match=r"\(50, 3\) in this state, \(53, 3\) in a new"):
        update(params, restore(other, own, tmp_path / "other"), params)


def test_sizes_that_a_step_could_not_see_skip_it_and_are_left_for_the_next():
    zero = Zero(1)
    tx, params = zero.optimizer(optax.adam(0.1)), zero.shard(np.ones((53, 3), np.float32))
    own, other = tx.init(params), tx.init(params[:50])
    step = jax.jit(lambda sizes: tx.update(params, own._replace(sizes=sizes), params))
    updates, state = jax.block_until_ready(step(other.sizes))
    assert not updates.any() and not optax.tree.get(state.inner, "mu").any()
    assert step(own.sizes)[0].all()
    with pytest.raises(ValueError, match=r"\(50, 3\) in this state"):
        jax.jit(tx.update)(params, state, params)


@jax.jit
def delayed(x):
    """Returns `x`, which takes the device a while."""
    busy = jax.lax.fori_loop(0, 10**6, lambda _, y: jnp.sin(y), 1.0 + x.sum())
    return jnp.where(busy < 2, x, 0)


def test_a_restore_that_is_still_under_way_is_waited_for_but_no_step_is():
    zero = Zero(1)
    tx, params = zero.optimizer(optax.adam(0.1)), zero.shard(np.ones((53, 3), np.float32))
    own, other = tx.init(params), tx.init(params[:50])
    update = jax.jit(lambda state: tx.update(params, state, params)[1])
    with pytest.raises(ValueError, match=r"\(50, 3\) in this state"):
        update(own._replace(sizes=delayed(other.sizes)))
    stepped = update(own)._replace(sizes=delayed(own.sizes))
    jax.tree.leaves(stepped)
    assert not stepped.sizes.is_ready()


def test_nnx_refuses_a_state_that_is_restored_in_place():
    zero = Zero(1)
    models = [zero.shard(nnx.Embed(rows, 3, rngs=nnx.Rngs(0))) for rows in (50, 53)]
    tx = zero.optimizer(optax.adam(0.1))
    other, own = (nnx.Optimizer(model, tx, wrt=nnx.Param) for model in models)
    step = nnx.jit(lambda model, opt: opt.update(model, nnx.state(model)))
    step(models[1], own)
    nnx.update(own, jax.block_until_ready(nnx.state(other)))
    with pytest.raises(ValueError, match=r"\(50, 3\) in this state"):
        step(models[1], own)


def test_nnx_refuses_the_state_of_another_model():
    zero = Zero(1)
    small, large = (zero.shard(nnx.Embed(rows, 3, rngs=nnx.Rngs(0))) for rows in (50, 53))
    optimizer = zero.shard(nnx.Optimizer(small, zero.optimizer(optax.adam(0.1)), wrt=nnx.Param))
    with pytest.raises(ValueError, match=r"\(50, 3\) in this state"):
        nnx.jit(lambda model, opt: opt.update(model, nnx.state(model)))(large, optimizer)


def test_the_tree_functions_of_optax_work_on_the_state():
    zero = Zero(1)
    tx = zero.optimizer(optax.inject_hyperparams(optax.sgd)(1.0, 0.5))
    params = zero.shard(tree(0))
    state = optax.tree.set(tx.init(params), learning_rate=jnp.float32(0.25))
    state = optax.tree_map_params(tx, jnp.ones_like, state)
    updates, new = jax.jit(tx.update)(tree(1), state, params)
    assert_close(updates, jax.tree.map(lambda g: -0.25 * (g + 0.5), tree(1)))
    assert jax.tree.structure(new) == jax.tree.structure(tx.init(params))
