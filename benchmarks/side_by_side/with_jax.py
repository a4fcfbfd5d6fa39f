"""The contenders in JAX. All share the model, the optimizer and the layout of the params."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from flax import traverse_util
from jaxlib import _jax

import zero_jax
from side_by_side import memory
from side_by_side import problem as settings
from side_by_side.problem import ALONE, KEPT, OURS, PLAIN, QUANTIZED, Entry, Problem
from side_by_side.real_problem import RealProblem
from side_by_side.worker import Job, Place

ZERO_PLUS_PLUS: dict[str, Any] = {"quantize_weights": "int8", "quantize_grads": "int4"}


class Unrolled(nn.Module):
    """`llama.Llama` with a Python loop and no remat, as it is written in PyTorch."""

    config: llama.Config

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        config = self.config
        x = nn.Embed(config.vocabulary, config.width, config.dtype, name="embed_tokens")(tokens)
        for i in range(config.layers):
            x, _ = llama.Block(config, name=f"layers_{i}")(x, None)
        head = nn.Dense(config.vocabulary, use_bias=False, dtype=config.dtype, name="lm_head")
        return head(llama.norm(config, "norm")(x)).astype(jnp.float32)


def loss_of(problem: Problem, dtype: str) -> Callable[[Any, jax.Array], jax.Array]:
    heads = problem.width // settings.HEAD_SIZE
    sizes = problem.vocabulary, problem.layers, problem.width, problem.hidden
    attention = heads, heads, settings.HEAD_SIZE, settings.FREQUENCIES
    model = Unrolled(llama.Config(*sizes, *attention, settings.NORM_EPSILON, False, dtype=dtype))

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss


def adamw(rate: float = settings.LEARNING_RATE) -> optax.GradientTransformation:
    return optax.adamw(
        rate,
        *settings.BETAS,
        settings.ADAM_EPSILON,
        weight_decay=settings.WEIGHT_DECAY,
    )


def clipped_adamw(rate: float = settings.LEARNING_RATE) -> optax.GradientTransformation:
    return optax.chain(zero_jax.clip_by_global_norm(settings.MAX_NORM), adamw(rate))


def with_zero(
    zero: zero_jax.Zero, loss: Any, rate: float = settings.LEARNING_RATE
) -> tuple[Any, Any]:
    """Returns the functions that make the optimizer's state, and that take a step."""
    tx = zero.optimizer(clipped_adamw(rate))

    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        value, grads = zero.value_and_grad(loss)(params, tokens)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return tx.init, step


def plain_jit(zero: zero_jax.Zero, loss: Any) -> tuple[Any, Any]:
    """ZeRO as partition specs alone, with masters kept by hand. `zero` only lends its specs."""
    tx = optax.chain(optax.clip_by_global_norm(settings.MAX_NORM), adamw())

    def laid_out(tree: Any, part: str) -> Any:
        specs = getattr(zero.specs(tree), part)
        shardings = jax.tree.map(lambda spec: jax.NamedSharding(zero.mesh, spec), specs)
        return jax.lax.with_sharding_constraint(tree, shardings)

    def widened(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.float32), laid_out(tree, "state"))

    def init(params: Any) -> Any:
        narrow = jax.tree.leaves(params)[0].dtype != jnp.float32
        masters = jax.jit(widened)(params)
        inner = jax.jit(lambda masters: laid_out(tx.init(masters), "state"))(masters)
        return masters if narrow else None, inner

    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, tokens)
        masters = widened(params) if state[0] is None else state[0]
        updates, inner = tx.update(widened(grads), state[1], masters)
        masters = laid_out(optax.apply_updates(masters, updates), "state")
        params = laid_out(jax.tree.map(lambda m, p: m.astype(p.dtype), masters, params), "params")
        return params, (None if state[0] is None else masters, inner), value

    return init, step


def without_communication(zero: zero_jax.Zero, loss: Any) -> tuple[Any, Any]:
    """One device's share of the work: whole weights, its own rows, and one shard of the update."""
    tx = zero.optimizer(clipped_adamw())

    def shard(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[: len(x) // jax.device_count()], tree)

    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        value, grads = zero.value_and_grad(loss)(params, tokens)
        updates, inner = tx.update(shard(grads), state[1], state[0])
        return params, (optax.apply_updates(state[0], updates), inner), value

    return lambda params: (shard(params), tx.init(shard(params))), step


class Trainer:
    """Steps through a problem's batches."""

    version, budget = f"jax {jax.__version__}", 0

    def __init__(
        self,
        problem: Problem | RealProblem,
        zero: zero_jax.Zero,
        step: Any,
        params: Any,
        state: Any,
    ):
        self.problem, self.zero, self.jitted = problem, zero, jax.jit(step, donate_argnums=(0, 1))
        self.params, self.state = params, state
        self.compiled: Any = None
        self.options: dict[str, Any] = {}  # For the compiler.
        self.own = [i for i, x in enumerate(jax.devices()) if x in zero.mesh.local_devices]

    def load(self, step: int) -> None:
        rows = np.concatenate([self.problem.tokens(step, i) for i in self.own])
        self.tokens = jax.block_until_ready(self.zero.shard_batch(rows))

    def step(self) -> float:
        if self.compiled is None:
            try:
                lowered = self.jitted.lower(self.params, self.state, self.tokens)
                self.compiled = lowered.compile(self.options)
            except ValueError as error:
                if "Raise activation_memory" in str(error):
                    raise MemoryError(str(error)) from error
                raise
            del lowered
            memory.trim()
        results = self.compiled(self.params, self.state, self.tokens)
        self.params, self.state, loss = jax.block_until_ready(results)
        return float(loss)

    def device_peak(self) -> int | None:
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def on_the_small_model(problem: Problem, entry: Entry) -> Trainer:
    alone = entry.contender == ALONE
    devices = jax.local_devices()[:1] if alone else jax.devices()
    options = ZERO_PLUS_PLUS if entry.contender == QUANTIZED else {}
    if entry.stage < 3:  # There are no gathers in the forward pass to quantize.
        options = {name: x for name, x in options.items() if name != "quantize_weights"}
    mesh = jax.sharding.Mesh(devices, ("data",))
    # With room to spare, as by default on an accelerator, stage 3 gathers each weight once.
    budget = "64GiB" if entry.contender == KEPT else None
    zero = zero_jax.Zero(
        entry.stage, mesh, reduce_dtype=entry.dtype, activation_memory=budget, **options
    )
    build = {
        OURS: with_zero,
        KEPT: with_zero,
        QUANTIZED: with_zero,
        PLAIN: plain_jit,
        ALONE: without_communication,
    }
    init, step = build[entry.contender](zero, loss_of(problem, entry.dtype))
    weights = traverse_util.unflatten_dict(problem.weights(), sep="/")
    params = zero.shard(weights, entry.dtype)
    return Trainer(problem, zero, step, params, init(params))


def join(job: Job, place: Place) -> None:
    """Sets JAX up, and meets the other processes."""
    if place.platform != "cpu" and job.entry.dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")  # As in PyTorch.
    if place.processes > 1:
        # Gloo would listen on the address of the machine's name, and JAX has no option for it.
        loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        _jax.make_gloo_tcp_collectives = loopback
        address = f"127.0.0.1:{place.port}"
        jax.distributed.initialize(
            address,
            place.processes,
            place.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )


def trainer(job: Job, place: Place) -> Trainer:
    assert isinstance(job.problem, Problem)
    join(job, place)
    return on_the_small_model(job.problem, job.entry)
