"""Whatever a model does with its weights, gathering at use gives one device's numbers."""

import hlo
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, assert_same_bits, mesh, normal
from jax import lax
from weight_uses import (
    MODELS,
    PARAMS,
    D,
    X,
    learned_state,
    loss_of,
    on_one_device,
    scan_layers,
    series,
)

from zero_jax import Zero


@pytest.mark.parametrize("name", MODELS)
def test_stage_3(name):
    zero = Zero(3)
    loss, grads = jax.jit(zero.value_and_grad(loss_of(MODELS[name])))(
        zero.shard(PARAMS), zero.shard_batch(X)
    )
    np.testing.assert_allclose(loss, on_one_device(name)[0], rtol=1e-5, atol=1e-7)
    assert_close(grads, on_one_device(name)[1])


# These mix rows, or must see a whole gradient, so micro-batches rightly change them.
_WHOLE_BATCH = (
    "contrastive",
    "contracts",
    "one weight for",
    "nonlinear",
    "a batch of",
    "unknown",
    "a shard_map",
)


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith(_WHOLE_BATCH)])
@pytest.mark.long
def test_stage_1_with_gradients_left_on_their_devices(name):
    zero = Zero(1)
    grad_fn = zero.value_and_grad(loss_of(MODELS[name]), microbatches=2)
    assert_close(
        jax.jit(grad_fn)(zero.shard(PARAMS), zero.shard_batch(X))[1], on_one_device(name)[1]
    )


@pytest.mark.parametrize("explicit", [False, True])
def test_a_long_expression_is_computed_once_on_the_shards(explicit):
    def loss(w, x):
        return jnp.mean(jnp.sin(x @ series(w, 12).T))

    zero, w = Zero(3, mesh(explicit, data=2)), PARAMS["w"]
    args = zero.shard(w), zero.shard_batch(X)
    lowered = jax.jit(zero.value_and_grad(loss)).lower(*args)
    plain = jax.jit(jax.value_and_grad(loss))
    sines = [x.as_text().count("stablehlo.sine") for x in (lowered, plain.lower(w, X))]
    assert sines[0] == sines[1]
    compiled = lowered.compile()
    assert_close(compiled(*args), plain(w, X))
    gathered = [n for (kind, _), n in hlo.traffic(compiled).items() if kind == "all-gather"]
    assert 0 < sum(gathered) <= 2 * w.nbytes


def small(params, x):
    return jnp.mean(jnp.sin(scan_layers(learned_state(params, x)[0], params["stack"][:2])))


@pytest.mark.parametrize("explicit", [False, True])
def test_apply_under_jax_grad(explicit):
    zero = Zero(3, mesh(explicit))
    grads = jax.jit(jax.grad(zero.apply(small), (0, 1)))(zero.shard(PARAMS), zero.shard_batch(X))
    assert_close(grads, jax.grad(small, (0, 1))(PARAMS, X))


@pytest.mark.long
def test_second_derivatives():
    def curvature(grad):
        return jax.jit(
            jax.grad(lambda p, x: sum(jnp.sum(g**2) for g in jax.tree.leaves(grad(p, x))))
        )

    zero = Zero(3)
    args = zero.shard(PARAMS), zero.shard_batch(X)
    expected = curvature(jax.grad(small))(PARAMS, X)
    assert_close(curvature(lambda p, x: zero.value_and_grad(small)(p, x)[1])(*args), expected)
    assert_close(curvature(jax.grad(zero.apply(small)))(*args), expected)
    assert_close(
        curvature(jax.grad(zero.apply(small), 1))(*args), curvature(jax.grad(small, 1))(PARAMS, X)
    )


def test_apply_under_vmap():
    zero, xs = Zero(3), normal(6, 3, 16, D)
    actual = jax.jit(jax.vmap(zero.value_and_grad(small), (None, 0)))(zero.shard(PARAMS), xs)
    assert_close(actual, jax.vmap(jax.value_and_grad(small), (None, 0))(PARAMS, xs))


def test_decoding_one_row():
    def decode(params, token):
        def step(state):
            hidden = jnp.tanh(params["biases"][state[1]] @ params["w"] + params["b"])
            return state[0] + 1, hidden.argmax(-1), state[2] + hidden

        return lax.while_loop(lambda state: state[0] < 4, step, (0, token, jnp.zeros((1, D))))

    zero, token = Zero(3), np.array([3], np.int32)
    assert_close(
        jax.jit(zero.apply(decode))(zero.shard(PARAMS), token),
        decode(jax.device_put(PARAMS), token),
    )


@pytest.mark.parametrize("explicit", [False, True])
def test_a_batch_in_a_closure_is_split_too(explicit):
    zero = Zero(3, mesh(explicit))

    def loss(params, x):
        return jnp.mean(jnp.sin(scan_layers(x @ params["w"] + params["b"], params["stack"])))

    args = zero.shard(PARAMS), zero.shard_batch(X)
    compiled = (
        jax.jit(lambda p, x: zero.value_and_grad(lambda p: loss(p, x))(p)).lower(*args).compile()
    )
    assert_close(compiled(*args), jax.value_and_grad(loss)(PARAMS, X))
    assert {kind for kind, _ in hlo.traffic(compiled)} == {"all-gather", "reduce-scatter"}


def test_python_values_pass_through_and_no_jit_is_needed():
    def loss(params, x, mode, *, repeats):
        assert mode == "train"
        return sum(jnp.mean(x @ params["w"]) for _ in range(repeats)), {
            "mode": mode,
            "w": params["w"],
        }

    zero = Zero(3)
    (value, aux), _ = zero.value_and_grad(loss, has_aux=True)(
        zero.shard(PARAMS), X, "train", repeats=2
    )
    np.testing.assert_allclose(value, 2 * np.mean(X @ PARAMS["w"]), rtol=1e-5)
    assert aux["mode"] == "train"
    assert_same_bits(aux["w"], PARAMS["w"])


def test_side_effects_happen_once():
    zero, seen = Zero(3, mesh(data=1)), []

    def loss(params, x):
        jax.debug.callback(seen.append, params["w"])
        return jnp.mean(x @ params["w"])

    jax.block_until_ready(zero.value_and_grad(loss)(zero.shard(PARAMS), X))
    jax.effects_barrier()
    assert_same_bits(seen, [PARAMS["w"]])


def test_apply_under_nnx_grad_keeps_the_modules_updates():
    zero, task = Zero(3), models.NNX["conv"]
    reference, batch = task.init(), task.batch(0)
    model = zero.shard(reference)
    grads = nnx.jit(nnx.grad(zero.apply(task.loss)))(model, zero.shard_batch(batch))
    assert_close(grads, nnx.jit(nnx.grad(task.loss))(reference, batch))
    assert_close(nnx.state(model, nnx.BatchStat), nnx.state(reference, nnx.BatchStat))


def test_nnx_objects_in_other_arguments_and_new_variables():
    def forward(model, x, rngs):
        y = model(x) + rngs.normal(x.shape)
        model.means = nnx.Intermediate((*getattr(model, "means", ()), y.mean()))
        return y

    zero, reference = Zero(3), nnx.Linear(D, D, rngs=nnx.Rngs(0))
    model, ours, theirs = zero.shard(reference), nnx.Rngs(1), nnx.Rngs(1)
    for _ in range(2):
        assert_close(zero.apply(forward)(model, X, ours), forward(reference, X, theirs))
    assert len(model.means.get_value()) == 2
    assert_close(model.means, reference.means)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda p, x: x @ p["w"], {}, r"scalar, got float32\[16,16\]\. Take its mean"),
        (lambda p, x: (p["gain"], x), {}, "got a tuple.*has_aux=True"),
        (lambda p, x: p["gain"], {"has_aux": True}, r"must return a pair \(loss, aux\)"),
        (small, {"wrt": "lora"}, "nothing to differentiate.*wrt='lora'"),
        (small, {"wrt": ["w", "bb"]}, "nothing to differentiate.*wrt=.bb."),
        (small, {"wrt": nnx.DiffState(0, nnx.Param)}, "the filter itself"),
        (small, {"wrt": {"w": True}}, "wrt has None for 'b'"),
    ],
)
def test_bad_functions(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Zero(3).value_and_grad(fn, **options)(PARAMS, X)


def test_a_batch_that_does_not_divide_is_refused():
    with pytest.raises(ValueError, match=r"has 12 rows.*multiple of 8, such as 16"):
        Zero(3).value_and_grad(small)(PARAMS, X[:12])


def test_a_closure_that_an_explicit_mesh_cannot_trace_says_what_to_do():
    zero = Zero(3, mesh(explicit=True))
    ids = zero.shard_batch(np.arange(8))
    with pytest.raises(Exception, match="pass such arrays as arguments"):
        zero.value_and_grad(lambda p: p["w"][ids].sum())(zero.shard(PARAMS))


def test_wrt_takes_an_nnx_filter():
    zero, loss = Zero(3), lambda model, x: jnp.sin(model(x)).mean()
    reference = nnx.LoRALinear(
        D, D, lora_rank=8, b_initializer=nnx.initializers.ones, rngs=nnx.Rngs(0)
    )
    _, grads = zero.value_and_grad(loss, wrt=nnx.LoRAParam)(zero.shard(reference), X)
    expected = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(reference, X)
    assert jax.tree.structure(grads) == jax.tree.structure(expected)
    assert_close(grads, expected)


def test_indices_among_the_params_leave_the_batch_where_it_is():
    def loss(p, x):
        return jnp.mean(jnp.tanh((x @ p["w"])[:, p["order"]] + jnp.arange(8)))

    zero, x = Zero(3), normal(1, 512, 16)
    params = {"w": normal(0, 16, 8), "order": np.arange(8)[::-1].copy()}
    step, args = jax.jit(zero.value_and_grad(loss)), (zero.shard(params), zero.shard_batch(x))
    assert_close(step(*args)[1]["w"], jax.grad(lambda w: loss(params | {"w": w}, x))(params["w"]))
    assert sum(hlo.traffic(step.lower(*args).compile()).values()) < 2 * params["w"].nbytes
