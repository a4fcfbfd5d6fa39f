"""Each message that docs/troubleshooting.md quotes is what the slip under its heading gives."""

import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import manual
import numpy as np
import optax
import processes
import pytest
from helpers import mesh, optimize

import zero_jax
from zero_jax import Zero, checkpoint, weights

W = {"w": np.ones((16, 8), np.float32)}
X = np.ones((8, 16), np.float32)


def loss_fn(params, x, *rest):
    return jnp.mean(x @ params["w"])


def short_batch(_):
    Zero(3).shard_batch({"x": X[:5]})


def labels_beside_the_batch(_):
    x = np.ones((32, 16), np.float32)
    jax.eval_shape(Zero(3).value_and_grad(loss_fn, microbatches=2), W, x, x[:, 0])


def other_axis_names(_):
    Zero(3, mesh(x=8))


def option_of_a_higher_stage(_):
    Zero(2, quantize_weights="int8")


def kernel_for_other_hardware(_):
    Zero(3, quantize_weights="int8", kernels="tpu")


def odd_shapes(_):
    Zero(3).shard({"w": np.ones((17, 13), np.float32)})


def placed_by_hand(_):
    zero = Zero(3, mesh(data=4, model=2))
    zero.shard(jax.device_put(W, jax.NamedSharding(zero.mesh, jax.P(None, "model"))))


def plain_grad_under_strict(_):
    zero = Zero(3)
    zero_jax.report(zero, jax.grad(loss_fn), zero.shard(W), X, strict=True)


def forgotten_loss_scale(_):
    tx = Zero(1).optimizer(optax.sgd(0.1), loss_scale="dynamic")
    jax.jit(lambda p: tx.update(jax.grad(lambda p: p["w"].sum())(p), tx.init(p), p))(W)


def transformation_after_the_optimizer(_):
    zero = Zero(1)
    tx = optax.chain(zero.optimizer(optax.sgd(0.1)), optax.scale(0.5))
    zero_jax.metrics(optimize(tx, zero.shard(W, jnp.bfloat16), [W] * 5)[1])


def cast_after_init(_):
    zero = Zero(1)
    tx = zero.optimizer(optax.adam(0.1))
    tx.update(W, tx.init(zero.shard(W)), zero.shard(W, jnp.bfloat16))


def update_without_params(_):
    tx = Zero(1).optimizer(optax.sgd(0.1))
    tx.update(W, tx.init(W))


def donated_params(folder):
    params = Zero(3).shard(W)
    jax.jit(lambda w: w + 1, donate_argnums=0)(params["w"])
    checkpoint.save(folder, params)


def donated_array(_):
    w = Zero(3).shard(W)["w"]
    jax.jit(lambda w: w + 1, donate_argnums=0)(w)
    np.asarray(w)


def padded_weight_in_a_plain_call(_):
    model, x = nn.Dense(13, use_bias=False), np.ones((8, 17), np.float32)
    model.apply(Zero(3, pad=True).init(model.init, jax.random.key(0), x), x)


def batch_in_a_closure(_):
    zero, model = Zero(3, mesh(explicit=True)), nn.Embed(16, 8)
    ids = zero.shard_batch(np.zeros((8, 4), np.int32))
    params = zero.init(model.init, jax.random.key(0), np.zeros((1, 4), np.int32))
    jax.jit(zero.apply(lambda params: model.apply(params, ids)))(params)


def like_of_another_dtype(folder):
    checkpoint.save(folder, Zero(3).shard(W))
    checkpoint.restore(folder, Zero(3).shard(W, jnp.bfloat16))


def like_without_a_layout(folder):
    weights.save(folder, W)
    weights.load(folder, jax.eval_shape(lambda: W))


def other_tensor_names(folder):
    weights.save(folder, {"fc.weight": W["w"]})
    weights.load(folder, W)


def transposed_tensor(folder):
    weights.save(folder, {"w": W["w"].T})
    weights.load(folder, W)


def devices_set_too_late(_):
    Zero(3)
    jax.config.update("jax_num_cpu_devices", 4)


def own_values_in_each_process(_):
    raise ValueError(processes.run(message_of, shard_own_values, None)[0])


def shard_own_values(_):
    Zero(3).shard({"w": W["w"] * jax.process_index()})


# In the order of the page.
SLIPS = [
    odd_shapes,
    placed_by_hand,
    plain_grad_under_strict,
    transformation_after_the_optimizer,
    forgotten_loss_scale,
    short_batch,
    labels_beside_the_batch,
    other_axis_names,
    option_of_a_higher_stage,
    kernel_for_other_hardware,
    devices_set_too_late,
    cast_after_init,
    update_without_params,
    donated_array,
    donated_params,
    padded_weight_in_a_plain_call,
    batch_in_a_closure,
    like_of_another_dtype,
    like_without_a_layout,
    other_tensor_names,
    transposed_tensor,
    own_values_in_each_process,
]
QUOTES = re.findall(r"^> (.*(?:\n> .*)*)", manual.text("docs/troubleshooting.md"), re.MULTILINE)


def message_of(slip, folder):
    with warnings.catch_warnings(), pytest.raises(Exception) as raised:
        warnings.simplefilter("error", UserWarning)
        slip(folder)
    return str(raised.value)


@pytest.mark.parametrize(
    ("slip", "quote"),
    [
        pytest.param(
            slip,
            quote,
            id=slip.__name__,
            marks=[pytest.mark.long] * (slip is own_values_in_each_process),
        )
        for slip, quote in zip(SLIPS, QUOTES, strict=True)
    ],
)
def test_the_message_is_as_quoted(slip, quote, tmp_path):
    parts = " ".join(quote.replace("\n> ", " ").split()).split("…")
    pattern = ".*".join(re.escape(part.strip()) for part in parts)
    assert re.search(pattern, " ".join(message_of(slip, tmp_path).split()))
