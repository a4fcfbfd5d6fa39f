"""The calls that users make."""

import os

from zero_jax._core.trees import PyTree
from zero_jax.checkpoint import _reading
from zero_jax.checkpoint._handler import Restore, Save
from zero_jax.checkpoint._saving import PendingSave, exclusive_call

__all__ = ["Restore", "Save", "restore", "save", "save_async"]


def save(path: str | os.PathLike[str], tree: PyTree, *, overwrite: bool = False) -> None:
    """Saves a tree with its true shapes, so that it can be restored in any layout.

    The checkpoint appears whole or not at all. With several processes, all make this call with a
    path on a file system that they share, and each writes only its own shards.

    Args:
      path: A new or empty directory.
      tree: Any tree of arrays, random keys, Python numbers and strings: params, optimizer state, a
        `TrainState`, nnx modules and optimizers. A function that a module holds is not saved.
      overwrite: Whether to replace a checkpoint at `path`. It stays until the new one is whole.

    Raises:
      FileExistsError: If something is at `path` already.
      OSError: If writing fails, as on a full disk. Nothing that existed has then changed.

    Examples:
      >>> import tempfile
      >>> from zero_jax import checkpoint
      >>> params = zero.shard({"w": jnp.arange(16.0)})
      >>> like = zero_jax.Zero(stage=1).shard(jax.eval_shape(lambda: params))
      >>> with tempfile.TemporaryDirectory() as path:
      ...     checkpoint.save(path, params)
      ...     restored = checkpoint.restore(path, like)
      >>> print(restored["w"][:4], restored["w"].is_fully_replicated)
      [0. 1. 2. 3.] True
    """
    with exclusive_call("save", path) as location:
        PendingSave(location, tree, overwrite, in_background=False).result()


def save_async(
    path: str | os.PathLike[str], tree: PyTree, *, overwrite: bool = False
) -> PendingSave:
    """As `save`, but returns once the shards are on the host, when `tree` may be donated.

    Arrays on disk stay there, and their files are kept until they have been saved.

    Returns:
      An object whose `result()` waits for the checkpoint and raises any error. If it has not been
      called, the next save or restore calls it. The program does not end before the save does.
    """
    with exclusive_call("save", path) as location:
        return PendingSave(location, tree, overwrite, in_background=True)


def restore(path: str | os.PathLike[str], like: PyTree, *, partial: bool = False) -> PyTree:
    """Returns a saved tree in the layout of `like`, each process loading only its own shards.

    Args:
      path: The checkpoint's directory.
      like: A tree with the structure, shapes and dtypes that were saved, at any stage and on any
        mesh. It is not changed. `zero.shard(jax.eval_shape(...))` makes one that takes no memory.
      partial: Whether `like` may leave out some of what was saved, such as the optimizer's state.

    Raises:
      FileNotFoundError: If there is no checkpoint at `path`.
      ValueError: If it is damaged, has a newer format or does not match `like`.
    """
    with exclusive_call("restore", path) as location:
        return _reading.restore(location, like, partial)
