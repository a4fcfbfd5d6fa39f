"""The roles of a mesh's axes, and moving between Explicit and Auto sharding.

The library computes on Auto axes, where the compiler accepts any program. On a mesh with Explicit
axes, arrays `enter` that mode at the start of a call and `leave` it with their final types.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from zero_jax._core.backend import Backend
from zero_jax._core.memory import Tier, is_offloaded

Names = tuple[str, ...]


def as_names(entry: str | Iterable[str] | None) -> Names:
    """Spells one entry of a `PartitionSpec` as a tuple."""
    if entry is None:
        return ()
    return (entry,) if isinstance(entry, str) else tuple(entry)


def on_mesh_of(params: Any, counters: Any) -> Any:
    """Replicates a transformation's counters on the params' mesh, as its first update would."""
    arrays = (x for x in jax.tree.leaves(params) if not isinstance(x, jax.core.Tracer))
    sharding = next((x.sharding for x in arrays if isinstance(x, jax.Array)), None)
    if not isinstance(sharding, NamedSharding):
        return counters
    return jax.device_put(counters, NamedSharding(sharding.mesh, PartitionSpec()))


def retyped(x: Any, spec: PartitionSpec) -> Any:
    """Reshards an array whose type has Explicit axes, and returns anything else as it is."""
    if not isinstance(x, jax.Array) or not jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
    return jax.sharding.reshard(x, sharding.update(spec=spec))  # type: ignore[union-attr]


@dataclasses.dataclass(frozen=True)
class Axes:
    """A mesh and the part that each of its axes plays.

    Attributes:
      mesh: The user's mesh.
      shard: Axes that ZeRO shards over.
      replica: Axes that split the batch and repeat the shards.
      sequence: Those of the above that split a batch's second dimension, not its first.
      fast: The last of `shard`, if collectives cross them and the rest in separate hops.
      backend: The facts about the platform of the mesh's devices.
    """

    mesh: Mesh
    shard: Names
    replica: Names = ()
    sequence: Names = ()
    fast: Names = ()
    backend: Backend = dataclasses.field(default_factory=Backend)

    @property
    def slow(self) -> Names:
        return tuple(name for name in self.shard if name not in self.fast)

    @property
    def order(self) -> Names:
        """`shard` as it divides a weight. Fast axes lead, so each hop joins adjacent shards."""
        return self.fast + self.slow

    @property
    def data(self) -> Names:
        """Every axis along which devices see different data."""
        return self.replica + self.shard

    @property
    def model(self) -> Names:
        """The remaining axes, which are the user's for tensor parallelism."""
        return tuple(name for name in self.mesh.axis_names if name not in self.data)

    @property
    def splits(self) -> tuple[Names, ...]:
        """For each leading dimension of a batch, the axes that split it."""
        rows = tuple(name for name in self.data if name not in self.sequence)
        return (rows, self.sequence) if self.sequence else (rows,)

    @property
    def explicit(self) -> bool:
        return bool(self.mesh.explicit_axes)

    @functools.cached_property
    def auto_mesh(self) -> Mesh:
        if not self.explicit:
            return self.mesh
        types = (jax.sharding.AxisType.Auto,) * len(self.mesh.axis_names)
        return Mesh(self.mesh.devices, self.mesh.axis_names, axis_types=types)

    @property
    def traced_mesh(self) -> Mesh | jax.sharding.AbstractMesh:
        """The Auto mesh in equations. With a callback or cuDNN, JAX takes only one with devices."""
        return self.auto_mesh.abstract_mesh if self.explicit else self.mesh

    def size(self, names: Names) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def spec(self, entries: Sequence[Names]) -> PartitionSpec:
        """Spells a spec as `jit` spells those of its outputs, so that its caches see no change."""
        kept = [tuple(name for name in names if self.mesh.shape[name] > 1) for names in entries]
        while kept and not kept[-1] and not self.explicit:
            kept.pop()
        return PartitionSpec(*(names[0] if len(names) == 1 else names or None for names in kept))

    def type_spec(self, spec: PartitionSpec) -> PartitionSpec:
        """The part of a spec that shows in an array's type: its Explicit axes."""
        explicit = self.mesh.explicit_axes
        return self.spec([tuple(n for n in as_names(entry) if n in explicit) for entry in spec])

    def sharding(self, spec: PartitionSpec, tier: Tier = Tier.DEVICE) -> NamedSharding:
        on_device = NamedSharding(self.mesh, spec)
        if tier is Tier.DEVICE:
            return on_device
        # GPUs that are only compiled for list no memories, and JAX then drops the memory kind.
        mesh = self.mesh.abstract_mesh if on_device.memory_kind is None else self.mesh
        return NamedSharding(mesh, spec, memory_kind="pinned_host")

    def mode(self, typed: bool) -> contextlib.AbstractContextManager[Any]:
        """A context in which axes have the user's types if `typed`, and are all Auto otherwise."""
        if not self.explicit:
            return contextlib.nullcontext()
        return jax.sharding.use_abstract_mesh(
            (self.mesh if typed else self.auto_mesh).abstract_mesh
        )

    def auto_mode(self) -> contextlib.AbstractContextManager[Any]:
        return self.mode(typed=False)

    def constrain(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        """Fixes the layout of `x` in Auto mode. Dimensions need not divide evenly."""
        if is_offloaded(x):
            return x  # It has come from a device in its final layout.
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.traced_mesh, spec))

    def per_device(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """A `shard_map` over every axis. One over fewer would gather over the others too."""
        return jax.shard_map(
            fn, mesh=self.traced_mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def per_data_device(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """A `shard_map` that leaves tensor-parallel axes to the compiler."""
        manual = {n for n in self.mesh.axis_names if n in self.data or self.mesh.shape[n] == 1}
        return jax.shard_map(
            fn,
            mesh=self.traced_mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=manual,
            check_vma=False,
        )

    def enter(self, tree: Any) -> Any:
        """Retypes arrays for Auto mode, moving no data."""
        if not self.explicit:
            return tree
        with self.auto_mode():
            untyped = NamedSharding(self.auto_mesh.abstract_mesh, PartitionSpec())
            return jax.tree.map(lambda x: jax.sharding.reshard(x, untyped), tree)

    def retype(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        """Gives an array of Auto mode the user's types again, laid out as `spec`."""
        with self.auto_mode():
            x = self.constrain(x, spec)
        if not self.explicit:
            return x
        with self.mode(typed=True):
            return jax.sharding.reshard(x, self.sharding(self.type_spec(spec)))

    def leave(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        """Hands an array from Auto mode back to the user, laid out as `spec`."""
        x = self.retype(x, spec)
        if not self.explicit or is_offloaded(x):
            return x
        # If no operand of the caller's `jit` lies on the mesh, only this names its devices.
        with self.mode(typed=True):
            return jax.jit(_as_it_is, out_shardings=self.sharding(spec))(x)


def _as_it_is(x: jax.Array) -> jax.Array:
    return x
