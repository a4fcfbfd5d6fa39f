"""When each array is last used, and so what can be donated, overwritten and released."""

import collections
from collections.abc import Collection, Hashable, Sequence

from zero_jax._driver.tasks import File, Launch, Read, Slot, Task, Transfer, Write

# Donating a smaller array is not worth compiling a program twice, with it and without.
MIN_DONATED_BYTES = 2**20

Region = tuple[tuple[int, int], ...]


def slots_of(task: Task) -> list[Slot]:
    return [*task.inputs, *task.outputs] if isinstance(task, Launch) else [task.slot]


def donate_slots(tasks: Sequence[Task], kept: Collection[Slot | File]) -> None:
    """Has each launch donate the inputs that it is the last to use, if results fit in them."""
    last = {slot: task for task in tasks for slot in slots_of(task)}
    # The disk may still be reading from one of these, and on the CPU XLA would copy the others.
    shared = {*kept, *(task.slot for task in tasks if isinstance(task, Transfer))}
    for task in tasks:
        if not isinstance(task, Launch):
            continue
        wanted, uses = collections.Counter(task.program.out_types), collections.Counter(task.inputs)
        for i, slot in enumerate(task.inputs):
            is_spent = last[slot] is task and slot not in shared and uses[slot] == 1
            is_large = slot.type.size * slot.type.dtype.itemsize >= MIN_DONATED_BYTES
            if is_spent and is_large and wanted[slot.type]:
                wanted[slot.type] -= 1
                task.donated += (i,)


def share_files(
    tasks: Sequence[Task], arguments: Collection[File], kept: Collection[Slot | File]
) -> dict[File, File]:
    """For each outermost file, the first of those whose space it takes over.

    It may take that of a file that is still being read, if it overwrites each region only after
    the last read of it. So an update and a sum over micro-batches are both in place.
    """
    uses: dict[File, list[tuple[int, Region, bool]]] = {file: [] for file in arguments}
    for time, task in enumerate(tasks):
        if isinstance(task, Transfer):
            file, box = task.file.outermost, task.file.locate(task.box)
            region = tuple((part.start, part.stop) for part in box)
            uses.setdefault(file, []).append((time, region, isinstance(task, Read)))

    def can_follow(old: File, written: dict[Region, int], start: int) -> bool:
        for time, region, is_read in reversed(uses[old]):
            if time < start:
                break
            if not is_read or written.get(region, -1) < time:
                return False
        return True

    homes: dict[File, File] = {}
    free: dict[Hashable, list[File]] = collections.defaultdict(list)
    for file, used in uses.items():
        alike, homes[file] = free[file.shape, file.dtype, file.shard_shape], file
        if file not in arguments:
            written = {region: time for time, region, is_read in used if not is_read}
            fitting = [
                old
                for old in alike
                if old.is_sharded_as(file.sharding) and can_follow(old, written, used[0][0])
            ]
            # Results stay where the arguments were, and temporaries apart from both.
            fitting.sort(key=lambda old: (homes[old] in arguments) != (file in kept))
            if fitting:
                homes[file] = homes[fitting[0]]
                alike.remove(fitting[0])
        if file not in kept:
            alike.append(file)
    return homes


def releases(tasks: Sequence[Task], kept: Collection[Slot | File]) -> list[list[Slot]]:
    """For each task, the slots that no later one uses."""
    last = {slot: time for time, task in enumerate(tasks) for slot in slots_of(task)}
    found: list[list[Slot]] = [[] for _ in tasks]
    for slot, time in last.items():
        if slot not in kept:
            found[time].append(slot)
    return found


def reads_in_order(tasks: Sequence[Task]) -> list[tuple[Read, int]]:
    """Each read, with the number of writes up to the last that it depends on."""
    count, reads = 0, []
    latest: dict[File, int] = {}
    for task in tasks:
        if isinstance(task, Write):
            latest[task.file.outermost] = count = count + 1
        elif isinstance(task, Read):
            reads.append((task, latest.get(task.file.outermost, 0)))
    return reads
