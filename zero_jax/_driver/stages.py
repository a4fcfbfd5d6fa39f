"""Which values of a program are on disk, and the runs of equations between their transfers."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var
from jax.sharding import NamedSharding

from zero_jax._driver.rows import in_host, joins_rows, row_read_by
from zero_jax._jaxpr.interpret import aval_of, is_ref
from zero_jax._jaxpr.primitives import HINTS, operation_of
from zero_jax._jaxpr.rewrite import is_barrier, variables
from zero_jax._jaxpr.subjaxprs import Construct, PortKind, bodies, construct_of
from zero_jax._sharding.sliced import sliced_p

# What one program may fetch and store on each device, unless a single equation needs more.
SEGMENT_BYTES = 32 * 2**20

Shardings = Mapping[Var, NamedSharding]


class Segment(NamedTuple):
    """Equations that are compiled together."""

    inputs: list[Var]
    eqns: list[JaxprEqn]
    outputs: list[Var]


class Stages(NamedTuple):
    """A function or a loop's body, as the driver runs it.

    Attributes:
      steps: Segments, and between them the equations that the driver runs itself.
      moves: For each variable, those that fetches, stores and hints make of it.
    """

    steps: list[Segment | JaxprEqn]
    moves: dict[Var, list[Var]]


def of_layer(stack: NamedSharding) -> NamedSharding:
    return stack.update(spec=jax.P(*stack.spec[1:]))


def of_stack(layer: NamedSharding) -> NamedSharding:
    return layer.update(spec=jax.P(None, *layer.spec))


def of_row(stack: NamedSharding) -> NamedSharding:
    return of_stack(of_layer(stack))


def values_on_disk(jaxpr: Jaxpr, given: Shardings) -> dict[Var, NamedSharding]:
    """The sharding of each value that is, or is a layer of, a `given` one or a `zero_sliced`'s.

    Anything else in host memory is an activation, and stays there.
    """
    found: dict[Var, NamedSharding] = dict(given)
    links: dict[Var, list[Any]] = collections.defaultdict(list)

    def link(outer: Any, inner: Any, inward: Any = None, outward: Any = None) -> None:
        if all(isinstance(x, Var) and in_host(x) for x in (outer, inner)):
            links[outer].append((inner, inward))
            links[inner].append((outer, outward))

    across = {PortKind.SLICED: (of_layer, of_stack)}
    for eqn in _surface(jaxpr):
        if _passes_on(eqn):
            link(eqn.invars[0], eqn.outvars[0])
        elif row_read_by(eqn) is not None:
            link(eqn.invars[0], eqn.outvars[0], of_row)
        elif joins_rows(eqn):
            for row in eqn.invars:
                link(eqn.outvars[0], row, of_row)
        elif eqn.primitive is sliced_p:
            layout = eqn.params["function"].layout
            for var in filter(in_host, variables([*eqn.invars, *eqn.outvars])):
                found.setdefault(var, NamedSharding(layout.axes.auto_mesh, layout.spec))  # type: ignore[arg-type]
        elif construct_of(eqn) is Construct.SCAN:
            ((body, inputs, outputs),) = bodies(eqn)
            for var, port in zip(body.jaxpr.invars, inputs, strict=True):
                link(eqn.invars[port.position], var, *across.get(port.role, ()))
            for atom, port in zip(body.jaxpr.outvars, outputs, strict=True):
                link(eqn.outvars[port.position], atom, *across.get(port.role, ()))
            carried = (port.position for port in inputs if port.role is PortKind.CARRY)
            for position, result in zip(carried, eqn.outvars, strict=False):
                link(eqn.invars[position], result)
    waiting = collections.deque(found)
    while waiting:
        for other, change in links[var := waiting.popleft()]:
            if other not in found:
                found[other] = change(found[var]) if change else found[var]
                waiting.append(other)
    return found


def cut(jaxpr: Jaxpr, on_disk: Shardings) -> Stages:
    """A fetch is put off until its first use, and a store follows the segment of its operand."""
    moves: dict[Var, list[Var]] = collections.defaultdict(list)
    source: dict[Var, Var] = {}
    eqns = []
    for eqn in jaxpr.eqns:
        # A hint on a stack of activations would have its layers joined.
        stays_on_host = all(map(in_host, (*eqn.invars, *eqn.outvars)))
        if _passes_on(eqn) and (stays_on_host or _touches(eqn, on_disk)):
            (operand,), (result,) = variables(eqn.invars), eqn.outvars
            moves[operand].append(result)
            source[result] = operand
        else:
            eqns.append(eqn)

    def origin(var: Var) -> Var:
        return origin(source[var]) if var in source else var

    def traffic(*candidates: Any) -> int:
        var = next((x for x in candidates if x in on_disk), None)
        if var is None:
            return 0
        return math.prod(on_disk[var].shard_shape(aval_of(var).shape)) * aval_of(var).dtype.itemsize

    runs: list[list[JaxprEqn] | JaxprEqn] = []
    run: list[JaxprEqn] = []
    known: set[Var] = set()
    made: set[Var] = set()
    size = 0
    for eqn in eqns:
        operands = variables(eqn.invars)
        is_driven = _is_driven(eqn, on_disk)
        more = sum(traffic(x, source.get(x)) for x in operands if x not in known)
        more += sum(traffic(x, *moves.get(x, ())) for x in eqn.outvars)
        reads_back = any(x in source and origin(x) in made for x in operands)
        if run and (is_driven or reads_back or (size and more and size + more > SEGMENT_BYTES)):
            runs.append(run)
            run, made, size = [], set(), 0
        if is_driven:
            runs.append(eqn)
            continue
        run.append(eqn)
        size += more
        made.update(eqn.outvars)
        known.update(operands, eqn.outvars)
    needed = {*variables(jaxpr.outvars), *moves}
    return Stages(_segments([*runs, run] if run else runs, needed), dict(moves))


def _segments(runs: Sequence[list[JaxprEqn] | JaxprEqn], needed: set[Var]) -> list[Any]:
    steps: list[Segment | JaxprEqn] = []
    for run in reversed(runs):
        if not isinstance(run, list):
            steps.append(run)
            needed.update(variables(run.invars))
            continue
        made = dict.fromkeys(var for eqn in run for var in eqn.outvars)
        inputs = dict.fromkeys(x for eqn in run for x in variables(eqn.invars) if x not in made)
        outputs = [var for var in made if var in needed]
        if any(is_ref(var.aval) for var in (*inputs, *outputs)):
            raise NotImplementedError(
                'With offload="disk" a step is many programs, which cannot share a `jax.Ref`. '
                "Pass its value as an argument, and return the new one as `aux`."
            )
        steps.append(Segment(list(inputs), run, outputs))
        needed.update(inputs)
    return steps[::-1]


def _surface(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations that the driver can reach: those that are within nothing but scans."""
    for eqn in jaxpr.eqns:
        yield eqn
        if construct_of(eqn) is Construct.SCAN:
            yield from _surface(bodies(eqn)[0].jaxpr.jaxpr)


def _passes_on(eqn: JaxprEqn) -> bool:
    """Whether an equation returns its one operand, perhaps in another memory."""
    is_identity = eqn.primitive is lax.device_put_p or is_barrier(eqn) or operation_of(eqn) in HINTS
    return is_identity and len(variables(eqn.invars)) == len(eqn.invars) == 1


def _touches(eqn: JaxprEqn, on_disk: Shardings) -> bool:
    return any(var in on_disk for var in variables([*eqn.invars, *eqn.outvars]))


def _is_driven(eqn: JaxprEqn, on_disk: Shardings) -> bool:
    if construct_of(eqn) is Construct.SCAN:
        return any(_touches(x, on_disk) for x in (eqn, *_surface(bodies(eqn)[0].jaxpr.jaxpr)))
    is_known = eqn.primitive is sliced_p or row_read_by(eqn) is not None
    return joins_rows(eqn) or (is_known and _touches(eqn, on_disk))
