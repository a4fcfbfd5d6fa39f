"""Offload, as the GPU's compiler sees it. Only there are the host and the device two memories."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import targets
from helpers import train_step

import zero_jax
from zero_jax import Zero
from zero_jax._passes.update import offload as streaming

WIDTH, LAYERS, VOCABULARY = 1024, 8, 2048
PARAMS = {
    "embedding": jax.ShapeDtypeStruct((VOCABULARY, WIDTH), jnp.bfloat16),
    "stack": jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), jnp.bfloat16),
    "bias": jax.ShapeDtypeStruct((WIDTH,), jnp.bfloat16),
}
WEIGHTS = sum(x.size for x in PARAMS.values())
TOKENS = jax.ShapeDtypeStruct((16,), jnp.int32)
ADAM = optax.chain(zero_jax.clip_by_global_norm(1.0), optax.adamw(1e-3))


def loss(params, tokens):
    def layer(x, w):
        return jnp.tanh(x @ w + params["bias"]), None

    x = params["embedding"][tokens]
    if isinstance(params["stack"], list):
        x = functools.reduce(lambda x, w: layer(x, w)[0], params["stack"], x)
    else:
        x, _ = jax.lax.scan(layer, x, params["stack"])
    return (x @ params["embedding"].T).astype(jnp.float32).mean()


@pytest.mark.parametrize("devices", [1, 8])
def test_the_compiler_puts_the_bytes_on_the_host(devices):
    mesh, share = targets.need(f"{devices}xH100").mesh(), WEIGHTS / devices

    def memory(offload):
        zero = Zero(3, mesh, offload=offload, activation_memory=None)
        tx, params = zero.optimizer(ADAM), zero.shard(PARAMS)
        _, state = zero.shard((params, jax.eval_shape(tx.init, params)))
        step = jax.jit(train_step(zero.value_and_grad(loss), tx), donate_argnums=(0, 1))
        return step.lower(params, state, zero.shard_batch(TOKENS)).compile().memory_analysis()

    resident = memory(None)
    assert resident.host_argument_size_in_bytes == 0
    for offload, moved in {"optimizer": 12 * share, "all": 14 * share}.items():
        found = memory(offload)
        assert found.host_argument_size_in_bytes == moved
        assert found.host_alias_size_in_bytes == moved  # The host holds no second copy.
        assert resident.argument_size_in_bytes - found.argument_size_in_bytes == moved
        # The state passes through the device in pieces, and never lies there whole.
        assert found.temp_size_in_bytes - resident.temp_size_in_bytes < moved / 4


@pytest.mark.parametrize(
    ("devices", "layers", "is_scanned", "microbatches"), [(1, 16, False, 1), (2, 96, True, 2)]
)
def test_the_device_holds_a_few_layers_whatever_the_depth(
    devices, layers, is_scanned, microbatches, monkeypatch
):
    # As small beside a layer as in a large model.
    monkeypatch.setattr(streaming, "SLICE", WIDTH**2 // 16)
    zero = Zero(3, targets.need(f"{devices}xH100").mesh(), offload="all")
    shapes = PARAMS | {"stack": jax.ShapeDtypeStruct((layers, WIDTH, WIDTH), jnp.bfloat16)}
    shapes["embedding"] = jax.ShapeDtypeStruct((1031, WIDTH), jnp.bfloat16)
    if not is_scanned:
        shapes["stack"] = [jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.bfloat16)] * layers
    sgd = optax.chain(zero_jax.clip_by_global_norm(1.0), optax.sgd(1e-3))
    step, params = (
        zero.step(loss, zero.optimizer(sgd), microbatches=microbatches),
        zero.shard(shapes),
    )
    compiled = step.lower(params, step.init(params), zero.shard_batch(TOKENS)).compile()
    memory, a_layer = compiled.memory_analysis(), (2 + 4) * WIDTH**2
    assert memory.temp_size_in_bytes < 5 * a_layer
    assert memory.argument_size_in_bytes + memory.output_size_in_bytes < WIDTH
    assert memory.host_alias_size_in_bytes == memory.host_argument_size_in_bytes
    # The host holds the gradients once, and computes nothing.
    gradients = 4 * sum(x.size for x in jax.tree.leaves(shapes)) / devices
    assert gradients <= memory.host_temp_size_in_bytes < 1.1 * gradients
    assert 'execution_thread="host"' not in compiled.as_text()


@pytest.mark.parametrize(("target", "settings"), [("1xH100", 3), ("8xH100", 6), ("16xH100", 8)])
def test_plan_compiles_its_default_settings(target, settings):
    share = WIDTH**2 / targets.need(target).count
    found = zero_jax.plan(
        jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.bfloat16),
        lambda w, x: jnp.tanh(x @ w).mean(),
        optax.adam(1e-3),
        target,
        batch=jax.ShapeDtypeStruct((16, WIDTH), jnp.bfloat16),
    )
    assert [(c.source, c.fits) for c in found.candidates] == [("compiler", True)] * settings
    assert [c.host for c in found.candidates] == [0] * (settings - 2) + [16 * share, 18 * share]
    assert found.candidates[-2].peak < found.candidates[0].peak - 8 * share
    assert found.candidates[-1].parts["params"] == 0


@pytest.mark.parametrize(("offload", "unroll"), [(None, 3), ("all", 1)])
def test_a_scanned_layer_may_offload_several_activations(offload, unroll):
    layers, stream = 32, jax.ShapeDtypeStruct((16384, WIDTH), jnp.bfloat16)

    def two_streams(stack, x):
        def layer(streams, w):
            a, b = streams
            return (a + jnp.tanh(b @ w), b * jnp.sin(a @ w)), None

        return sum(jax.lax.scan(layer, (x, -x), stack, unroll=unroll)[0]).astype(jnp.float32).mean()

    zero = Zero(3, targets.need("1xH100").mesh(), offload=offload, activation_memory="768MiB")
    step = zero.step(two_streams, zero.optimizer(optax.sgd(1e-3)))
    params = zero.shard(jax.ShapeDtypeStruct((layers, WIDTH, WIDTH), jnp.bfloat16))
    compiled = step.lower(params, step.init(params), zero.shard_batch(stream)).compile()
    assert compiled.memory_analysis().host_temp_size_in_bytes >= 2 * layers * stream.size * 2


def layers(x, weights):
    return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, weights)


def branches(x, weights):
    first, second = (jax.checkpoint(lambda x, i=i: jnp.tanh(x @ weights[i])) for i in range(2))
    return jax.lax.cond(x.sum() > 0, first, second, x), None


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("group", [layers, branches])
def test_nothing_is_offloaded_from_within_a_loops_own_control_flow(group, is_checkpointed):
    groups, x = 32, jax.ShapeDtypeStruct((16384, WIDTH), jnp.bfloat16)

    def nested(stack, x):
        body = jax.checkpoint(group) if is_checkpointed else group
        return jax.lax.scan(body, x, stack)[0].astype(jnp.float32).mean()

    zero = Zero(3, targets.need("1xH100").mesh(), activation_memory="800MiB")
    step = zero.step(nested, zero.optimizer(optax.sgd(1e-3)))
    params = zero.shard(jax.ShapeDtypeStruct((groups, 2, WIDTH, WIDTH), jnp.bfloat16))
    arguments = params, step.init(params), zero.shard_batch(x)
    if is_checkpointed:
        memory = step.lower(*arguments).compile().memory_analysis()
        assert memory.host_temp_size_in_bytes == groups * x.size * 2
    else:
        with pytest.raises(ValueError, match="cannot be brought under"):
            step.lower(*arguments)
