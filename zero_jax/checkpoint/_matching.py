"""Whether a checkpoint fits the tree that it is to be restored into."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from zero_jax._core.trees import is_typed_key
from zero_jax._optim.checks import check_has_layout
from zero_jax.checkpoint._contents import Contents, placement
from zero_jax.checkpoint._files import Location
from zero_jax.checkpoint._manifest import ArrayType, Manifest, Value

_SHOWN = 5


def check_fits(path: Location, saved: Manifest, like: Contents, partial: bool) -> None:
    """Raises unless every leaf of `like` can be restored, naming the first few that cannot."""
    for name, x in like.values.items():
        check_has_layout(x, name)
        _check_has_room(x, name)
    extra = [] if partial else [name for name in saved.leaves if name not in like.values]
    causes = [
        *_leaf_differences(saved, like),
        *(f"{name!r} is in the checkpoint but not in `like`" for name in extra),
    ]
    changed = list(_transformation_differences(saved, like.manifest, partial))
    changed += _rule_differences(saved, like.manifest)
    if changed:
        causes.insert(0, f"the optimizer has changed: {changed[0]}")
    else:
        causes[:0] = _class_differences(saved, like.manifest)
    if causes:
        more = [f"and {len(causes) - _SHOWN} more"] if len(causes) > _SHOWN else []
        lines = "".join(f"\n  - {cause}" for cause in causes[:_SHOWN] + more)
        raise ValueError(
            f"The checkpoint at {path} does not match `like`:{lines}\nBuild `like` with the model, "
            "dtypes and optimizer that were saved. To restore only a part, such as the params, "
            "leave the rest out of `like` and pass partial=True."
        )


def _check_has_room(like: Any, name: str) -> None:
    if not isinstance(like, jax.ShapeDtypeStruct) or is_typed_key(like):
        return
    if (narrow := jax.dtypes.canonicalize_dtype(like.dtype)) != like.dtype:
        raise ValueError(
            f"{name!r} is {like.dtype} in `like`, which JAX would cut down to {narrow}. Set "
            "jax_enable_x64, or make that leaf a NumPy array."
        )


def _leaf_differences(saved: Manifest, like: Contents) -> Iterator[str]:
    for name, wanted in like.manifest.leaves.items():
        if name not in saved.leaves:
            yield f"{name!r} is in `like` but not in the checkpoint"
            continue
        found = saved.leaves[name]
        if isinstance(found, ArrayType) and isinstance(wanted, ArrayType):
            padded = name in like.maybe_padded and _pads_to(found.shape, like.values[name])
            fits = found.dtype == wanted.dtype and (found.shape == wanted.shape or padded)
        else:  # A step count, say, starts as a Python number and comes out of `jit` as an array.
            fits = _scalar_type(found) is _scalar_type(wanted)
        if not fits:
            yield f"{name!r} is {_show(found)} in the checkpoint but {_show(wanted)} in `like`"


def _transformation_differences(saved: Manifest, like: Manifest, partial: bool) -> Iterator[str]:
    if not saved.links or not like.links:
        return
    for name in {**like.links, **saved.links}:
        found, wanted = saved.links.get(name, "absent"), like.links.get(name, "absent")
        if found != wanted and (name in like.links or not partial):
            yield f"{name!r} is {found} in the checkpoint but {wanted} in `like`"


def _rule_differences(saved: Manifest, like: Manifest) -> Iterator[str]:
    """A trace can miss a rule, as of a group of scalars, so only known ones are compared."""
    for name, rules in like.adam_rules.items():
        for found, wanted in zip(saved.adam_rules.get(name, ()), rules, strict=False):
            if found and wanted and found != wanted:
                yield f"{name!r} is the state of {found} in the checkpoint but {wanted} in `like`"


def _class_differences(saved: Manifest, like: Manifest) -> Iterator[str]:
    for name, wanted in like.classes.items():
        if (found := saved.classes.get(name, saved.links.get(name, wanted))) != wanted:
            yield f"{name!r} is {found} in the checkpoint but {wanted} in `like`"


def _pads_to(shape: tuple[int, ...], x: Any) -> bool:
    """Whether `x` is what an array of `shape` becomes when it is padded to fill its shards."""
    if len(shape) != x.ndim or not x.size or placement(x) is None:
        return False
    dims = zip(shape, x.shape, x.sharding.shard_shape(x.shape), strict=True)
    return all(-(-true // (padded // shard)) == shard for true, padded, shard in dims)


def _scalar_type(leaf: ArrayType | Value) -> type | None:
    if not isinstance(leaf, ArrayType):
        return type(leaf)
    if leaf.shape or leaf.dtype.startswith("key"):
        return None
    kinds: dict[type, Any] = {bool: jnp.bool_, int: jnp.integer, float: jnp.floating}
    return next((k for k, dtype in kinds.items() if jnp.issubdtype(leaf.dtype, dtype)), None)


def _show(leaf: ArrayType | Value) -> str:
    return str(leaf) if isinstance(leaf, ArrayType) else f"a Python {type(leaf).__name__}"
