"""Puts params, state and batches on the mesh, and brings them back."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from zero_jax._core.disk_array import DiskArray, in_memory
from zero_jax._core.memory import to_device
from zero_jax._core.padding import Padded, pad_to
from zero_jax._core.processes import (
    check_all_call,
    check_same_everywhere,
    check_same_program,
    is_own,
    put,
)
from zero_jax._core.stored import decode, decode_all, is_stored, with_array
from zero_jax._core.trees import (
    ArraysOf,
    Graphs,
    Leaf,
    Path,
    PyTree,
    Role,
    flatten,
    is_floating,
    is_key,
    is_numeric,
    is_typed_key,
    numbers_as_arrays,
)
from zero_jax._grad.tracing import Call, type_of
from zero_jax._placement import on_disk
from zero_jax._placement.attributes import tracers_as_data, with_arrays_as_data
from zero_jax._placement.making import Plan, convert, make
from zero_jax._placement.scales import quantized_paths
from zero_jax._placement.state import (
    check_states_belong,
    recording_model_specs,
    recording_sizes,
    state_layouts,
    trimmed,
)
from zero_jax._sharding.layout import Layout, Partitioner, Specs

# Weights that stay replicated are worth a warning once they add this much to a device's share.
_NOTICEABLE_EXCESS = 0.01


def specs(partitioner: Partitioner, params: PyTree) -> Specs:
    leaves, treedef = flatten(Graphs(params).pure)
    stored = [partitioner.stored(leaf) for leaf in leaves]
    state = [partitioner.state(leaf) for leaf in leaves]
    grads = [layout.replicated() if partitioner.stage < 2 else layout for layout in state]
    grads = [g if p.dim is not None else g.unpadded() for g, p in zip(grads, stored, strict=True)]

    def tree(layouts: Sequence[Layout], boxed: bool) -> PyTree:
        pairs = zip(layouts, leaves, strict=True)
        return treedef.unflatten(
            with_array(leaf.value, x.spec) if boxed else x.spec for x, leaf in pairs
        )

    return Specs(tree(stored, True), tree(grads, True), tree(state, False))


def shard(partitioner: Partitioner, tree: PyTree, dtype: Any) -> PyTree:
    tree = recording_sizes(with_arrays_as_data(tree))
    graphs = Graphs(tree)
    check_states_belong(tree, graphs.pure)
    pure = trimmed(graphs.pure, keep=functools.partial(_is_padded_for, partitioner))
    arrays = ArraysOf(jax.tree.map(_unwrapped, pure, is_leaf=is_stored), is_numeric)
    leaves = [leaf for leaf in arrays.leaves if not leaf.is_setting]
    plans = _plan(partitioner, leaves, dtype)
    check_same_everywhere(
        partitioner.axes.mesh,
        {leaf.name: leaf.array for leaf in leaves},
        "Every process must pass the same values to `shard`: use one seed, or load the same file.",
    )
    types = on_disk.destinations(partitioner, leaves, plans)
    abstract = {i: x for i, x in types.items() if isinstance(leaves[i].array, jax.ShapeDtypeStruct)}
    targets = abstract | on_disk.created({i: x for i, x in types.items() if i not in abstract})
    placed = (_place(leaf, *plans[i], targets.get(i)) for i, leaf in enumerate(leaves))
    values = [leaf.value if leaf.is_setting else next(placed) for leaf in arrays.leaves]
    layouts = [(leaf, layout) for leaf, (layout, _) in zip(leaves, plans, strict=True)]
    return recording_model_specs(graphs.merge(arrays.rebuild(values))[0], layouts)


def init(
    partitioner: Partitioner,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dtype: Any,
) -> PyTree:
    axes, call = partitioner.axes, Call(None, args, kwargs)

    def create(_: None, *args: Any, **kwargs: Any) -> PyTree:
        with tracers_as_data():
            graphs = Graphs(fn(*args, **kwargs))
        # A `TrainState` starts its step at a Python zero, which would compile the step twice.
        return graphs.merge(numbers_as_arrays(graphs.pure))[0]

    traced = call.trace(create, axes, [type_of(leaf) for leaf in call.leaves])
    program, leaves = traced.program, ArraysOf(traced.result.pure).leaves
    plans = _plan(partitioner, leaves, dtype)

    operands = [*traced.consts, *(leaf.value for leaf in call.leaves)]
    check_same_everywhere(
        partitioner.axes.mesh,
        {
            f"random key {i}": x
            for i, x in enumerate(x for x in operands if is_own(x) and is_key(x))
        },
        "Every process must pass the same key to `init`, which still gives each different shards.",
    )
    check_same_program(
        axes.mesh,
        program.jaxpr.jaxpr,
        operands,
        # Another collection may hold what a layer made of this process's own sample rows.
        [i for i, leaf in enumerate(leaves) if leaf.role is not Role.COLLECTION],
        "The function given to `init` must make the same weights in every process: use one seed.",
    )
    targets = on_disk.created(on_disk.destinations(partitioner, leaves, plans))
    results = make(axes, program, operands, plans, targets)
    boxed = {i: _boxed(results[i], leaf, plans[i][0]) for i, leaf in enumerate(leaves)}
    return traced.finish(results | boxed)


def unshard(tree: PyTree) -> PyTree:
    def to_numpy(x: Any) -> Any:
        if isinstance(x, jax.core.Tracer):
            raise TypeError("unshard copies arrays to the host, so call it outside `jit`.")
        if isinstance(x, DiskArray):
            if on_disk.can_copy(x):
                return np.asarray(x)
            check_all_call("unshard", [x := x.to_device()])
        if not isinstance(x, jax.Array):
            return x
        if is_typed_key(x):  # NumPy has no such dtype.
            data = to_numpy(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        # A copy, since on the CPU a view would pin a buffer that the next step donates.
        return np.array(
            x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)
        )

    graphs = Graphs(tree)
    check_all_call("unshard", jax.tree.leaves(graphs.pure))
    host = decode_all(jax.tree.map(to_numpy, graphs.pure))
    return graphs.merge(trimmed(host))[0]


def _unwrapped(x: Any) -> Any:
    """The array in another library's variable, which would otherwise pass through unsharded."""
    return x.__jax_array__() if not is_numeric(x) and hasattr(type(x), "__jax_array__") else x


def _is_padded_for(partitioner: Partitioner, sizes: Any) -> bool:
    """Whether a state's padding can stay: it cannot be read, or it was made for this mesh."""
    if isinstance(sizes, jax.core.Tracer | jax.ShapeDtypeStruct):
        return True
    return getattr(getattr(sizes, "sharding", None), "mesh", None) == partitioner.axes.mesh


def _plan(partitioner: Partitioner, leaves: Sequence[Leaf], dtype: Any) -> list[Plan]:
    """Returns each leaf's layout and its new dtype, if any, before anything is moved."""
    dtypes = list(map(_dtype_rule(dtype, quantized_paths(leaves)), leaves))
    of_state = iter(state_layouts(partitioner, leaves, dtypes))
    layouts = [
        next(of_state) if leaf.role is Role.OPTIMIZER else partitioner.stored(leaf)
        for leaf in leaves
    ]
    weights = [leaf for leaf in leaves if leaf.role is not Role.OPTIMIZER]
    for warning in (_hidden_sharding(partitioner, weights), _undivided(partitioner, weights)):
        if warning:
            warnings.warn(warning, stacklevel=4)
    return list(zip(layouts, dtypes, strict=True))


def _dtype_rule(dtype: Any, quantized: set[Path]) -> Callable[[Leaf], np.dtype | None]:
    is_rule = callable(dtype) and not isinstance(dtype, type)
    fixed = None if is_rule else _floating(dtype, "dtype")
    roles = (Role.PARAM, Role.COLLECTION) if is_rule else (Role.PARAM,)

    def dtype_of(leaf: Leaf) -> np.dtype | None:
        if leaf.role not in roles or not is_floating(leaf.value) or leaf.path in quantized:
            return None
        if not is_rule:
            return fixed
        return _floating(dtype(leaf.path, leaf.for_rules), f"The dtype of {leaf.name!r}")

    return dtype_of


def _floating(dtype: Any, what: str) -> np.dtype | None:
    try:
        if dtype is None or jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        pass
    raise ValueError(
        f"{what} must be a floating-point dtype such as jnp.bfloat16, or None to keep it, got "
        f"{dtype!r}. For a rule per leaf, pass a function of (path, leaf)."
    )


def _place(leaf: Leaf, layout: Layout, dtype: np.dtype | None, target: Any) -> Any:
    if isinstance(target, DiskArray) and on_disk.can_copy(leaf.array):
        return _boxed(on_disk.copy(leaf.array, leaf.shape, target), leaf, layout)
    if isinstance(target, DiskArray):
        x = _in_layout(leaf.value, on_disk.on_device(layout), dtype)
        return _boxed(target.write(x), leaf, layout)
    return _boxed(_in_layout(leaf.value, layout, dtype) if target is None else target, leaf, layout)


def _in_layout(x: Any, layout: Layout, dtype: np.dtype | None) -> Any:
    x, axes = jax.tree.map(in_memory, x), layout.axes
    x = x.array if isinstance(x, Padded) and x.array.shape == layout.padded_shape else decode(x)
    if isinstance(x, jax.ShapeDtypeStruct):
        x = jax.ShapeDtypeStruct(
            layout.padded_shape,
            x.dtype if dtype is None else dtype,
            sharding=layout.sharding,
            weak_type=x.weak_type,
        )
    elif isinstance(x, jax.core.Tracer):
        x = convert(axes.enter(x), layout, dtype)
    else:
        if np.shape(x) != layout.padded_shape:
            x = pad_to(np.asarray(x), layout.padded_shape)
        x = _copy(layout.sharding)(put(to_device(x), axes.sharding(layout.spec)), dtype)
    return x


@functools.cache
def _copy(sharding: jax.NamedSharding) -> Any:
    """`device_put` may share its input's buffer, which donating the result would then delete."""

    def copy(x: jax.Array, dtype: np.dtype | None) -> jax.Array:
        return x.copy() if dtype is None else x.astype(dtype, copy=True)

    return jax.jit(copy, static_argnums=1, out_shardings=sharding)


def _boxed(x: Any, leaf: Leaf, layout: Layout) -> Any:
    is_bare = leaf.role is Role.OPTIMIZER and not is_stored(leaf.value)
    return x if layout.even or is_bare else Padded(x, layout.shape)


def _hidden_sharding(partitioner: Partitioner, weights: Sequence[Leaf]) -> str | None:
    auto = set(partitioner.axes.mesh.auto_axes)
    hidden = [
        leaf.name
        for leaf in weights
        if partitioner.declared_spec(leaf) is None
        and any(auto.intersection(names) for names in partitioner.state(leaf).model)
    ]
    if not hidden:
        return None
    return (
        f"These weights are sharded over Auto axes of your own: {_some(hidden)}. They stay so, "
        "but code under `jit` cannot see that, and will gather them over those axes. Describe "
        "their sharding with Zero(model_specs=...)."
    )


def _undivided(partitioner: Partitioner, weights: Sequence[Leaf]) -> str | None:
    def size(leaves: Sequence[Leaf]) -> int:
        return sum(math.prod(leaf.shape) for leaf in leaves)

    devices = partitioner.axes.size(partitioner.axes.shard)
    replicated = [x for x in weights if partitioner.stored(x).dim != partitioner.state(x).dim]
    if partitioner.stage < 3 or size(replicated) * (devices - 1) <= _NOTICEABLE_EXCESS * size(
        weights
    ):
        return None
    return (
        f"These weights stay whole on every device, since {devices} divides none of their "
        f"dimensions: {_some([f'{x.name} {x.shape}' for x in replicated])}. Their optimizer "
        "state is still sharded. Pass Zero(pad=True) to shard them too."
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
