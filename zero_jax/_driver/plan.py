"""All that one call of a program does, worked out before the first."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var
from jax.sharding import AxisType, Mesh, NamedSharding

from zero_jax._core.memory import Tier
from zero_jax._driver import lifetimes
from zero_jax._driver.programs import plain
from zero_jax._driver.rows import in_host
from zero_jax._driver.schedule import Schedule, Value
from zero_jax._driver.stages import values_on_disk
from zero_jax._driver.tasks import File, Launch, Slot, Task, Write
from zero_jax._driver.unroll import Unroller
from zero_jax._jaxpr.interpret import aval_of
from zero_jax._jaxpr.rewrite import Atom


class Plan:
    """The plan for arguments that are on disk where they have `in_shardings`.

    It is made with `mesh`, which has Auto axes, as the current one.

    Attributes:
      arguments: What stands for each argument.
      constants: The values of the other slots that no task fills.
      tasks: In the order in which they start, apart from reading ahead.
      results: What stands for each result.
      homes: For each outermost file, the first of those whose space it takes over.
      releases: For each task, the slots that are not needed after it.
      reads: Each read, with the number of writes that it must follow.
      first_overwrite: The first task that changes an argument, if any does.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        mesh: Mesh,
        in_shardings: Sequence[NamedSharding | None],
        out_shardings: Sequence[NamedSharding | None],
        donated: set[int],
    ):
        self.mesh, schedule = mesh, Schedule(mesh)
        inputs = [(x, at and _auto(at)) for x, at in zip(jaxpr.invars, in_shardings, strict=True)]
        outputs = [
            (x, _auto(at) if at else NamedSharding(mesh, jax.P()) if _is_file(x) else None)
            for x, at in zip(jaxpr.outvars, out_shardings, strict=True)
        ]
        placed = {x: at for x, at in (*outputs, *inputs) if at and isinstance(x, Var)}
        on_disk = values_on_disk(jaxpr, {x: at for x, at in placed.items() if _is_file(x)})
        self.arguments = [
            File(aval_of(x).shape, aval_of(x).dtype, at) if at else Slot(plain(x.aval))
            for x, at in inputs
        ]
        files = [x for x in self.arguments if isinstance(x, File)]
        schedule.arguments.update(files)
        values = Unroller(schedule, on_disk, placed).run(jaxpr, self.arguments)

        kept = {x for i, x in enumerate(self.arguments) if i not in donated}
        kept.update(schedule.constants)
        self.results: list[Slot | File] = []
        for (atom, sharding), value in zip(outputs, values, strict=True):
            self.results.append(_result(schedule, value, atom, sharding, kept))
            kept.add(self.results[-1])

        self.tasks, self.constants = schedule.tasks, schedule.constants
        lifetimes.donate_slots(self.tasks, kept)
        self.homes = {x: x for x in kept if isinstance(x, File)}  # No task writes an empty one.
        self.homes |= lifetimes.share_files(self.tasks, dict.fromkeys(files), kept)
        self.releases = lifetimes.releases(self.tasks, kept)
        self.reads = lifetimes.reads_in_order(self.tasks)
        given = set(self.arguments)
        self.first_overwrite = next((x for x in self.tasks if given & self._overwrites(x)), None)

    def _overwrites(self, task: Task) -> set[Slot | File]:
        if isinstance(task, Launch):
            return {task.inputs[i] for i in task.donated}
        return {self.homes[task.file.outermost]} if isinstance(task, Write) else set()


def auto_mesh(mesh: Any) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _auto(sharding: NamedSharding) -> NamedSharding:
    return NamedSharding(auto_mesh(sharding.mesh), sharding.spec)


def _is_file(atom: Atom) -> bool:
    return in_host(atom) and not jax.dtypes.issubdtype(aval_of(atom).dtype, jax.dtypes.extended)


def _result(
    schedule: Schedule, value: Value, atom: Atom, sharding: Any, taken: set[Slot | File]
) -> Slot | File:
    """A result needs a buffer of its own, or donating it would delete another array."""
    if not _is_file(atom):
        slot = schedule.in_memory(value, Tier(aval_of(atom).memory_space))
        return schedule.copy(slot, None) if slot in taken else slot
    file = schedule.on_disk(value, sharding)
    if file in taken or file.within or not file.is_sharded_as(sharding):
        file = File(file.shape, file.dtype, sharding)
        schedule.fill(file, value)
    return file
