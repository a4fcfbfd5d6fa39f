"""`Zero`: the options, and the calls that users make."""

import dataclasses
import functools
import os
import pathlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from zero_jax import _options
from zero_jax._core.backend import Backend, backend_of
from zero_jax._core.mesh import Axes, Names
from zero_jax._core.trees import Path, PyTree
from zero_jax._grad.api import Differentiation, apply
from zero_jax._grad.budget import Budget
from zero_jax._optim.loss_scaling import DynamicLossScale
from zero_jax._optim.scale_check import ScaleCheck
from zero_jax._optim.sharded import ShardedOptimizer
from zero_jax._placement.api import init, shard, specs, unshard
from zero_jax._sharding.batch import shard_batch
from zero_jax._sharding.layout import Partitioner, Specs
from zero_jax._sharding.ulysses import ulysses
from zero_jax._sharding.zeropp import CommConfig
from zero_jax._step.api import Step
from zero_jax._step.apply import reading_files

DTypeRule = DTypeLike | Callable[[Path, Any], DTypeLike | None] | None


@dataclasses.dataclass(frozen=True, init=False)
class Zero:
    """One way to shard training over a mesh (Rajbhandari et al., arXiv:1910.02054).

    A `Zero` is frozen and hashable, and holds no arrays. Rules that take a `path` get a tuple of
    plain keys, such as `("params", "Dense_0", "kernel")`. It starts at the root of whichever tree
    was passed, so test its end.

    Args:
      stage: What is sharded. 0: nothing. 1: masters and moments. 2: gradients too. 3: params too,
        which costs half as much traffic again.
      mesh: An Auto or Explicit mesh. By default the one of `jax.set_mesh`, or else every device
        on one Auto axis.
      shard_axes: The axis or axes to shard over, slowest interconnect first. They split the batch
        too.
      replica_axes: Axes that split the batch but repeat the shards. Gathers stay within a replica,
        and only a shard of each gradient crosses these axes.
      secondary_axes: The last, fast axes of `shard_axes`. The backward pass gathers over these
        alone, from a second copy of the weights that is sharded only over them (hpZ).
      sequence_axes: Those of the axes above that split a batch's second dimension, not its first.
      model_specs: `fn(path, shape)` giving a weight's tensor-parallel `PartitionSpec` or None.
        ZeRO keeps it and adds to it. Flax's partition metadata and Explicit types need no rule.
      shard_dims: `fn(path, shape)` giving the dimension to shard, or None to let `Zero` choose.
      reduce_dtype: The dtype in which gradients are reduced, accumulated and returned. bfloat16
        halves their memory and traffic. If a param is float64, float32 stands for float64.
      quantize_weights: `"int8"`, `"int4"` or `"fp8"`: the format in which stage 3 gathers weights
        (qwZ). The model sees them rounded, and the stored weights stay exact.
      quantize_grads: `"int8"` or `"int4"`: the format in which gradients travel, rounded without
        bias and summed in float32 (qgZ). Only a sum over the fast axes crosses the slow ones.
      kernels: The `implementation` of `pallas_kernels` for those two options.
      offload: `"optimizer"` keeps masters, moments and gradients in pinned host memory, and streams
        them through the device. `"all"` does so with stage-3 params too. `"disk"` keeps all of
        these in files, and needs `step`.
      offload_dir: The folder for `offload="disk"`, on a fast local disk. Runs may share it.
      activation_memory: What a device may spend on the temporaries of `value_and_grad` and
        `apply`, gradients included. Activations are recomputed, tiled and offloaded until they fit.
        `"auto"` is what the model state leaves of a device, and no limit on a CPU. Bytes, or a size
        such as `"20GiB"`, raise an error if they cannot be met. None runs the function as written.
      min_size: Leaves with fewer elements stay replicated, which saves their small gathers.
      pad: Whether stage 3 stores a weight that no dimension lets it divide as a `Padded` shard.
        Otherwise that weight stays replicated, with a warning.

    Examples:
      >>> zero = zero_jax.Zero(stage=3)
      >>> params = zero.shard({"w": jnp.ones((16, 4))})
      >>> params["w"].addressable_shards[0].data.shape  # On 8 devices.
      (2, 4)
    """

    stage: int
    mesh: Mesh
    shard_axes: Names
    replica_axes: Names
    secondary_axes: Names
    sequence_axes: Names
    model_specs: Callable[[Path, tuple[int, ...]], PartitionSpec | None] | None
    shard_dims: Callable[[Path, tuple[int, ...]], int | None] | None
    reduce_dtype: np.dtype
    quantize_weights: str | None
    quantize_grads: str | None
    kernels: str
    offload: str | None
    offload_dir: pathlib.Path | None
    activation_memory: int | str | None
    min_size: int
    pad: bool

    def __init__(
        self,
        stage: int,
        mesh: Mesh | None = None,
        *,
        shard_axes: str | Sequence[str] = "data",
        replica_axes: str | Sequence[str] = (),
        secondary_axes: str | Sequence[str] = (),
        sequence_axes: str | Sequence[str] = (),
        model_specs: Callable[[Path, tuple[int, ...]], PartitionSpec | None] | None = None,
        shard_dims: Callable[[Path, tuple[int, ...]], int | None] | None = None,
        reduce_dtype: DTypeLike = jnp.float32,
        quantize_weights: str | None = None,
        quantize_grads: str | None = None,
        kernels: str = "auto",
        offload: str | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
        activation_memory: float | str | None = "auto",
        min_size: int = 0,
        pad: bool = False,
    ):
        options = {
            "stage": _options.stage(stage),
            "mesh": _options.mesh(mesh),
            "shard_axes": _options.names(shard_axes, "shard_axes"),
            "replica_axes": _options.names(replica_axes, "replica_axes"),
            "secondary_axes": _options.names(secondary_axes, "secondary_axes"),
            "sequence_axes": _options.names(sequence_axes, "sequence_axes"),
            "model_specs": _options.rule(model_specs, "model_specs"),
            "shard_dims": _options.rule(shard_dims, "shard_dims"),
            "reduce_dtype": _options.reduce_dtype(reduce_dtype),
            "quantize_weights": _options.format(quantize_weights, "quantize_weights"),
            "quantize_grads": _options.format(quantize_grads, "quantize_grads"),
            "kernels": kernels,
            "offload": offload,
            "offload_dir": _options.offload_dir(offload_dir, offload),
            "activation_memory": _options.activation_memory(activation_memory),
            "min_size": _options.min_size(min_size),
            "pad": pad,
        }
        for name, value in options.items():
            object.__setattr__(self, name, value)
        _options.check_axes(self._axes)
        _options.check_combinations(self._partitioner)
        _options.check_stage_allows(self.stage, self.offload, self._comm)
        _options.check_comm(self._comm, self._axes)

    @property
    def _axes(self) -> Axes:
        fast = self.secondary_axes or (self.shard_axes[1:] if self.quantize_grads else ())
        roles = self.shard_axes, self.replica_axes, self.sequence_axes, fast
        return Axes(self.mesh, *roles, self._backend)

    @property
    def _backend(self) -> Backend:
        return backend_of(self.mesh)

    @property
    def _budget(self) -> Budget | None:
        return Budget.of(self.activation_memory, self.mesh)

    @property
    def _comm(self) -> CommConfig:
        secondary = bool(self.secondary_axes)
        return CommConfig(self.quantize_weights, self.quantize_grads, secondary, self.kernels)

    @property
    def _partitioner(self) -> Partitioner:
        return Partitioner(
            self._axes,
            self.stage,
            self.min_size,
            self.pad,
            self.offload,
            self.model_specs,
            self.shard_dims,
            self.offload_dir,
        )

    @functools.cached_property
    def _scale_checks(self) -> weakref.WeakSet[ScaleCheck]:
        """Those of the optimizers with a loss scale, which cannot see into another `jit`."""
        return weakref.WeakSet()

    def specs(self, params: PyTree) -> Specs:
        """Returns trees of `PartitionSpec` for the params, their gradients and their state.

        Args:
          params: Arrays or abstract shapes. For an nnx module the trees are like its state.
        """
        return specs(self._partitioner, params)

    def shard(self, params: PyTree, dtype: DTypeRule = None) -> PyTree:
        """Returns a copy of `params` on the mesh, which is safe to donate.

        Args:
          params: Any tree: params, linen variables, an nnx module, optimizer state, a whole
            `TrainState`. Host arrays go straight to their shards.
          dtype: The dtype for floating-point params, or `fn(path, leaf)` giving one, or None to
            keep it. Optimizer state, statistics, quantized arrays, a module's Python numbers and
            nnx Variables other than `nnx.Param` are never cast. Other linen collections are cast
            only by a function.
        """
        return shard(self._partitioner, params, dtype)

    def init(
        self, fn: Callable[..., Any], /, *args: Any, dtype: DTypeRule = None, **kwargs: Any
    ) -> PyTree:
        """Returns `zero.shard(fn(*args, **kwargs), dtype)`, each device making only its shards.

        Args:
          fn: Makes the params: linen's `model.init`, or a function that builds an nnx module.
          *args: Its arguments. Arrays are traced, and other values passed as they are.
          dtype: As for `shard`.
          **kwargs: Its keyword arguments.
        """
        return init(self._partitioner, fn, args, kwargs, dtype)

    def shard_batch(self, batch: PyTree) -> PyTree:
        """Splits the rows of every array over the devices. Scalars and random keys are repeated.

        Args:
          batch: A tree of arrays. With several processes, each passes its own rows.
        """
        return shard_batch(self._axes, batch)

    def unshard(self, tree: PyTree) -> PyTree:
        """Returns a tree's arrays in full, as NumPy arrays with their true shapes."""
        return unshard(tree)

    def optimizer(
        self,
        tx: optax.GradientTransformation,
        *,
        loss_scale: float | str | DynamicLossScale | None = None,
    ) -> optax.GradientTransformationExtraArgs:
        """Returns `skip_nonfinite(master_weights(tx))` with its state sharded.

        `tx` sees global float32 arrays with their true shapes, so any optax transformation works.
        Chain every transformation inside this one, except for freezing (`optax.partition`), which
        goes outside.

        Args:
          tx: The optax transformation to run on the masters. Its state is `opt_state.inner`.
          loss_scale: For float16: a number, `"dynamic"` or a `DynamicLossScale`. Multiply the loss
            by `metrics(opt_state).loss_scale`.
        """
        sharded = ShardedOptimizer(self._partitioner, tx, loss_scale)
        if sharded.check_scale.is_needed:
            self._scale_checks.add(sharded.check_scale)
        return optax.GradientTransformationExtraArgs(sharded.init, sharded.update)

    def apply(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `fn(params, *args)` with each weight gathered only where it is used.

        Call the result under `jit`. `jax.grad` and `nnx.grad` can differentiate it, and return
        gradients that were reduced in `reduce_dtype` and then cast to the params' dtypes. With
        params on disk, call it without `jit`: it compiles itself.

        Args:
          fn: A function of the params, or of an nnx module, whose updates are kept.
        """
        applied = apply(self._partitioner, self.reduce_dtype, self._comm, self._budget, fn)
        return reading_files(applied, self.mesh, self.offload_dir) if self.offload_dir else applied

    def value_and_grad(
        self,
        fn: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        *,
        has_aux: bool = False,
        holomorphic: bool = False,
        allow_int: bool = False,
        microbatches: int = 1,
        weight: Callable[[PyTree], Any] | None = None,
        wrt: Any = None,
    ) -> Callable[..., tuple[Any, PyTree]]:
        """As `jax.value_and_grad`, or `nnx.value_and_grad` given a module, with ZeRO's collectives.

        Each stage-3 weight is gathered where it is used, and again in the backward pass. Each
        gradient is reduce-scattered as it appears, and returned in `reduce_dtype`. Call the result
        under `jit`.

        Args:
          fn: `fn(params, batch, *rest)`, returning the loss of the whole batch. It gets a NumPy
            argument itself if it cannot take a tracer for it, as in `y[mask]`.
          argnums: Which arguments to differentiate. The params still come first. With any other,
            this is JAX's own gradient of `zero.apply(fn)`: it has the arguments' dtypes, and takes
            no `microbatches` or `wrt`.
          has_aux: Whether `fn` returns `(loss, aux)`.
          holomorphic: Whether `fn` is holomorphic. That too is JAX's own gradient.
          allow_int: Whether the gradients of integers are `float0`, as in JAX. Otherwise they are
            zeros of their own dtype.
          microbatches: Into how many micro-batches of consecutive rows to divide `batch`. They run
            one after another, each with its own version of the random keys that `fn` is given or
            closes over, and with the nnx state that the last one left. A loss that ends in a mean,
            a sum or a masked mean is still that of the whole batch. `aux` gains a leading
            dimension.
          weight: `weight(micro_batch)` giving a number, such as its token count. The loss is then
            the mean of the micro-batches' losses with these weights.
          wrt: What to differentiate: a key on the path, `fn(path, leaf)`, a tree of booleans or an
            nnx filter. Other leaves are still gathered at use. Their gradients are zeros, or
            absent for a module.

        Examples:
          >>> loss = lambda params, x: jnp.mean((x @ params["w"]) ** 2)
          >>> params = zero.shard({"w": jnp.ones((16, 4))}, dtype=jnp.bfloat16)
          >>> _, grads = jax.jit(zero.value_and_grad(loss))(params, jnp.ones((8, 16)))
          >>> grads["w"].dtype, grads["w"].sharding.spec
          (dtype('float32'), P('data',))
        """
        differentiation = self._differentiation(fn, has_aux, microbatches, weight)
        return differentiation.value_and_grad(
            wrt,
            lambda: [check.witness for check in self._scale_checks],
            argnums,
            holomorphic,
            allow_int,
        )

    def step(
        self,
        loss_fn: Callable[..., Any],
        tx: optax.GradientTransformation,
        *,
        has_aux: bool = False,
        microbatches: int = 1,
        weight: Callable[[PyTree], Any] | None = None,
        wrt: Any = None,
    ) -> Step:
        """Returns a compiled training step: `value_and_grad`, `tx.update` and `apply_updates`.

        Make the state with `opt_state = step.init(params)`, and then call
        `params, opt_state, loss = step(params, opt_state, batch, *rest)`. The trained params and
        the state are donated, so go on with those that it returns. An nnx module is updated in
        place, and returned. `step.lower` and `step.trace` are those of a jitted function.

        Args:
          loss_fn: `loss_fn(params, batch, *rest)`, returning the loss of the whole batch. The step
            applies any loss scale, and returns the loss without it.
          tx: What this `Zero`'s `optimizer` returned. It gets the loss as the argument `value`.
          has_aux: Whether `loss_fn` returns `(loss, aux)`, which is then the step's third result.
          microbatches: As for `value_and_grad`.
          weight: As for `value_and_grad`.
          wrt: What to train, as for `value_and_grad`. Other leaves have no gradient, master or
            moment. By default that is every floating-point leaf but `batch_stats` and quantized
            weights, or a module's `nnx.Param`s.

        Examples:
          >>> loss = lambda params, x: jnp.mean((x @ params["w"]) ** 2)
          >>> step = zero.step(loss, zero.optimizer(optax.sgd(0.01)))
          >>> params = zero.shard({"w": jnp.ones((16, 4))}, dtype=jnp.bfloat16)
          >>> params, opt_state, loss = step(params, step.init(params), jnp.ones((8, 16)))
          >>> print(loss)
          256.0
        """
        return Step(self._differentiation(loss_fn, has_aux, microbatches, weight), tx, wrt)

    def _differentiation(self, *options: Any) -> Differentiation:
        return Differentiation(
            self._partitioner, self.reduce_dtype, self._comm, self._budget, *options
        )

    def ulysses(self, attention: Callable[..., Any]) -> Callable[..., Any]:
        """Makes an attention function sequence-parallel over `sequence_axes` (arXiv:2309.14509).

        An all-to-all gives each device whole sequences for a share of the heads, and another
        brings the result back. Grouped-query attention works.

        Args:
          attention: `attention(query, key, value, ...)` on `[batch, length, heads, size]`, which
            treats all heads alike. Pass what differs by head as a mask or bias of shape
            `[batch or 1, heads or 1, length, length]`.
        """
        return ulysses(self._axes, attention)
