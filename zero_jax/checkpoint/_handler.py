"""The checkpoint as an item of Orbax's `CheckpointManager`."""

import dataclasses

import orbax.checkpoint as ocp
from etils import epath

from zero_jax._core.trees import PyTree
from zero_jax.checkpoint import _files, _manifest, _reading
from zero_jax.checkpoint._files import Location
from zero_jax.checkpoint._snapshot import Snapshot


class Handler(ocp.AsyncCheckpointHandler):
    """Fills a directory that Orbax creates and commits."""

    @classmethod
    def typestr(cls) -> str:
        return "zero_jax.checkpoint"

    async def async_save(self, directory: epath.Path, args: "Save") -> list[ocp.Future]:
        snapshot, location = Snapshot.of(args.tree, in_background=True), _files.locate(directory)

        async def write() -> None:
            _write(snapshot, location)

        return [ocp.future.CommitFutureAwaitingContractedSignals(write())]

    def save(self, directory: epath.Path, args: "Save") -> None:
        _write(Snapshot.of(args.tree, in_background=False), _files.locate(directory))

    def restore(self, directory: epath.Path, args: "Restore") -> PyTree:
        return _reading.restore(_files.locate(directory), args.like, args.partial)


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    """Has Orbax save as `checkpoint.save` does: `manager.save(step, args=Save(tree))`.

    Attributes:
      tree: As for `checkpoint.save`.
    """

    tree: PyTree


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """Has Orbax restore as `checkpoint.restore` does: `manager.restore(step, args=Restore(like))`.

    Attributes:
      like: As for `checkpoint.restore`.
      partial: As for `checkpoint.restore`.
    """

    like: PyTree
    partial: bool = dataclasses.field(default=False, kw_only=True)


def _write(snapshot: Snapshot, directory: Location) -> None:
    """Fails in every process or in none, since Orbax would wait for one that had failed alone."""
    try:
        try:
            snapshot.write(directory)
        finally:
            snapshot.barrier("finished")
        if not (directory / _manifest.FILE).exists():
            raise OSError("Another process failed to write its part. Its error has the cause.")
    except Exception as error:
        raise _files.not_saved(error, directory) from error
