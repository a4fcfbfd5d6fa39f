"""`from_deepspeed`: the `Zero` and the optax transformation for a config's settings."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from zero_jax import _options
from zero_jax._deepspeed import meshes, optimizers, schedules
from zero_jax._deepspeed.files import Config
from zero_jax._deepspeed.settings import Settings, read_settings
from zero_jax._optim.checks import check_transform
from zero_jax._optim.clipping import clip_by_global_norm
from zero_jax._optim.loss_scaling import LossScale
from zero_jax._step.api import Step
from zero_jax._zero import Zero

OwnOptimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation] | None
)


class _DeepSpeedZero(Zero):
    """A `Zero` whose micro-batches count equally by default, as DeepSpeed's do."""

    def value_and_grad(
        self,
        fn: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        *,
        weight: Any = None,
        **options: Any,
    ) -> Callable[..., Any]:
        weight = _equal if weight is None else weight
        return super().value_and_grad(fn, argnums, weight=weight, **options)

    def step(
        self, loss_fn: Callable[..., Any], tx: Any, *, weight: Any = None, **options: Any
    ) -> Step:
        return super().step(loss_fn, tx, weight=_equal if weight is None else weight, **options)


def _equal(_: Any) -> int:
    return 1


@dataclasses.dataclass(frozen=True, eq=False)
class DeepSpeedSetup:
    """What `from_deepspeed` makes of a config.

    To add an option that DeepSpeed has no key for, replace `zero` with `dataclasses.replace`, and
    `tx` follows it.

    Attributes:
      zero: The stage, the mesh and the options. As in DeepSpeed, its `step` and `value_and_grad`
        take the mean of the micro-batches' losses, unless they are given a `weight`.
      schedule: The learning rate of an update, from the number applied before it. `tx` already
        follows it. None if there is no rate, or if your own transform brought its own.
      param_dtype: The `dtype` for `zero.init` or `zero.shard`.
      microbatches: The `microbatches` for `zero.step` or `zero.value_and_grad`.
      batch_size: The rows of one optimizer step, over all devices and micro-batches.
      ignored: For each key that has no effect, such as `"zero_optimization.overlap_comm"`, the
        reason. A keyword argument that filled nothing appears as, say, `"lr="`.
    """

    zero: Zero
    schedule: optax.Schedule | None
    param_dtype: np.dtype
    microbatches: int
    batch_size: int
    ignored: dict[str, str]
    _chain: optax.GradientTransformation | None = dataclasses.field(repr=False)
    _loss_scale: LossScale = dataclasses.field(repr=False)

    @functools.cached_property
    def tx(self) -> optax.GradientTransformationExtraArgs:
        """`zero.optimizer` of the clipping and the optimizer, with float16's loss scale."""
        if self._chain is None:
            example = "optax.adamw" if self.schedule else "optax.adamw(3e-4)"
            raise ValueError(
                'The config has no "optimizer" section. Add one, or pass your own, as in '
                f"`from_deepspeed(config, optimizer={example})`."
            )
        return self.zero.optimizer(self._chain, loss_scale=self._loss_scale)


def from_deepspeed(
    config: Config, *, mesh: Mesh | None = None, optimizer: OwnOptimizer = None, **auto: Any
) -> DeepSpeedSetup:
    """Reads a DeepSpeed config, so as to train as DeepSpeed would.

    Every key is used, listed in `.ignored` with the reason, or refused.

    Args:
      config: The path of a `ds_config.json` or of Accelerate's YAML for DeepSpeed, or the contents
        of either as a dict.
      mesh: As for `Zero`. Every axis is data-parallel, slowest interconnect first, unless it is
        named `"model"`, `"tensor"` or `"tp"`. MiCS and hpZ regroup the devices if no axes fit
        their sizes, so read the mesh back from `.zero.mesh`.
      optimizer: An optax transformation to use in place of the config's. To follow the config's
        learning rate, pass a function from a schedule to a transform, such as `optax.adamw`.
      **auto: The values for `"auto"`, each named as its key is: `lr`, `total_num_steps` and so on.
        `bf16` and `fp16` fill their sections' `enabled`, and `hidden_size` the persistence
        threshold. Where Transformers has a default, it applies.

    Raises:
      ValueError: If the config is broken, needs more values, or asks for something unsupported.

    Examples:
      >>> config = {
      ...     "train_batch_size": 64,
      ...     "train_micro_batch_size_per_gpu": 2,
      ...     "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
      ...     "zero_optimization": {"stage": 2, "overlap_comm": True},
      ... }
      >>> setup = zero_jax.from_deepspeed(config, lr=3e-4)
      >>> setup.zero.stage, setup.microbatches, list(setup.ignored)  # On 8 devices.
      (2, 4, ['zero_optimization.overlap_comm'])
    """
    mesh = _options.mesh(mesh)
    settings = read_settings(config, meshes.size(mesh, meshes.data_axes(mesh)), auto)
    has_rate = settings.scheduler is not None or settings.lr is not None
    schedule = schedules.rate(settings.scheduler, settings.lr) if has_rate else None
    ignored = dict(settings.ignored)
    if optimizer is not None:
        chain = _own_optimizer(optimizer, settings, schedule)
        if not callable(optimizer):
            schedule = None
        if settings.optimizer:
            kept = ", and gets its learning rate" if callable(optimizer) else ""
            ignored["optimizer"] = f"As in DeepSpeed, your own optimizer takes its place{kept}."
        elif settings.lr is not None and schedule is None:
            ignored["lr="] = "Your optimizer is already built, with its own rate."
    elif settings.optimizer:
        rate = functools.partial(schedules.rate, settings.scheduler)
        chain = optimizers.build(settings.optimizer, rate, schedules.momentum(settings.scheduler))
    else:
        chain = None
    if chain is not None and settings.max_norm:
        chain = optax.chain(clip_by_global_norm(settings.max_norm), chain)
    return DeepSpeedSetup(
        zero=_zero(settings, mesh),
        schedule=schedule,
        param_dtype=jnp.dtype(settings.precision.param_dtype),
        microbatches=settings.batch.microbatches,
        batch_size=settings.batch.size,
        ignored=ignored,
        _chain=chain,
        _loss_scale=settings.precision.loss_scale,
    )


def _zero(settings: Settings, mesh: Mesh) -> Zero:
    sharding = settings.sharding
    mesh, replica_axes, shard_axes, secondary_axes = meshes.arrange(mesh, sharding)
    return _DeepSpeedZero(
        sharding.stage,
        mesh,
        shard_axes=shard_axes,
        replica_axes=replica_axes,
        secondary_axes=secondary_axes,
        reduce_dtype=settings.precision.reduce_dtype,
        quantize_weights=sharding.quantize_weights,
        quantize_grads=sharding.quantize_grads,
        offload=sharding.offload,
        offload_dir=sharding.offload_dir,
        min_size=sharding.min_size,
        pad=sharding.stage == 3,  # DeepSpeed shards a weight whatever its shape.
    )


def _own_optimizer(
    optimizer: Any, settings: Settings, schedule: optax.Schedule | None
) -> optax.GradientTransformation:
    scheduler = settings.scheduler
    if scheduler and scheduler.cycles_momentum:
        raise ValueError(
            "OneCycle cannot reach the momentum of your own optimizer. Set "
            "scheduler.params.cycle_momentum to false, or name the optimizer in the config."
        )
    if not callable(optimizer):
        check_transform(optimizer)
        if scheduler:
            raise ValueError(
                f"The config's {scheduler.name} cannot set the rate of an optimizer that is "
                "already built. Pass a function of the schedule, as in "
                "`optimizer=lambda rate: optax.adamw(rate)`, or remove the scheduler."
            )
        return optimizer
    if schedule is None:
        raise ValueError(
            "optimizer= is a function of the learning rate, but the config gives none. Pass lr=, "
            "or a transform that is already built, such as `optax.adamw(3e-4)`."
        )
    return check_transform(optimizer(schedule))
