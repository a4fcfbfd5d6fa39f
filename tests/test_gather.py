"""Whatever a model does with its weights, gathering at use gives one device's numbers."""

import functools

import hlo
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, assert_same_bits, mesh, normal
from jax import lax

from zero_jax import Zero

D = 16
PARAMS = {
    "w": normal(0, D, D, scale=0.3),
    "wide": normal(1, D, 2 * D, scale=0.3),
    "stack": normal(2, 8, D, D, scale=0.3),
    "biases": normal(3, 32, D),  # Sharded along its layers.
    "b": normal(4, D),
    "gain": np.float32(0.7),
}
X = normal(5, 16, D)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))


def contrastive(p, x):
    return jax.nn.log_softmax(jnp.tanh(x @ p["w"]) @ (x * p["b"]).T).diagonal()


def scan_layers(x, stack):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]


def carried(p, x):
    step = jax.checkpoint(lambda state, _: ((jnp.tanh(state[0] @ state[1]), state[1]), None))
    x, w = lax.scan(step, (x, p["w"]), length=2)[0]
    return x @ w


def changed_carry(p, x):
    return lax.scan(lambda w, _: (w * 0.9, x @ w), p["w"], length=2)[1]


def learned_state(p, x):
    start = jnp.broadcast_to(p["b"], x.shape)
    return lax.scan(lambda h, _: (jnp.tanh(h @ p["w"] + x), h), start, length=3, reverse=True)[1]


def gradient_penalty(p, x):
    return jax.grad(lambda x: jnp.tanh(x @ p["w"] + p["b"]).sum())(x)


def by_hand(p, x):
    specs = (jax.P("data"), jax.P())
    return jax.shard_map(jnp.matmul, mesh=mesh(), in_specs=specs, out_specs=specs[0])(x, p["w"])


MODELS = {
    "contrastive loss": contrastive,
    "weight on the left": lambda p, x: (p["w"] @ x.T).T + p["gain"],
    "contracts the batch": lambda p, x: x.T @ p["w"],
    "one weight for each row": lambda p, x: x * p["w"] + jnp.einsum("bd,bd->b", x, p["w"])[:, None],
    "low-rank merge": lambda p, x: x @ (p["w"] + p["wide"] @ p["wide"].T) * (1 + p["b"]),
    "weight norm and L2": lambda p, x: (
        x @ (p["w"] / jnp.linalg.norm(p["w"], axis=0)) + jnp.sum(p["wide"] ** 2) / 100
    ),
    "slices and joins": lambda p, x: (
        x @ jnp.concatenate([p["wide"][:, 3:9], *jnp.split(p["w"], 2, 1)[::-1]], 1)
    ),
    "reshapes": lambda p, x: (
        jnp.einsum("bd,dhk->bhk", x, p["wide"].reshape(D, 2, D))
        + p["biases"].T.reshape(-1, 2, D)[0]
    ),
    "class token": lambda p, x: (
        jnp.concatenate([jnp.broadcast_to(p["b"], (len(x), 1, D)), x[:, None]], 1) @ p["w"]
    ),
    "select": lambda p, x: jnp.where(x > 0, p["b"], x),
    "lookups": lambda p, x: p["biases"][x.argmax(1)] * p["w"][jnp.array([1, 1, 4])].sum(0),
    "routed experts": lambda p, x: jnp.einsum("bd,bdf->bf", x, p["stack"][x[:, :3].argmax(1)]),
    "stopped gradient": lambda p, x: (
        x @ (p["w"] + lax.stop_gradient(jnp.round(p["w"] * 4) / 4 - p["w"]))
    ),
    "custom_jvp of a weight": lambda p, x: x @ jax.nn.softplus(p["w"]) * jax.nn.relu(p["b"]),
    "nonlinear custom_vjp of a weight": lambda p, x: x @ clip_gradient(p["w"]),
    "unknown operations": lambda p, x: (
        jnp.linalg.solve(p["w"] + 4 * jnp.eye(D), x.T) + jnp.sort(p["b"])
    ),
    "long expression": lambda p, x: x @ sum(jnp.tanh(w) * w.T for w in p["stack"]),
    "no batch at all": lambda p, x: jax.random.normal(jax.random.key(0), (24, D)) @ p["w"] + p["b"],
    "a batch of three": lambda p, x: x[:3] @ p["w"] + p["b"],
    "layers by index": lambda p, x: functools.reduce(
        lambda x, i: jnp.tanh(x @ p["stack"][i] + p["biases"][i]), (0, 5), x
    ),
    "scan over the sharded dimension": lambda p, x: lax.scan(
        lambda x, b: (jnp.tanh(x * b), x), x, p["biases"]
    )[1],
    "scan over scalars": lambda p, x: lax.scan(lambda x, b: (jnp.sin(x + b), None), x, p["b"])[0],
    "scan over an expression": lambda p, x: scan_layers(x, p["stack"] * p["b"]),
    "scan over a transpose": lambda p, x: scan_layers(x, p["stack"].swapaxes(1, 2)),
    "stack before a scan": lambda p, x: scan_layers(
        x, jnp.stack([p["w"], lax.stop_gradient(p["w"]), p["stack"][1]])
    ),
    "nested scans": lambda p, x: lax.scan(
        lambda x, s: (scan_layers(x, s), None), x, p["stack"].reshape(2, 4, D, D)
    )[0],
    "weight in a carry": carried,
    "weight changed in a carry": changed_carry,
    "learned initial state": learned_state,
    "switch": lambda p, x: lax.switch(
        (x[0, 0] < 9).astype(int), [lambda: x * p["b"], lambda: x @ p["w"]]
    ),
    "remat returns a weight": lambda p, x: x @ jax.checkpoint(lambda w: jnp.exp(w))(p["w"]),
    "gradient penalty": gradient_penalty,
    "complex numbers": lambda p, x: jnp.abs(jnp.fft.fft(x) * lax.complex(p["b"], p["w"][0])),
    "a shard_map of its own": by_hand,
}


def loss_of(model):
    return lambda params, x: jnp.mean(jnp.sin(model(params, x)))


@functools.cache
def on_one_device(name):
    return jax.device_get(jax.jit(jax.value_and_grad(loss_of(MODELS[name])))(PARAMS, X))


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
def test_stage_1_with_gradients_left_on_their_devices(name):
    zero = Zero(1)
    grad_fn = zero.value_and_grad(loss_of(MODELS[name]), microbatches=2)
    assert_close(
        jax.jit(grad_fn)(zero.shard(PARAMS), zero.shard_batch(X))[1], on_one_device(name)[1]
    )


def small(params, x):
    return jnp.mean(jnp.sin(scan_layers(learned_state(params, x)[0], params["stack"][:2])))


@pytest.mark.parametrize("explicit", [False, True])
def test_apply_under_jax_grad(explicit):
    zero = Zero(3, mesh(explicit))
    grads = jax.jit(jax.grad(zero.apply(small), (0, 1)))(zero.shard(PARAMS), zero.shard_batch(X))
    assert_close(grads, jax.grad(small, (0, 1))(PARAMS, X))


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
