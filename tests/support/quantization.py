"""Quantization in float64 NumPy, entry by entry, and a small model with adapters."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal


def levels(format):
    """NF4's are quantiles of the normal distribution, as the QLoRA paper derives them."""
    if format != "nf4":
        most = {"int8": 127, "int4": 7}[format]
        return np.arange(-most, most + 1) / most
    quantile, edge = statistics.NormalDist().inv_cdf, 0.9677083
    above, below = ([quantile(p) for p in np.linspace(edge, 0.5, n)[:-1]] for n in (9, 8))
    return np.sort([*above, 0, *np.negative(below)]) / above[0]


def rounded(x, format, axis=-2):
    """Each entry's nearest level, in blocks of 64 along `axis`."""
    x, table = np.moveaxis(np.asarray(x, np.float64), axis, -1), levels(format)
    result = np.empty_like(x)
    for start in range(0, x.shape[-1], 64):
        block = x[..., start : start + 64]
        choices = np.abs(block).max(-1)[..., None, None] * table
        nearest = np.abs(block[..., None] - choices).argmin(-1)
        result[..., start : start + 64] = np.take_along_axis(choices[..., 0, :], nearest, -1)
    return np.moveaxis(result, -1, axis)


def model(layers=3, width=64, hidden=128, rank=4):
    return {
        "base": {
            "up": normal(0, layers, width, hidden, scale=width**-0.5),
            "down": normal(1, layers, hidden, width, scale=hidden**-0.5),
            "gain": 1 + normal(2, layers, width, scale=0.1),
        },
        "lora": {
            "a": normal(3, layers, width, rank, scale=0.1),
            "b": normal(4, layers, rank, hidden, scale=0.1),
        },
    }


def with_rounded_base(params, format):
    base = params["base"]
    new = {name: rounded(base[name], format).astype(np.float32) for name in ("up", "down")}
    return params | {"base": base | new}


def layer(x, weights):
    base, lora = weights["base"], weights["lora"]
    h = x * base["gain"]
    return x + jnp.tanh(h @ base["up"] + h @ lora["a"] @ lora["b"]) @ base["down"], None


def scanned(params, x):
    return jnp.mean(jax.lax.scan(layer, x, params)[0] ** 2)


def unrolled(params, x):
    for i in range(len(params["lora"]["a"])):
        x, _ = layer(x, jax.tree.map(lambda w, i=i: w[i], params))
    return jnp.mean(x**2)


def recomputed(params, x):
    """Casts the stacks first, and scans over groups of layers."""
    groups = jax.tree.map(lambda w: (w.astype(x.dtype) * 1.0).reshape(-1, 1, *w.shape[1:]), params)
    group = jax.checkpoint(lambda x, layers: jax.lax.scan(layer, x, layers))
    return jnp.mean(jax.lax.scan(group, x, groups)[0] ** 2)


def indexed(params, x):
    def step(x, i):
        return layer(x, jax.tree.map(lambda w: w[i], params))

    return jnp.mean(jax.lax.scan(step, x, jnp.arange(len(params["lora"]["a"])))[0] ** 2)
