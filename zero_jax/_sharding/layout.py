"""Which dimension of each array is sharded, and the partition specs that follow."""

import dataclasses
import math
import operator
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from zero_jax._core.encodings import Encoding
from zero_jax._core.memory import Tier, move
from zero_jax._core.mesh import Axes, Names, as_names
from zero_jax._core.padding import Shape
from zero_jax._core.stored import array_of, is_stored
from zero_jax._core.trees import Leaf, Path, PyTree, Role, is_inexact

# With fewer elements a device than this, padding a leaf costs more than sharding it saves.
_MIN_PADDED_SHARD = 8
# A dimension of this size is no count of layers.
_LONG = 256


class Specs(NamedTuple):
    """Trees of `PartitionSpec` with the structure of the params.

    Attributes:
      params: How the weights are stored.
      grads: How gradients are held while micro-batches accumulate. A finished gradient is
        sharded from stage 1 on, ready for the optimizer.
      state: How each weight's master and moments are stored, after any padding.
    """

    params: PyTree
    grads: PyTree
    state: PyTree


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where one array lies on a mesh.

    Attributes:
      axes: The mesh and its roles.
      shape: The array's true shape.
      model: For each dimension, the user's own tensor-parallel axes.
      dim: The dimension that ZeRO shards, or None if ZeRO replicates the array.
      tier: The memory in which it is kept between steps.
    """

    axes: Axes
    shape: Shape
    model: tuple[Names, ...]
    dim: int | None = None
    tier: Tier = Tier.DEVICE

    @property
    def entries(self) -> list[Names]:
        return [
            names + self.axes.order if dim == self.dim else names
            for dim, names in enumerate(self.model)
        ]

    @property
    def spec(self) -> PartitionSpec:
        return self.axes.spec(self.entries)

    @property
    def sharding(self) -> NamedSharding:
        return self.axes.sharding(self.spec, self.tier)

    @property
    def padded_shape(self) -> Shape:
        counts = map(self.axes.size, self.entries)
        return tuple(-(-size // n) * n for size, n in zip(self.shape, counts, strict=True))

    @property
    def is_offloaded(self) -> bool:
        return self.tier is not Tier.DEVICE

    @property
    def even(self) -> bool:
        return self.padded_shape == self.shape

    def leave(self, x: jax.Array) -> jax.Array:
        """As `Axes.leave`, into this layout's memory."""
        x = self.axes.leave(x, self.spec)
        with self.axes.mode(typed=True):
            return move(x, self.tier)

    def replicated(self) -> "Layout":
        """The same array as its consumers see it: still tensor-parallel, not sharded by ZeRO."""
        return dataclasses.replace(self, dim=None)

    def unpadded(self) -> "Layout":
        """The closest layout that an array outside `jit` can have without padding."""
        return self if self.even else self.replicated()

    def sharded(self, among: Sequence[int] | None = None) -> "Layout":
        """Shards the best dimension (of those in `among`), if there is one worth sharding."""
        devices, size = self.axes.size(self.axes.shard), math.prod(self.shape)
        if devices == 1 or size == 0:
            return self.replicated()

        def cost(dim: int) -> tuple[float, bool, bool, float]:
            padding = math.prod(dataclasses.replace(self, dim=dim).padded_shape) / size
            # With three dimensions or more, the first is likely the layer axis of a scan.
            stacks_layers = dim == 0 and len(self.shape) > 2
            limit = _LONG if self.axes.backend.gathers_along_first_dim else math.inf
            length = min(self.shape[dim], limit)  # Under a limit, the first long one wins.
            return padding, stacks_layers, bool(self.model[dim]), -length

        dims = range(len(self.shape)) if among is None else among
        usable = [
            dim
            for dim in dims
            if dataclasses.replace(self, dim=dim).even
            or (size >= _MIN_PADDED_SHARD * devices and self.shape[dim] > 1 and not self.model[dim])
        ]
        return dataclasses.replace(self, dim=min(usable, key=cost, default=None))


@dataclasses.dataclass(frozen=True)
class Partitioner:
    """Lays out the leaves of a tree for one stage. The options are those of `Zero`."""

    axes: Axes
    stage: int
    min_size: int
    pad: bool
    offload: str | None
    model_specs: Callable[[Path, Shape], PartitionSpec | None] | None
    shard_dims: Callable[[Path, Shape], int | None] | None
    offload_dir: pathlib.Path | None = None

    @property
    def offloads_params(self) -> bool:
        return self.stage == 3 and self.offload in ("all", "disk")

    def state(self, leaf: Leaf) -> Layout:
        """The layout of a weight's master and moments, which may need padding."""
        if leaf.encoding:
            return self._encoded(leaf, leaf.encoding)
        replicated = Layout(self.axes, leaf.shape, self._model_axes(leaf, self.declared_spec(leaf)))
        if leaf.role is Role.BUFFER or not self._shards(leaf.shape):
            return replicated
        return replicated.sharded(self._requested_dims(leaf))

    def stored(self, leaf: Leaf) -> Layout:
        """The layout of a weight between steps."""
        layout = self.state(leaf)
        if self.stage < 3:
            return layout.replicated()
        may_pad = self.pad or is_stored(leaf.value) or (leaf.encoding and leaf.encoding.is_decoded)
        layout = layout if may_pad else layout.unpadded()
        offloads = self.offloads_params and leaf.role is not Role.BUFFER
        return self._offloaded(layout) if offloads else layout

    def optimizer_state(
        self, leaves: Sequence[Leaf], weights: Sequence[tuple[Path, Layout]]
    ) -> list[Layout]:
        """Lays out each leaf of an optimizer's state like the weight that it belongs to.

        Other leaves, such as factored moments, go by their shape alone, and counters stay
        replicated.
        """

        def layout_of(leaf: Leaf, owner: int | None) -> Layout:
            layout = self._as_placed(leaf) if owner is None else weights[owner][1]
            if not is_inexact(leaf.value):
                return layout.replicated() if owner is None else layout
            return self._offloaded(layout)

        return list(map(layout_of, leaves, find_owners(leaves, weights)))

    def by_shape(self, shape: Shape) -> Layout:
        replicated = Layout(self.axes, shape, ((),) * len(shape))
        return replicated.sharded() if self._shards(shape) else replicated

    def _encoded(self, leaf: Leaf, encoding: Encoding) -> Layout:
        """Codes and scales lie as their weight would, but no shard has only part of a block."""
        if not encoding.is_decoded:
            own = self.state(dataclasses.replace(leaf, encoding=None))
            weight = Layout(self.axes, encoding.shape, own.model)
            weight = weight.sharded() if self._shards(encoding.shape) else weight
            if self._requested_dims(leaf) or any(own.model) or weight.dim is None:
                return own
        else:
            shape = jax.ShapeDtypeStruct(encoding.shape, leaf.value.dtype)
            whole = Leaf(leaf.path[:-1], shape, Role.PARAM, leaf.box)
            model = self._model_axes(leaf, self.declared_spec(whole))
            own, weight = (
                Layout(self.axes, leaf.shape, model),
                Layout(self.axes, whole.shape, model),
            )
            if self._shards(whole.shape):
                weight = weight.sharded(self._requested_dims(whole))
            weight = weight if self.pad or is_stored(leaf.value) else weight.unpadded()
            if weight.dim is None:
                return own
        dim = encoding.dim_to_shard(weight.dim, self.axes.size(weight.entries[weight.dim]))
        together = dataclasses.replace(own, dim=dim)
        if together.even or (not own.model[dim] and (self.pad or encoding.is_decoded)):
            return together
        return own

    def _offloaded(self, layout: Layout) -> Layout:
        tier = Tier.HOST if self.offload and layout.shape else Tier.DEVICE
        return dataclasses.replace(layout, tier=tier)

    def _as_placed(self, leaf: Leaf) -> Layout:
        """State whose weight is not at hand keeps the layout that it already has, if any."""
        entries = [as_names(entry) for entry in _own_spec(leaf.value)]
        dims = [dim for dim, names in enumerate(entries) if set(names) & set(self.axes.shard)]
        layout = Layout(self.axes, leaf.shape, self._model_part(entries, leaf.shape))
        if not self._shards(leaf.shape):
            return layout
        return layout.sharded(dims or None)

    def _model_part(self, spec: Sequence[Any], shape: Shape) -> tuple[Names, ...]:
        free = self.axes.model
        model = [tuple(name for name in as_names(entry) if name in free) for entry in spec]
        return (*model, *[()] * (len(shape) - len(model)))

    def _shards(self, shape: Shape) -> bool:
        return self.stage > 0 and math.prod(shape) >= self.min_size

    def _requested_dims(self, leaf: Leaf) -> list[int] | None:
        dim = self.shard_dims(leaf.path, leaf.shape) if self.shard_dims else None
        if dim is None:
            return None
        rank = len(leaf.shape)
        if not hasattr(dim, "__index__") or not -rank <= dim < rank:
            raise ValueError(
                f"shard_dims returned {dim!r} for {leaf.name!r}, which has shape {leaf.shape}. "
                "Return one of its dimensions, or None to let Zero choose."
            )
        return [operator.index(dim) % rank]

    def declared_spec(self, leaf: Leaf) -> Sequence[Any] | None:
        """The tensor-parallel spec that `model_specs` or Flax's metadata gives a leaf."""
        if self.model_specs and leaf.role is not Role.BUFFER:
            spec = self.model_specs(leaf.path, leaf.shape)
            if spec is not None:
                self._check_model_spec(spec, leaf)
                return tuple(spec)
        return _flax_spec(leaf.box)

    def _model_axes(self, leaf: Leaf, spec: Sequence[Any] | None) -> tuple[Names, ...]:
        if spec is None or len(spec) > len(leaf.shape):
            spec = _own_spec(leaf.value)
        model = self._model_part(spec, leaf.shape)
        for size, names in zip(leaf.shape, model, strict=True):
            if size % self.axes.size(names):
                raise ValueError(
                    f"{leaf.name!r} has shape {leaf.shape}, and its spec {tuple(spec)} splits a "
                    f"dimension of {size} over {self.axes.size(names)} devices. Shard another "
                    "dimension, or leave this one whole."
                )
        return model

    def _check_model_spec(self, spec: Any, leaf: Leaf) -> None:
        returned = f"model_specs returned {spec!r} for {leaf.name!r}"
        if not isinstance(spec, PartitionSpec) or len(spec) > len(leaf.shape):
            raise ValueError(
                f"{returned}, which has shape {leaf.shape}. Return a PartitionSpec with at most "
                f"{len(leaf.shape)} entries, or None."
            )
        free = list(self.axes.model)
        for name in (name for entry in spec for name in as_names(entry) if name not in free):
            raise ValueError(
                f"{returned}, but {name!r} is not a tensor-parallel axis. Use only the mesh axes "
                f"outside shard_axes and replica_axes: {free}."
            )


def find_owners(leaves: Sequence[Leaf], weights: Sequence[tuple[Path, Layout]]) -> list[int | None]:
    """For each leaf of an optimizer's state, the weight that it has the path and shape of.

    Optax nests trees shaped like the params, so a weight's path ends that of its moments.
    """
    positions = {path: i for i, (path, _) in enumerate(weights)}

    def owner(leaf: Leaf) -> int | None:
        for start in range(len(leaf.path) + 1):
            i = positions.get(leaf.path[start:])
            if i is not None and leaf.shape in (weights[i][1].shape, weights[i][1].padded_shape):
                return i
        return None

    return [owner(leaf) for leaf in leaves]


def _flax_spec(box: Any) -> Sequence[Any] | None:
    if isinstance(box, nn.LogicallyPartitioned):
        return tuple(nn.logical_to_mesh_axes(box.names, box.rules) or ())
    if isinstance(box, nn.Partitioned):
        return box.names
    if isinstance(box, nnx.Variable) and box.get_metadata().get("out_sharding"):
        return tuple(nnx.spmd.get_var_pspec(box) or ())
    return None


def _own_spec(value: Any) -> Sequence[Any]:
    """The spec that an array shows. Under `jit` it names Explicit axes only."""
    array = array_of(value)
    if isinstance(array, jax.core.Tracer):
        return tuple(jax.typeof(array).sharding.spec)
    sharding = getattr(array, "sharding", None)
    return tuple(sharding.spec) if isinstance(sharding, NamedSharding) else ()
