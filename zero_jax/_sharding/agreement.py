"""Refuses arguments that JAX would take for the same in every process, where they are not."""

from typing import Any

import jax
import numpy as np

from zero_jax._core.processes import digest, is_own
from zero_jax._core.rendezvous import CALL, meet
from zero_jax._core.trees import Leaf, PyTree, flatten, is_number, is_numeric, path_name

_NAMES = "names"


def check_same_arguments(mesh: jax.sharding.Mesh, call: str, arguments: PyTree) -> None:
    """Raises in every process, unless they agree on the values that each has its own copy of.

    `arguments` are the params, `args` and `kwargs`, with nnx objects as their state.
    """
    if not mesh.is_multi_process or not any(map(_is_local, jax.tree.leaves(arguments))):
        return
    own = [x for x in flatten(arguments)[0] if _is_local(x.value) and not x.is_setting]
    # One process may trace alone, as for a report.
    if not own or _is_staging():
        return
    facts = {CALL: call, _NAMES: str(list(map(_name, own)))}
    facts |= {f"type/{_name(x)}": _type(x.value) for x in own}
    facts |= {f"value/{_name(x)}": str(digest(x.value)) for x in own}
    conflict = meet({device.process_index for device in mesh.devices.flat}, facts)
    if conflict is None:
        return
    kind, _, name = conflict.fact.partition("/")
    cause = {
        _NAMES: f"The arguments that are not on the mesh are {conflict}",
        "type": f"{name!r} is {conflict}",
        "value": "{!r} differs between processes {} and {}".format(name, *conflict.processes),
    }[kind]
    raise ValueError(
        f"{cause}. What is not on the mesh counts as the whole value, so {call} needs the same in "
        "every process. Pass each process's own rows through `zero.shard_batch`."
    )


def _is_local(x: Any) -> bool:
    return is_number(x) or (is_own(x) and is_numeric(x))


def _is_staging() -> bool:
    """Whether this is within `jit` or the like. An eager `jax.grad` has tracers too, but runs."""
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def _name(leaf: Leaf) -> str:
    return path_name((("params", "args", "kwargs")[int(leaf.path[0])], *leaf.path[1:]))


def _type(x: Any) -> str:
    return f"{getattr(x, 'dtype', type(x).__name__)}{list(getattr(x, 'shape', ()))}"
