"""Small tools for reading and re-running jaxprs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, Var

from zero_jax._jaxpr.subjaxprs import bodies, can_retrace, retrace


@dataclasses.dataclass(frozen=True)
class Op:
    """A primitive, its parameters and its settings, hashable and free of sharding types."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...] = ()
    context: Any = None

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Op":
        params = {k: None if k.endswith("sharding") else v for k, v in eqn.params.items()}
        return cls(eqn.primitive, tuple(params.items()), eqn.ctx)

    def updated(self, **params: Any) -> "Op":
        return dataclasses.replace(self, params=tuple((dict(self.params) | params).items()))

    def __call__(self, *operands: Any) -> list[jax.Array]:
        with settings(self.context) if self.context else contextlib.nullcontext():
            result = self.primitive.bind(*operands, **dict(self.params))
        return list(result) if self.primitive.multiple_results else [result]


@contextlib.contextmanager
def settings(context: Any) -> Iterator[None]:
    """Restores what an equation was traced with, such as `set_xla_metadata`, but not its mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    with context.manager, jax.sharding.use_abstract_mesh(mesh):
        yield


def aval_of(atom: Var | Literal) -> Any:
    """An atom's type, which for an array has a shape, a dtype and a sharding."""
    return atom.aval


def shape_of(atom: Var | Literal) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def is_integer(atom: Var | Literal) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.integer)


def has_derivative(eqn: JaxprEqn, output: int = 0) -> bool:
    """Whether a derivative can pass through an equation to one of its results."""
    dtype = getattr(eqn.outvars[output].aval, "dtype", bool)
    return eqn.primitive is not jax.lax.stop_gradient_p and jnp.issubdtype(dtype, jnp.inexact)


def is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def touches_refs(eqn: JaxprEqn) -> bool:
    """Whether an equation makes, reads or writes a mutable array."""
    return any(is_ref(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


@contextlib.contextmanager
def source_of(eqn: JaxprEqn) -> Iterator[None]:
    """Credits new equations to the code that made `eqn`, for tracebacks and profiles."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
        yield


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Runs an equation as it was traced, on new operands."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


Step = Callable[[JaxprEqn, list[Any]], Sequence[Any]]


def bind_with_source(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    with source_of(eqn):
        return bind(eqn, operands)


def run_equations(
    eqns: Iterable[JaxprEqn],
    env: dict[Var, Any],
    results: Iterable[Var | Literal] = (),
    step: Step = bind_with_source,
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Adds what `step` makes of each equation to `env`, and returns the values of `results`."""

    def read(atom: Var | Literal) -> Any:
        return constant(atom.val) if isinstance(atom, Literal) else env[atom]

    for eqn in eqns:
        env.update(zip(eqn.outvars, step(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, results))


def interpret(
    closed: ClosedJaxpr,
    args: Sequence[Any],
    step: Step,
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Runs a jaxpr, with `step` computing each equation and `constant` wrapping each constant."""
    jaxpr = closed.jaxpr
    env = dict(zip(jaxpr.constvars, map(constant, closed.consts), strict=True))
    env.update(zip(jaxpr.invars, args, strict=True))
    return run_equations(jaxpr.eqns, env, jaxpr.outvars, step, constant)


def reinterpret(eqn: JaxprEqn, operands: Sequence[Any], step: Step) -> list[Any]:
    """Runs an equation, with `step` computing each one of any bodies that it can enter."""
    with source_of(eqn):
        if not can_retrace(eqn):
            return bind(eqn, operands)
        jaxprs = [body.jaxpr for body in bodies(eqn)]
        with eqn.ctx.manager:
            found = retrace(eqn, operands, lambda i, xs, _: (interpret(jaxprs[i], xs, step), None))
        return found[0]


def evaluate(closed: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    return interpret(closed, args, bind_with_source)
