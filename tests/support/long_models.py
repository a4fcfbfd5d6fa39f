"""Small models with long rows, in the many spellings of attention and of a loss."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

VOCAB, WIDTH, HEADS = 200, 16, 4


def causal(q):
    return jnp.tril(jnp.ones((q.shape[1], q.shape[1]), bool))


def by_einsum(q, k, v, key):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2
    shares = jax.nn.softmax(jnp.where(causal(q), scores, -1e30).astype(jnp.float32))
    return jnp.einsum("bhqk,bkhd->bqhd", shares.astype(v.dtype), v)


def grouped_in_a_window(q, k, v, key):
    return jax.nn.dot_product_attention(
        q, k[:, :, :2], v[:, :, :2], is_causal=True, local_window_size=(20, 0)
    )


def capped_with_dropout(q, k, v, key):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    distance = jnp.arange(q.shape[2])[:, None] - jnp.arange(q.shape[2])
    scores = 5 * jnp.tanh(q @ k.swapaxes(2, 3) / 5) - 0.1 * jnp.abs(distance)
    shares = jnp.exp(scores - jax.nn.logsumexp(scores, -1, keepdims=True))
    return (shares * jax.random.bernoulli(key, 0.8, shares.shape) @ v).swapaxes(1, 2)


def of_flax(q, k, v, key):
    mask = nn.make_causal_mask(q[..., 0, 0])
    return nn.dot_product_attention(
        q, k, v, mask=mask, dropout_rng=key, dropout_rate=0.2, deterministic=False
    )


def with_heads_merged(q, k, v, key):
    rows, length, heads, size = q.shape
    q, k, v = (x.swapaxes(1, 2).reshape(-1, length, size) for x in (q, k, v))
    shares = jax.nn.relu(lax.batch_matmul(q, k.swapaxes(1, 2))) ** 2 / length
    return (shares @ v).reshape(rows, heads, length, size).swapaxes(1, 2)


ATTENTIONS = {
    fn.__name__: fn
    for fn in (by_einsum, grouped_in_a_window, capped_with_dropout, of_flax, with_heads_merged)
}


def integer_labels(logits, tokens, mask):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1))
    return jnp.sum(losses * mask) / mask.sum()


def shifted_after_the_head(logits, tokens, mask):
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def one_hot_sum(logits, tokens, mask):
    targets = optax.smooth_labels(jax.nn.one_hot(tokens[:, ::-1], VOCAB), 0.1)
    return -jnp.sum(targets * jax.nn.log_softmax(logits) * mask[..., None]) / mask.size


def flat_and_indexed(logits, tokens, mask):
    flat = jax.nn.log_softmax(30 * jnp.tanh(logits / 30)).reshape(-1, VOCAB)
    return -flat[jnp.arange(len(flat)), tokens[:, ::-1].reshape(-1)].mean()


LOSSES = {
    fn.__name__: fn
    for fn in (integer_labels, shifted_after_the_head, one_hot_sum, flat_and_indexed)
}


class Block(nn.Module):
    attention: str
    dtype: object

    @nn.compact
    def __call__(self, x, _=None):
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        h = nn.LayerNorm(dtype=self.dtype)(x)
        q, k, v = (dense(WIDTH)(h).reshape(*x.shape[:2], HEADS, -1) for _ in range(3))
        attended = ATTENTIONS[self.attention](q, k, v, self.make_rng("dropout"))
        x += dense(WIDTH)(attended.reshape(x.shape))
        h = nn.RMSNorm(dtype=self.dtype)(x)
        h = nn.Dropout(0.1, deterministic=False)(nn.gelu(dense(6 * WIDTH)(h)))
        return x + dense(WIDTH)(h), None


class Model(nn.Module):
    """Returns the loss of a batch, through a head that is tied to the embedding."""

    attention: str = "by_einsum"
    loss: str = "integer_labels"
    layers: int = 2
    scan: bool = True
    remat: object = False  # Or True, or a policy.
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, batch):
        embed = nn.Embed(VOCAB, WIDTH, dtype=self.dtype)
        x, block = embed(batch["tokens"]), Block
        if self.remat:
            block = nn.remat(Block, policy=None if self.remat is True else self.remat)
        if self.scan:
            rngs = {"params": True, "dropout": True}
            block = nn.scan(block, variable_axes={"params": 0}, split_rngs=rngs, length=self.layers)
        for _ in range(1 if self.scan else self.layers):
            x, _ = block(self.attention, self.dtype)(x, None)
        logits = embed.attend(x).astype(jnp.float32)
        return LOSSES[self.loss](logits, batch["tokens"], batch["mask"])


def problem(model, rows=8, length=96, seed=0):
    """The loss function, its params and a batch."""
    rng = np.random.default_rng(seed)
    batch = {
        "tokens": rng.integers(VOCAB, size=(rows, length), dtype=np.int32),
        "mask": (rng.random((rows, length)) < 0.7).astype(np.float32),
    }
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    return lambda p, batch: model.apply(p, batch, rngs=jax.random.key(1)), params, batch
