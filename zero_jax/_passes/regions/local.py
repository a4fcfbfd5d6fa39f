"""Writes an equation as a `shard_map`, if its operands' layouts prove it to be local."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from zero_jax._core.mesh import Axes, Names, as_names
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.factors import Cut, factor_of, resized_params
from zero_jax._jaxpr.interpret import Op, shape_of
from zero_jax._jaxpr.notes import note_p
from zero_jax._jaxpr.primitives import POINTWISE, named, operation_of
from zero_jax._jaxpr.rewrite import Atom, is_barrier, types_of
from zero_jax._jaxpr.subjaxprs import Construct, construct_of
from zero_jax._sharding.transfers import kind_of

# The mesh axes that divide each dimension of an array.
Entries = tuple[Names, ...]
# These are pointwise, but speak of whole arrays.
_GLOBAL = named("reshard sharding_constraint") | {note_p}


class Local(NamedTuple):
    """A `shard_map` over every axis, and the layouts of its operands and results."""

    shard_map: JaxprEqn
    operands: list[Entries]
    results: list[Entries]

    @property
    def body(self) -> Jaxpr:
        return self.shard_map.params["jaxpr"]


class Localizer:
    """Equal equations share one trace."""

    def __init__(self, axes: Axes):
        self._axes = axes
        self._traced: dict[Hashable, Local | None] = {}
        self._entries = functools.cache(self._entries_of)
        self._is_plain = functools.cache(_is_plain)

    def __call__(self, eqn: JaxprEqn, layouts: Sequence[Entries | None]) -> Local | None:
        """`layouts` are those of the operands, where they are known."""
        atoms = [*eqn.invars, *eqn.outvars]
        if eqn.effects or not all(map(self._is_plain, types := tuple(types_of(atoms)))):
            return None
        if kind_of(eqn):
            return self._as_it_is(eqn.params["jaxpr"].eqns[0])
        if construct_of(eqn) is Construct.SHARD_MAP:
            return self._as_it_is(eqn)
        if construct_of(eqn) or operation_of(eqn) in _GLOBAL or not any(map(is_divided, layouts)):
            return None
        key = eqn.primitive, tuple(eqn.params.items()), eqn.ctx, types, tuple(layouts)
        if key not in self._traced:
            self._traced[key] = self._trace(eqn, layouts)
        return self._traced[key]

    def constrained_to(self, eqn: JaxprEqn) -> Entries | None:
        """The layout that an equation sets, if it is a constraint to equal shards and no more."""
        if eqn.primitive is not lax.sharding_constraint_p:
            return None
        sharding, shape = eqn.params["sharding"], shape_of(eqn.outvars[0])
        is_ours = isinstance(sharding, NamedSharding) and sharding.mesh == self._axes.traced_mesh
        if not is_ours or PartitionSpec.UNCONSTRAINED in sharding.spec or eqn.params["layout"]:
            return None
        if sharding != NamedSharding(sharding.mesh, sharding.spec):  # It names another memory.
            return None
        entries = self._entries(sharding.spec, len(shape))
        pairs = zip(shape, entries, strict=True)
        return None if any(size % self._axes.size(names) for size, names in pairs) else entries

    def _as_it_is(self, eqn: JaxprEqn) -> Local | None:
        mesh = self._axes.traced_mesh
        if construct_of(eqn) is not Construct.SHARD_MAP or eqn.params["check_vma"]:
            return None
        if eqn.params["mesh"] != mesh or compat.manual_axes(eqn) != set(mesh.axis_names):
            return None

        def layouts(specs: Iterable[PartitionSpec], atoms: Iterable[Atom]) -> list[Entries]:
            return [self._entries(s, len(shape_of(x))) for s, x in zip(specs, atoms, strict=True)]

        operands = layouts(eqn.params["in_specs"], eqn.invars)
        return Local(eqn, operands, layouts(eqn.params["out_specs"], eqn.outvars))

    def _entries_of(self, spec: PartitionSpec, rank: int) -> Entries:
        entries = [*map(as_names, self._axes.spec(list(map(as_names, spec))))]
        return (*entries, *[()] * (rank - len(entries)))

    def _trace(self, eqn: JaxprEqn, layouts: Sequence[Entries | None]) -> Local | None:
        axes, n_operands = self._axes, len(eqn.invars)
        if (found := self._implied(eqn, layouts)) is None:
            return None
        shape = tuple(
            size // axes.size(names)
            for size, names in zip(shape_of(eqn.outvars[0]), found[n_operands], strict=True)
        )

        def local(*parts: Any) -> tuple[Any, ...]:
            params = resized_params(eqn, parts[0].shape, shape)
            return tuple(Op.of(eqn.replace(params=params))(*parts))

        specs = tuple(map(axes.spec, found))
        with axes.auto_mode():
            mapped = axes.per_device(local, specs[:n_operands], specs[n_operands:])
            program = jax.make_jaxpr(mapped)(*types_of(eqn.invars))
        # JAX forwards what a body returns unchanged, which leaves another equation.
        is_same = [(x.invars, x.outvars) for x in program.eqns] == [
            (program.jaxpr.invars, program.jaxpr.outvars)
        ]
        return self._as_it_is(program.eqns[0]) if is_same else None

    def _implied(self, eqn: JaxprEqn, layouts: Sequence[Entries | None]) -> list[Entries] | None:
        """The layouts of the operands and then of the results, if those that are known agree."""
        if is_barrier(eqn):
            known = [x for x in layouts if x is not None]
            return known * 2 if len(known) == len(layouts) else None
        shapes = [shape_of(x) for x in (*eqn.invars, *eqn.outvars)]
        implied: list[list[Names]] = [[()] * len(shape) for shape in shapes]
        used: set[str] = set()
        for position, layout in enumerate(layouts):
            for dim, names in enumerate(layout or ()):
                if not names or implied[position][dim] == names:
                    continue
                count = self._axes.size(names)
                factor = factor_of(
                    eqn, position, Cut(dim, 1, shapes[position][dim] // count), count
                )
                if factor is None or factor.reduces or not used.isdisjoint(names):
                    return None
                used.update(names)
                for entries, cut in zip(implied, factor.cuts, strict=True):
                    if cut and (cut.outer > 1 or entries[cut.dim]):
                        return None
                    if cut:
                        entries[cut.dim] = names
        # A large table may be sharded, and the partitioner may know better than to gather it.
        pairs = zip(layouts, implied, strict=False)
        if operation_of(eqn) not in POINTWISE and any(x is None and not any(y) for x, y in pairs):
            return None
        return list(map(tuple, implied))


def is_divided(layout: Entries | None) -> bool:
    return layout is not None and any(layout)


def _is_plain(aval: Any) -> bool:
    """Whether it is an array of numbers on the device, with a size and with no sharding type."""
    if not isinstance(aval, jax.core.ShapedArray) or aval.sharding.mesh.explicit_axes:
        return False
    has_size = all(isinstance(size, int) and size for size in aval.shape)
    is_special = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
    on_device = aval.memory_space == jax.memory.Space.Device
    return has_size and on_device and not is_special and aval.dtype != jax.dtypes.float0
