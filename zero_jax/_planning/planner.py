"""`plan`: compiles a training step with each candidate setting, for hardware that is not there."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax

import pallas_kernels
from zero_jax._core.backend import BACKENDS, Backend
from zero_jax._core.trees import PyTree
from zero_jax._grad.budget import DeviceMemory
from zero_jax._planning import formula, plans, targets
from zero_jax._planning.jobs import Job
from zero_jax._planning.lengths import longest_sequence
from zero_jax._planning.plans import Candidate, Options, Plan, Setting
from zero_jax._planning.reports import report
from zero_jax._zero import Zero

_OUT_OF_MEMORY = re.compile(r"(Used |temporaries \()([\d.]+)([KMGT])")


def plan(
    params: PyTree,
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    target: str | None = None,
    *,
    batch: PyTree,
    args: Sequence[Any] = (),
    dtype: Any = None,
    settings: Sequence[Options] | None = None,
    mesh_shape: Mapping[str, int] | None = None,
    memory: float | None = None,
    compiler_options: dict[str, Any] | None = None,
    **grad_options: Any,
) -> Plan:
    """Finds the peak memory and the traffic of a training step with each setting.

    It allocates no array, and compiles once for each setting, which takes a minute or two for a
    large model. Without the target's compiler it gives the formula, and says so. For a batch of
    tokens, it also estimates the longest sequence that fits.

    Args:
      params: The params, linen variables or nnx module, as from `jax.eval_shape`. Of real arrays
        only the shapes and dtypes are read.
      loss_fn: `loss_fn(params, batch, *args)`, as for `zero.value_and_grad`.
      optimizer: The optax transformation that `zero.optimizer` would wrap.
      target: A Cloud TPU name such as "v5e-256", a count of chips such as "8xH100" or "256xv5p",
        or None for the devices present.
      batch: The global batch of a step, over all devices. It may be abstract.
      args: Further arguments of `loss_fn`, replicated on every device.
      dtype: What the params are cast to, as for `zero.shard`.
      settings: The keyword arguments of each `Zero` to try, such as `{"stage": 3, "pad": True}`.
        By default every stage, offload, and between hosts hybrid sharding and hpZ. None of those
        changes the numbers.
      mesh_shape: The size of each mesh axis, slowest first. By default "data", or on several GPU
        hosts "host" and "device". ZeRO shards over all but one named "model".
      memory: The bytes on each device, in place of the target's.
      compiler_options: Flags for XLA, as for `jax.jit`.
      **grad_options: `microbatches`, `has_aux`, `weight` or `wrt`, for `zero.value_and_grad`.
        What `wrt` leaves out is frozen, and has no optimizer state.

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
    with targets.offline(), jax.set_mesh(None):
        hardware = _hardware(target, mesh_shape, memory)
        job = Job.of(params, batch, args, loss_fn, optimizer, dtype, grad_options)
        tried = [Setting.of(asked, hardware.sizes) for asked in _settings(settings, hardware)]
        extra = hardware.missing_compiler
        mesh = hardware.stand_in() if extra else hardware.mesh()
        # A CPU sets no limit, unless it stands for a device with so much memory.
        is_limited = hardware.platform != "cpu" or memory is not None
        zeros = [_zero(setting, mesh, hardware, is_limited) for setting in tried]
        models, passes = list(map(job.model, zeros)), grad_options.get("microbatches", 1)
        candidates = [
            plans.by_formula(model, hardware, setting, passes)
            for model, setting in zip(models, tried, strict=True)
        ]
        if extra:
            note = (
                "These figures are the formula's, which leaves out activations, because the "
                f"compiler for {hardware.name} is not installed. Install zero_jax's `{extra}` "
                "extra to compile the step."
            )
        else:
            candidates = [
                _compiled(job, zero, candidate, hardware.memory, compiler_options)
                for zero, candidate in zip(zeros, candidates, strict=True)
            ]
            note = f"Compiled for {hardware.name} with jax {jax.__version__}, and not run."
        backend = BACKENDS.get(hardware.platform, Backend())
        candidates = [
            dataclasses.replace(x, longest=longest_sequence(job, zero, backend))
            if _state_fits(x, hardware.memory)
            else x
            for zero, x in zip(zeros, candidates, strict=True)
        ]
    return plans.of(hardware, models[0].weights, candidates, note)


def _zero(
    setting: Setting, mesh: jax.sharding.Mesh, target: targets.Target, is_limited: bool
) -> Zero:
    options = dict(setting.options)
    if target.missing_compiler and "kernels" in options:  # The mesh's devices are not the target's.
        pallas_kernels.check_implementation(options.pop("kernels"), target)
    if options.get("activation_memory", "auto") == "auto" and is_limited and target.memory:
        options["activation_memory"] = DeviceMemory(target.memory)
    return Zero(mesh=mesh, **options)


def _state_fits(candidate: Candidate, memory: int | None) -> bool:
    held = candidate.parts["params"] + candidate.parts["optimizer"]
    return memory is None or held <= memory


def _compiled(
    job: Job, zero: Zero, estimate: Candidate, memory: int | None, options: dict[str, Any] | None
) -> Candidate:
    """Replaces a candidate's figures by the compiler's, unless its arguments alone do not fit."""
    if not _state_fits(estimate, memory):
        return estimate
    step, args = job.step(zero)
    try:
        found = report(zero, step, *args, compiler_options=options)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _refused(estimate, str(error))
    weights = sorted({name for fallback in found.fallbacks for name in fallback.weights})
    notes = [f"{', '.join(weights)} fell back from gather at use."] * bool(weights)
    fits = None if memory is None else found.memory.peak <= memory
    notes += [x.shortfall() if not (fits or x.fits) else x.changes() for x in found.activations]
    offloaded = sum(tensor.bytes for x in found.activations for tensor in x.offloaded)
    return dataclasses.replace(
        estimate,
        parts=found._parts,
        host=sum(leaf.bytes for leaf in found.leaves if leaf.offloaded) + offloaded,
        traffic=found.traffic,
        fits=fits,
        source="compiler",
        note=" ".join(filter(None, notes)),
    )


def _refused(estimate: Candidate, message: str) -> Candidate:
    """A TPU's compiler returns no program that does not fit, but says how much it needed."""
    used = _OUT_OF_MEMORY.search(message)
    if not used or "hbm" not in message.lower():
        return dataclasses.replace(estimate, fits=False, note=message.partition("\n")[0][:300])
    needed = round(float(used[2]) * 1024 ** (1 + "KMGT".index(used[3])))
    parts = {name: estimate.parts[name] for name in ("params", "optimizer")}
    parts["temporaries"] = needed - (sum(parts.values()) if used[1] == "Used " else 0)
    note = "The compiler ran out of memory, so the traffic is the formula's."
    return dataclasses.replace(estimate, parts=parts, fits=False, source="compiler", note=note)


def _hardware(
    name: str | None, mesh_shape: Mapping[str, int] | None, memory: float | None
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
    if memory is not None:
        memory = int(formula.amount(memory, "memory", least=1))
        target = dataclasses.replace(target, memory=memory)
    return target


def _settings(settings: Sequence[Options] | None, target: targets.Target) -> Sequence[Options]:
    if settings is None:
        return plans.usual_settings(target.sizes)
    known = {field.name for field in dataclasses.fields(Zero)} - {"mesh"}
    for setting in settings or [None]:  # type: ignore[list-item]
        if not isinstance(setting, Mapping) or "stage" not in setting or set(setting) - known:
            raise TypeError(
                "settings must be a list of dicts, each with a stage and other options of Zero "
                f"than the mesh, such as [{{'stage': 3, 'pad': True}}]. Got {setting!r}."
            )
    return settings
