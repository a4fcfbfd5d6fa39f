"""Takes a `Step` apart, so that it can be made again on other hardware."""

import inspect
from typing import Any

from zero_jax._optim.loss_scaling import DynamicLossScale
from zero_jax._planning.jobs import Training
from zero_jax._planning.recipes import Options
from zero_jax._step.api import Step
from zero_jax._zero import Zero

# What any stage can have, so that the other settings of a plan have it too.
_SHARED = (
    "sequence_axes",
    "model_specs",
    "shard_dims",
    "reduce_dtype",
    "activation_memory",
    "min_size",
)


def training_of(step: Step) -> Training:
    grad, optimizer = step._differentiation, step._optimizer._plain
    options = {name: getattr(grad, name) for name in ("has_aux", "microbatches", "weight")}
    scale = "dynamic" if optimizer.loss_scale == DynamicLossScale() else optimizer.loss_scale
    options = _without_defaults(Zero.step, options | {"wrt": step._wrt})
    return Training(grad.fn, optimizer.tx, options, scale)


def mesh_shape_of(step: Step) -> dict[str, int] | None:
    """None for a mesh of one axis, which stands for all of any target's devices."""
    sizes = dict(step.partitioner.axes.mesh.shape)
    return sizes if len(sizes) > 1 else None


def setting_of(step: Step, axes: tuple[str, ...]) -> tuple[Options, Options]:
    """The options of its `Zero` on a mesh with `axes`: its own, and those for every setting."""
    partitioner, grad = step.partitioner, step._differentiation
    roles, comm, budget = partitioner.axes, grad.comm, grad.budget
    names = ("stage", "offload", "offload_dir", "pad", "min_size", "model_specs", "shard_dims")
    options = {name: getattr(partitioner, name) for name in names} | {
        "sequence_axes": roles.sequence and axes,
        "reduce_dtype": grad.reduce_dtype,
        "quantize_weights": comm.weights,
        "quantize_grads": comm.grads,
        "kernels": comm.kernels,
        "activation_memory": None if budget is None else budget.explicit or "auto",
    }
    if mesh_shape_of(step):
        options |= {
            "shard_axes": roles.shard,
            "replica_axes": roles.replica,
            "secondary_axes": roles.fast if comm.secondary else (),
            "sequence_axes": roles.sequence,
        }
    options = _without_defaults(Zero, options)
    shared = {name: options.pop(name) for name in _SHARED if name in options}
    return options, shared


def _without_defaults(function: Any, options: Options) -> dict[str, Any]:
    defaults = {name: x.default for name, x in inspect.signature(function).parameters.items()}
    return {name: x for name, x in options.items() if x != defaults[name]}
