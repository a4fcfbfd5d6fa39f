"""The checkpoint as an item of Orbax, for its `Checkpointer` and `CheckpointManager`."""

import asyncio
import concurrent.futures
import dataclasses
import secrets
from collections.abc import Mapping, Sequence

import jax
import orbax.checkpoint as ocp
from etils import epath

from zero_jax._processes import first_difference, from_each, is_own, is_primary, together
from zero_jax._trees import PyTree
from zero_jax.checkpoint import _files, _manifest, _reading, _writing
from zero_jax.checkpoint._contents import Contents
from zero_jax.checkpoint._manifest import Manifest
from zero_jax.checkpoint._matching import check_fits


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A tree that every process has found fit to save, with this one's shards on the host."""

    manifest: Manifest
    arrays: Mapping[str, _writing.Shards]

    @classmethod
    def of(cls, tree: PyTree) -> "Snapshot":
        with together():
            contents = Contents(tree)
            contents.check_can_be_saved()
            arrays = _writing.to_host(contents)
        own = {name: x for name, x in contents.values.items() if is_own(x)}
        if name := first_difference({**contents.manifest.leaves, **own}):
            raise ValueError(
                f"{name!r} is not the same in every process, and a checkpoint holds one value. "
                "To keep each one's, gather them with `multihost_utils.process_allgather`."
            )
        # A name of their own lets the arrays lie beside those that they are to replace.
        directory = f"arrays-{from_each(secrets.token_hex(4))[0]}"
        return cls(dataclasses.replace(contents.manifest, directory=directory), arrays)


class Handler(ocp.AsyncCheckpointHandler):
    """Writes the arrays as an Orbax tree, and a manifest beside them."""

    def __init__(self) -> None:
        # A manager shares one handler among its items.
        self._unfinished: dict[epath.Path, Manifest] = {}

    @classmethod
    def typestr(cls) -> str:
        return "zero_jax.checkpoint"

    async def async_save(self, directory: epath.Path, args: "Save") -> list[ocp.Future]:
        tree = args.tree if isinstance(args.tree, Snapshot) else Snapshot.of(args.tree)
        if is_primary():
            self._unfinished[directory] = tree.manifest
        arrays = directory / tree.manifest.directory
        writes = await _writing.start(arrays, tree.arrays) if tree.arrays else []
        return [ocp.future.CommitFutureAwaitingContractedSignals(_sign(directory, writes))]

    def save(self, directory: epath.Path, args: "Save") -> None:
        with concurrent.futures.ThreadPoolExecutor() as pool:  # A notebook's loop is running.
            futures = pool.submit(asyncio.run, self.async_save(directory, args)).result()
        for future in futures:
            future.result()

    def finalize(self, directory: epath.Path) -> None:
        manifest = self._unfinished.pop(directory)
        _collect_receipts(directory)
        arrays = directory / manifest.directory
        if arrays.exists():
            _writing.finish(arrays)
            manifest = dataclasses.replace(manifest, files=dict(_files.sizes(arrays)))
            _files.flush(arrays / "_METADATA")  # TensorStore has flushed its own files.
            _files.flush(arrays)
        _manifest.write(directory, manifest)

    def restore(self, directory: epath.Path, args: "Restore") -> PyTree:
        with together():
            saved, like = _manifest.read(directory), Contents(args.like)
            check_fits(directory, saved, like, args.partial)
            _files.verify(directory / saved.directory, saved.files)
        with together():
            return like.rebuild(_reading.read(directory / saved.directory, saved, like))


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
      partial: Likewise.
    """

    like: PyTree
    partial: bool = dataclasses.field(default=False, kw_only=True)


def _receipt(directory: epath.Path, process: int) -> epath.Path:
    return directory / f"receipt-{process}"


async def _sign(directory: epath.Path, writes: Sequence[ocp.Future]) -> None:
    """Tells the first process that this one has written its shards."""
    try:
        for write in writes:
            write.result()
    except ValueError as error:
        raise _files.not_saved(error, directory) from error
    _receipt(directory, jax.process_index()).write_text("")


def _collect_receipts(directory: epath.Path) -> None:
    for process in range(jax.process_count()):
        if not _receipt(directory, process).exists():
            raise OSError(
                f"The shards of process {process} did not arrive. Either it failed to write them, "
                "or the directory is not on a file system that all processes share."
            )
        _receipt(directory, process).unlink()
