"""Tells a region's activations from its weights, and finds those that mark its progress."""

import jax
from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.primitives import HINTS, MOVEMENT, named, operation_of
from zero_jax._jaxpr.rewrite import Region, inlinable_body, is_barrier, variables
from zero_jax._sharding.transfers import Kind, is_collective, is_gather, kind_of

# What gather at use does to a shard on its way to the gather. It is done again at an earlier start.
_ON_THE_WAY = (
    (MOVEMENT - named("concatenate stack"))
    | HINTS
    | named("bitcast_convert_type convert_element_type pad reduce_precision")
)


class Activations(Graph):
    """A region's graph, which also knows what each transfer can be made to wait for."""

    def __init__(self, region: Region):
        super().__init__(region.eqns)
        # What transfers send, at each step of its way.
        self._sent = {var for eqn in region.eqns if is_collective(eqn) for var in self._way_to(eqn)}
        self._met: dict[JaxprEqn, list[Var]] = {}
        self._newest: dict[JaxprEqn, list[Var]] = {}
        self._follow(region)

    def newest(self, transfer: JaxprEqn) -> list[Var]:
        """The last activation before a transfer that is read after it, if there is one."""
        return self._newest[transfer]

    def dependencies(self, gather: JaxprEqn) -> list[Var]:
        """What is known when a gather comes into use, and no sooner.

        That is the activation that it meets, the newest one, and any that it already waits for.
        """
        producers = (self.producer.get(var) for var in self._way_to(gather))
        barrier = next((eqn for eqn in producers if eqn and is_barrier(eqn)), None)
        awaited = self._latest(barrier.outvars if barrier else [], gather)
        needed = awaited + self._latest(self._met.get(gather, []), gather)
        return list(dict.fromkeys(needed + self.newest(gather))) if needed else []

    def latest_operand(self, eqn: JaxprEqn) -> list[Var]:
        return sorted(filter(self._is_activation, variables(eqn.invars)), key=self.defined_at)[-1:]

    def _latest(self, candidates: list[Var], at: JaxprEqn) -> list[Var]:
        """A barrier holds only what is read after it."""
        here = self.position[at]
        live = [x for x in candidates if self.defined_at(x) < here < self.last_read(x)]
        return sorted(filter(self._is_activation, live), key=self.defined_at)[-1:]

    def _is_activation(self, var: Var) -> bool:
        aval = aval_of(var)
        is_array = bool(shape_of(var)) and aval.size > 0 and aval.dtype != jax.dtypes.float0
        on_device = is_array and aval.memory_space == jax.memory.Space.Device
        return on_device and var not in self._sent

    def _follow(self, region: Region) -> None:
        made_of: dict[Var, set[JaxprEqn]] = {}  # For expressions of gathered weights alone.
        summed: set[Var] = set()
        activations: list[Var] = []
        for here, eqn in enumerate(region.eqns):
            operands = variables(eqn.invars)
            weights = {x for var in operands for x in made_of.get(var, ()) if x not in self._met}
            others = [var for var in operands if var not in made_of and self._is_activation(var)]
            sends = kind_of(eqn) not in (None, Kind.REPLICATED)
            if sends:
                while activations and self.last_read(activations[-1]) <= here:
                    activations.pop()
                self._newest[eqn] = activations[-1:]
            if is_gather(eqn):
                made_of.update(dict.fromkeys(eqn.outvars, weights | {eqn}))
            elif sends or (not summed.isdisjoint(operands) and not is_barrier(eqn)):
                summed.update(eqn.outvars)
            elif others:
                self._met.update(dict.fromkeys(weights, others))
                if not is_barrier(eqn):  # Residuals follow the result, and may be known sooner.
                    activations += filter(self._is_activation, reversed(eqn.outvars))
            elif any(var in made_of for var in operands):
                made_of.update(dict.fromkeys(eqn.outvars, weights))

    def _way_to(self, transfer: JaxprEqn) -> list[Var]:
        """The variables that lead to a transfer's operands, nearest first."""
        way = []
        for atom in transfer.invars:
            while isinstance(atom, Var):
                way.append(atom)
                eqn = self.producer.get(atom)
                if eqn is None or not eqn.invars or not is_on_the_way(eqn):
                    break
                atom = eqn.invars[eqn.outvars.index(atom) if is_barrier(eqn) else 0]
        return way


def is_on_the_way(eqn: JaxprEqn) -> bool:
    if (body := inlinable_body(eqn)) is not None:
        return all(map(is_on_the_way, body.jaxpr.eqns))
    return is_barrier(eqn) or operation_of(eqn) in _ON_THE_WAY
