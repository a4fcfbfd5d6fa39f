"""Plans a program once, and runs it for each call."""

import contextlib
import os
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import Mesh, NamedSharding

from zero_jax._core.disk_array import DiskArray
from zero_jax._driver.inline import inlined
from zero_jax._driver.interrupts import Interrupts
from zero_jax._driver.plan import Plan, auto_mesh
from zero_jax._driver.streams import Streams
from zero_jax._driver.tasks import File, Launch, Read, Slot


class Driver:
    """Stands for `jax.jit` of a program, with `DiskArray`s for what it has in host memory.

    Args:
      program: The jaxpr.
      out_shardings: One for each result. That of a result in device memory may be None.
      offload_dir: Where new arrays are made.
      donated: The positions of the arguments that a call deletes. One that fails deletes all of
        them if it has begun to overwrite any, and none otherwise.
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
        self._interrupts = Interrupts()

    def __call__(self, *args: Any) -> list[Any]:
        self._interrupts.deliver()
        arrays = [*self._consts, *args]
        _check_arguments(arrays)
        files = tuple(x.sharding if isinstance(x, DiskArray) else None for x in arrays)
        if files not in self._plans:
            shardings = *self._out_shardings, *(getattr(x, "sharding", None) for x in arrays)
            meshes = (getattr(x, "mesh", None) for x in shardings)
            mesh = auto_mesh(next(x for x in meshes if isinstance(x, Mesh)))
            with jax.set_mesh(mesh):
                plan = Plan(self._program.jaxpr, mesh, files, self._out_shardings, self._donated)
            self._plans[files] = plan
        with contextlib.ExitStack() as to_the_end, jax.set_mesh(self._plans[files].mesh):
            return self._run(self._plans[files], arrays, to_the_end)

    def _run(self, plan: Plan, args: Sequence[Any], to_the_end: contextlib.ExitStack) -> list[Any]:
        env: dict[Any, Any] = dict(zip(plan.arguments, args, strict=True)) | plan.constants  # type: ignore[operator]
        # These are only promised so far, so a disk that is too small fails before any work.
        new = [x for x in dict.fromkeys(plan.homes.values()) if x not in env]
        env |= {x: DiskArray.zeros(x.shape, x.dtype, x.sharding, self._offload_dir) for x in new}
        owned: dict[Slot | File, Any] = {x: env[x] for x in new}
        streams = Streams(plan.reads, lambda file: env[plan.homes[file]])

        def take_over() -> None:
            if self._donated:
                to_the_end.enter_context(self._interrupts.deferred())
            for i in self._donated:
                if isinstance(args[i], DiskArray | jax.Array):
                    x = plan.arguments[i]
                    owned[x] = env[x] = args[i].donate() if isinstance(x, File) else args[i]

        def hand_over(x: Slot | File, sharding: NamedSharding | None) -> Any:
            if isinstance(x, Slot):
                owned.pop(x, None)
                return env[x] if sharding is None else jax.device_put(env[x], sharding)
            array = env[plan.homes[x]].donate()
            array.sharding = sharding or array.sharding
            return array

        try:
            _run_tasks(plan, env, streams, take_over)
            return list(map(hand_over, plan.results, self._out_shardings))
        except BaseException:
            streams.abandon()
            raise
        finally:
            for array in owned.values():
                if not array.is_deleted():
                    array.delete()


def _run_tasks(
    plan: Plan, env: dict[Any, Any], streams: Streams, take_over: Callable[[], None]
) -> None:
    running = None
    for task, released in zip(plan.tasks, plan.releases, strict=True):
        if task is plan.first_overwrite:
            take_over()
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
    if plan.first_overwrite is None:
        take_over()


def _check_arguments(arrays: Sequence[Any]) -> None:
    """Raises while all that is donated is still whole."""
    for x in arrays:
        if isinstance(x, DiskArray):
            x.block_until_ready()
        elif not isinstance(x, jax.Array):
            continue
        if x.is_deleted():
            raise RuntimeError(
                f"An argument of type {x.dtype}{list(x.shape)} has been deleted. A step takes over "
                "the params and the state that it is given: use those that it returned."
            )
