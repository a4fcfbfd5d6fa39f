"""What the program for a GPU puts on the device under offload. It is traced, and not compiled."""

import backends
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import mesh, train_step
from jax.extend.core import Var

import zero_jax
from zero_jax import Zero
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.subjaxprs import inner_jaxprs
from zero_jax._passes.offload.moves import is_fetch, is_on_host, is_store, without_dead_code

LAYERS, WIDTH = 6, 256
STACK = jax.ShapeDtypeStruct((LAYERS, WIDTH, WIDTH), jnp.bfloat16)
X = jax.ShapeDtypeStruct((16, WIDTH), jnp.bfloat16)
ADAMW = optax.chain(zero_jax.clip_by_global_norm(1.0), optax.adamw(1e-3))


def layer(x, w):
    return jnp.tanh(x @ w), None


def scanned(stack, x, body=layer):
    return jax.lax.scan(body, x, stack)[0].mean()


def iterated(weights, x):
    for w in weights:
        x, _ = layer(x, w)
    return x.mean()


def logged(stack, x):
    jax.debug.print("{}", value := scanned(stack, x))
    return value


LOSSES = {
    "scanned": scanned,
    "checkpointed": lambda stack, x: scanned(stack, x, jax.checkpoint(layer)),
    "iterated": iterated,
    "indexed": lambda stack, x: iterated((stack[i] for i in range(LAYERS)), x),
    "logged": logged,
}


def equations(jaxpr):
    """Those that run, outside the loops over slices."""
    for eqn in jaxpr.eqns:
        yield eqn
        if optimized := eqn.params.get("optimized"):
            yield from equations(optimized.jaxpr)
        elif eqn.primitive.name != "zero_sliced":
            for inner in inner_jaxprs(eqn):
                yield from equations(inner)


def on_device(program):
    """The shapes of a program's arrays. Zeros that are stored are only allocated, on the host."""
    eqns = list(equations(without_dead_code(program).jaxpr))
    stored = {eqn.invars[0] for eqn in eqns if is_store(eqn)}
    made = (
        x for x in eqns if not (x.primitive.name == "broadcast_in_dim" and x.outvars[0] in stored)
    )
    return {getattr(x.aval, "shape", ()) for eqn in made for x in eqn.outvars if not is_on_host(x)}


def traced(loss, weights, devices=1, offload="all", inner=ADAMW, explicit=False, **options):
    zero = backends.on("gpu", Zero(3, mesh(explicit, data=devices), offload=offload, pad=True))
    step, params = zero.step(loss, zero.optimizer(inner), **options), zero.shard(weights)
    return step.trace(
        params, step.init(params), zero.shard_batch(X.update(shape=(80, WIDTH)))
    ).jaxpr


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("scanned", {}),
        ("checkpointed", {"devices": 8, "microbatches": 2, "explicit": True}),
        ("iterated", {"microbatches": 2}),
        ("indexed", {"devices": 2}),
        ("scanned", {"devices": 5, "microbatches": 2}),
        ("indexed", {"devices": 5}),
        ("logged", {}),
        ("scanned", {"inner": optax.lamb(1e-3)}),
    ],
)
def test_no_whole_stack_comes_to_the_device(name, options):
    shapes = on_device(traced(LOSSES[name], STACK, **options))
    assert not any(len(shape) == 3 and shape[0] == LAYERS and shape[1] >= WIDTH for shape in shapes)
    assert STACK.shape[1:] in shapes


def test_without_offload_it_would():
    assert STACK.shape in on_device(traced(scanned, STACK, offload=None))


def test_a_loop_by_hand_hands_its_gradients_to_the_update_unfetched():
    zero = backends.on("gpu", Zero(3, offload="all"))
    tx, params = zero.optimizer(ADAMW), zero.shard(STACK)
    _, state = zero.shard((params, jax.eval_shape(tx.init, params)))
    step = train_step(zero.value_and_grad(scanned), tx)
    assert STACK.shape not in on_device(jax.make_jaxpr(step)(params, state, X))
    assert STACK.shape in on_device(jax.make_jaxpr(zero.value_and_grad(scanned))(params, X))


def test_a_scan_fetches_the_next_layer_and_not_its_own():
    scans = [x for x in equations(traced(scanned, STACK).jaxpr) if x.primitive.name == "scan"]
    assert len(scans) == 2
    for body in (scan.params["jaxpr"] for scan in scans):
        fetched = [x.outvars[0] for x in body.eqns if is_fetch(x)]
        assert len(fetched) == 1
        assert Graph(body.eqns).last_read(fetched[0]) == -1
        assert fetched[0] in body.jaxpr.outvars


def test_unrolled_layers_are_fetched_one_ahead_and_their_gradients_leave_one_behind():
    program = traced(iterated, [jax.ShapeDtypeStruct(STACK.shape[1:], STACK.dtype)] * LAYERS)
    (call,) = next(x.params["optimized"] for x in program.eqns if x.params.get("optimized")).eqns
    eqns = call.params["jaxpr"].eqns
    graph = Graph(eqns)

    def before(eqn, kind):
        """How many equations of a kind must have run."""
        needed = graph.backward_slice([x for x in eqn.invars if isinstance(x, Var)], bool)[0]
        return sum(map(kind, needed))

    def is_matmul(eqn):
        return (
            any(x.primitive.name == "dot_general" for x in equations(eqn.params["jaxpr"]))
            if eqn.primitive.name == "shard_map"
            else eqn.primitive.name == "dot_general"
        )

    fetches, stores = list(filter(is_fetch, eqns)), list(filter(is_store, eqns))
    assert len(fetches) == 2 * LAYERS - 1  # The first layer's input has no gradient.
    assert sorted(before(x, is_matmul) for x in fetches[:LAYERS]) == [0, *range(LAYERS - 1)]
    assert len(stores) == LAYERS
    assert before(stores[-1], is_store) >= LAYERS - 3
