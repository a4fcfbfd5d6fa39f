"""Random models, meshes, options and backends train as on one device. Try `--draws=500`."""

import dataclasses
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backends import on
from helpers import assert_close, layout, mesh, normal

import zero_jax
from zero_jax import Zero

SIZES = (1, 2, 3, 7, 8, 12, 13, 16, 30, 35)
DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)

# For each kind of layer: the shape of its weight from sizes (in, out), and what it computes.
LAYERS = {
    "dense": (lambda i, o: (i, o), lambda x, w: jnp.tanh(x @ w)),
    "transposed": (lambda i, o: (o, i), lambda x, w: jnp.tanh(x @ w.T)),
    "heads": (
        lambda i, o: (i, 2, o),
        lambda x, w: jnp.tanh(jnp.einsum("bi,iho->bho", x, w)).mean(1),
    ),
    "bias": (lambda i, _: (i,), lambda x, w: x + w),
    "gain": (lambda i, _: (i,), lambda x, w: x * (1 + w)),
    "scalar": (lambda *_: (), lambda x, w: x * jnp.exp(w)),
    "empty": (lambda i, _: (0, i), lambda x, w: x + w.sum(0)),
    "stack": (
        lambda i, o: ((1, 2, 3, 9)[o % 4], i, i),
        lambda x, w: jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, w)[0],
    ),
    "tied": (lambda i, o: (i, o), jax.checkpoint(lambda x, w: x + jnp.tanh(x @ w) @ w.T)),
}


@dataclasses.dataclass
class Case:
    zero: Zero
    microbatches: int
    kinds: list
    params: dict
    batch: dict

    def loss(self, params, batch):
        x = params["table"].astype(jnp.float32)[params["remap"][batch["ids"]]]
        for kind, w in zip(self.kinds, jax.tree.leaves(params["layers"]), strict=True):
            x = LAYERS[kind][1](x, w.astype(jnp.float32))
        return jnp.sum(jnp.sin(x + 1).sum(1) * batch["mask"]) / batch["mask"].sum()


def draw_case(seed):
    rng, seeds = random.Random(seed), itertools.count(1000 * seed)
    devices, stage, microbatches = rng.randint(1, 8), rng.randint(0, 3), rng.randint(1, 4)
    replicas = rng.choice([n for n in (1, 1, 2, 3) if devices % n == 0])
    zero = Zero(
        stage,
        mesh(rng.random() < 0.3, replica=replicas, data=devices // replicas),
        replica_axes="replica",
        min_size=rng.choice([0, 0, 100]),
        pad=stage == 3 and rng.random() < 0.5,
        offload=rng.choice([None, None, "optimizer", "all" if stage == 3 else None]),
    )

    def weight(*shape):
        return normal(next(seeds), *shape, scale=0.3).astype(rng.choice(DTYPES))

    vocabulary, width = rng.choice(SIZES), rng.choice(SIZES)
    params = {
        "table": weight(vocabulary, width),
        "remap": np.arange(vocabulary, dtype=np.int32)[::-1],
    }
    kinds, params["layers"] = rng.choices(list(LAYERS), k=rng.randint(1, 4)), []
    for kind in kinds:
        w = weight(*LAYERS[kind][0](width, rng.choice(SIZES)))
        width = jax.eval_shape(
            LAYERS[kind][1], np.ones((1, width), np.float32), w.astype(np.float32)
        ).shape[1]
        params["layers"].append(rng.choice([w, {"kernel": w}, (None, [w])]))
    rows = devices * microbatches * rng.randint(1, 2)
    mask = [1.0] + [float(rng.random() < 0.6) for _ in range(rows - 1)]
    batch = {"ids": np.int32(rng.choices(range(vocabulary), k=rows)), "mask": np.float32(mask)}
    return Case(on(("cpu", "gpu", "tpu")[seed % 3], zero), microbatches, kinds, params, batch)


@pytest.mark.filterwarnings("ignore:These weights stay whole")
def test_a_step_matches_one_device(draw):
    case = draw_case(draw)
    zero = case.zero
    tx = zero.optimizer(
        optax.chain(zero_jax.clip_by_global_norm(0.5), optax.sgd(1.0, momentum=0.9))
    )
    grad_fn = zero.value_and_grad(
        case.loss, microbatches=case.microbatches, weight=lambda batch: batch["mask"].sum()
    )

    @jax.jit
    def step(params, state, batch):
        loss, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, grads

    start = zero.shard(case.params)
    first = tx.init(start)
    batch = zero.shard_batch(case.batch)
    with jax.enable_checks():  # Of the jaxpr that each pass returns, too.
        traced = step.trace(start, first, batch)
    params, state, loss, grads = traced.lower().compile()(start, first, batch)
    assert layout((params, state)) == layout((start, first))
    params, masters, grads = zero.unshard((params, zero_jax.master_params(state, params), grads))
    jax.tree.map(lambda p, m: np.testing.assert_array_equal(p, m.astype(p.dtype)), params, masters)

    remap = case.params.pop("remap")
    np.testing.assert_array_equal(masters.pop("remap"), remap)
    np.testing.assert_array_equal(grads.pop("remap"), 0)
    wide = jax.tree.map(lambda x: x.astype(np.float32), case.params)
    expected_loss, expected = jax.jit(
        jax.value_and_grad(lambda p, b: case.loss(p | {"remap": jnp.asarray(remap)}, b))
    )(wide, case.batch)
    expected = jax.device_get(expected)
    norm = np.sqrt(sum(np.sum(np.float64(g) ** 2) for g in jax.tree.leaves(expected)))
    assert_close(loss, expected_loss)
    assert_close(grads, expected)
    assert_close(zero_jax.metrics(state).grad_norm, norm)
    assert_close(masters, jax.tree.map(lambda w, g: w - g * min(1, 0.5 / norm), wide, expected))
