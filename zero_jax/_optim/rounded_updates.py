"""An identity on rounded updates, which refuses to compile into a program that changes them."""

import enum
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives

from zero_jax._core.trees import Path, PyTree, flatten
from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.checked import checked_identity
from zero_jax._jaxpr.interpret import aval_of, interpret
from zero_jax._jaxpr.primitives import HINTS, MOVEMENT, named, operation_of
from zero_jax._jaxpr.rewrite import is_barrier
from zero_jax._optim.chain_check import loses_steps

_SELECTIONS = named("dynamic_update_slice gather pad scatter select_n")
_COPIES = HINTS | MOVEMENT | _SELECTIONS | named("convert_element_type pvary stage")


def marked(updates: PyTree, rounded: Container[Path], name: str) -> PyTree:
    """Passes the `rounded` updates of the optimizer `name` through the identity."""
    arrays, treedef = jax.tree.flatten(updates)
    paths = {i: leaf.path for i, leaf in enumerate(flatten(updates)[0]) if leaf.path in rounded}
    results = _rounded_p.bind(*(arrays[i] for i in paths), paths=tuple(paths.values()), name=name)
    for i, result in zip(paths, results, strict=True):
        arrays[i] = result
    return jax.tree.unflatten(treedef, arrays)


def changed_by_hand(path: Path, name: str) -> ValueError:
    return ValueError(
        f"The code after {name} {loses_steps(path)} Add the updates as they are, and change them "
        f"inside: {name}(optax.chain(..., optax.scale(0.5))). To leave some weights alone, use "
        "`jnp.where(mask, update, 0)`."
    )


def _check(program: ClosedJaxpr, paths: tuple[Path, ...], name: str) -> None:
    for path in filter(_changed_in(program).__contains__, paths):
        raise changed_by_hand(path, name)


_rounded_p = checked_identity("zero_rounded", _check)


class _Is(enum.Enum):
    """What the elements of a value may be."""

    UPDATE = enum.auto()  # Those of an update.
    CHANGED = enum.auto()  # Made from an update, and as many.
    NUMBER = enum.auto()  # Other than 0 or 1. `MultiSteps` multiplies by a flag, which is harmless.


_Fact = frozenset[tuple[_Is, Path]]
_FLAG: _Fact = frozenset()
_NUMBER: _Fact = frozenset({(_Is.NUMBER, ())})


def _changed_in(program: ClosedJaxpr) -> set[Path]:
    """The updates that a program returns or adds only after changing them."""
    analysis = _Following()
    results = analysis.run(program, [_NUMBER] * len(program.in_avals))
    # Beside an update that is used as it is, a changed one is a statistic.
    return _paths(_FLAG.union(*results), _Is.CHANGED) - analysis.added.union(
        *map(_unchanged, results)
    )


def _paths(fact: _Fact, *kinds: _Is) -> set[Path]:
    return {path for kind, path in fact if kind in kinds}


def _unchanged(fact: _Fact) -> set[Path]:
    return _paths(fact, _Is.UPDATE) - _paths(fact, _Is.CHANGED)


class _Following(Analysis[_Fact]):
    """Follows each update to where it is added."""

    def __init__(self) -> None:
        self.added: set[Path] = set()
        self._sizes: dict[Path, int] = {}

    def constant(self) -> _Fact:
        return _NUMBER

    def join(self, a: _Fact, b: _Fact) -> _Fact:
        return a | b

    def run(self, jaxpr: ClosedJaxpr, facts: Sequence[_Fact]) -> list[_Fact]:
        return interpret(jaxpr, facts, self.step, lambda x: _FLAG if _is_flag(x) else _NUMBER)

    def transfer(self, eqn: JaxprEqn, facts: list[_Fact]) -> list[_Fact]:
        op, types = operation_of(eqn), list(map(aval_of, eqn.invars))
        if op is _rounded_p:
            self._sizes.update(zip(eqn.params["paths"], (x.size for x in types), strict=True))
            return [_NUMBER | {(_Is.UPDATE, path)} for path in eqn.params["paths"]]
        if is_barrier(eqn) or op is primitives.device_put_p:
            return facts
        facts = [_FLAG if _is_bool(x) else fact for x, fact in zip(types, facts, strict=True)]
        fact = _FLAG.union(*facts)
        if op in _COPIES or (op is lax.mul_p and _FLAG in facts):
            return [fact] * len(eqn.outvars)
        if op in named("add scatter-add"):
            self.added |= _unchanged(fact)
            return [_NUMBER | {x for x in fact if x[0] is _Is.CHANGED}]
        read = _paths(fact, _Is.UPDATE, _Is.CHANGED)
        sizes = (
            None if _is_bool(x) else getattr(x, "size", None) for x in map(aval_of, eqn.outvars)
        )
        return [_NUMBER | {(_Is.CHANGED, x) for x in read if self._sizes[x] == n} for n in sizes]


def _is_bool(aval: Any) -> bool:
    return getattr(aval, "dtype", None) == jnp.bool_


def _is_flag(constant: Any) -> bool:
    is_number = isinstance(constant, int | float | np.generic | np.ndarray) and not np.ndim(
        constant
    )
    return is_number and constant in (0, 1)
