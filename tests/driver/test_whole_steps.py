"""Steps with their state on disk, against plain JAX and optax on one device."""

import functools
import math
import signal

import backends
import jax
import jax.numpy as jnp
import numpy as np
import optax
import processes
import pytest
from helpers import assert_close, mesh, normal

from zero_jax import Zero
from zero_jax._core import disk_shard
from zero_jax._core.disk_array import DiskArray
from zero_jax._core.memory import Tier, tier_of
from zero_jax._driver import lifetimes, programs, stages

LAYERS, WIDTH = 4, 32
LAYER = {"up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH), "gain": (WIDTH,)}
# No device count divides the table's rows, and the output shares it.
TABLE = normal(0, 51, WIDTH, scale=0.3)
STACK = {k: normal(i, LAYERS, *shape, scale=0.2) for i, (k, shape) in enumerate(LAYER.items(), 1)}
TOKENS = np.random.default_rng(0).integers(0, len(TABLE), (2, 16, 5))
OPTIMIZERS = {
    "sgd": optax.sgd(0.1, 0.9),
    "adamw": optax.adamw(0.01, eps=1e-4),
    "lamb": optax.lamb(0.01, eps=1e-4),
}


def use_small_bounds(set_attribute):
    set_attribute(stages, "SEGMENT_BYTES", 1000)
    set_attribute(lifetimes, "MIN_DONATED_BYTES", 0)
    set_attribute(disk_shard, "PIECE_SIZE", 700)


def initial(is_scanned):
    layers = [{k: x[i] for k, x in STACK.items()} for i in range(LAYERS)]
    return {"table": TABLE, "layers": STACK if is_scanned else layers}


def loss(params, tokens):
    @jax.checkpoint
    def layer(x, w):
        return x + jax.nn.silu((x * w["gain"]) @ w["up"]) @ w["down"], None

    x, layers = params["table"][tokens[:, :-1]], params["layers"]
    if isinstance(layers, list):
        x = functools.reduce(lambda x, w: layer(x, w)[0], layers, x)
    else:
        x, _ = jax.lax.scan(layer, x, layers)
    logits = (x @ params["table"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def clipped(name):
    return optax.chain(optax.clip_by_global_norm(0.1), OPTIMIZERS[name])


def moved(params, is_scanned):
    return jax.tree.map(np.subtract, params, initial(is_scanned))


@functools.cache
def on_one_device(name, is_scanned):
    tx, params, losses = clipped(name), initial(is_scanned), []

    @jax.jit
    def step(params, state, tokens):
        value, grads = jax.value_and_grad(loss)(params, tokens)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state = tx.init(params)
    for tokens in TOKENS:
        params, state, value = step(params, state, tokens)
        losses.append(value)
    return losses, moved(params, is_scanned)


def train(zero, name, is_scanned, microbatches):
    step = zero.step(loss, zero.optimizer(clipped(name)), microbatches=microbatches)
    params, losses = zero.shard(initial(is_scanned)), []
    state = step.init(params)
    for tokens in TOKENS:
        rows = np.array_split(tokens, jax.process_count())[jax.process_index()]
        params, state, value = step(params, state, zero.shard_batch(rows))
        losses.append(float(value))
    assert all(isinstance(x, DiskArray) for x in jax.tree.leaves(state.inner) if x.ndim)
    return losses, moved(zero.unshard(params), is_scanned)


def check(found, name, is_scanned):
    losses, changes = on_one_device(name, is_scanned)
    assert_close(found[0], losses)
    assert_close(found[1], changes, 1e-3)


def case(*values, long=True, **options):
    name = "-".join(map(str, (*values, *options.values())))
    return pytest.param(*values, options, id=name, marks=[pytest.mark.long] * long)


@pytest.mark.parametrize(
    ("axes", "name", "is_scanned", "microbatches", "options"),
    [
        case({"data": 8, "explicit": True}, "sgd", True, 2, stage=3, pad=True, long=False),
        case({"data": 1}, "adamw", False, 1, stage=3),
        case({"data": 8}, "lamb", False, 2, stage=2),
        case({"data": 8, "explicit": True}, "adamw", True, 1, stage=1),
        case({"data": 8}, "sgd", True, 2, stage=0),
    ],
)
@pytest.mark.filterwarnings("ignore:These weights stay whole")
def test_one_devices_numbers(axes, name, is_scanned, microbatches, options, tmp_path, monkeypatch):
    use_small_bounds(monkeypatch.setattr)
    zero = Zero(mesh=mesh(**axes), offload="disk", offload_dir=tmp_path, min_size=0, **options)
    check(train(zero, name, is_scanned, microbatches), name, is_scanned)


def train_in_a_process(folder):
    use_small_bounds(setattr)
    return train(Zero(3, offload="disk", offload_dir=folder, min_size=0), "sgd", True, 2)


@pytest.mark.long
def test_two_processes_with_one_folder(tmp_path):
    for found in processes.run(train_in_a_process, tmp_path):
        check(found, "sgd", True)


@pytest.fixture
def types(monkeypatch):
    """Collects the shape and the memory of each array that a program takes or returns."""
    original, found = programs.Program.__call__, set()

    def call(program, args, donated):
        results, done = original(program, args, donated)
        found.update((x.shape, tier_of(x)) for x in (*args, *results))
        return results, done

    monkeypatch.setattr(programs.Program, "__call__", call)
    return found


def test_no_program_sees_a_whole_stack(tmp_path, monkeypatch, types):
    """Not of the weights, of their gradients, or of the optimizer's state."""
    use_small_bounds(monkeypatch.setattr)
    zero = Zero(3, mesh=mesh(data=1), offload="disk", offload_dir=tmp_path, min_size=0)
    check(train(zero, "adamw", True, 2), "adamw", True)
    assert (LAYER["up"], Tier.DEVICE) in types
    assert not {shape for shape, _ in types} & {STACK["up"].shape, STACK["down"].shape}


@pytest.mark.long
def test_offloaded_activations_are_never_joined(tmp_path, types):
    def deep(stack, x):
        return jnp.mean(jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, stack)[0] ** 2)

    stack, x = normal(0, 32, WIDTH, WIDTH, scale=0.1), normal(1, 512, WIDTH)
    options = {"offload": "disk", "offload_dir": tmp_path, "activation_memory": 16 * x.nbytes}
    zero = backends.on("gpu", Zero(3, mesh=mesh(data=1), **options))
    step, params = zero.step(deep, zero.optimizer(optax.sgd(1.0))), zero.shard(stack)
    params, _, _ = step(params, step.init(params), x)
    assert_close(stack - zero.unshard(params), jax.jit(jax.grad(deep))(stack, x), 1e-4)
    assert (x.shape, Tier.HOST) in types
    assert max(math.prod(shape) for shape, _ in types) <= stack.size == 2 * x.size


@pytest.fixture
def handler():
    """A process that a script starts in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.default_int_handler
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_during_the_update_waits_for_the_next_step(tmp_path, monkeypatch, handler):
    def interrupted(array, donate=DiskArray.donate):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return donate(array)

    zero, w = Zero(3, mesh=mesh(data=1), offload="disk", offload_dir=tmp_path), normal(0, 8, 8)
    step = zero.step(lambda w, x: jnp.sum(w * x), zero.optimizer(optax.sgd(1.0)))
    params, x = zero.shard(w), normal(1, 8, 8)
    state = step.init(params)
    monkeypatch.setattr(DiskArray, "donate", interrupted)
    params, state, _ = step(params, state, x)
    assert signal.getsignal(signal.SIGINT) is handler
    with pytest.raises(KeyboardInterrupt):
        step(params, state, x)
    assert_close(zero.unshard(step(params, state, x)[0]), w - 2 * x)
