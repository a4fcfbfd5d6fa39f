"""Plans a program once, and runs it for each call."""

import collections
import os
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Var
from jax.sharding import AxisType, Mesh, NamedSharding

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.memory import Tier
from zero_jax._driver import lifetimes
from zero_jax._driver.inline import inlined
from zero_jax._driver.programs import plain
from zero_jax._driver.rows import in_host
from zero_jax._driver.schedule import Schedule
from zero_jax._driver.stages import values_on_disk
from zero_jax._driver.streams import Streams
from zero_jax._driver.tasks import File, Launch, Read, Slot
from zero_jax._driver.unroll import Unroller
from zero_jax._jaxpr.interpret import aval_of
from zero_jax._jaxpr.rewrite import Atom


class Driver:
    """Stands for `jax.jit` of a program, with `DiskArray`s for what it has in host memory.

    Args:
      program: The jaxpr.
      out_shardings: One for each result. That of a result in device memory may be None.
      offload_dir: Where new arrays are made.
      donated: The positions of the arguments that a call deletes, even if it fails halfway.
    """

    def __init__(
        self,
        program: ClosedJaxpr,
        out_shardings: Sequence[NamedSharding | None],
        offload_dir: str | os.PathLike[str],
        donated: Collection[int] = (),
    ):
        self._program, self._consts = inlined(program), list(program.consts)
        self._out_shardings, self._offload_dir = list(out_shardings), offload_dir
        self._donated = {len(self._consts) + i for i in donated}
        self._plans: dict[Hashable, Plan] = {}

    def __call__(self, *args: Any) -> list[Any]:
        arrays = [*self._consts, *args]
        _check_arguments(arrays, self._donated)
        files = tuple(x.sharding if isinstance(x, DiskArray) else None for x in arrays)
        if files not in self._plans:
            mesh = _mesh_of([*self._out_shardings, *(getattr(x, "sharding", None) for x in arrays)])
            with jax.set_mesh(mesh):
                plan = Plan(self._program, mesh, files, self._out_shardings, self._donated)
            self._plans[files] = plan
        with jax.set_mesh(self._plans[files].mesh):
            return self._plans[files].run(arrays, self._offload_dir)


class Plan:
    """Every task of a call, for arguments that are on disk where they have `in_shardings`."""

    def __init__(
        self,
        program: ClosedJaxpr,
        mesh: Mesh,
        in_shardings: Sequence[NamedSharding | None],
        out_shardings: Sequence[NamedSharding | None],
        donated: set[int],
    ):
        jaxpr, schedule = program.jaxpr, Schedule(mesh)
        self.mesh, self._donated, self._out_shardings = mesh, donated, out_shardings

        def auto(sharding: NamedSharding | None) -> NamedSharding:
            return NamedSharding(mesh, jax.P() if sharding is None else sharding.spec)

        inputs = list(zip(jaxpr.invars, in_shardings, strict=True))
        outputs = list(zip(jaxpr.outvars, out_shardings, strict=True))
        stored = [*((x, at) for x, at in outputs if _is_file(x)), *(x for x in inputs if x[1])]
        on_disk = values_on_disk(jaxpr, {x: auto(at) for x, at in stored if in_host(x)})  # type: ignore[misc]
        placed = {x: auto(at) for x, at in outputs if isinstance(x, Var) and at is not None}
        self._arguments = [
            File(aval_of(x).shape, aval_of(x).dtype, auto(at)) if at else Slot(plain(x.aval))
            for x, at in inputs
        ]
        schedule.arguments.update(x for x in self._arguments if isinstance(x, File))
        values = Unroller(schedule, on_disk, placed).run(jaxpr, self._arguments)

        # Each result needs a buffer of its own, or donating it would delete another array.
        kept = {x for i, x in enumerate(self._arguments) if i not in donated} | {
            *schedule.constants
        }
        self._results: list[Slot | File] = []
        for (atom, sharding), value in zip(outputs, values, strict=True):
            if _is_file(atom):
                result: Any = schedule.on_disk(value, auto(sharding))
                if result in kept or result.within or not result.is_sharded_as(auto(sharding)):
                    result = File(result.shape, result.dtype, auto(sharding))
                    schedule.fill(result, value)
            elif (result := schedule.in_memory(value, Tier(aval_of(atom).memory_space))) in kept:
                result = schedule.copy(result, None)
            kept.add(result)
            self._results.append(result)

        self.tasks, self._constants = schedule.tasks, schedule.constants
        kept_slots = {x for x in kept if isinstance(x, Slot)}
        lifetimes.donate_slots(self.tasks, kept_slots)
        files = [x for x in self._arguments if isinstance(x, File)]
        kept_files = {x for x in kept if isinstance(x, File)}
        self._homes = lifetimes.share_files(self.tasks, dict.fromkeys(files), kept_files)
        self._homes |= {x: x for x in kept_files - self._homes.keys()}  # Empty arrays.
        self._releases = lifetimes.releases(self.tasks, kept_slots)
        self._reads = lifetimes.reads_in_order(self.tasks)

    def run(self, args: Sequence[Any], offload_dir: str | os.PathLike[str]) -> list[Any]:
        env: dict[Slot | File, Any] = dict(zip(self._arguments, args, strict=True))
        # Before anything is donated, so that a disk that is too small costs no state.
        new = [home for home in dict.fromkeys(self._homes.values()) if home not in env]
        owned = [DiskArray.zeros(x.shape, x.dtype, x.sharding, offload_dir) for x in new]
        env.update(zip(new, owned, strict=True))
        env.update(self._constants.items())
        streams, results = Streams(self._reads, lambda file: env[self._homes[file]]), []
        try:
            for i in self._donated:
                if isinstance(args[i], DiskArray):
                    env[self._arguments[i]] = args[i].donate()
                if isinstance(args[i], DiskArray | jax.Array):
                    owned.append(env[self._arguments[i]])
            self._run_tasks(env, streams)
            results = [
                self._result(env, *x) for x in zip(self._results, self._out_shardings, strict=True)
            ]
        except BaseException:
            streams.abandon()
            raise
        finally:
            returned = {id(env[x]) for x in self._results if isinstance(x, Slot) and results}
            for x in owned:
                if id(x) not in returned and not x.is_deleted():
                    x.delete()
        return results

    def _run_tasks(self, env: dict[Any, Any], streams: Streams) -> None:
        running = None
        for task, released in zip(self.tasks, self._releases, strict=True):
            if isinstance(task, Launch):
                outputs, done = task.program([env[x] for x in task.inputs], task.donated)
                env.update(zip(task.outputs, outputs, strict=True))
                del outputs
                # One program waits behind the one that runs. More would only take memory.
                streams.advance()
                jax.block_until_ready(running)
                running = done
                streams.make_room()
            elif isinstance(task, Read):
                env[task.slot] = streams.read(task)
            else:
                streams.write(task, env[task.slot])
            for slot in released:
                del env[slot]
        jax.block_until_ready(running)
        streams.finish()

    def _result(self, env: dict[Any, Any], x: Slot | File, sharding: NamedSharding | None) -> Any:
        if isinstance(x, Slot):
            return env[x] if sharding is None else jax.device_put(env[x], sharding)
        array = env[self._homes[x]].donate()
        array.sharding = sharding or array.sharding
        return array


def _is_file(result: Atom) -> bool:
    return in_host(result) and not jax.dtypes.issubdtype(aval_of(result).dtype, jax.dtypes.extended)


def _mesh_of(shardings: Sequence[Any]) -> Mesh:
    mesh = next(x.mesh for x in shardings if isinstance(getattr(x, "mesh", None), Mesh))
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _check_arguments(arrays: Sequence[Any], donated: set[int]) -> None:
    """Raises while all that is donated is still whole."""
    counts = collections.Counter(map(id, arrays))
    for i, x in enumerate(arrays):
        if isinstance(x, DiskArray):
            x.block_until_ready()
        elif not isinstance(x, jax.Array):
            continue
        if x.is_deleted():
            raise RuntimeError(
                f"An argument of type {x.dtype}{list(x.shape)} has been deleted. A step takes over "
                "the params and the state that it is given: use those that it returned."
            )
        if i in donated and counts[id(x)] > 1:
            raise ValueError(
                f"An array of type {x.dtype}{list(x.shape)} is passed twice, and the step "
                "overwrites it. Pass a copy in one of the two places."
            )
