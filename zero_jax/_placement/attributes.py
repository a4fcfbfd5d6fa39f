"""The bare arrays of nnx modules that are built within a trace.

Flax takes a traced `self.mask = jnp.tril(...)` for a static value, and so lets the tracer out.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from flax.nnx.pytreelib import DATA_REGISTRY

from zero_jax._core.trees import Graphs, PyTree

# The registry is global, so one thread must not restore it while another builds.
_LOCK = threading.RLock()


@contextlib.contextmanager
def tracers_as_data() -> Iterator[None]:
    """Modules are built as they would be eagerly, so `nnx.vmap` stacks their arrays too."""
    with _LOCK:
        added = set(jax.core.Tracer.__subclasses__()) - DATA_REGISTRY
        DATA_REGISTRY.update(added)
        try:
            yield
        finally:
            DATA_REGISTRY.difference_update(added)


def with_arrays_as_data(tree: PyTree) -> PyTree:
    """Mends modules that exist. Of a tracer that `nnx.eval_shape` let out, the type is left."""
    graphs = Graphs(tree)
    if not _traced_attributes(graphs.objects):
        return tree
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(graphs.pure))
    tree, objects = graphs.merge(graphs.pure)  # A copy, so that the caller's stays as it is.
    for module, name, x in _traced_attributes(objects):
        if is_abstract:
            x = jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
        setattr(module, name, nnx.data(x))
    return tree


def _traced_attributes(objects: list[Any]) -> list[tuple[nnx.Pytree, str, Any]]:
    return [
        (node, name, x)
        for _, node in nnx.iter_graph(objects, graph=True)
        if isinstance(node, nnx.Pytree)
        for name, x in vars(node).items()
        if isinstance(x, jax.core.Tracer)
    ]
