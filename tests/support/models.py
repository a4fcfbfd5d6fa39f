"""Ordinary Flax models, which know nothing of ZeRO, each with a loss and a batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from helpers import normal

VOCAB, WIDTH, LENGTH, ROWS = 40, 16, 6, 16


def text_batch(seed, rows=ROWS):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, LENGTH + 1, (rows, 1))
    tokens = rng.integers(0, VOCAB, (rows, LENGTH + 1), np.int32)
    return {"tokens": tokens, "mask": (np.arange(LENGTH) < lengths).astype(np.float32)}


def image_batch(seed):
    # Each row has its own offset, so that per-device statistics would be far off.
    images = (
        normal(seed, ROWS, 6, 6, 3)
        + np.linspace(-2, 2, ROWS, dtype=np.float32)[:, None, None, None]
    )
    return {"images": images, "labels": np.random.default_rng(seed).integers(0, 8, ROWS, np.int32)}


def masked_loss(logits, batch):
    logits = logits.astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
    return jnp.sum(losses * batch["mask"]) / jnp.sum(batch["mask"])


def label_loss(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


class Block(nn.Module):
    dropout: float = 0.1
    dtype: Any = None

    @nn.compact
    def __call__(self, x, _=None):
        width, mask = x.shape[-1], nn.make_causal_mask(x[..., 0])
        attention = nn.MultiHeadDotProductAttention(2, dtype=self.dtype)
        x += attention(nn.LayerNorm(dtype=self.dtype)(x), mask=mask)
        h = nn.gelu(nn.Dense(4 * width, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x)))
        h = nn.Dense(width, dtype=self.dtype)(h)
        return x + nn.Dropout(self.dropout, deterministic=False)(h), None


class Transformer(nn.Module):
    layers: int = 2
    width: int = WIDTH
    scan: bool = False
    remat: bool = False
    dropout: float = 0.1
    dtype: Any = None

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCAB, self.width, dtype=self.dtype)
        positions = nn.Embed(LENGTH, self.width, dtype=self.dtype)
        x = embed(tokens) + positions(jnp.arange(tokens.shape[1]))
        block = nn.remat(Block) if self.remat else Block
        if self.scan:
            split_rngs = {"params": True, "dropout": True}
            stack = nn.scan(
                block, variable_axes={"params": 0}, split_rngs=split_rngs, length=self.layers
            )
            x, _ = stack(self.dropout, self.dtype)(x, None)
        else:
            for _ in range(self.layers):
                x, _ = block(self.dropout, self.dtype)(x)
        return embed.attend(nn.LayerNorm(dtype=self.dtype)(x))


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        for groups in (1, 8):
            x = nn.Conv(8, (3, 3), feature_group_count=groups, use_bias=False)(x)
            x = nn.tanh(nn.BatchNorm(use_running_average=False)(x))
        return nn.Dense(8)(x.mean((1, 2)))


class Recurrent(nn.Module):
    dtype: Any = None

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCAB, WIDTH, dtype=self.dtype)(tokens)
        x = nn.RNN(nn.OptimizedLSTMCell(24, dtype=self.dtype))(x)
        return nn.Dense(VOCAB, dtype=self.dtype)(x)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, keep_rngs=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.dropout(self.down(nnx.gelu(self.up(x))))


class NnxTransformer(nnx.Module):
    def __init__(self, rngs, scan=False, layers=2):
        self.scan = scan
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.head = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.head.embedding = self.embed.embedding
        if scan:
            keys = jax.random.split(rngs(), layers)
            self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(keys)
        else:
            self.blocks = nnx.List([NnxBlock(rngs) for _ in range(layers)])

    def __call__(self, tokens):
        x = self.embed(tokens)
        if self.scan:
            layer = nnx.remat(lambda x, block: block(x))
            x = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        else:
            for block in self.blocks:
                x = block(x)
        return self.head.attend(x)


class NnxConvNet(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 8, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.out = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        return self.out(nnx.tanh(self.norm(self.conv(x))).mean((1, 2)))


class NnxRecurrent(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(WIDTH, 24, rngs=rngs))
        self.out = nnx.Linear(24, VOCAB, rngs=rngs)

    def __call__(self, tokens):
        return self.out(self.rnn(self.embed(tokens)))


@dataclasses.dataclass(frozen=True)
class Task:
    """`init()` makes linen variables or an nnx module. A linen `loss` also returns statistics."""

    init: Callable
    loss: Callable
    batch: Callable


def linen_text(model):
    def loss(params, batch, stats, key):
        logits = model.apply({"params": params}, batch["tokens"][:, :-1], rngs={"dropout": key})
        return masked_loss(logits, batch), stats

    return Task(
        lambda: model.init(jax.random.key(0), jnp.zeros((1, LENGTH), int)), loss, text_batch
    )


def linen_images(model):
    def loss(params, batch, stats, key):
        logits, stats = model.apply(
            {"params": params, **stats}, batch["images"], mutable="batch_stats"
        )
        return label_loss(logits, batch), stats

    return Task(lambda: model.init(jax.random.key(0), jnp.zeros((1, 6, 6, 3))), loss, image_batch)


def nnx_text_loss(model, batch):
    return masked_loss(model(batch["tokens"][:, :-1]), batch)


def nnx_image_loss(model, batch):
    return label_loss(model(batch["images"]), batch)


LINEN = {
    "looped": linen_text(Transformer()),
    "scanned": linen_text(Transformer(scan=True, remat=True)),
    "conv": linen_images(ConvNet()),
    "rnn": linen_text(Recurrent()),
}
NNX = {
    "looped": Task(lambda: NnxTransformer(nnx.Rngs(0)), nnx_text_loss, text_batch),
    "scanned": Task(lambda: NnxTransformer(nnx.Rngs(0), scan=True), nnx_text_loss, text_batch),
    "conv": Task(lambda: NnxConvNet(nnx.Rngs(0)), nnx_image_loss, image_batch),
    "rnn": Task(lambda: NnxRecurrent(nnx.Rngs(0)), nnx_text_loss, text_batch),
}
