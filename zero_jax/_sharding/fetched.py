"""Gradients that wait in host memory, and are fetched only if something else than the update reads.

To the user such a gradient is an array on the device. The optimizer takes the offloaded array that
it would be fetched from, and the compiler then drops the fetch. That array is read off the tracer,
for which JAX has no public name: if a release hides it, the gradient is fetched.
"""

from collections.abc import Callable
from typing import Any

import jax

from zero_jax._core.padding import Padded
from zero_jax._core.stored import array_of, is_stored, with_array
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.composite import Composite

fetched_p = Composite("zero_fetched")


def fetched(stored: Any, fetch: Callable[[Any], Any]) -> Any:
    """Returns `fetch(stored)`, which is an array or a `Padded` one, as `stored` is."""
    program, result = jax.make_jaxpr(fetch, return_shape=True)(stored)
    (array,) = fetched_p.bind(array_of(stored), jaxpr=compat.closed(program.jaxpr))
    return with_array(result, array)


def unfetched(x: Any) -> Any:
    """Undoes `fetched` within the same trace. Anything else is returned as it is."""
    parent = getattr(array_of(x), "parent", None) if isinstance(x, Padded | jax.Array) else None
    if getattr(parent, "primitive", None) is not fetched_p:
        return x
    (array,) = parent.in_tracers  # type: ignore[union-attr]
    return Padded(array, x.shape) if is_stored(x) or array.shape != x.shape else array
