"""Nested checkpoints for a `scan` (Chen et al., arXiv:1604.06174).

A loop over groups of layers saves only the input of each group, and runs the group again before
its backward pass. So about twice the root of the number of layers' inputs are held at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.rewrite import variables
from zero_jax._jaxpr.subjaxprs import Construct, construct_of, retrace
from zero_jax._passes.activations.operations import Operations
from zero_jax._passes.activations.program import Node
from zero_jax._passes.activations.tiles import regrouped
from zero_jax._passes.policy import Policy

_WORTHWHILE = 0.6  # The share of the inputs that may still be held.


def group_size(node: Node, operations: Operations) -> int:
    """How many iterations each group has, or 0 if the node cannot run in groups."""
    if construct_of(node.eqn) is not Construct.SCAN or not node.is_open or node.is_pinned:
        return 0
    stacks = variables(node.eqn.invars[sum(compat.scan_arity(node.eqn)) :])
    weights = (operations.context.weights[i] for i in operations.weights_in(stacks))
    if not any(map(operations.has_cotangent, node.writes)) or not all(x.regroups for x in weights):
        return 0
    # Slices for a remainder would be copies of the weights.
    length = node.eqn.params["length"]
    sizes = (
        n for n in range(2, length) if length % n == 0 and n + length // n <= _WORTHWHILE * length
    )
    return min(sizes, key=lambda n: n + length // n, default=0)


def in_groups(
    scan: JaxprEqn, size: int, operands: Sequence[Any], body: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """Runs a `scan`, with `body` in place of its own."""
    n_consts, n_carry = compat.scan_arity(scan)
    length, inner = scan.params["length"], scan.replace(params=scan.params | {"length": size})

    def group(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        args = [*operands[:n_consts], *carry, *xs]
        results, _ = retrace(inner, args, lambda _, args, __: (body(args), None))
        return results[:n_carry], results[n_carry:]

    carry, ys = lax.scan(
        jax.checkpoint(group, policy=Policy(holds_weights=False), prevent_cse=False),
        list(operands[n_consts : n_consts + n_carry]),
        [regrouped(x, 0, 1, [length // size, size]) for x in operands[n_consts + n_carry :]],
        length // size,
        scan.params["reverse"],
    )
    return [*carry, *(regrouped(y, 0, 2, [length]) for y in ys)]
