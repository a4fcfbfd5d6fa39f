"""A small training run with shapes that few device counts divide, for tests that interrupt it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import normal, train_step

import zero_jax

SHAPES = {"embed": (17, 13), "hidden": {"kernel": (13, 24), "bias": (24,)}, "gain": ()}


def weights(shapes=SHAPES):
    leaves, treedef = jax.tree.flatten(shapes, is_leaf=lambda x: isinstance(x, tuple))
    return treedef.unflatten(normal(i, *shape, scale=0.5) for i, shape in enumerate(leaves))


def batch(step):
    return {"x": normal(100 + step, 24, 17), "y": normal(200 + step, 24, 24)}


def loss_fn(params, batch, scale=1.0):
    hidden = jnp.tanh(batch["x"] @ params["embed"])
    output = (hidden @ params["hidden"]["kernel"] + params["hidden"]["bias"]) * params["gain"]
    return jnp.mean((output - batch["y"]) ** 2) * scale


def adamw():
    return optax.chain(zero_jax.clip_by_global_norm(1.0), optax.adamw(1e-2))


def arrays_of(checkpoint):
    (directory,) = checkpoint.glob("arrays-*")
    return directory


class Run:
    """AdamW on bfloat16 weights, with a loss scale that doubles every other step."""

    def __init__(self, zero, inner=None, dtype=jnp.bfloat16, shapes=SHAPES):
        scale = zero_jax.DynamicLossScale(initial=4.0, window=2)
        self.zero, self.tx = zero, zero.optimizer(inner or adamw(), loss_scale=scale)
        self._weights, self._dtype = weights(shapes), dtype
        self._step = jax.jit(self._scaled_step, donate_argnums=0)

    def start(self):
        params = self.zero.shard(self._weights, self._dtype)
        return {"params": params, "opt_state": self.tx.init(params)}

    def abstract(self):
        return self.zero.shard(jax.eval_shape(self.start))

    def numbered(self, first=1):
        """A state whose elements can be told apart, made with no training."""
        rng, state = np.random.default_rng(first), self.zero.unshard(self.start())

        def fill(x):
            return (first + rng.integers(100, size=x.shape)).astype(x.dtype)

        filled = jax.tree.map(fill, state)
        filled["opt_state"] = filled["opt_state"]._replace(sizes=state["opt_state"].sizes)
        return self.zero.shard(filled)

    def train(self, state, steps, rows=slice(None)):
        for step in steps:
            own = self.zero.shard_batch({name: x[rows] for name, x in batch(step).items()})
            state = jax.block_until_ready(self._step(state, own))
        return state

    def _scaled_step(self, state, batch):
        scale = zero_jax.metrics(state["opt_state"]).loss_scale
        step = train_step(self.zero.value_and_grad(loss_fn), self.tx)
        params, opt_state, _ = step(state["params"], state["opt_state"], batch, scale)
        return {"params": params, "opt_state": opt_state}
