"""Runs a region a tile at a time, as a `scan` whose body is recomputed in the backward pass.

A value that is reduced along the axis, such as the maximum in a softmax over tiled keys, is known
only when a loop ends. What reads it runs in a later loop, which computes its other operands again.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, Literal, Var

from zero_jax._jaxpr.factors import Cut
from zero_jax._jaxpr.primitives import COMBINERS
from zero_jax._jaxpr.slicing import Axis, Slice, Slicer, has_backward_rule
from zero_jax._passes.activations.relay import Relay, first_made, with_blanks

# An equation, and the position of an operand.
Use = tuple[JaxprEqn, int]


class Stages:
    """Which loop each equation is in. One without a factor runs before the loop of its number."""

    def __init__(self, eqns: Sequence[JaxprEqn], axis: Axis, given: Iterable[Use] = ()):
        self._eqns, self._factors, self._given = eqns, axis.factors, set(given)
        self.producer = {var: eqn for eqn in eqns for var in eqn.outvars}
        self.of: dict[JaxprEqn, int] = {}
        for eqn in eqns:
            self.of[eqn] = max(
                (
                    self.of[source] + (source in axis.factors and not self.stays((eqn, i)))
                    for i, source in self._sources(eqn)
                ),
                default=0,
            )

    def cut_of(self, var: Var) -> Cut | None:
        eqn = self.producer[var]
        return self._factors[eqn].results[eqn.outvars.index(var)]

    def stays(self, use: Use) -> bool:
        """Whether an operand is computed in the same tile."""
        eqn, i = use
        var = eqn.invars[i]
        if isinstance(var, Literal) or use in self._given or eqn not in self._factors:
            return False
        made = self._factors.get(self.producer.get(var))  # type: ignore[arg-type]
        return bool(
            made and not made.reduces and self.cut_of(var) == self._factors[eqn].operands[i]
        )

    def outside(self) -> list[list[JaxprEqn]]:
        """For each stage, the equations that run before its loop."""
        plain = [eqn for eqn in self._eqns if eqn not in self._factors]
        return [[x for x in plain if self.of[x] == i] for i in range(max(self.of.values()) + 1)]

    def entering(self, body: Sequence[JaxprEqn]) -> list[Use]:
        """The operands that a loop must be given."""
        uses = ((eqn, i) for eqn in body for i, x in enumerate(eqn.invars) if isinstance(x, Var))
        return [use for use in uses if not self.stays(use)]

    def leaving(self, wanted: Iterable[Var]) -> list[Var]:
        """The values that a loop must return."""
        read = (
            eqn.invars[i]
            for eqn in self._eqns
            for i, _ in self._sources(eqn)
            if not self.stays((eqn, i))
        )
        return [x for x in dict.fromkeys([*wanted, *read]) if self.producer[x] in self._factors]  # type: ignore[index, misc]

    def loops(self, wanted: Iterable[Var]) -> dict[int, tuple[list[JaxprEqn], list[Var]]]:
        """The body and the results of each loop."""
        found, leaving = {}, self.leaving(wanted)
        for stage in sorted({self.of[self.producer[x]] for x in leaving}):
            results = [x for x in leaving if self.of[self.producer[x]] == stage]
            body = {self.producer[x] for x in results}
            for eqn in reversed(self._eqns):
                if eqn in body:
                    body.update(x for i, x in self._sources(eqn) if self.stays((eqn, i)))
            found[stage] = [eqn for eqn in self._eqns if eqn in body], results
        return found

    def _sources(self, eqn: JaxprEqn) -> list[tuple[int, JaxprEqn]]:
        return [
            (i, self.producer[x])
            for i, x in enumerate(eqn.invars)
            if isinstance(x, Var) and x in self.producer and (eqn, i) not in self._given
        ]


class Tiler(NamedTuple):
    """Runs equations within some loops, and adds others.

    Attributes:
      slicer: Runs an equation on slices.
      is_weight: Whether a variable is made of weights, whose gradients add up in `reduce_dtype`.
      names: For each value that tiles save, its checkpoint name.
      relay: If the backward loop is to give the results too.
      within: The enclosing loops.
      valid: For each, which entries of the tile are no padding, or None if all.
    """

    slicer: Slicer
    is_weight: Callable[[Var], bool]
    names: Mapping[Var, str]
    relay: Relay | None = None
    within: tuple[Slice, ...] = ()
    valid: tuple[jax.Array | None, ...] = ()

    def run(
        self,
        eqns: Sequence[JaxprEqn],
        given: Mapping[Use, Any],
        wanted: Sequence[Var],
        loops: Sequence[Slice],
    ) -> list[Any]:
        """Computes `wanted`, given the operands that `eqns` do not define."""
        env: dict[Var, Any] = {}

        def read(use: Use) -> Any:
            atom = use[0].invars[use[1]]
            return (
                given[use] if use in given else atom.val if isinstance(atom, Literal) else env[atom]
            )

        stages = Stages(eqns, loops[0].axis if loops else Axis(1, {}), given)
        bodies = stages.loops(wanted)
        for stage, outside in enumerate(stages.outside()):
            for eqn in outside:
                operands = [read((eqn, i)) for i in range(len(eqn.invars))]
                env.update(zip(eqn.outvars, self._bind(eqn, operands), strict=True))
            if stage in bodies:
                body, results = bodies[stage]
                inputs = {use: read(use) for use in stages.entering(body)}
                found = self._loop(stages, body, inputs, results, loops)
                env.update(zip(results, found, strict=True))
        return [env[var] for var in wanted]

    def _loop(
        self,
        stages: Stages,
        body: list[JaxprEqn],
        inputs: dict[Use, Any],
        results: list[Var],
        loops: Sequence[Slice],
    ) -> list[Any]:
        (length, factors), size = loop = loops[0]
        keys = {(eqn, i): (id(x), factors[eqn].operands[i]) for (eqn, i), x in inputs.items()}
        distinct = {key: use for use, key in keys.items()}
        tiled = {
            k: _to_tiles(inputs[use], k[1], length, size) for k, use in distinct.items() if k[1]
        }
        whole = {
            key: inputs[eqn, i] if self.is_weight(eqn.invars[i]) else _widened(inputs[eqn, i])  # type: ignore[arg-type]
            for key, (eqn, i) in distinct.items()
            if not key[1]
        }
        count = -(-length // size)
        valid = None if length % size == 0 else jnp.arange(count * size).reshape(-1, size) < length

        names = {self.names[x] for eqn in body for x in eqn.outvars if x in self.names}
        policy = jax.checkpoint_policies.save_only_these_names(*names) if names else None

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def tile(values: list[Any], valid: jax.Array | None, blanks: list[Any]) -> list[Any]:
            by_key = dict(zip([*tiled, *whole], values, strict=True))
            inner = self._replace(
                relay=None, within=(*self.within, loop), valid=(*self.valid, valid)
            )
            given = {use: by_key[key] for use, key in keys.items()}
            found = inner.run(body, given, results, loops[1:])
            return (
                self.relay.through_blanks(results, found, blanks)
                if self.relay and blanks
                else found
            )

        def step(_: None, xs: Any) -> tuple[None, list[Any]]:
            narrow = [_like(x, inputs[distinct[key]]) for key, x in whole.items()]
            return None, tile([*xs[0], *narrow], *xs[1:])

        def run(blanks: list[Any]) -> list[Any]:
            return lax.scan(step, None, (list(tiled.values()), valid, blanks), length=count)[1]

        def joined(var: Var, stack: jax.Array) -> jax.Array:
            eqn = stages.producer[var]
            if factors[eqn].reduces:
                return COMBINERS[eqn.primitive](stack, axis=0).astype(stack.dtype)
            cut = stages.cut_of(var)
            return _from_tiles(stack, cut, length, size) if cut else stack[0]

        if self.relay is None:
            return list(map(joined, results, run([])))
        key = keys[self.relay.use]
        tiled[key], blanks = with_blanks(tiled[key], jax.eval_shape(run, []))
        return list(map(joined, results, map(first_made, run(blanks), blanks)))

    def _bind(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        for (axis, _), valid in zip(self.within, self.valid, strict=True):
            factor = axis.factors.get(eqn)
            if valid is None or factor is None:
                continue
            pairs = list(zip(operands, factor.operands, strict=True))
            # The padding repeats a real entry, which changes a sum and no other reduction.
            if factor.reduces and COMBINERS[eqn.primitive] is jnp.sum:
                operands = [_masked(x, cut, valid, jnp.zeros_like(x)) for x, cut in pairs]
            elif has_backward_rule(eqn):
                operands = [_masked(x, cut, valid, lax.stop_gradient(x)) for x, cut in pairs]
        results = zip(eqn.outvars, self.slicer.bind(eqn, operands, self.within), strict=True)
        return [
            checkpoint_name(x, self.names[var]) if var in self.names else x for var, x in results
        ]


def _widened(x: Any) -> Any:
    """A gradient is added up over the tiles in the dtype that the loop is given."""
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 2
    return x.astype(jnp.float32) if is_narrow else x


def _like(x: Any, original: Any) -> Any:
    return x if x is original else x.astype(original.dtype)


def _to_tiles(x: Any, cut: Cut, length: int, size: int) -> jax.Array:
    dim, count = cut.dim, -(-length // size)
    if padding := count * size - length:
        # Zeros could make a NaN, which the gradient of what is whole would keep.
        x = regrouped(x, dim, 1, [cut.outer, length, cut.inner])
        last = lax.slice_in_dim(x, length - 1, length, axis=dim + 1)
        x = jnp.concatenate([x, jnp.repeat(lax.stop_gradient(last), padding, dim + 1)], dim + 1)
    x = regrouped(x, dim, 3 if padding else 1, [cut.outer, count, size * cut.inner])
    return regrouped(jnp.moveaxis(x, dim + 1, 0), dim + 1, 2, [cut.outer * size * cut.inner])


def _from_tiles(x: jax.Array, cut: Cut, length: int, size: int) -> jax.Array:
    dim, count = cut.dim, len(x)
    x = jnp.moveaxis(regrouped(x, dim + 1, 1, [cut.outer, size * cut.inner]), 0, dim + 1)
    x = regrouped(x, dim, 3, [cut.outer, count * size * cut.inner])
    x = lax.slice_in_dim(x, 0, length * cut.inner, axis=dim + 1)
    return regrouped(x, dim, 2, [cut.outer * length * cut.inner])


def regrouped(x: Any, dim: int, count: int, sizes: list[int]) -> jax.Array:
    """Reshapes `count` dimensions to `sizes`. The first takes over any Explicit axes."""
    shape, sharding = jnp.shape(x), jax.typeof(x).sharding
    shape = (*shape[:dim], *sizes, *shape[dim + count :])
    if not any(spec := tuple(sharding.spec)):
        return lax.reshape(x, shape)
    spec = (*spec[: dim + 1], *[None] * (len(sizes) - 1), *spec[dim + count :])
    return lax.reshape(x, shape, out_sharding=sharding.update(spec=jax.P(*spec)))


def _masked(x: Any, cut: Cut | None, valid: jax.Array, padding: Any) -> Any:
    if cut is None:
        return x
    keep = jnp.broadcast_to(valid[:, None], (cut.outer, len(valid), cut.inner)).reshape(-1)
    return jnp.where(jnp.expand_dims(keep, range(1, x.ndim - cut.dim)), x, padding)
