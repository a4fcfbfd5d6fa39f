"""`zero.apply` for params that are in files."""

import functools
import pathlib
from collections.abc import Callable, Hashable
from typing import Any

import jax

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.trees import PyTree
from zero_jax._sharding.agreement import check_same_arguments
from zero_jax._step import on_disk
from zero_jax._step.arguments import Arguments


def reading_files(
    applied: Callable[..., Any], mesh: jax.sharding.Mesh, folder: pathlib.Path
) -> Callable[..., Any]:
    """Has what `zero.apply` made compile itself, if it is given arrays in files."""
    compiled: dict[Hashable, on_disk.Compiled] = {}

    def traced(arguments: Arguments, arrays: dict[int, Any]) -> Any:
        params, args, kwargs = arguments.rebuild(arrays)
        result = applied(params, *args, **kwargs)
        return arguments.changed_in(Arguments(params, args, kwargs), arrays), result

    @functools.wraps(applied)
    def run(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(x, DiskArray) for x in jax.tree.leaves((params, args, kwargs))):
            return applied(params, *args, **kwargs)
        arguments = Arguments(params, args, kwargs)
        check_same_arguments(mesh, "zero.apply", arguments.pure)
        operands = (arguments.arrays,)
        if (key := (arguments.structure, on_disk.signature(operands))) not in compiled:
            fn = functools.partial(traced, arguments.emptied())
            compiled[key] = on_disk.Compiled(fn, operands, _on_devices, folder)
        changed, result = compiled[key](*operands)
        arguments.updated(changed)
        return result

    return run


def _on_devices(results: Any, *_: Any) -> list[None]:
    return [None] * len(jax.tree.leaves(results))
