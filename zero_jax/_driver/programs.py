"""The compiled programs that the driver launches."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding

from zero_jax._core.memory import Tier
from zero_jax._jaxpr.composite import Composite
from zero_jax._jaxpr.interpret import evaluate
from zero_jax._jaxpr.rewrite import Atom


def plain_type(shape: Sequence[int], dtype: Any, tier: Tier = Tier.DEVICE) -> Any:
    """A type on the current mesh that says nothing of its sharding."""
    return jax.core.ShapedArray(tuple(shape), dtype, memory_space=tier.value)


def plain(aval: Any, tier: Tier | None = None) -> Any:
    return plain_type(aval.shape, aval.dtype, tier or Tier(aval.memory_space))


class Program:
    """A function of arrays, which sees them with `in_types` whichever mesh they come from.

    A step changes between Explicit and Auto axes as it goes, and may be cut anywhere. So all that
    passes between programs is on the Auto mesh, and only types within a program say otherwise.
    """

    def __init__(
        self,
        fn: Callable[..., Sequence[Any]],
        in_types: Sequence[Any],
        mesh: Mesh,
        out_shardings: Sequence[NamedSharding | None] | None = None,
    ):
        jaxpr = jax.make_jaxpr(fn)(*in_types)
        self.out_types = tuple(map(plain, jaxpr.out_avals))
        shardings = list(out_shardings or [None] * len(self.out_types))

        def launch(*args: Any) -> tuple[list[jax.Array], jax.Array]:
            results = program_p.bind(*args, jaxpr=jaxpr, out_types=self.out_types)
            return results, jnp.zeros((), jnp.int32)

        placed = shardings, NamedSharding(mesh, jax.P())
        self._jitted = functools.cache(
            lambda donated: jax.jit(launch, out_shardings=placed, donate_argnums=donated)
        )

    def __call__(
        self, args: Sequence[Any], donated: tuple[int, ...]
    ) -> tuple[list[jax.Array], jax.Array]:
        """Also returns a scalar to wait for, since the results may be donated before that."""
        if not donated:
            return self._jitted(())(*args)
        with warnings.catch_warnings():  # Only the compiler knows which shardings match.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return self._jitted(donated)(*args)


def _lower(ctx: Any, *args: Any, jaxpr: ClosedJaxpr, **_: Any) -> Any:
    retyped = ctx.replace(avals_in=jaxpr.in_avals)
    results = mlir.lower_fun(lambda *xs: evaluate(jaxpr, xs))(retyped, *args)
    ctx.set_tokens_out(retyped.tokens_out)
    return results


# `jit` leaves results in host memory only if it finds a transfer in the jaxprs of its equations.
program_p = Composite("zero_program")
program_p.def_effectful_abstract_eval(lambda *_, jaxpr, out_types: (out_types, jaxpr.effects))
mlir.register_lowering(program_p, _lower)


def signature(inputs: Sequence[Var], eqns: Sequence[JaxprEqn], results: Sequence[Atom]) -> Hashable:
    """Equal for equations that differ only in their variables, as unrolled layers do."""
    numbers = {var: i for i, var in enumerate(inputs)}

    def operand(atom: Atom) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers[atom]

    def equation(eqn: JaxprEqn) -> Hashable:
        for var in eqn.outvars:
            numbers[var] = len(numbers)
        return eqn.primitive, _key(eqn.params), eqn.ctx, tuple(map(operand, eqn.invars))

    types = tuple(var.aval for var in inputs)
    return types, tuple(map(equation, eqns)), tuple(map(operand, results))


def _key(param: Any) -> Any:
    if isinstance(param, ClosedJaxpr | Jaxpr):
        jaxpr, consts = (param.jaxpr, param.consts) if hasattr(param, "consts") else (param, ())
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        return signature(inputs, jaxpr.eqns, jaxpr.outvars), tuple(map(_Identity, consts))
    if isinstance(param, dict):
        return tuple((name, _key(x)) for name, x in param.items())
    if type(param) in (tuple, list):
        return tuple(map(_key, param))
    if isinstance(param, float):
        return param.hex()  # Tells the two zeros apart.
    try:
        hash(param)
    except TypeError:
        return _Identity(param)
    return type(param), param


class _Identity:
    def __init__(self, value: Any):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value
