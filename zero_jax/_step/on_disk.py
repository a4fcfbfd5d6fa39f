"""Runs a function whose offloaded arguments and results are in files."""

import pathlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from zero_jax._core.disk_array import AbstractDiskArray, DiskArray
from zero_jax._core.trees import PyTree, has_tracers
from zero_jax._driver import Driver
from zero_jax._sharding.layout import Layout


class Compiled:
    """`fn` for arguments like `args`, of which the first `n_donated` are donated.

    `shardings(results, *args)` gives the sharding of each result that is offloaded.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        shardings: Callable[..., list[Any]],
        folder: pathlib.Path,
        n_donated: int = 0,
    ):
        args = abstract(args)
        program, results = jax.make_jaxpr(fn, return_shape=True)(*args)
        donated = set(range(len(jax.tree.leaves(args[:n_donated]))))
        self._driver = Driver(program, shardings(results, *args), folder, donated)
        self._structure = jax.tree.structure(results)

    def __call__(self, *args: Any) -> Any:
        return jax.tree.unflatten(self._structure, self._driver(*jax.tree.leaves(args)))


def abstract(tree: PyTree) -> PyTree:
    """Replaces each array in files by the type of one in host memory."""
    return jax.tree.map(lambda x: x.abstract() if isinstance(x, DiskArray) else x, tree)


def placed(x: Any, layout: Layout, folder: pathlib.Path | None) -> jax.ShapeDtypeStruct:
    """An abstract array in a layout, from which a restore can tell whether it goes into files."""
    if folder and layout.is_offloaded:
        return AbstractDiskArray(x.shape, x.dtype, layout.sharding, folder)
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.sharding)


def signature(args: Sequence[Any]) -> Hashable:
    """Equal for arguments on which a function traces alike."""
    if has_tracers(args):
        raise TypeError(
            'With offload="disk" this reads and writes files as it runs, so it cannot be called '
            "within `jit` or `scan`. Call it as it is: it compiles itself."
        )
    leaves, structure = jax.tree.flatten(abstract(args))
    return structure, tuple(map(jax.typeof, leaves))
