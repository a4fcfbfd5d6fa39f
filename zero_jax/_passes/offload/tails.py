"""The *tail* of a gradient: the last steps before its store, which can run a layer at a time.

Those are casts, padding, constraints, and sums such as that with earlier micro-batches.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters.ad import zeros_like_aval

from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import aval_of, bind_with_source, run_equations, shape_of
from zero_jax._jaxpr.primitives import ELEMENTWISE, HINTS, named, operation_of
from zero_jax._passes.offload.moves import is_fetch, is_on_host


class Tail(NamedTuple):
    """Equations that end in a store, and the values that they read."""

    eqns: list[JaxprEqn]
    reads: list[Var]

    @classmethod
    def of(cls, store: JaxprEqn, graph: Graph) -> "Tail":
        eqns, reads = graph.backward_slice(store.invars, _is_by_layer)
        return cls([*eqns, store], reads)

    @property
    def result(self) -> Var:
        return self.eqns[-1].outvars[0]

    @property
    def has_layers(self) -> bool:
        """Whether it makes a stack, of whose every layer each device holds a part."""
        shardings = (x for eqn in self.eqns for x in eqn.params.values())
        specs = (x.spec for x in shardings if isinstance(x, jax.NamedSharding))
        # A TPU cannot slice a matrix of host memory by rows.
        return len(shape_of(self.result)) > 2 and not any(any(x[:1]) for x in specs)

    def on_layer(self, values: Mapping[Var, Any]) -> jax.Array:
        """Returns one layer, on the device, given that layer of each array, or None for zeros.

        It runs as a stack of one, for which the sharding constraints hold as they are.
        """
        env = {x: values[x] for x in self.reads}
        env |= {x: y[None] for x, y in env.items() if _is_lifted(x) and y is not None}
        (result,) = run_equations(self.eqns[:-1], env, self.eqns[-1].invars, _on_layer)
        return _zeros(self.eqns[-1].invars[0]) if result is None else result


def _is_by_layer(eqn: JaxprEqn) -> bool:
    """Whether each entry of the result's first dimension needs only that entry of the operands."""
    op, params, shape = operation_of(eqn), eqn.params, shape_of(eqn.outvars[0])
    if op is lax.broadcast_in_dim_p:
        return not shape_of(eqn.invars[0])
    if op is lax.pad_p:
        return bool(shape) and not any(params["padding_config"][0])
    if op is lax.slice_p:
        return shape[:1] == shape_of(eqn.invars[0])[:1]
    if op in ELEMENTWISE or op in HINTS or is_fetch(eqn):
        return all(shape_of(x) in ((), shape) for x in eqn.invars)
    return False


def _is_lifted(var: Var) -> bool:
    return bool(shape_of(var)) and not is_on_host(var)  # Nothing is reshaped on the host.


def _on_layer(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    op, given = operation_of(eqn), [x for x in operands if x is not None]
    if is_on_host(eqn.outvars[0]) or (op in HINTS and not given):
        return operands
    if op in named("add add_any") and len(given) < 2 and all(map(shape_of, eqn.invars)):
        return given or [None]
    if is_fetch(eqn):
        return [bind_with_source(eqn, operands)[0][None]]
    operands = [_zeros(x) if y is None else y for x, y in zip(eqn.invars, operands, strict=True)]
    sizes = {"shape", "limit_indices"} & eqn.params.keys()
    params = {name: (1, *eqn.params[name][1:]) for name in sizes if eqn.params[name]}
    return bind_with_source(eqn.replace(params=eqn.params | params), operands)


def _zeros(stack: Any) -> jax.Array:
    aval = aval_of(stack)
    return zeros_like_aval(aval.update(shape=(1, *aval.shape[1:])))
