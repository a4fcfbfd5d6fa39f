"""Reads a Pallas kernel's body, for what ties its steps along one axis of the grid together."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.rewrite import Atom, Region, variables
from zero_jax._jaxpr.subjaxprs import bodies, equations_in

# These read state that outlives a step, and is in none of the kernel's arguments.
_STATEFUL = ("get_global", "prng_random_bits")


class KernelBody:
    """The body of a `pallas_call`. Axes are those of its whole grid, with any that `vmap` added."""

    def __init__(self, call: JaxprEqn):
        self._call, self._mapping = call, call.params["grid_mapping"]
        self._jaxpr: Jaxpr = call.params["jaxpr"]
        self._flow = _Flow(self._jaxpr)
        # `program_id` and `dimension_semantics` count only these.
        self._own_axes = [
            a for a in range(len(self._mapping.grid)) if a not in self._mapping.vmapped_dims
        ]

    def writes(self, ref: Var) -> bool:
        effects = (x for x in self._jaxpr.effects if type(x).__name__ != "ReadEffect")
        return any(
            getattr(x, "input", None) in (ref, self._jaxpr.invars.index(ref)) for x in effects
        )

    def reads_position(self, axis: int, sums: Sequence[Var]) -> bool:
        """Whether a step knows where it is along `axis`, other than to start `sums` from zero."""
        resets = [self._flow.readers[ref][0] for ref in sums]
        rest = Region([eqn for eqn in self._jaxpr.eqns if eqn not in resets], []).pruned()
        others = set(self._jaxpr.invars) - set(sums)
        if any(not others.isdisjoint(variables(eqn.invars)) for eqn in resets):
            return True
        index_maps = (block.index_map_jaxpr.jaxpr for block in self._mapping.block_mappings)
        jaxprs = self._jaxpr.replace(eqns=rest.eqns), *index_maps
        return any(self._axis_of(eqn) == axis for x in jaxprs for eqn in equations_in(x))

    def carries_state(self, axis: int) -> bool:
        """Whether a step may read what one at another position along `axis` left behind."""
        if self._is_parallel(axis):
            return False
        if any(eqn.primitive.name in _STATEFUL for eqn in equations_in(self._jaxpr)):
            return True
        for ref in self._jaxpr.invars[self._mapping.slice_scratch_ops]:
            if self._flow.readers[ref] and self._flow.first_value(ref) is None:
                start = self._start(ref)
                if start is None or min(start[0]) <= axis:
                    return True
        return False

    def summed_axes(self, ref: Var) -> set[int]:
        """The axes at whose common start a result is zeroed, if it is otherwise only added to."""
        start, later = self._start(ref), self._flow.readers[ref][1:]
        if start is None or not start[1]:
            return set()
        while later:
            if later[0].primitive.name == "addupdate":
                later = later[1:]
            elif len(later) > 1 and self._flow.is_increment(*later[:2]):
                later = later[2:]
            else:
                return set()
        return start[0]

    def _is_parallel(self, axis: int) -> bool:
        """Whether the compiler already may run the steps on different cores."""
        if axis not in self._own_axes:
            return True
        semantics = getattr(self._call.params["compiler_params"], "dimension_semantics", None)
        kind = semantics[self._own_axes.index(axis)] if semantics else None
        return getattr(kind, "value", kind) == "parallel"

    def _start(self, ref: Var) -> tuple[set[int], bool] | None:
        """Matches `pl.when(pl.program_id(a) == 0)`, as a ref's first use, that overwrites it.

        Returns the axes in the condition, and whether it does nothing but zero the ref.
        """
        eqn = next(iter(self._flow.readers[ref]), None)
        if eqn is None or eqn.primitive is not lax.cond_p or len(bodies(eqn)) != 2:
            return None
        skipped, taken = (body.jaxpr.jaxpr for body in bodies(eqn))
        if skipped.eqns or eqn.outvars or eqn.invars.count(ref) > 1:
            return None
        flow, inner = _Flow(taken), taken.invars[eqn.invars.index(ref) - 1]
        axes, value = self._zero_axes(eqn.invars[0]), flow.first_value(inner)
        if not axes or value is None:
            return None
        return axes, flow.is_zero(value) and len(flow.readers[inner]) == 1

    def _zero_axes(self, condition: Atom) -> set[int]:
        """The axes along which a step's position must be 0 for a condition to hold, and no more."""
        eqn = self._flow.producer(condition)
        if eqn is None:
            return set()
        if eqn.primitive in (lax.convert_element_type_p, lax.and_p):
            parts = list(map(self._zero_axes, eqn.invars))
            return set().union(*parts) if all(parts) else set()
        if eqn.primitive is lax.eq_p and self._flow.is_zero(eqn.invars[1]):
            source = self._flow.producer(eqn.invars[0])
            axis = None if source is None else self._axis_of(source)
            return set() if axis is None else {axis}
        return set()

    def _axis_of(self, eqn: JaxprEqn) -> int | None:
        """The axis along which an equation gives the step's position, if it does."""
        if eqn.primitive.name == "program_id":
            return self._own_axes[eqn.params["axis"]]
        names = self._mapping.grid_names or ()
        if eqn.primitive is lax.axis_index_p and eqn.params["axis_name"] in names:
            return names.index(eqn.params["axis_name"])
        return None


class _Flow:
    """What makes and what reads each variable of one jaxpr. Loads that nothing uses are ignored."""

    def __init__(self, jaxpr: Jaxpr):
        used = {x for eqn in jaxpr.eqns for x in variables(eqn.invars)}
        self._producers = Graph(jaxpr.eqns).producer
        self.readers: dict[Var, list[JaxprEqn]] = collections.defaultdict(list)
        for eqn in jaxpr.eqns:
            if eqn.primitive is not primitives.get_p or eqn.outvars[0] in used:
                for var in variables(eqn.invars):
                    self.readers[var].append(eqn)

    def producer(self, atom: Atom) -> JaxprEqn | None:
        return self._producers.get(atom) if isinstance(atom, Var) else None

    def is_zero(self, atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return not np.any(atom.val)
        eqn, keeps = self.producer(atom), (lax.broadcast_in_dim_p, lax.convert_element_type_p)
        return eqn is not None and eqn.primitive in keeps and self.is_zero(eqn.invars[0])

    def first_value(self, ref: Var) -> Atom | None:
        """What the first use of a ref overwrites all of it with, if it does."""
        eqn = next(iter(self.readers[ref]), None)
        return eqn.invars[1] if eqn is not None and self._is_store(eqn) else None

    def is_increment(self, load: JaxprEqn, store: JaxprEqn) -> bool:
        """Whether two equations are `ref[...] += x`, and nothing else sees the sum so far."""
        if load.primitive is not primitives.get_p or not self._is_store(store):
            return False
        add = self.producer(store.invars[1])
        return (
            add is not None
            and add.primitive is lax.add_p
            and load.params == store.params
            and _covers(load.outvars[0], load.invars[0], load.invars[1:])
            and self.readers[load.outvars[0]] == [add]
            and self.readers[add.outvars[0]] == [store]
        )

    def _is_store(self, eqn: JaxprEqn) -> bool:
        if eqn.primitive is not primitives.swap_p or self.readers[eqn.outvars[0]]:
            return False
        return _covers(eqn.invars[1], eqn.invars[0], eqn.invars[2:])


def _covers(value: Atom, ref: Atom, indices: Sequence[Atom]) -> bool:
    return not variables(indices) and math.prod(shape_of(value)) == math.prod(shape_of(ref))
