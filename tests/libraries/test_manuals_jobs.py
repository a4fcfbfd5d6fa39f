"""The Keras, Haiku and Qwix models and losses of the manual, against one device and the formula."""

import functools

import jax
import jax.numpy as jnp
import manual
import optax
from helpers import assert_close, assert_same_bits, device_bytes, mesh, normal, whole_bytes
from zero_traffic import assert_follows_formula

import zero_jax

ZERO = zero_jax.Zero(3, mesh(data=4))
BATCH = normal(0, 16, 64), normal(1, 16, 8)


def defined_in(heading):
    """What a section's first block defines: its model and its loss."""
    names = {"__name__": "docs"}
    exec(manual.blocks("docs/guide.md", "python")[0], names)
    section = manual.text("docs/libraries.md").partition(f"## {heading}\n")[2]
    exec(manual.BLOCK.search(section)[2], names)
    return names


def assert_steps_as_one_device(loss_fn, params, whole, state, *rest):
    """One step of SGD at rate 1, on `params` in shards and on `whole`."""
    (loss, new_state), grads = jax.jit(jax.value_and_grad(loss_fn, has_aux=True))(
        whole, BATCH, state, *rest
    )
    assert device_bytes(params) == whole_bytes(whole) / 4
    step = ZERO.step(loss_fn, ZERO.optimizer(optax.sgd(1.0)), has_aux=True)
    args = params, step.init(params), ZERO.shard_batch(BATCH), state, *rest
    assert_follows_formula(zero_jax.report(ZERO, step, *args), params, 4, statistics=4 * 32)
    params, _, found = step(*args)
    assert_close(jax.tree.map(jnp.subtract, whole, ZERO.unshard(params)), grads)
    assert_close(found[0], loss)
    assert_close(found[1], new_state)


def test_keras():
    names = defined_in("Keras")
    model = names["model"]
    whole = [v.value for v in model.trainable_variables]
    state = [v.value for v in model.non_trainable_variables]
    params = ZERO.shard(model.trainable_variables)
    assert_same_bits(params, whole)
    assert_steps_as_one_device(names["loss_fn"], params, whole, state)


def test_haiku():
    names, key = defined_in("Haiku"), jax.random.key(0)
    whole, state = jax.jit(names["net"].init)(key, BATCH[0])
    params, _ = ZERO.init(names["net"].init, key, BATCH[0])
    assert_close(params, whole)
    assert_steps_as_one_device(names["loss_fn"], params, whole, state, jax.random.key(1))


def test_qwix():
    names = defined_in("Qwix")
    loss_fn = names["loss_fn"]
    whole = jax.jit(names["net"].init)(jax.random.key(0), BATCH[0])
    # An adapter starts at zero, where its other half has no gradient.
    whole["params"]["kernel_lora_b"] += normal(2, 4, 8)
    params, step = ZERO.shard(whole), ZERO.step(loss_fn, ZERO.optimizer(optax.sgd(1.0)))
    args = params, step.init(params), ZERO.shard_batch(BATCH)
    report = zero_jax.report(ZERO, step, *args, strict=True)
    new, old = ZERO.unshard(step(*args)[0])["params"], dict(whole["params"])
    grads = jax.jit(jax.grad(loss_fn, allow_int=True))(whole, BATCH)["params"]
    base = old.pop("kernel")
    assert_same_bits(new["kernel"], base)
    assert_close({k: old[k] - new[k] for k in old}, {k: grads[k] for k in old})

    sent = functools.partial(bytes_of, report)
    # The base travels as codes and scales, and only the adapters have gradients.
    assert sent("all-gather") <= 3 / 4 * (whole_bytes(base) + 2 * whole_bytes(old))
    assert sent("reduce-scatter") == 3 / 4 * whole_bytes(old)
    assert sent("all-gather") + sent("reduce-scatter") > 0.98 * report.traffic["data"]


def bytes_of(report, kind):
    return sum(x.bytes for x in report.collectives if x.kind == kind)
