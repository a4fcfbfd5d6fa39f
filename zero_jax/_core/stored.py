"""The protocol of a stored weight: a pytree node whose arrays encode one weight.

Such a node has the `shape`, `ndim` and `dtype` of the weight that the model sees, and counts as one
leaf. Its arrays are its pytree leaves, the first of which has the weight's layout. A format
registers its class with the three functions below, as `Padded` does.
"""

import functools
from typing import Any

import jax


@functools.singledispatch
def is_stored(x: Any) -> bool:
    return False


@functools.singledispatch
def decode(x: Any) -> Any:
    """Returns the weight that a stored one encodes, and anything else as it is."""
    return x


@functools.singledispatch
def encode_like(like: Any, x: Any) -> Any:
    """Stores an array of the weight's shape, such as its gradient, in the format of `like`."""
    return x


def decode_all(tree: Any) -> Any:
    return jax.tree.map(decode, tree, is_leaf=is_stored)


def array_of(x: Any) -> Any:
    """The first array of a stored weight, and anything else as it is."""
    return jax.tree.leaves(x)[0] if is_stored(x) else x


def with_array(like: Any, array: Any) -> Any:
    """Undoes `array_of`. `array` may also be a description of one, such as a `PartitionSpec`."""
    if not is_stored(like):
        return array
    arrays, treedef = jax.tree.flatten(like)
    return jax.tree.unflatten(treedef, [array, *arrays[1:]])
