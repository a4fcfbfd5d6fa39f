"""ZeRO beside hybrid sharding, tensor parallelism, pipelines and a model's own kernels."""

import functools

import flax.linen as nn
import flax.serialization
import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    STAGES,
    assert_close,
    device_bytes,
    layout,
    mesh,
    normal,
    train_step,
    whole_bytes,
)
from jax import P, lax
from jax.experimental import pallas as pl

from zero_jax import Zero

every_stage = pytest.mark.parametrize("stage", STAGES)
MLP = {"up": normal(0, 2, 32, 64, scale=0.2), "down": normal(1, 2, 64, 32, scale=0.2)}
SPECS = {"up": P(None, None, "model"), "down": P(None, "model")}
X = normal(2, 16, 32)
SGD = optax.sgd(1.0, momentum=0.9)


def mlp_loss(params, x, matmul=jnp.matmul):
    def layer(x, w):
        return x + matmul(jnp.tanh(x @ w["up"]), w["down"]), None

    return jnp.mean(jnp.sin(lax.scan(layer, x, nn.unbox(params))[0]))


def check_step(zero, params, loss=mlp_loss, **options):
    """Compares a step with one device's, and returns the compiled step, params and state."""
    tx, x = zero.optimizer(SGD), zero.shard_batch(X)
    state = tx.init(params)
    step = (
        jax.jit(train_step(zero.value_and_grad(loss, **options), tx))
        .lower(params, state, x)
        .compile()
    )
    new_params, new_state, _ = step(params, state, x)
    assert layout((new_params, new_state)) == layout((params, state))
    assert_close(new_state.inner[0].trace, jax.grad(mlp_loss)(MLP, X))
    assert_close(new_params, jax.tree.map(np.subtract, MLP, jax.grad(mlp_loss)(MLP, X)))
    return step, params, state.inner[0].trace


def gathered(step):
    return [c for c in hlo.collectives(step) if c.kind == "all-gather"]


@every_stage
@pytest.mark.parametrize("microbatches", [1, 2])
def test_hybrid_sharding(stage, microbatches):
    zero = Zero(stage, mesh(replica=2, data=4), replica_axes="replica")
    step, _, moments = check_step(zero, zero.shard(MLP), microbatches=microbatches)
    assert device_bytes(moments) == whole_bytes(MLP) // (4 if stage else 1)
    assert {c.group for c in gathered(step)} == ({4} if stage else set())
    if stage:
        across_replicas = sum(c.bytes for c in hlo.collectives(step) if c.group == 2)
        assert across_replicas == whole_bytes(MLP) // 4 * (microbatches if stage > 1 else 1)


def test_sharding_over_two_axes():
    zero = Zero(3, mesh(host=2, chip=4), shard_axes=("host", "chip"))
    _, params, _ = check_step(zero, zero.shard(MLP))
    assert device_bytes(params) == whole_bytes(MLP) // 8


@every_stage
@pytest.mark.parametrize("declared_by", ["model_specs", "metadata", "types"])
def test_tensor_parallelism(stage, declared_by):
    grid, params, loss, rule = mesh(declared_by == "types", data=4, model=2), MLP, mlp_loss, None
    if declared_by == "model_specs":
        rule = lambda path, _: SPECS[path[-1]]  # noqa: E731
    elif declared_by == "metadata":
        params = {name: nn.Partitioned(w, (*SPECS[name], None)[:3]) for name, w in MLP.items()}
        loss = lambda p, x: mlp_loss({name: w.value for name, w in p.items()}, x)  # noqa: E731
    else:
        params = {
            name: jax.device_put(w, jax.NamedSharding(grid, SPECS[name])) for name, w in MLP.items()
        }
        loss = functools.partial(
            mlp_loss, matmul=functools.partial(jnp.matmul, out_sharding=P("data"))
        )
    zero = Zero(stage, grid, model_specs=rule)
    step, params, moments = check_step(zero, zero.shard(params), loss, microbatches=1 + stage % 2)
    assert device_bytes(moments) == whole_bytes(MLP) // (8 if stage else 2)
    assert device_bytes(params) == whole_bytes(MLP) // (8 if stage == 3 else 2)
    assert {c.group for c in gathered(step)} == ({4} if stage else set())
    # Nothing is resharded, but for a device's own rows on their way into micro-batches.
    moved = [c for c in hlo.collectives(step) if c.kind in ("all-to-all", "collective-permute")]
    assert sum(c.bytes for c in moved) <= stage % 2 * X.nbytes // 4


@pytest.mark.filterwarnings("ignore:These weights are sharded over Auto axes")
def test_a_state_keeps_the_tensor_parallel_specs_that_jit_hides():
    def specs_after_a_step(tx, params, state):
        new = jax.jit(tx.update)(params, state, params)[1]
        return new.inner[0].trace["w"].sharding.spec

    zero = Zero(3, grid := mesh(data=4, model=2))
    w = jax.device_put(np.ones((16, 6), np.float32), jax.NamedSharding(grid, P(None, "model")))
    params, tx = zero.shard({"w": w}), zero.optimizer(SGD)
    state = tx.init(params)
    serialized = flax.serialization.from_bytes(state, flax.serialization.to_bytes(state))
    mapped = optax.tree_map_params(tx, jnp.ones_like, state)
    for same in (state, zero.shard(mapped), zero.shard((params, serialized))[1]):
        assert specs_after_a_step(zero.optimizer(SGD), params, same) == P("data", "model")
    other = Zero(3, mesh(data=2, model=4))
    moved = other.shard(zero.unshard((params, state)))
    assert specs_after_a_step(other.optimizer(SGD), *moved) == P("data")


@pytest.mark.parametrize("explicit", [False, True])
def test_nnx_partition_metadata(explicit):
    def create():
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        return nnx.Linear(32, 64, kernel_init=init, rngs=nnx.Rngs(0))

    zero, loss = Zero(3, mesh(explicit, data=4, model=2)), lambda model, x: jnp.sin(model(x)).mean()
    with jax.set_mesh(zero.mesh):
        model = zero.init(create)
        start, optimizer = (
            zero.unshard(model),
            nnx.Optimizer(model, zero.optimizer(SGD), wrt=nnx.Param),
        )
        first = layout((model, optimizer.opt_state))
        step = nnx.jit(lambda m, o, x: o.update(m, zero.value_and_grad(loss)(m, x)[1]))
        step(model, optimizer, zero.shard_batch(X))
    assert layout((model, optimizer.opt_state)) == first
    trace = optimizer.opt_state.inner[0].trace
    assert (
        model.kernel[...].sharding.spec == trace["kernel"][...].sharding.spec == P("data", "model")
    )
    assert_close(trace, jax.grad(loss)(start, X))


def test_sharding_that_jit_cannot_see_is_kept_with_a_warning():
    zero = Zero(3, mesh(data=4, model=2))
    placed = {
        name: jax.device_put(w, jax.NamedSharding(zero.mesh, SPECS[name]))
        for name, w in MLP.items()
    }
    with pytest.warns(UserWarning, match=r"down, up.*Zero\(model_specs=\.\.\.\)"):
        params = zero.shard(placed)
    _, _, moments = check_step(zero, params)
    assert device_bytes(moments) == whole_bytes(MLP) // 8


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (P("data"), "'data' is not a tensor-parallel axis"),
        (P(None, None, "model"), "at most 2 entries"),
        ("model", "Return a PartitionSpec"),
        (P("model"), "splits a dimension of 3 over 2 devices"),
    ],
)
def test_bad_model_specs(spec, message):
    with pytest.raises(ValueError, match=message):
        Zero(3, mesh(data=4, model=2), model_specs=lambda *_: spec).shard({"w": np.ones((3, 8))})


@every_stage
@pytest.mark.parametrize("ways", [1, 4])
def test_experts_that_get_no_tokens_on_some_devices(stage, ways):
    def loss(experts, batch):
        gates = jax.nn.one_hot(batch["route"], 4)
        outputs = jnp.einsum("ebd,edf->ebf", jnp.einsum("be,bd->ebd", gates, batch["x"]), experts)
        return jnp.mean(jnp.sin(jnp.einsum("be,ebf->bf", gates, outputs)))

    experts, batch = normal(0, 4, 32, 16, scale=0.2), {"x": X, "route": np.repeat([0, 0, 1, 2], 4)}
    zero = Zero(stage, mesh(data=8 // ways, expert=ways), model_specs=lambda *_: P("expert"))
    _, grads = jax.jit(zero.value_and_grad(loss))(zero.shard(experts), zero.shard_batch(batch))
    assert_close(grads, jax.grad(loss)(experts, batch))
    assert not np.any(np.asarray(grads)[3])


@every_stage
@pytest.mark.parametrize("check_vma", [True, False])
def test_an_embedding_tied_across_pipeline_stages_sums_in_float32(stage, check_vma):
    grid = mesh(data=4, pipe=2)

    def stages(embed, layers, ids):
        first = lax.axis_index("pipe") == 0

        def tick(received, _):
            x = jnp.where(first, embed[ids], received) @ layers[0]
            return lax.ppermute(x, "pipe", [(0, 1)]), x @ embed.T

        _, logits = lax.scan(tick, jnp.zeros_like(embed[ids] @ layers[0]), length=2)
        return lax.psum(jnp.where(first, 0, logits[1]).astype(jnp.float32), "pipe")

    def pipelined(p, ids):
        specs = {"in_specs": (P(), P("pipe"), P("data")), "out_specs": P("data")}
        logits = jax.shard_map(stages, mesh=grid, check_vma=check_vma, **specs)(
            p["embed"], p["layers"], ids
        )
        return logits.sum()

    def sequential(p, ids):
        return (p["embed"][ids] @ p["layers"][0] @ p["layers"][1] @ p["embed"].T).sum()

    # Each use on each device gives a gradient that bfloat16 holds exactly, but their sum is not.
    embed = np.zeros((8, 8), np.float32)
    embed[0, 0], embed[1, 0], embed[2, 0] = 1, 64, 191
    start, ids = (
        {"embed": embed, "layers": np.stack([np.eye(8, dtype=np.float32)] * 2)},
        np.array([0, 0, 0, 1]),
    )
    zero = Zero(stage, grid, model_specs=lambda path, _: P("pipe") if path == ("layers",) else None)
    _, grads = jax.jit(zero.value_and_grad(pipelined))(
        zero.shard(start, jnp.bfloat16), zero.shard_batch(ids)
    )
    expected = jax.grad(sequential)(start, ids)
    assert (
        expected["embed"][0, 0]
        == 3 * 256 + 67
        != expected["embed"][0, 0].astype(jnp.bfloat16).item()
    )
    jax.tree.map(np.testing.assert_array_equal, grads, expected)


@every_stage
def test_a_pallas_kernel_gets_no_collectives_around_it(stage):
    zero = Zero(stage)

    def call(kernel, *arrays):
        def run(*refs):
            refs[-1][...] = kernel(*(ref[...] for ref in refs[:-1]))

        def local(*xs):
            like = jax.ShapeDtypeStruct(xs[0].shape, xs[0].dtype)
            return pl.pallas_call(run, like, interpret=True)(*xs)

        return jax.shard_map(
            local, mesh=zero.mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False
        )(*arrays)

    square = jax.custom_vjp(lambda x: call(jnp.square, x))
    square.defvjp(lambda x: (square(x), x), lambda x, g: (call(lambda x, g: 2 * x * g, x, g),))

    def compiled(activation):
        loss = lambda p, x: jnp.mean(activation(x @ p["up"][0]) @ p["down"][0])  # noqa: E731
        return (
            jax.jit(zero.value_and_grad(loss)).lower(zero.shard(MLP), zero.shard_batch(X)).compile()
        )

    kernel, plain = compiled(square), compiled(jnp.square)
    assert hlo.traffic(kernel) == hlo.traffic(plain)
    args = zero.shard(MLP), zero.shard_batch(X)
    assert_close(kernel(*args), plain(*args))
