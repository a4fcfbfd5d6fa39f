"""The programs that accelerators get, lowered for their platform and run on the CPU."""

import re

import jax
import jax.numpy as jnp
import models
import optax
import pytest
from backends import on
from helpers import STAGES, assert_close, mesh, normal, train_step

from zero_jax import Zero, clip_by_global_norm

LOWERED_AS = {"gpu": "cuda", "tpu": "tpu"}


def loss(w, x):
    return jnp.mean(jnp.tanh(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32))


def dtypes(kind, text):
    return set(re.findall(rf'stablehlo.{kind}".*?\) -> tensor<[\dx]*(\w+)>', text, re.DOTALL))


@pytest.mark.parametrize("platform", LOWERED_AS)
@pytest.mark.parametrize(
    ("stage", "stored", "summed"),
    [(2, jnp.bfloat16, "bfloat16"), (3, jnp.bfloat16, "float32"), (3, jnp.float32, "bfloat16")],
)
def test_weights_travel_in_bfloat16(platform, stage, stored, summed):
    zero = on(platform, Zero(stage, reduce_dtype=summed))
    w, x = normal(0, 88, 24, scale=0.1), normal(1, 8, 88)
    params, tx = zero.shard(w, stored), zero.optimizer(optax.sgd(1.0, momentum=0.9))
    step, args = jax.jit(train_step(zero.value_and_grad(loss), tx)), (params, tx.init(params), x)
    text = step.trace(*args).lower(lowering_platforms=(LOWERED_AS[platform],)).as_text()
    assert dtypes("all_gather", text) == {"bf16"}
    # On a TPU the partitioner reduces the gradient of a matmul.
    reduced = set() if platform == "tpu" else {"bf16" if summed == "bfloat16" else "f32"}
    assert dtypes("reduce_scatter", text) == reduced
    assert not dtypes("all_to_all", text)
    # The terms and their sum are each rounded to bfloat16, and so is the reference.
    assert_close(step(*args)[1].inner[0].trace, jax.grad(loss)(w, x), rtol=3 * 2**-9)


ZERO_PLUS_PLUS = {
    "mesh": mesh(a=2, b=4),
    "shard_axes": ("a", "b"),
    "secondary_axes": "b",
    "quantize_weights": "int8",
    "quantize_grads": "int4",
}


@pytest.mark.parametrize(
    "options",
    [
        *({"stage": stage} for stage in STAGES),
        {"stage": 3, "offload": "all"},
        {"stage": 3, **ZERO_PLUS_PLUS},
    ],
    ids=[*map(str, STAGES), "offload", "ZeRO++"],
)
@pytest.mark.long
def test_a_transformers_step_lowers_for_tpus(options):
    zero, task = on("tpu", Zero(**options, pad=options["stage"] == 3)), models.LINEN["scanned"]
    stats = dict(jax.eval_shape(task.init))
    params = zero.shard(stats.pop("params"), jnp.bfloat16)
    tx = zero.optimizer(optax.chain(clip_by_global_norm(1.0), optax.adamw(1e-3)))
    step = jax.jit(train_step(zero.value_and_grad(task.loss, has_aux=True, microbatches=2), tx))
    state = zero.shard(jax.eval_shape(tx.init, params))
    traced = step.trace(params, state, task.batch(0), stats, jax.random.key(0))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert dtypes("all_gather", text) == ({"bf16"} if zero.stage else set())
    assert ("pinned_host" in text) == bool(zero.offload)
