"""A tree on the host, and how the processes together write it into a directory."""

import contextlib
import dataclasses
import secrets
from collections.abc import Mapping

import jax
import orbax.checkpoint as ocp

from zero_jax._core.processes import first_difference, from_each, is_own, is_primary, together
from zero_jax._core.trees import PyTree
from zero_jax._optim.belonging import check_belongs
from zero_jax.checkpoint import _files, _manifest, _reading, _writing
from zero_jax.checkpoint._contents import Contents
from zero_jax.checkpoint._files import Location
from zero_jax.checkpoint._manifest import Manifest

# A large state on a slow disk can need hours. A process that dies is noticed long before.
_TIMEOUT_MS = 6 * 60 * 60 * 1000


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A tree that every process has found fit to save, with this one's shards on the host."""

    manifest: Manifest
    arrays: Mapping[str, _writing.Shards]

    @classmethod
    def of(cls, tree: PyTree, in_background: bool) -> "Snapshot":
        with together():
            contents = Contents(tree)
            contents.check_can_be_saved()
            check_belongs(tree, tree)
            arrays = _writing.to_host(contents)
            if in_background:
                _writing.check_room(arrays.values())
        own = {name: x for name, x in contents.values.items() if is_own(x) and x.dtype.itemsize}
        if name := first_difference({**contents.manifest.leaves, **own}):
            raise ValueError(
                f"{name!r} is not the same in every process, and a checkpoint holds one value. "
                "To keep each one's, gather them with `multihost_utils.process_allgather`."
            )
        # A name of their own lets the arrays lie beside those that they are to replace.
        directory = f"arrays-{from_each(secrets.token_hex(4))[0]}"
        return cls(dataclasses.replace(contents.manifest, directory=directory), arrays)

    def write(self, directory: Location) -> None:
        """Once this returns in the first process, `directory` holds a checkpoint that opens.

        It uses no device and no Python thread pool, so it can run beside training, and after the
        main thread has ended.
        """
        try:
            self._write_shards(directory)
        finally:
            _writing.release(self.arrays.values())
            self.barrier("written")
        if is_primary():
            _collect_receipts(directory)
            self._finish(directory)

    def barrier(self, stage: str) -> None:
        key = f"zero_jax/{self.manifest.directory}/{stage}"
        ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=_TIMEOUT_MS)

    def _write_shards(self, directory: Location) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        # Made first, so that it is gone if anything has cleared the directory in the meantime.
        unsigned = directory / f"writing-{jax.process_index()}"
        unsigned.write_text("")
        if self.arrays:
            (directory / self.manifest.directory).mkdir(exist_ok=True)
            _writing.write(directory / self.manifest.directory, self.arrays)
        unsigned.rename(_receipt(directory, jax.process_index()))

    def _finish(self, directory: Location) -> None:
        manifest, arrays = self.manifest, directory / self.manifest.directory
        if self.arrays:
            _writing.merge(arrays, self.arrays)
            manifest = dataclasses.replace(manifest, files=dict(_files.sizes(arrays)))
            _reading.check_opens(directory, manifest)
        try:
            _manifest.write(directory, manifest)
            _files.verify(arrays, _manifest.read(directory).files)
        except Exception:
            with contextlib.suppress(OSError):
                (directory / _manifest.FILE).unlink()  # It would say that all is well.
            raise


def _receipt(directory: Location, process: int) -> Location:
    return directory / f"receipt-{process}"


def _collect_receipts(directory: Location) -> None:
    for process in range(jax.process_count()):
        if not _receipt(directory, process).exists():
            raise OSError(
                f"The shards of process {process} did not arrive. Either it failed to write them, "
                "or the directory is not on a file system that all processes share."
            )
        _receipt(directory, process).unlink()
