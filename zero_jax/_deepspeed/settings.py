"""Turns a config into plain values for a number of devices, which need not be present."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zero_jax._deepspeed import (
    auto,
    batch,
    files,
    keys,
    kinds,
    optimizers,
    precision,
    schedules,
    sharding,
)
from zero_jax._deepspeed.section import Section


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that a config says, checked and with nothing left open.

    Attributes:
      max_norm: What to clip the gradient's norm to, or None.
      optimizer: The config's optimizer, or None if it has none.
      scheduler: The config's scheduler, or None if it has none.
      lr: The rate that the scheduler starts from, or None if nothing gives one.
      ignored: For each key or keyword argument that has no effect, the reason.
    """

    batch: batch.Batch
    sharding: sharding.Sharding
    precision: precision.Precision
    max_norm: float | None
    optimizer: optimizers.Optimizer | None
    scheduler: schedules.Scheduler | None
    lr: float | None
    ignored: dict[str, str]


def read_settings(
    config: files.Config, devices: int, keywords: Mapping[str, Any] | None = None
) -> Settings:
    """Reads a config as DeepSpeed would on `devices` data-parallel ranks.

    Args:
      config: A path or a dict.
      devices: How many devices split the batch.
      keywords: The values for "auto", by the names that `from_deepspeed` takes.
    """
    values, launch = files.load(config)
    if values.get("gradient_clipping", 0) is None:
        raise ValueError("gradient_clipping is null. Write 0 for none. Without the key it is 1.0.")
    root = Section(values, auto.Keywords(keywords or {}), {})
    root.ignore_all(keys.IGNORED)
    _refuse_what_we_lack(root)
    sizes = batch.read(root, devices)
    shards, zero_keys = sharding.read(root, devices)
    dtypes = precision.read(root, sizes.microbatches)
    max_norm = root.get("gradient_clipping", kinds.number, 1.0) or None
    optimizer = optimizers.read(root)
    scheduler, lr = schedules.read(root, optimizer)
    root.close(lenient=True, elsewhere=zero_keys)
    root.keywords.check()
    ignored = launch.all_ignored(root.ignored, devices) if launch else root.ignored
    ignored = dict(sorted(ignored.items())) | root.keywords.unused()
    return Settings(sizes, shards, dtypes, max_norm, optimizer, scheduler, lr, ignored)


def _refuse_what_we_lack(root: Section) -> None:
    root.refuse_all(keys.REFUSED)
    if root.get("gradient_allreduce_op", kinds.choice(["mean", "sum"]), "mean") == "sum":
        advice = "Remove it, and multiply your loss by the number of devices."
        raise root.refuse("gradient_allreduce_op", advice)
    if root.get("sequence_parallel_size", kinds.integer(1), 1, fill=1) > 1:
        raise root.refuse("sequence_parallel_size", "Remove it, and use zero.ulysses.")
    tensor = root.section("tensor_parallel")
    sizes = [(tensor, "autotp_size"), (tensor, "tp_size"), (tensor.section("tp"), "tp_size")]
    for section, key in sizes:
        if section.get(key, kinds.integer(0), 0, fill=0) > 1:
            advice = 'Remove it, and shard the model over a mesh axis named "model".'
            raise section.refuse(key, advice)
    root.ignore("tensor_parallel", "It is switched off.")
