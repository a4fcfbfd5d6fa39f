"""The collectives that accelerators get, which skip the CPU's detour through uint16.

The program is lowered for each platform, and run on the CPU. It is not compiled for them.
"""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, normal, train_step

from zero_jax import Zero
from zero_jax._core import mesh


@pytest.fixture(autouse=True)
def not_on_cpu(monkeypatch):
    monkeypatch.setattr(mesh.Axes, "on_cpu", False)


def loss(w, x):
    return jnp.mean(jnp.tanh(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(
    ("stage", "stored", "summed"),
    [(2, jnp.bfloat16, "bfloat16"), (3, jnp.bfloat16, "float32"), (3, jnp.float32, "bfloat16")],
)
def test_weights_travel_in_bfloat16(platform, stage, stored, summed):
    # No other test has these shapes, so no trace made for the CPU is reused.
    zero, w, x = Zero(stage, reduce_dtype=summed), normal(0, 88, 24, scale=0.1), normal(1, 8, 88)
    params, tx = zero.shard(w, stored), zero.optimizer(optax.sgd(1.0, momentum=0.9))
    step, args = jax.jit(train_step(zero.value_and_grad(loss), tx)), (params, tx.init(params), x)
    text = step.trace(*args).lower(lowering_platforms=(platform,)).as_text()

    def dtypes(kind):
        return set(re.findall(rf'stablehlo.{kind}".*?\) -> tensor<[\dx]*(\w+)>', text, re.DOTALL))

    assert dtypes("all_gather") == {"bf16"}
    assert dtypes("reduce_scatter") == {"bf16" if summed == "bfloat16" else "f32"}
    assert not dtypes("all_to_all")
    # The parts and their sum are each rounded to bfloat16, and so is the reference.
    assert_close(step(*args)[1].inner[0].trace, jax.grad(loss)(w, x), rtol=3 * 2**-9)
