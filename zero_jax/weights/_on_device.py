"""The small programs that compare and gather one weight at a time."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zero_jax._core.disk_array import DiskArray, in_memory
from zero_jax._core.memory import is_offloaded, to_device
from zero_jax._core.mesh import Axes
from zero_jax._core.padding import Shape, trim_to
from zero_jax._core.trees import Leaf, is_floating
from zero_jax._optim.master_weights import current_master
from zero_jax.weights._names import Arrangement


def check_concrete(leaves: Sequence[Leaf], argument: str) -> None:
    for leaf in leaves:
        if isinstance(leaf.array, jax.ShapeDtypeStruct):
            raise TypeError(f"{leaf.name!r} is abstract in `{argument}`. Pass the real arrays.")
        if isinstance(leaf.array, jax.Array | DiskArray) and leaf.array.is_deleted():
            raise ValueError(
                f"{leaf.name!r} has been deleted, most likely by donating it to a step. Pass what "
                "the step returned."
            )


def rounds_to(master: Any, leaf: Leaf) -> bool:
    """Whether the optimizer would accept `master` for a param."""

    def agree(param: Any, master: Any, shape: Shape | None = None) -> bool:
        mesh, (param, master) = _on_auto_mesh(param, master)
        with jax.set_mesh(mesh):
            return bool(_rounds_to(param, master, param.shape if shape is None else shape))

    param = leaf.array
    on_disk = isinstance(param, DiskArray) and isinstance(master, DiskArray)
    if on_disk and (param.shape, param.indices) == (master.shape, master.indices):
        return all(agree(param.to_device(at), master.to_device(at)) for at in param.pieces)
    return agree(in_memory(param), in_memory(master), leaf.shape)


def tensors(arrangement: Arrangement, master: Any) -> Iterator[np.ndarray]:
    """Yields each of a leaf's tensors on the host, from its master if one is given."""
    leaf = arrangement.leaf
    if master is None and _needs_numpy(leaf.array):
        array = trim_to(np.asarray(leaf.array), leaf.shape).transpose(arrangement.order)
        yield from array.reshape(len(arrangement.names), *arrangement.tensor_shape)
        return
    axis = arrangement.layer_axis
    whole = [x if _has_layers_on_disk(x, axis) else in_memory(x) for x in (leaf.array, master)]
    whole = _on_auto_mesh(*whole)[1]
    for layer in range(len(arrangement.names)):
        region = (*[slice(None)] * (axis or 0), slice(layer, layer + 1))
        arrays = (x.to_device(region) if isinstance(x, DiskArray) else x for x in whole)
        mesh, (param, master) = _on_auto_mesh(*arrays)
        gather = mesh is not None and mesh.is_multi_process
        with jax.set_mesh(mesh):
            # JAX clamps the index, so it also finds a layer that has been read alone.
            tensor = _tensor(param, master, layer, leaf.shape, arrangement.order, axis, gather)
        # Rebound, so that the devices' copy is freed before the caller makes one more.
        tensor = np.asarray(tensor).reshape(arrangement.tensor_shape)
        yield tensor.view(param.dtype) if master is None else tensor
        del tensor


def _has_layers_on_disk(x: Any, axis: int | None) -> bool:
    """Whether each shard has a part of every layer, so that one layer can be read alone."""
    return (
        isinstance(x, DiskArray) and axis is not None and x.shards[0].shape[axis] == x.shape[axis]
    )


def _needs_numpy(x: Any) -> bool:
    """JAX would narrow NumPy's 64-bit arrays, and cannot compute with every dtype below a byte."""
    if not isinstance(x, jax.Array | DiskArray):
        return True
    return x.sharding.is_fully_addressable and jax.dtypes.itemsize_bits(x.dtype) < 8


def _on_auto_mesh(*arrays: Any) -> tuple[Any, list[Any]]:
    """Brings arrays to device memory, on Auto axes, where any dimension can be sliced."""
    mesh, moved = None, []
    for x in arrays:
        if isinstance(x, jax.Array) and isinstance(x.sharding, jax.NamedSharding):
            mesh = Axes(x.sharding.mesh, ()).auto_mesh  # type: ignore[arg-type]
            sharding = jax.NamedSharding(mesh, x.sharding.spec)
            x = jax.device_put(_in_device_memory(x), sharding)
        elif is_offloaded(x):
            x = _in_device_memory(x)
        moved.append(x)
    return mesh, moved


def _in_device_memory(x: jax.Array) -> jax.Array:
    if not is_offloaded(x):
        return x
    # Compiled, since `device_put` alone cannot copy what a program has left in host memory.
    with jax.set_mesh(None):
        return jax.jit(to_device, out_shardings=x.sharding.with_memory_kind("device"))(x)


def _trimmed(x: jax.Array, shape: Shape) -> jax.Array:
    return lax.slice(x, (0,) * len(shape), shape)


@functools.partial(jax.jit, static_argnums=2)
def _rounds_to(param: jax.Array, master: jax.Array, shape: Shape) -> jax.Array:
    param, master = _trimmed(param, shape), _trimmed(master, shape)
    return jnp.all((current_master(param, master) == master) | jnp.isnan(master))


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _tensor(
    param: jax.Array,
    master: jax.Array | None,
    layer: int,
    shape: Shape,
    order: tuple[int, ...],
    layer_axis: int | None,
    gather: bool,
) -> jax.Array:
    def one_tensor(x: jax.Array) -> jax.Array:
        if layer_axis is None:
            return _trimmed(x, shape)
        one_layer = (*shape[:layer_axis], 1, *shape[layer_axis + 1 :])
        return _trimmed(lax.dynamic_index_in_dim(x, layer, layer_axis), one_layer)

    if master is None and is_floating(param) and jnp.finfo(param.dtype).bits == 8:
        param = lax.bitcast_convert_type(param, jnp.uint8)  # XLA may move them by way of float16.
    tensor = one_tensor(param)
    if master is not None:
        tensor = current_master(tensor, one_tensor(master))
    tensor = tensor.transpose(order)
    # Within one process the host can collect the shards itself, with no copy on each device.
    return lax.with_sharding_constraint(tensor, jax.P()) if gather else tensor
