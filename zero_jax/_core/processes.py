"""What the processes of a run tell each other: small values, and that one of them has failed.

Every process calls them in the same order, from its main thread.
"""

import contextlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval

from zero_jax._core.rendezvous import CALL, meet
from zero_jax._core.trees import is_number, is_typed_key
from zero_jax._jaxpr.compat import closed
from zero_jax._jaxpr.subjaxprs import constants_in

# The errors that callers may want to tell apart, most specific first.
_KINDS = (FileExistsError, FileNotFoundError, OSError, TypeError, ValueError, RuntimeError)


def is_primary() -> bool:
    return jax.process_index() == 0


def is_own(x: Any) -> bool:
    """Whether `x` is an array of this process alone, which may differ from the others'."""
    if isinstance(x, jax.Array):
        return not isinstance(x, jax.core.Tracer) and x.is_fully_addressable
    return isinstance(x, np.ndarray | np.generic)


def put(x: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """As `jax.device_put`, which would gather every process's copy to compare them."""
    if isinstance(x, np.ndarray) and x.dtype != (dtype := jax.dtypes.canonicalize_dtype(x.dtype)):
        x = x.astype(dtype)  # JAX remembers its own cast, even if a loader refills the array.
    if sharding.is_fully_addressable or not (is_own(x) or is_number(x)):
        return jax.device_put(x, sharding)
    if is_number(x) or (getattr(x, "weak_type", False) and not x.shape):
        return jax.jit(_identity, out_shardings=sharding)(np.asarray(x).item())  # Stays weak.
    if is_typed_key(x):
        return jax.random.wrap_key_data(put(jax.random.key_data(x), sharding), dtype=x.dtype)
    host = np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__, host.dtype)


def from_each(value: Any) -> list[Any]:
    """Returns every process's small JSON value."""
    if jax.process_count() == 1:
        return [value]
    meet(range(jax.process_count()), {CALL: "a call that places, saves or loads arrays"})
    message, size = json.dumps(value).encode(), 64
    while True:
        # A longer message fills its row, and is sent again in a wider one.
        rows = _gather(np.frombuffer(message.ljust(size, b"\0")[:size], np.uint8))
        if not any(row[-1] for row in rows):
            return [json.loads(row.tobytes().rstrip(b"\0")) for row in rows]
        size *= 64


def first_difference(values: Mapping[str, Any]) -> str | None:
    """Names an array or a printable value that differs between processes, if one does."""
    if jax.process_count() == 1:
        return None
    digests = {name: digest(x) for name, x in values.items()}
    if len(set(from_each(digest(digests)))) == 1:
        return None
    everyones = from_each(digests)
    names = (name for theirs in everyones for name in theirs)
    return next((name for name in names if len({x.get(name) for x in everyones}) > 1), None)


def check_same_everywhere(mesh: jax.sharding.Mesh, values: Mapping[str, Any], fix: str) -> None:
    """Raises unless the processes agree on the values that each has its own copy of."""
    # A process outside the mesh need not be making this call.
    if not mesh.is_multi_process or mesh.size < jax.device_count():
        return
    own = {name: x for name, x in values.items() if is_own(x) or is_number(x)}
    if own and (name := first_difference(own)):
        raise ValueError(f"{name!r} differs from one process to another. {fix}")


def check_same_program(
    mesh: jax.sharding.Mesh, jaxpr: Jaxpr, operands: Sequence[Any], outputs: Iterable[int], fix: str
) -> None:
    """Raises unless the processes agree on every number that some outputs of a jaxpr come from."""
    if not mesh.is_multi_process:
        return
    wanted = set(outputs)
    jaxpr, used = partial_eval.dce_jaxpr(jaxpr, [i in wanted for i in range(len(jaxpr.outvars))])
    given = (x for x, is_used in zip(operands, used, strict=True) if is_used)
    digests = [
        digest(x) for x in (*given, *constants_in(closed(jaxpr))) if is_own(x) or is_number(x)
    ]
    check_same_everywhere(mesh, {"a seed or a constant": digest(digests)}, fix)


def check_all_call(name: str, arrays: Iterable[Any]) -> None:
    """Raises if a process with shards of the arrays makes another call, or has ended."""
    split = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    shardings = {x.sharding for x in split if not (x.is_fully_addressable or x.is_fully_replicated)}
    devices: set[Any] = {device for sharding in shardings for device in sharding.device_set}
    meet({device.process_index for device in devices}, {CALL: name})


def shared(error: Exception | None) -> Exception | None:
    """Returns the error of the last process that has one, if any has.

    The first process reports on the others' work, so its error may be a mere result of theirs.
    """
    reports = from_each(None if error is None else report_of(error))
    process = max((i for i, report in enumerate(reports) if report), default=None)
    if process is None or reports[process] == reports[jax.process_index()]:
        return error
    theirs = reported(reports[process], process)
    theirs.__context__ = error
    return theirs


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for every process to leave the block, and raises in all if it raised in any."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    if error := shared(error):
        raise error


def _gather(row: np.ndarray) -> list[np.ndarray]:
    """As `multihost_utils.process_allgather`, which needs as many devices in every process."""
    devices = jax.devices()
    mesh = jax.sharding.Mesh(np.array(devices), "devices")
    with jax.core.eval_context(), jax.set_mesh(mesh):
        rows = jax.make_array_from_callback(
            (len(devices), row.size), jax.NamedSharding(mesh, jax.P("devices")), lambda _: row[None]
        )
        gathered = np.asarray(jax.jit(_identity, out_shardings=jax.P())(rows))
    by_process = {device.process_index: x for device, x in zip(devices, gathered, strict=True)}
    return [by_process[process] for process in sorted(by_process)]


def _identity(x: jax.Array) -> jax.Array:
    return x


def digest(x: Any) -> int:
    """A checksum of an array of this process's own, or of anything else as it prints."""
    if not is_own(x):
        return zlib.crc32(repr(x).encode())
    data = np.ascontiguousarray(jax.random.key_data(x) if is_typed_key(x) else x)
    return zlib.crc32(data.reshape(-1).view(np.uint8).data, digest((x.shape, str(x.dtype))))


def report_of(error: Exception) -> list[Any]:
    """An error as JSON, from which another process makes it anew with `reported`."""
    kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), -1)
    code = getattr(error, "errno", None)
    return [kind, code, str(error).removeprefix(f"[Errno {code}] ")]


def reported(report: Sequence[Any], process: int) -> Exception:
    kind, code, text = report
    message = f"In process {process}: {text}"
    return OSError(code, message) if code else _KINDS[kind](message)
