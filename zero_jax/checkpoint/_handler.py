"""The checkpoint as an item of Orbax, for its `Checkpointer` and `CheckpointManager`."""

import asyncio
import dataclasses
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from zero_jax._padding import Shape
from zero_jax._processes import first_difference, from_each, is_own, is_primary, together
from zero_jax._trees import PyTree
from zero_jax.checkpoint import _arrays, _files, _manifest
from zero_jax.checkpoint._contents import Contents
from zero_jax.checkpoint._manifest import ArrayType, Manifest
from zero_jax.checkpoint._matching import check_fits


@dataclasses.dataclass(frozen=True)
class Checked:
    """A tree that every process has found fit to save.

    Attributes:
      manifest: Its description, as yet without files.
      arrays: The arrays to write.
      padded: The true shapes of those that have padding.
    """

    manifest: Manifest
    arrays: Mapping[str, Any]
    padded: Mapping[str, Shape]

    @classmethod
    def of(cls, tree: PyTree) -> "Checked":
        with together():
            contents = Contents(tree)
            contents.check_can_be_saved()
            if not contents.values:
                raise ValueError(f"This {type(tree).__name__} has no leaves to save.")
        manifest, arrays = contents.manifest, _arrays.to_store(contents)
        own = {name: x for name, x in arrays.items() if is_own(x)}
        if name := first_difference({**manifest.leaves, **own}):
            raise ValueError(
                f"{name!r} is not the same in every process, and a checkpoint holds one value. "
                "To keep each one's, gather them with `multihost_utils.process_allgather`."
            )
        padded = {
            name: x.shape
            for name, x in manifest.leaves.items()
            if isinstance(x, ArrayType) and x.shape != contents.values[name].shape
        }
        # A name of its own, so that no straggling write of a failed save can land among these.
        directory = f"arrays-{from_each(secrets.token_hex(4))[0]}"
        return cls(dataclasses.replace(manifest, directory=directory), arrays, padded)


class Handler(ocp.AsyncCheckpointHandler):
    """Writes the arrays with Orbax's own handler, and a manifest beside them."""

    def __init__(self) -> None:
        # A manager shares one handler among its items.
        self._unfinished: dict[epath.Path, tuple[Manifest, Mapping[str, Shape], bool]] = {}

    @classmethod
    def typestr(cls) -> str:
        return "zero_jax.checkpoint"

    async def async_save(self, directory: epath.Path, args: "Save") -> list[ocp.Future]:
        tree = args.tree if isinstance(args.tree, Checked) else Checked.of(args.tree)
        if is_primary():
            self._unfinished[directory] = tree.manifest, tree.padded, bool(tree.arrays)
        arrays = directory / tree.manifest.directory
        writes = await _arrays.start_writing(arrays, tree.arrays) if tree.arrays else []
        receipt = _write_receipt(directory, arrays, writes)
        return [ocp.future.CommitFutureAwaitingContractedSignals(receipt)]

    def save(self, directory: epath.Path, args: "Save") -> None:
        for future in asyncio.run(self.async_save(directory, args)):
            future.result()

    def finalize(self, directory: epath.Path) -> None:
        manifest, padded, has_arrays = self._unfinished.pop(directory)
        arrays, known = directory / manifest.directory, _collect_receipts(directory)
        if has_arrays:
            _arrays.finish_writing(arrays, padded)
        files = _files.take_inventory(arrays, known=known)
        for name in files.keys() - known.keys():
            _files.flush(arrays / name)
        _manifest.write(directory, dataclasses.replace(manifest, files=files))

    def restore(self, directory: epath.Path, args: "Restore") -> PyTree:
        with together():
            saved, like = _manifest.read(directory), Contents(args.like)
            check_fits(directory, saved, like, args.partial)
            _files.verify(directory / saved.directory, saved.files)
        with together():
            return like.rebuild(_arrays.read(directory / saved.directory, saved, like))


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
    return directory / f"receipt-{process}.json"


async def _write_receipt(
    directory: epath.Path, arrays: epath.Path, writes: Sequence[ocp.Future]
) -> None:
    """Tells the first process that this one has written its shards, and with what checksums."""
    for write in writes:
        write.result()
    files = _files.take_inventory(arrays, f"ocdbt.process_{ocp.multihost.process_index()}")
    _receipt(directory, jax.process_index()).write_text(json.dumps(files))


def _collect_receipts(directory: epath.Path) -> _files.Inventory:
    files: dict[str, tuple[int, int]] = {}
    for process in range(jax.process_count()):
        receipt = _receipt(directory, process)
        if not receipt.exists():
            raise OSError(
                f"The shards of process {process} did not arrive. Either it failed to write them, "
                "or the directory is not on a file system that all processes share."
            )
        files |= json.loads(receipt.read_text())
        receipt.unlink()
    return files
