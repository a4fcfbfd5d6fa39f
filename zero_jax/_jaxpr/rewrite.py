"""A jaxpr as one flat list of equations, which a pass can reorder."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, no_effects
from jax.interpreters import partial_eval

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import run_equations
from zero_jax._jaxpr.subjaxprs import (
    CALLS,
    CUSTOM_DERIVATIVES,
    bodies,
    construct_of,
    containing,
    inner_jaxprs,
    with_bodies,
)

Atom = Var | Literal


class Region(NamedTuple):
    """The equations of a function or of a loop's body. Only the caller knows its inputs."""

    eqns: list[JaxprEqn]
    results: list[Atom]

    @classmethod
    def of(cls, body: ClosedJaxpr) -> "Region":
        return cls(body.jaxpr.eqns, body.jaxpr.outvars)

    def evaluate(self, env: dict[Var, Any]) -> list[Any]:
        return run_equations(self.eqns, env, self.results)

    def as_body_of(self, program: ClosedJaxpr) -> ClosedJaxpr:
        return ClosedJaxpr(
            program.jaxpr.replace(eqns=self.eqns, outvars=self.results), program.consts
        )

    def pruned(self) -> "Region":
        """Drops what no result needs. Like the compiler, it drops such operands of a barrier."""
        needed, kept = set(variables(self.results)), []
        for eqn in reversed(self.eqns):
            read = [i for i, var in enumerate(eqn.outvars) if var in needed]
            if is_barrier(eqn):
                eqn = eqn.replace([eqn.invars[i] for i in read], [eqn.outvars[i] for i in read])
            if read or eqn.effects:
                needed.update(variables(eqn.invars))
                kept.append(eqn)
        return Region(kept[::-1], self.results)


class Writer:
    """Collects equations, in which later ones read a variable's latest replacement."""

    def __init__(self) -> None:
        self.eqns: list[JaxprEqn] = []
        self._replaced: dict[Var, Atom] = {}

    def current(self, atom: Atom) -> Atom:
        latest = atom
        while isinstance(latest, Var) and latest in self._replaced:
            latest = self._replaced[latest]
        if latest is not atom:  # A value that passes every barrier has a long line of them.
            self._replaced[atom] = latest  # type: ignore[index]
        return latest

    def replace(self, old: Iterable[Var], new: Iterable[Atom]) -> None:
        self._replaced.update(zip(old, new, strict=True))

    def add(self, eqn: JaxprEqn) -> None:
        self.eqns.append(self.updated(eqn))

    def updated(self, eqn: JaxprEqn) -> JaxprEqn:
        if self._replaced.keys().isdisjoint(variables(eqn.invars)):
            return eqn
        return eqn.replace(invars=list(map(self.current, eqn.invars)))

    def copy(
        self, region: Region, inputs: Mapping[Var, Atom], at: JaxprEqn | None = None
    ) -> list[Atom]:
        """Adds a region with new variables, as if the equation `at` called it."""
        names = dict(inputs)

        def renamed(atoms: Sequence[Atom]) -> list[Atom]:
            return [names.get(x, x) if isinstance(x, Var) else x for x in atoms]

        for eqn in region.eqns:
            operands, source = renamed(eqn.invars), eqn.source_info
            names.update({var: Var(var.aval) for var in eqn.outvars})
            if at is not None:
                source = source.replace(name_stack=at.source_info.name_stack + source.name_stack)
            self.add(eqn.replace(operands, [names[v] for v in eqn.outvars], source_info=source))  # type: ignore[misc]
        return renamed(region.results)

    def call(
        self, callee: ClosedJaxpr, operands: Sequence[Atom], at: JaxprEqn | None = None
    ) -> list[Atom]:
        return self.copy(Region.of(callee), self.inputs(callee, operands), at)

    def inline(self, call: JaxprEqn, body: ClosedJaxpr, region: Region) -> list[Atom]:
        """Adds `region`, which is a call's `body` or a rewrite of it, in place of the call."""
        return self.copy(region, self.inputs(body, _past_remat_barrier(self, call)), call)

    def inputs(self, callee: ClosedJaxpr, operands: Sequence[Atom]) -> dict[Var, Atom]:
        """What a callee's inputs stand for here. Each constant gets an equation."""
        inputs = dict(zip(callee.jaxpr.invars, operands, strict=True))
        for var, value in zip(callee.jaxpr.constvars, callee.consts, strict=True):
            inputs[var] = result = Var(var.aval)
            self.add(_constant(value, result, callee.jaxpr))
        return inputs

    def barrier(self, atoms: Sequence[Atom], at: JaxprEqn) -> list[Var]:
        """Adds a barrier. None of its results is known until all that are read later are."""
        results = [Var(atom.aval) for atom in atoms]
        self.add(at.replace(list(atoms), results, lax.optimization_barrier_p, {}, frozenset()))  # type: ignore[arg-type]
        return results

    def join(
        self, dependencies: Sequence[Var], operands: Sequence[Atom], at: JaxprEqn
    ) -> list[Atom]:
        """Holds `operands` back until `dependencies` are known, whose later readers wait too."""
        held = list(dict.fromkeys(variables(map(self.current, dependencies))))
        results = self.barrier([*held, *operands], at)
        self.replace(held, results[: len(held)])
        return [*results[len(held) :]]

    def region(self, results: Sequence[Atom]) -> Region:
        return Region(self.eqns, list(map(self.current, results)))


def rewrite_bodies(
    program: ClosedJaxpr,
    rewrite: Callable[[ClosedJaxpr], ClosedJaxpr],
    enters: Callable[[Jaxpr], bool],
) -> ClosedJaxpr:
    """Rewrites what a program's own calls, loops and branches run, where it `enters` a body."""
    eqns = [
        with_bodies(eqn, rewrite) if any(map(enters, inner_jaxprs(eqn))) else eqn
        for eqn in program.eqns
    ]
    return Region(eqns, program.jaxpr.outvars).as_body_of(program)


def pruned(program: ClosedJaxpr, outputs: Iterable[int]) -> ClosedJaxpr:
    """A program with the same inputs that computes only some of the outputs."""
    jaxpr = compat.consts_as_inputs(program).jaxpr
    jaxpr = jaxpr.replace(outvars=[jaxpr.outvars[i] for i in outputs])
    return compat.with_constants(
        partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)[0], program.consts
    )


def isolated(eqn: JaxprEqn) -> ClosedJaxpr:
    """A jaxpr that runs one equation on its inputs."""
    inputs, outputs = ([Var(x.aval) for x in atoms] for atoms in (eqn.invars, eqn.outvars))
    eqns = [eqn.replace([*inputs], outputs)]
    empty = jax.make_jaxpr(lambda: ())().jaxpr
    return compat.closed(
        empty.replace(invars=inputs, outvars=outputs, eqns=eqns, effects=eqn.effects)
    )


def flattened(jaxpr: Jaxpr, wanted: Callable[[JaxprEqn], Any]) -> Region:
    """Inlines the calls that have a `wanted` equation in them. Custom derivatives are lost."""
    holds = containing(wanted)

    @functools.cache
    def flatten(jaxpr: Jaxpr) -> Region:
        writer = Writer()
        for eqn in jaxpr.eqns:
            if (body := inlinable_body(eqn)) is None or not holds(body.jaxpr):
                writer.add(eqn)
            else:
                writer.replace(eqn.outvars, writer.inline(eqn, body, flatten(body.jaxpr)))
        return writer.region(jaxpr.outvars)

    return flatten(jaxpr).pruned()


def inlinable_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """What a call runs, if the call adds nothing of its own to that."""
    if construct_of(eqn) not in CALLS | CUSTOM_DERIVATIVES:
        return None
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    if any(isinstance(x, jax.sharding.Sharding) for x in shardings):
        return None
    return next((body.jaxpr for body in bodies(eqn)), None)


def is_barrier(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.optimization_barrier_p


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def types_of(atoms: Iterable[Atom]) -> list[Any]:
    return [atom.aval for atom in atoms]


def _constant(value: Any, result: Var, template: Jaxpr) -> JaxprEqn:
    """A call that takes nothing and returns `value`, since only a call can hold an array."""
    (call,) = jax.make_jaxpr(jax.jit(lambda: jnp.zeros(())))().eqns
    var = Var(result.aval)
    body = template.replace(constvars=[var], invars=[], outvars=[var], eqns=[], effects=no_effects)
    return call.replace([], [result], params=call.params | {"jaxpr": ClosedJaxpr(body, [value])})


def _past_remat_barrier(writer: Writer, eqn: JaxprEqn) -> list[Atom]:
    """A call's operands, behind the barrier that JAX would lower a recomputation with."""
    operands, prevent = list(eqn.invars), eqn.params.get("prevent_cse")
    if eqn.params.get("differentiated"):
        flags = prevent if isinstance(prevent, tuple) else [prevent] * len(operands)
        tied = [i for i, flag in enumerate(flags) if flag]
        for i, var in zip(tied, writer.barrier([operands[i] for i in tied], eqn), strict=True):
            operands[i] = var
    return operands
