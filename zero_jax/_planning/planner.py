"""`plan`: compiles a training step with each candidate setting, for hardware that is not there."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax

from zero_jax._core.trees import PyTree
from zero_jax._planning import formula, plans, steps, targets
from zero_jax._planning.candidates import Candidate, Setting, usual_settings
from zero_jax._planning.jobs import Job, Training
from zero_jax._planning.plans import Plan
from zero_jax._planning.recipes import Options
from zero_jax._planning.trials import Trial
from zero_jax._step.api import Step
from zero_jax._zero import Zero


def plan(
    params: PyTree,
    loss_fn: Callable[..., Any] | Step,
    optimizer: optax.GradientTransformation | str | None = None,
    target: str | None = None,
    *,
    batch: PyTree,
    args: Sequence[Any] = (),
    dtype: Any = None,
    settings: Sequence[Options] | None = None,
    mesh_shape: Mapping[str, int] | None = None,
    memory: float | None = None,
    host_memory: float | None = None,
    compiler_options: dict[str, Any] | None = None,
    **grad_options: Any,
) -> Plan:
    """Finds the peak memory and the traffic of `zero.step` with each setting.

    It allocates no array, and compiles once for each setting, which takes a minute or two for a
    large model. Without the target's compiler it gives the formula, and says so. For a batch of
    tokens, it also estimates the longest sequence that fits.

    Args:
      params: The params, linen variables or nnx module, as from `jax.eval_shape`. Of real arrays
        only the shapes and dtypes are read. They may be quantized, as by `weights.quantize`.
      loss_fn: `loss_fn(params, batch, *args)`, as for `zero.step`. Or what `zero.step` returned, as
        in `plan(params, step, "1xT4", batch=batch)`. Its own setting is then tried first.
      optimizer: The optax transformation that `zero.optimizer` would wrap. A step has its own.
      target: A Cloud TPU name such as "v5e-256", a count of chips such as "1xT4", "8xH100" or
        "256xv5p", or None for the devices present.
      batch: The global batch of a step, over all devices. It may be abstract.
      args: Further arguments of `loss_fn`, replicated on every device.
      dtype: What the params are cast to, as for `zero.shard`.
      settings: The keyword arguments of each `Zero` to try, such as `{"stage": 3, "pad": True}`.
        By default every stage, offload, and between hosts hybrid sharding and hpZ. None of those
        changes the numbers. The disk is tried only if offload is needed.
      mesh_shape: The size of each mesh axis, slowest first. By default "data", or on several GPU
        hosts "host" and "device". ZeRO shards over all but one named "model".
      memory: The bytes that JAX may use on each device, in place of the target's.
      host_memory: The bytes of host memory for each device. By default 256 GiB, or for the devices
        present their share of this machine's.
      compiler_options: Flags for XLA, as for `jax.jit`.
      **grad_options: `microbatches`, `has_aux`, `weight` or `wrt`, for `zero.step`. What `wrt`
        leaves out is frozen, and has no gradient and no optimizer state.

    Examples:
      >>> found = zero_jax.plan(
      ...     jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16),
      ...     lambda w, x: jnp.mean(jnp.tanh(x @ w)),
      ...     optax.adam(1e-3),
      ...     batch=jax.ShapeDtypeStruct((8, 4096), jnp.bfloat16),
      ...     settings=[{"stage": 0}, {"stage": 1}],
      ... )
      >>> found.recommended.code
      'zero_jax.Zero(stage=1)'
    """
    for name in sorted(set(grad_options) - {"microbatches", "has_aux", "weight", "wrt"}):
        raise TypeError(
            f"plan got an unexpected argument {name!r}. Options of Zero go in settings, as in "
            f"settings=[{{'stage': 3, {name!r}: ...}}]."
        )
    step = loss_fn if isinstance(loss_fn, Step) else None
    if step and target is None and isinstance(optimizer, str):
        optimizer, target = None, optimizer
    training = _training(loss_fn, optimizer, grad_options, args)
    with targets.offline(), jax.set_mesh(None):
        mesh_shape = steps.mesh_shape_of(step) if step and mesh_shape is None else mesh_shape
        hardware = _hardware(target, mesh_shape, memory, host_memory)
        job, tried = (
            Job.of(params, batch, args, training, dtype),
            _settings(settings, hardware, step),
        )
        extra = hardware.missing_compiler
        mesh = hardware.stand_in() if extra else hardware.mesh()
        # A CPU sets no limit, unless it stands for a device with so much memory.
        trial = Trial(job, mesh, hardware.platform != "cpu" or memory is not None, compiler_options)
        # Any setting that is invalid raises here, before the first compile.
        models = [job.model(trial.zero(setting, hardware)) for setting in tried]
        note = f"Compiled for {hardware.name} with jax {jax.__version__}, and not run."
        if extra:
            note = (
                "These figures are the formula's, which leaves out activations, because the "
                f"compiler for {hardware.name} is not installed. Install zero_jax's `{extra}` "
                "extra to compile the step."
            )
        candidates: list[Candidate] = []
        for setting, model in zip(tried, models, strict=True):
            is_needless = any(x.fits and not x.options.get("offload") for x in candidates)
            is_default = (
                settings is None and candidates and setting.options.get("offload") == "disk"
            )
            if not (is_default and is_needless):
                candidates.append(trial.candidate(setting, model, hardware))
    found = plans.of(hardware, models[0].weights, candidates, note)
    return job.advised(found, hardware)


def _training(loss_fn: Any, optimizer: Any, options: Options, args: Sequence[Any]) -> Training:
    if isinstance(loss_fn, Step):
        for name in ["optimizer"] * (optimizer is not None) + sorted(options):
            raise TypeError(f"The step has its own {name}. Drop it, or pass the loss function.")
        return steps.training_of(loss_fn)
    if optimizer is None or isinstance(optimizer, str):
        raise TypeError(
            "plan needs an optimizer after the loss function, such as optax.adamw(1e-4), and then "
            "the target. Or pass what zero.step returned in place of both."
        )
    if not any(type(x) is int for x in args):
        return Training(loss_fn, optimizer, options)

    # A step would trace an integer, which may be a size.
    def with_sizes(params: PyTree, batch: PyTree, *given: Any) -> Any:
        return loss_fn(
            params, batch, *(a if type(a) is int else b for a, b in zip(args, given, strict=True))
        )

    return Training(with_sizes, optimizer, options)


def _hardware(
    name: str | None,
    mesh_shape: Mapping[str, int] | None,
    memory: float | None,
    host_memory: float | None,
) -> targets.Target:
    target = targets.present() if name is None else targets.named(name)
    if mesh_shape is not None:
        sizes = {axis: formula.count(n, f"mesh_shape[{axis!r}]") for axis, n in mesh_shape.items()}
        if math.prod(sizes.values()) != target.count:
            raise ValueError(
                f"mesh_shape={dict(mesh_shape)} has {math.prod(sizes.values())} devices, and "
                f"{target.name} has {target.count}. Make their product match."
            )
        target = target.with_sizes(sizes)
    given = {"memory": memory, "host_memory": host_memory}
    return target.with_memory(
        *(x if x is None else int(formula.amount(x, name, least=1)) for name, x in given.items())
    )


def _settings(
    asked: Sequence[Options] | None, target: targets.Target, step: Step | None
) -> list[Setting]:
    own, shared = steps.setting_of(step, tuple(target.sizes)) if step else ({}, {})
    if asked is None:
        asked = [own] * bool(own) + [
            x for x in usual_settings(target.sizes) if not _is_like(x, own)
        ]
    known = {field.name for field in dataclasses.fields(Zero)} - {"mesh"}
    for setting in asked or [None]:  # type: ignore[list-item]
        if not isinstance(setting, Mapping) or "stage" not in setting or set(setting) - known:
            raise TypeError(
                "settings must be a list of dicts, each with a stage and other options of Zero "
                f"than the mesh, such as [{{'stage': 3, 'pad': True}}]. Got {setting!r}."
            )
    return [Setting.of(setting, target.sizes, **shared) for setting in asked]


def _is_like(a: Options, b: Options) -> bool:
    return {**a, "offload_dir": None} == {**b, "offload_dir": None}
