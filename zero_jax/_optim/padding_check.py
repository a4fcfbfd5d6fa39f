"""Refuses a transformation outside `zero.optimizer` that would count the padding of a weight.

Zeros change no sum, but they change a mean. So a transformation is safe if its program has the same
numbers in it for the true shapes as for the stored ones.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import Literal

from zero_jax._core.padding import Padded, Shape
from zero_jax._core.stored import is_stored
from zero_jax._core.trees import PyTree, is_array
from zero_jax._jaxpr.subjaxprs import equations_in
from zero_jax._optim.chain_check import Transformation, neighbours
from zero_jax._optim.state import is_zero_state


def check_neighbours_ignore_padding(state: PyTree) -> None:
    """Raises if the `update` that is running on `state` has such a transformation beside it."""
    for caller, tx in neighbours(state):
        is_padded = any(map(_is_padded, jax.tree.leaves(caller["updates"], _is_padded)))
        is_outside = not any(map(is_zero_state, jax.tree.leaves(tx[1], is_zero_state)))
        if is_padded and is_outside and _depends_on_sizes(tx, caller):
            raise ValueError(
                "A transform outside zero.optimizer takes the mean or the size of a weight that "
                "pad=True has padded, or draws noise for it, and would count the padding. Move it "
                "inside: zero.optimizer(optax.chain(...)) or zero.optimizer(optax.partition(...))."
            )


def _depends_on_sizes(tx: Transformation, caller: Mapping[str, Any]) -> bool:
    update, state = tx
    params = jax.tree.map(lambda x: x if is_array(x) else None, caller["params"])

    def numbers(operands: PyTree) -> list[str]:
        program = jax.make_jaxpr(lambda xs: update(*xs, **caller.get("extra_args", {})))(operands)
        eqns = list(equations_in(program.jaxpr))
        draws = [str(eqn.params["shape"]) for eqn in eqns if eqn.primitive.name == "random_bits"]
        return draws + [repr(x.val) for eqn in eqns for x in eqn.invars if isinstance(x, Literal)]

    operands = caller["updates"], state, params
    stored = numbers(operands)
    weights = filter(is_stored, jax.tree.leaves(caller["updates"], _is_padded))
    trim = functools.partial(_at_true_shape, {x.shape: x.array.shape for x in weights})
    try:
        return stored != numbers(jax.tree.map(trim, operands, is_leaf=_is_padded))
    except (TypeError, ValueError):  # Its state has the stored sizes in some other form.
        return True


def _is_padded(x: Any) -> bool:
    return isinstance(x, Padded)


def _at_true_shape(stored_shapes: Mapping[Shape, Shape], node: Any) -> Any:
    """A state's node may hold any arrays with some of its weight's sizes, as factored moments."""
    if not _is_padded(node):
        return node
    stored = stored_shapes.get(node.shape, node.shape)
    sizes = dict(zip(stored, node.shape, strict=True))

    def trimmed(x: Any) -> jax.ShapeDtypeStruct:
        shape = node.shape if x.shape == stored else tuple(sizes.get(n, n) for n in x.shape)
        return jax.ShapeDtypeStruct(shape, x.dtype)

    return jax.tree.map(trimmed, node)
