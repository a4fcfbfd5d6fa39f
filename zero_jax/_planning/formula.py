"""`estimate`: the bytes of model state and of traffic, from a count of weights alone."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import pallas_kernels
from zero_jax import _options
from zero_jax._core.mesh import Names, as_names
from zero_jax._core.units import size
from zero_jax._planning import routes
from zero_jax._planning.display import Result, Table, by_axis
from zero_jax._sharding.zeropp import CommConfig


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate(Result):
    """The bytes of model state on each device. Activations and gathered weights come on top.

    Attributes:
      params: The weights.
      grads: Their gradients.
      optimizer: The masters and moments.
      secondary: The secondary shards of hpZ.
      host: What is offloaded to host memory. It is not part of the above.
      traffic: For each mesh axis, the bytes that a device sends in a step.
      disk: What is offloaded to files.
    """

    params: int
    grads: int
    optimizer: int
    secondary: int
    host: int
    traffic: dict[str, int]
    disk: int = 0

    @property
    def total(self) -> int:
        """All the model state on a device."""
        return sum(self._parts.values())

    @property
    def _parts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("params", "grads", "optimizer", "secondary")}

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"total": self.total}

    def _sections(self) -> list[Table | str]:
        parts = self._parts | {
            "total": self.total,
            "in host memory": self.host,
            "on disk": self.disk,
        }
        rows = [(name, size(count)) for name, count in parts.items() if count]
        return [
            Table("Model state on each device, by formula", ("part", "size"), "<>", rows),
            f"In a step each device sends {by_axis(self.traffic)}. Activations are not counted.",
        ]

    def _bars(self) -> tuple[dict[str, dict[str, int]], None]:
        return {"model state": self._parts}, None


class Model(NamedTuple):
    """Counts of weights, and the bytes that each takes as a param and in the optimizer.

    `whole` counts the replicated weights, and `undivided` those that are replicated at stage 3 but
    have sharded optimizer state. Tensor parallelism divides all counts by `tensor_parallel`.
    Of offloaded params and gradients, a step has the shares `params_at_once` and `grads_at_once`
    on the device. `trained_bytes` is `param_bytes` for those that are trained.
    """

    weights: float
    trainable: float
    param_bytes: float
    trained_bytes: float
    state_bytes: float
    whole: float = 0
    undivided: float = 0
    tensor_parallel: float = 1
    params_at_once: float = 0
    grads_at_once: float = 0

    @classmethod
    def with_adam(cls, weights: float, dtype: DTypeLike, moments: float = 2) -> "Model":
        itemsize = jnp.dtype(dtype).itemsize
        state_bytes = max(itemsize, 4) * moments + 4 * (itemsize < 4)
        return cls(weights, weights, itemsize, itemsize, state_bytes)


def estimate(
    n_params: float,
    devices: int,
    stage: int,
    *,
    param_dtype: DTypeLike = jnp.bfloat16,
    reduce_dtype: DTypeLike = jnp.bfloat16,
    moments: float = 2,
    trainable: float | None = None,
    whole: float = 0,
    microbatches: int = 1,
    replicas: int = 1,
    tensor_parallel: int = 1,
    secondary_size: int | None = None,
    quantize_weights: str | None = None,
    quantize_grads: str | None = None,
    offload: str | None = None,
) -> Estimate:
    """Returns the model state on each device, by the formula of the ZeRO paper.

    The defaults are the paper's: bfloat16, Adam and half-precision gradients. `Zero` reduces in
    float32 by default. Traffic is listed for the axes "replica", "data" and "secondary", slowest
    first.

    Args:
      n_params: The number of weights.
      devices: The number of devices.
      stage: As for `Zero`.
      param_dtype: The dtype of the weights. Below float32 they have masters.
      reduce_dtype: As for `Zero`.
      moments: The optimizer's arrays for each weight: 2 for Adam, 1 for Lion, 0 for plain SGD.
      trainable: How many of the weights are trained. By default all.
      whole: How many are in leaves that are replicated, such as those below `min_size`.
      microbatches: As for `zero.value_and_grad`. It changes only the traffic.
      replicas: The size of `replica_axes`.
      tensor_parallel: The size of the axes that `model_specs` divides the weights over.
      secondary_size: The size of `secondary_axes`.
      quantize_weights: As for `Zero`.
      quantize_grads: As for `Zero`.
      offload: As for `Zero`. Unless it is "disk", the gradients are counted whole on the device.
        A step offloads those too, as `plan` counts them.

    Examples:
      >>> zero_jax.estimate(7.5e9, devices=64, stage=3).total / 1e9
      1.875
    """
    n_params = amount(n_params, "n_params", least=1)
    trainable = n_params if trainable is None else amount(trainable, "trainable", most=n_params)
    fast = 1 if secondary_size is None else count(secondary_size, "secondary_size")
    groups = count(replicas, "replicas") * count(tensor_parallel, "tensor_parallel") * fast
    if count(devices, "devices") % groups:
        raise ValueError(
            f"devices={devices} must be a multiple of replicas * tensor_parallel * secondary_size, "
            f"which is {groups}."
        )
    if not jnp.issubdtype(param_dtype, jnp.floating):
        raise ValueError(f"param_dtype must be a floating-point dtype, got {param_dtype!r}.")
    model = Model.with_adam(n_params, param_dtype, amount(moments, "moments"))
    model = model._replace(trainable=trainable, whole=amount(whole, "whole", most=n_params))
    sizes = {"replica": replicas, "data": devices // groups, "secondary": fast}
    options = {
        "stage": stage,
        "shard_axes": ("data", "secondary"),
        "replica_axes": "replica",
        "secondary_axes": () if secondary_size is None else "secondary",
        "reduce_dtype": reduce_dtype,
        "quantize_weights": quantize_weights,
        "quantize_grads": quantize_grads,
        "offload": offload,
    }
    model = model._replace(tensor_parallel=tensor_parallel)
    result = on_mesh(model, sizes, options, microbatches, keeps_grads=offload != "disk")
    traffic = {axis: n for axis, n in result.traffic.items() if sizes[axis] > 1}
    return dataclasses.replace(result, traffic=traffic)


def on_mesh(
    model: Model,
    sizes: Mapping[str, int],
    options: Mapping[str, Any],
    microbatches: int,
    keeps_grads: bool = False,
) -> Estimate:
    """The formula for a mesh of `sizes` and the keyword arguments of a `Zero`.

    With `keeps_grads`, gradients stay on the device whatever is offloaded.
    """
    stage, offload = _options.stage(options["stage"]), options.get("offload")
    shard = as_names(options.get("shard_axes", "data"))
    replica, fast = (as_names(options.get(name)) for name in ("replica_axes", "secondary_axes"))
    formats = (_options.format(options.get(n), n) for n in ("quantize_weights", "quantize_grads"))
    comm = CommConfig(next(formats), next(formats), bool(fast))
    _options.check_stage_allows(stage, offload, comm)
    grad_bytes = _options.reduce_dtype(options.get("reduce_dtype", jnp.float32)).itemsize

    def devices(names: Names) -> int:
        return math.prod(sizes[name] for name in names)

    def over(kind: str, nbytes: float, names: Names) -> dict[str, float]:
        return routes.sent(kind, nbytes, {name: sizes[name] for name in names})

    weights = model.weights / model.tensor_parallel
    trained, divided = weights * model.trainable / model.weights, 1 - model.whole / model.weights

    def share(least_stage: int) -> float:
        return 1 - divided + divided / devices(shard) if stage >= least_stage else 1

    undivided = (1 - 1 / devices(shard)) * model.undivided / model.weights
    params = weights * model.param_bytes * (share(3) + undivided)
    state = trained * model.state_bytes * share(1)
    gathered = weights * divided * _sent_bytes(comm.weights, model.param_bytes)
    passes = count(microbatches, "microbatches")
    reductions = passes if stage >= 2 or offload else 1
    scattered = trained * divided if stage else 0
    sent = [
        over("all-reduce", reductions * (trained - scattered) * grad_bytes, replica + shard),
        over("all-reduce", reductions * scattered * grad_bytes / devices(shard), replica),
        over("reduce-scatter", reductions * scattered * _sent_bytes(comm.grads, grad_bytes), shard),
    ]
    if stage == 3:
        sent += [over("all-gather", passes * gathered, names) for names in (shard, fast or shard)]
    else:
        sent.append(over("all-gather", scattered * model.trained_bytes, shard))
    keeps_secondary = fast and devices(fast) < devices(shard)
    grads = trained * grad_bytes * share(1 if offload else 2)
    moves_params = offload in ("all", "disk") and stage == 3
    moves_grads = bool(offload) and not keeps_grads
    offloaded = round(state * bool(offload) + params * moves_params + grads * moves_grads)
    return Estimate(
        params=round(params * (model.params_at_once if moves_params else 1)),
        grads=round(grads * (model.grads_at_once if moves_grads else 1)),
        optimizer=0 if offload else round(state),
        secondary=round(gathered / devices(fast)) if keeps_secondary else 0,
        host=0 if offload == "disk" else offloaded,
        traffic=routes.sum_by_axis(sent, sizes),
        disk=offloaded if offload == "disk" else 0,
    )


def _sent_bytes(format: str | None, exact: float) -> float:
    """The bytes of an element on the wire, with its share of the scales if it is quantized."""
    if format is None:
        return exact
    matrix = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)  # Whole blocks, with no padding.
    quantize = functools.partial(pallas_kernels.quantize, format=format, implementation="reference")
    return jax.eval_shape(quantize, matrix).nbytes / matrix.size


def count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}.")
    return int(value)


def amount(value: Any, name: str, least: float = 0, most: float = 1e18) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must be between {least:g} and {most:g}, got {value!r}.")
    return float(value)
