"""Small models, one for each way of using a weight."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from helpers import mesh, normal
from jax import lax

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


def series(w, terms):
    """A polynomial in an expression that is nearly too long to repeat at each use."""
    x = functools.reduce(lambda x, _: jnp.sin(x) + w / 8, range(20), w)
    return functools.reduce(lambda y, n: jnp.where(w > 0, y * x / (n + 2), y) + x, range(terms), x)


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
