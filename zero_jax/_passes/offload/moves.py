"""Recognizes fetches and stores, and moves a scan's fetches an iteration ahead."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._core.memory import Tier, to_device
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import aval_of, evaluate
from zero_jax._jaxpr.rewrite import Atom, Region, Writer, flattened, pruned, types_of
from zero_jax._jaxpr.subjaxprs import scan_options


def is_on_host(atom: Atom) -> bool:
    return getattr(aval_of(atom), "memory_space", None) == Tier.HOST.value


def is_move(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.device_put_p and any(map(is_on_host, (*eqn.invars, *eqn.outvars)))


def is_fetch(eqn: JaxprEqn) -> bool:
    return is_move(eqn) and len(eqn.invars) == 1 and not is_on_host(eqn.outvars[0])


def is_store(eqn: JaxprEqn) -> bool:
    return is_move(eqn) and len(eqn.invars) == 1 and not is_on_host(eqn.invars[0])


def bytes_of(atom: Atom) -> int:
    return aval_of(atom).size * aval_of(atom).dtype.itemsize


def without_dead_code(program: ClosedJaxpr) -> ClosedJaxpr:
    """The backward pass of a use repeats its forward pass, most of which nothing reads."""
    return pruned(program, range(len(program.out_avals)))


def with_moves_inlined(program: ClosedJaxpr) -> Region:
    """Also inlines the calls that pad or stack, as on a gradient's way to its store."""
    on_the_way = lax.pad_p, lax.stack_p
    return flattened(program.jaxpr, lambda eqn: is_move(eqn) or eqn.primitive in on_the_way)


def retrace_into(
    writer: Writer, at: JaxprEqn, fn: Callable[..., Sequence[Any]], operands: Sequence[Atom]
) -> list[Atom]:
    """Adds the equations of `fn(*operands)` in place of the equation `at`."""
    with at.ctx.manager:
        traced = jax.make_jaxpr(fn)(*types_of(operands))
    return writer.call(traced, operands, at)


def layer_of(stack: jax.Array, index: Any) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def write_pipelined(writer: Writer, scan: JaxprEqn, stacks: Sequence[int]) -> None:
    """Adds a scan whose iterations each fetch the next one's slices of the operands `stacks`."""
    run = functools.partial(_pipelined, scan, stacks)
    writer.replace(scan.outvars, retrace_into(writer, scan, run, scan.invars))


def _pipelined(eqn: JaxprEqn, stacks: Sequence[int], *operands: Any) -> list[Any]:
    (n_consts, n_carry), options = compat.scan_arity(eqn), scan_options(eqn)
    body, last = eqn.params["jaxpr"], options["length"] - 1
    body = with_moves_inlined(body).as_body_of(body)

    def fetch(index: Any) -> dict[int, jax.Array]:
        return {i: to_device(layer_of(operands[i], index)) for i in stacks}

    def step(carry: Any, xs: Any) -> Any:
        (state, fetched), (slices, following) = carry, xs
        layer = [x for _, x in sorted((slices | fetched).items())]
        results = evaluate(body, [*operands[:n_consts], *state, *layer])
        return (results[:n_carry], fetch(following)), results[n_carry:]

    first, end = last if options["reverse"] else 0, n_consts + n_carry
    following = jnp.clip(jnp.arange(last + 1) + (-1 if options["reverse"] else 1), 0, last)
    others = {i: operands[i] for i in range(end, len(operands)) if i not in stacks}
    init = list(operands[n_consts:end]), fetch(first)
    (state, _), ys = lax.scan(step, init, (others, following), **options)
    return [*state, *ys]
