"""Each pass alone, on a small jaxpr: what it changes, that it type-checks, and that values stay."""

import functools

import experts
import fused
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import on
from helpers import assert_close, normal
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import check_jaxpr, jaxpr_as_fun
from jaxprs import does, waits

from zero_jax import Zero, _passes
from zero_jax._core.memory import Tier, move, tier_of, to_device
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.subjaxprs import equations_in, notes_in
from zero_jax._passes.activations import relay
from zero_jax._passes.activations.context import ActivationContext, WeightBytes
from zero_jax._passes.activations.facts import Facts
from zero_jax._passes.gather.at_use import GatherContext
from zero_jax._passes.gather.fallbacks import GatheredAtUse
from zero_jax._passes.gather.lazy import Storage
from zero_jax._passes.gather.reader import Reader
from zero_jax._passes.overlap.buckets import Buckets
from zero_jax._passes.policy import OFFLOADED, Policy
from zero_jax._passes.update.context import Offloaded, UpdateContext
from zero_jax._sharding import collectives
from zero_jax._sharding.transfers import Kind, kind_of

ZERO = on("gpu", Zero(3))
AXES, LAYOUT_OF = ZERO._axes, ZERO._partitioner.by_shape
LAYOUT, F32 = LAYOUT_OF((16, 16)), np.dtype(np.float32)
W, X = normal(0, 16, 16, scale=0.3), normal(1, 8, 16)
WEIGHTS = [normal(i, 16, 16, scale=0.3) for i in range(4)]


def run(program, *args):
    return jax.jit(jaxpr_as_fun(program))(*jax.tree.leaves(args))


def rewritten(rewrite, fn, *args, context=None):
    """Returns the jaxpr of `fn` before and after a pass, which must not change its results."""
    before = jax.make_jaxpr(fn)(*args)
    after = rewrite(before, context or Buckets(before.jaxpr, AXES))
    check_jaxpr(after.jaxpr)
    assert_close(run(after, *args), run(before, *args))
    return before.jaxpr, after.jaxpr


def kinds(jaxpr):
    return [kind for eqn in jaxpr.eqns if (kind := kind_of(eqn))]


def count(jaxpr, primitive):
    return sum(eqn.primitive is primitive for eqn in equations_in(jaxpr))


def test_every_pass_has_a_test_here():
    passes = {x for name in dir(_passes) if name.isupper() for x in getattr(_passes, name)}
    assert {f"test_{x.__name__}" for x in passes} <= set(globals())


def at_use(*more_types, **options):
    types = [*map(jax.typeof, (W, X)), *more_types]
    weights = {0: Storage(LAYOUT, F32, replicated=False, names=("w",))}
    return GatherContext(Reader(AXES, F32, False), types, weights, [{}, {0: 0}], [0], **options)


def test_route_within_devices():
    def sorted_lengths(jaxpr):
        sorts = (x for x in equations_in(jaxpr) if x.primitive is lax.sort_p)
        return {x.invars[0].aval.shape[-1] for x in sorts}

    args = experts.params(), normal(0, 8, 3, experts.WIDTH)
    before, after = rewritten(_passes.route_within_devices, experts.by_scatter, *args, context=AXES)
    assert (sorted_lengths(before), sorted_lengths(after)) == ({48}, {6})


@pytest.mark.parametrize(("power", "loops"), [(1, 1), (2, 2)])
def test_read_relayed(power, loops):
    def loss(x):
        x, blanks = relay.with_blanks(x, [jax.ShapeDtypeStruct((8,), F32)])
        tile = jax.checkpoint(lambda x, blank: relay.relayed([jnp.sin(x @ W).sum()], [blank])[0])
        each = relay.first_made(lax.map(lambda xs: tile(*xs), (x, *blanks)), *blanks)
        return functools.reduce(jnp.multiply, [each.mean()] * power)

    before, after = rewritten(_passes.read_relayed, jax.value_and_grad(loss), X)
    assert (count(before, lax.scan_p), count(after, lax.scan_p)) == (2, loops)


def test_merge_shard_maps():
    def fn(w, x):
        for _ in range(3):
            product = AXES.per_device(jnp.matmul, (jax.P("data"), jax.P()), jax.P("data"))
            x = jax.nn.softmax(product(x, w)) * jnp.arange(16)
        return x.sum(0)

    before, after = rewritten(_passes.merge_shard_maps, fn, W, X, context=AXES)
    assert [sum(does(x, "shard_map") for x in each.eqns) for each in (before, after)] == [3, 1]
    assert [x.primitive for x in after.eqns if does(x, "reduce_sum")][-1] is lax.reduce_sum_p


def test_kernels_on_rows():
    def fn(w, x):
        return fused.elementwise(jnp.sin, x @ w, block=1)

    before, after = rewritten(_passes.kernels_on_rows, fn, W, X, context=at_use())
    assert [does(x.eqns[-1], "shard_map") for x in (before, after)] == [False, True]

    plain = jax.make_jaxpr(lambda w, x: jax.nn.relu(x @ w))(W, X)
    assert _passes.kernels_on_rows(plain, at_use()) is plain


def test_gather_at_use():
    def loss(w, x):
        return jnp.tanh(jnp.tanh(x @ w) @ w.T).sum()

    _, after = rewritten(_passes.gather_at_use, loss, W, X, context=at_use())
    assert [kind_of(x) for x in equations_in(after) if kind_of(x)] == [Kind.GATHER] * 2

    program = _passes.gather_at_use(jax.make_jaxpr(loss)(W, X), at_use(jax.typeof(W), sinks=[0]))
    gradient = jax.jit(jax.grad(lambda sink: jaxpr_as_fun(program)(W, X, sink)[0]))
    assert_close(gradient(0 * W), jax.grad(loss)(W, X))
    assert any(kind_of(x) is Kind.REDUCE for x in equations_in(gradient.trace(W).jaxpr.jaxpr))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.grad,
        jax.checkpoint,
        lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, x[None]),
    ],
    ids=["plain", "grad", "remat", "vmap"],
)
def test_a_fallback_stays_on_record_without_any_name_stack(transform):
    traced = jax.make_jaxpr(lambda w, x: jnp.linalg.solve(w, x.T).sum())(W, X)
    program = _passes.gather_at_use(traced, at_use())
    # `jaxpr_as_fun` would carry the name stacks over.
    blank = jax.extend.source_info_util.new_source_info()
    eqns = [eqn.replace(source_info=blank) for eqn in program.eqns]
    fn = jaxpr_as_fun(jax.extend.core.ClosedJaxpr(program.jaxpr.replace(eqns=eqns), program.consts))
    outer = jax.make_jaxpr(transform(jax.jit(lambda w, x: fn(w, x)[0])))(W, X)
    (note,) = notes_in(outer, GatheredAtUse)
    assert {x.weights for x in note.fallbacks} == {("w",)}


def within(budget, *facts, axes=AXES):
    weights = {i: WeightBytes(True, 128) for i, x in enumerate(facts) if x.weights}
    return ActivationContext(axes, facts, weights, F32, budget)


def test_fit_activations():
    def loss(w, x):
        return jnp.tanh(x @ w).sum()

    facts = Facts(weights=frozenset([0]), varies=True), Facts(is_data=True)
    args = normal(0, 4, 64), normal(1, 256, 4)
    for budget, loops in [(2**20, 0), (2**16, 1)]:
        _, after = rewritten(_passes.fit_activations, loss, *args, context=within(budget, *facts))
        assert count(after, lax.scan_p) == loops


def test_split_attention_by_heads():
    def attend(x):
        return jax.nn.dot_product_attention(x, x, x)

    axes = Zero(3, sequence_axes="data")._axes
    context = within(None, Facts((("data", 1),), frozenset([1]), is_data=True), axes=axes)
    _, after = rewritten(
        _passes.split_attention_by_heads, attend, normal(0, 1, 16, 8, 2), context=context
    )
    specs = [
        x.params["sharding"].spec for x in after.eqns if x.primitive is lax.sharding_constraint_p
    ]
    assert [tuple(spec).index("data") for spec in specs[:2]] == [1, 2]


@pytest.mark.parametrize("scan", [False, True])
def test_prefetch_activations(scan):
    @functools.partial(jax.checkpoint, policy=Policy(True))
    def block(x, w):
        return jnp.tanh(checkpoint_name(x, OFFLOADED) @ w), None

    def loss(weights, x):
        if scan:
            return lax.scan(block, x, jnp.stack(weights))[0].sum()
        return functools.reduce(lambda x, w: block(x, w)[0], weights, x).sum()

    before = jax.make_jaxpr(jax.grad(loss, (0, 1)))(WEIGHTS, X)
    after = _passes.prefetch_activations(before, None)
    check_jaxpr(after.jaxpr)
    assert_close(run(after, WEIGHTS, X), run(before, WEIGHTS, X))
    if scan:  # What an iteration fetches, none of its own matmuls read.
        body = [x for x in after.eqns if x.primitive is lax.scan_p][-1].params["jaxpr"].jaxpr
        assert set(waits(body, "dot_general", "dynamic_slice")) == {0}
        assert count(body, lax.dynamic_slice_p) == 1
    elif not compat.has_new_remat():  # That one puts no barrier before a fetch.
        # Of the backward pass's matmuls, two for each layer, a fetch does not wait for the last.
        assert waits(after.jaxpr, "device_put", "dot_general")[4:] == [3, 3, 5, 7]


def on_host(w):
    return jax.device_put(w, AXES.sharding(jax.P(), Tier.HOST))


def with_stored_gradients(weights, x):
    """Each layer's gradient, last first, and then all the stores."""
    grads = jax.grad(lambda ws: functools.reduce(lambda x, w: jnp.tanh(x @ w), ws, x).sum())(
        weights
    )
    return [move(g, Tier.HOST) for g in grads]


def test_store_gradients():
    def fn(stack, x):
        grad = jax.grad(lambda w: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0].sum())
        return move(grad(stack), Tier.HOST)

    before, after = rewritten(_passes.store_gradients, fn, np.stack(WEIGHTS), X, context=True)

    def stacks_on_the_device(jaxpr):
        results = (x.aval for eqn in jaxpr.eqns for x in eqn.outvars)
        return sum(x.shape == (4, 16, 16) and x.memory_space == Tier.DEVICE.value for x in results)

    assert (stacks_on_the_device(before), stacks_on_the_device(after)) == (1, 0)


def test_prefetch_weights():
    def fn(weights, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ to_device(w)), weights, x)

    weights = list(map(on_host, WEIGHTS))
    before, after = rewritten(_passes.prefetch_weights, fn, weights, X, context=AXES.backend)
    assert waits(before, "device_put", "dot_general") == [0, 0, 0, 0]
    assert sorted(waits(after, "device_put", "dot_general")) == [0, 0, 1, 2]


def test_pace_stores():
    stored = _passes.store_gradients(jax.make_jaxpr(with_stored_gradients)(WEIGHTS, X), True)
    paced = _passes.pace_stores(stored, AXES.backend)
    check_jaxpr(paced.jaxpr)
    assert_close(run(paced, WEIGHTS, X), run(stored, WEIGHTS, X))
    assert max(waits(stored.jaxpr, "dot_general", "device_put")) == 0
    assert max(waits(paced.jaxpr, "dot_general", "device_put")) == 2


def layer(x, w):
    return jnp.tanh(x @ collectives.gather(w, LAYOUT))


def test_inline_calls():
    def fn(w, x):
        return jax.jit(layer)(jax.jit(jnp.sin)(x), w)

    before, after = rewritten(_passes.inline_calls, fn, W, X)
    assert (kinds(before), kinds(after)) == ([], [Kind.GATHER])
    assert count(after, jax.extend.core.primitives.jit_p) == 1


def test_drop_repeated_constraints():
    def fn(w):
        return functools.reduce(AXES.constrain, [jax.P("data"), jax.P("data"), jax.P()], w)

    before, after = rewritten(_passes.drop_repeated_constraints, fn, W)
    assert [count(x, lax.sharding_constraint_p) for x in (before, after)] == [3, 2]


def test_prefetch_gathers():
    fn = functools.partial(functools.reduce, layer)
    before, after = rewritten(_passes.prefetch_gathers, fn, WEIGHTS, X)
    assert set(waits(before, "all_gather", "dot_general")) == {0}
    # A gather starts when the matmul before its own can, and runs beside it.
    assert waits(after, "all_gather", "dot_general") == [max(i - 1, 0) for i in range(4)]


def test_bucket_reductions():
    def fn(matrices, vectors):
        return [collectives.reduce(x, LAYOUT_OF(x.shape[1:]), F32) for x in matrices + vectors]

    unreduced = [[normal(i, 8, *shape) for i in range(3)] for shape in ((16, 16), (16,))]
    before, after = rewritten(_passes.bucket_reductions, fn, *unreduced)
    assert waits(before, "reduce_scatter", "reduce_scatter") == [0] * 6
    assert waits(after, "reduce_scatter", "reduce_scatter") == [0, 1, 2]
    assert [len(x.params["transfers"]) for x in after.eqns if kind_of(x)] == [1, 1, 4]


def test_bucket_gathers():
    def fn(arrays):
        return [collectives.gather(x, LAYOUT_OF(x.shape)) for x in arrays]

    before, after = rewritten(_passes.bucket_gathers, fn, [W, *W[:3]])
    assert (len(kinds(before)), len(kinds(after))) == (4, 1)


def test_order_implicit_reductions():
    def fn(x):
        gradients = []
        for _ in range(3):
            x = jnp.tanh(x * X)
            gradients.append(collectives.reduce_implicitly(x.T @ x, LAYOUT))
        return gradients, jnp.sin(x)

    before, after = rewritten(_passes.order_implicit_reductions, fn, X)
    assert waits(before, "sin", "zero_reduce") == [0]
    assert waits(after, "sin", "zero_reduce") == [2]


def test_read_new_state():
    def fn(moment, gradient):
        norm = jnp.sqrt(jnp.sum(gradient**2))
        clean, new = lax.is_finite(norm), 0.9 * moment + gradient
        step = lax.sign(new)
        return lax.select(clean, new, moment), norm, step, lax.select(norm > 9, step, moment)

    before, after = rewritten(_passes.read_new_state, fn, W, W, context=UpdateContext((), 1, None))
    assert [waits(x, "sign", "select_n") for x in (before, after)] == [[0], [1]]


def test_isolate_scalars():
    @jax.jit
    def corrected(arrays, count):
        correction = 1 - 0.9**count
        return [x / correction for x in arrays]

    def fn(arrays, norm):
        factor, constant, rare = 1 / norm, jnp.exp(1.0), jnp.sin(norm)
        return corrected([x * factor + constant for x in arrays], norm), arrays[0] * rare

    args = [X] * 16, np.float32(2)
    before, after = rewritten(_passes.isolate_scalars, fn, *args, context=AXES.backend)
    assert [count(x, lax.optimization_barrier_p) for x in (before, after)] == [0, 2]
    assert waits(after, "mul", "optimization_barrier") == [1] * 16 + [0]


def test_shard_matmuls():
    context = UpdateContext((), 0, LAYOUT_OF)
    _, after = rewritten(_passes.shard_matmuls, jax.jit(lambda w: w.T @ w), W, context=context)
    assert after.eqns[-1].params["sharding"].spec == LAYOUT.spec


def test_stream_offloaded_state():
    zero, shape = Zero(3, offload="all"), (4096, 64)
    moment, gradient = zero.shard(normal(0, *shape)), Zero(3).shard(normal(1, *shape))
    host = zero._partitioner._offloaded(zero._partitioner.by_shape(shape))
    types = list(map(jax.typeof, (moment, gradient)))
    before = jax.make_jaxpr(lambda m, g: 0.9 * m + g)(gradient, gradient)
    context = UpdateContext(types, 0, None, Offloaded({0: host}, [host], {0: 0}, 2**14))
    after = _passes.stream_offloaded_state(before, context)
    check_jaxpr(after.jaxpr)
    assert [eqn.primitive.name for eqn in after.eqns] == ["zero_sliced"]
    (new,) = run(after, moment, gradient)
    assert tier_of(new) is Tier.HOST
    assert_close(new, 0.9 * np.asarray(moment) + np.asarray(gradient))


def test_under_jaxs_checks_a_broken_pass_is_caught():
    def broken(program, _):
        return jax.extend.core.ClosedJaxpr(program.jaxpr.replace(eqns=program.eqns[1:]), [])

    program = jax.make_jaxpr(lambda x: lax.sin(lax.cos(x)))(X)
    with jax.enable_checks(), pytest.raises(TypeError, match="not defined"):
        _passes.run([broken], program, None)
