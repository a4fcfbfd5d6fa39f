"""The pass `merge_shard_maps`.

XLA's partitioner spends more on a `shard_map` than on the work in it, and each use of a weight has
several. What lies between them is mostly work on each device's own rows, so they can be joined.
"""

import dataclasses
import functools

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import IDENTITIES, named, operation_of
from zero_jax._jaxpr.reshapes import with_single_reshapes
from zero_jax._jaxpr.rewrite import (
    Atom,
    Region,
    Writer,
    inlinable_body,
    rewrite_bodies,
    variables,
)
from zero_jax._jaxpr.subjaxprs import Construct, construct_of, containing
from zero_jax._passes.regions.local import Entries, Local, Localizer, is_divided
from zero_jax._sharding.transfers import is_collective, kind_of

# Shardy's time is quadratic in the operands and results of one `shard_map`.
_MOST_EQUATIONS = 256
_LOWERED_TO_NOTHING = IDENTITIES - named("reshard sharding_constraint")


def merge_shard_maps(program: ClosedJaxpr, axes: Axes) -> ClosedJaxpr:
    """Joins neighbouring `shard_map`s, with the equations between them that need no collective."""
    localize, has_collectives = Localizer(axes), containing(is_collective)

    def merged(body: ClosedJaxpr) -> ClosedJaxpr:
        merger, last = _Merger(localize), _last_equations(body)
        # Those that can wait do, since each would end a group.
        for eqn in sorted(body.eqns, key=lambda eqn: last.get(eqn, False)):
            (merger.leave if eqn in last else merger.add)(eqn)
        region = merger.region(body.jaxpr.outvars, axes)
        return rewrite_bodies(region.as_body_of(body), merged, has_collectives)

    return merged(program)


def _last_equations(body: ClosedJaxpr) -> dict[JaxprEqn, bool]:
    """Those that make the results, and whether each can wait until the end.

    They join no group, since XLA refuses branches that end in `shard_map`s of different layouts.
    """
    results, read, found = set(variables(body.jaxpr.outvars)), set[Var](), {}
    for eqn in reversed(body.eqns):
        if not results.isdisjoint(eqn.outvars) and not _is_mapped(eqn):
            found[eqn] = read.isdisjoint(eqn.outvars) and not eqn.effects
            if operation_of(eqn) in _LOWERED_TO_NOTHING:
                results.update(variables(eqn.invars))
        if not found.get(eqn):
            read.update(variables(eqn.invars))
    return found


def _is_mapped(eqn: JaxprEqn) -> bool:
    return bool(kind_of(eqn)) or construct_of(eqn) is Construct.SHARD_MAP


@dataclasses.dataclass
class _Group:
    """Equations that will share a `shard_map`, and the variables that they define."""

    members: list[tuple[JaxprEqn, Local]] = dataclasses.field(default_factory=list)
    defined: dict[Var, Entries] = dataclasses.field(default_factory=dict)


class _Merger:
    """Takes equations in order. One that cannot join the open group precedes it, or ends it."""

    def __init__(self, localize: Localizer):
        self._localize, self._names = localize, Writer()
        self._layouts: dict[Var, Entries] = {}
        self._done: list[JaxprEqn | _Group] = []
        self._open = _Group()

    def add(self, eqn: JaxprEqn) -> None:
        eqn = self._names.updated(eqn)
        layouts = list(map(self._layout_of, eqn.invars))
        constraint = self._localize.constrained_to(eqn)
        if constraint is not None and constraint == layouts[0]:
            self._names.replace(eqn.outvars, eqn.invars)
        elif any(map(is_divided, layouts)) and (body := inlinable_body(eqn)) is not None:
            self._inline(eqn, body)
        elif local := self._localize(eqn, layouts):
            self._join(eqn, local)
        else:
            self.leave(eqn)
            if constraint is not None:
                self._layouts[eqn.outvars[0]] = constraint

    def leave(self, eqn: JaxprEqn) -> None:
        """Leaves an equation to the partitioner."""
        eqn = self._names.updated(eqn)
        if any(var in self._open.defined for var in variables(eqn.invars)):
            self._close()
        self._done.append(eqn)

    def region(self, results: list[Atom], axes: Axes) -> Region:
        self._close()
        results = list(map(self._names.current, results))
        needed, eqns = set(variables(results)), []
        for item in reversed(self._done):
            eqns.append(_shard_map(item, needed, axes) if isinstance(item, _Group) else item)
            needed.update(variables(eqns[-1].invars))
        return Region(eqns[::-1], results).pruned()

    def _layout_of(self, atom: Atom) -> Entries | None:
        if not shape_of(atom):
            return ()
        return self._layouts.get(atom) if isinstance(atom, Var) else None

    def _inline(self, call: JaxprEqn, body: ClosedJaxpr) -> None:
        writer = Writer()
        self._names.replace(call.outvars, writer.inline(call, body, Region.of(body)))
        for eqn in writer.eqns:
            self.add(eqn)

    def _join(self, eqn: JaxprEqn, local: Local) -> None:
        defined, pairs = self._open.defined, zip(eqn.invars, local.operands, strict=True)
        moves = any(isinstance(x, Var) and defined.get(x, wanted) != wanted for x, wanted in pairs)
        if moves or len(self._open.members) == _MOST_EQUATIONS:
            self._close()
        results = dict(zip(eqn.outvars, local.results, strict=True))
        self._open.members.append((eqn, local))
        self._open.defined |= results
        self._layouts |= results

    def _close(self) -> None:
        if self._open.members:
            self._done.append(self._open)
        self._open = _Group()


def _shard_map(group: _Group, needed: set[Var], axes: Axes) -> JaxprEqn:
    """One equation for a group, which returns those of its variables that are `needed`."""
    eqns: list[JaxprEqn] = []
    inner: dict[Var, Atom] = {}
    operands: list[tuple[Atom, Entries]] = []
    inputs: dict[object, Var] = {}

    def operand(atom: Atom, layout: Entries, like: Var) -> Atom:
        if isinstance(atom, Literal) and not layout:
            return Literal(atom.val, like.aval)
        if isinstance(atom, Var) and atom in inner:
            return inner[atom]
        if (key := (id(atom), layout)) not in inputs:
            inputs[key] = Var(like.aval)
            operands.append((atom, layout))
        return inputs[key]

    for eqn, local in group.members:
        parts = list(map(operand, eqn.invars, local.operands, local.body.invars))
        added, results = _on_parts(eqn, local, parts)
        eqns += added
        inner.update(zip(eqn.outvars, results, strict=True))
    first, outputs = group.members[0][1], [var for var in group.defined if var in needed]
    eqns, results = with_single_reshapes(Region(eqns, [inner[var] for var in outputs]))
    body = first.body.replace(
        invars=list(inputs.values()),
        outvars=results,
        eqns=eqns,
        effects=frozenset().union(*(eqn.effects for eqn in eqns)),
        debug_info=first.body.debug_info.with_unknown_names(),
    )
    spec = functools.cache(axes.spec)
    params = first.shard_map.params | {
        "jaxpr": body,
        "in_specs": tuple(spec(layout) for _, layout in operands),
        "out_specs": tuple(spec(group.defined[var]) for var in outputs),
    }
    source = first.shard_map.source_info.replace(name_stack=source_info_util.NameStack())
    atoms = [atom for atom, _ in operands]
    return first.shard_map.replace(atoms, outputs, params=params, source_info=source)


def _on_parts(eqn: JaxprEqn, local: Local, parts: list[Atom]) -> tuple[list[JaxprEqn], list[Atom]]:
    """The equations that do the work of `eqn` on one device, and their results."""
    writer, body = Writer(), local.body
    inputs = dict(zip(body.invars, parts, strict=True))
    results = writer.copy(Region(body.eqns, body.outvars), inputs, eqn)
    if _is_mapped(eqn):
        return writer.eqns, results
    # Equal equations share the body, and each has its own line in a profile.
    return [x.replace(source_info=eqn.source_info) for x in writer.eqns], results
