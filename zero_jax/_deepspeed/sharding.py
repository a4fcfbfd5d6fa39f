"""Reads `zero_optimization`."""

import dataclasses

from zero_jax._deepspeed import auto, keys, kinds, offload
from zero_jax._deepspeed.section import Section, convert

_NO_CAP = 2**62  # DeepSpeed prints its default, which is no cap, as sys.maxsize.


@dataclasses.dataclass(frozen=True)
class Sharding:
    """What is sharded, over how many devices, and how it travels.

    Attributes:
      shard_size: How many consecutive devices share one copy of the state. With MiCS, not all.
      secondary_size: How many of those the backward pass gathers from (hpZ), or None for all.

    The rest are the options of `Zero`.
    """

    stage: int
    shard_size: int
    secondary_size: int | None = None
    offload: str | None = None
    offload_dir: str | None = None
    min_size: int = 0
    quantize_weights: str | None = None
    quantize_grads: str | None = None


def read(root: Section, devices: int) -> tuple[Sharding, list[str]]:
    """Returns the settings, and the names of the section's keys."""
    if isinstance(on := root.raw("zero_optimization"), bool):  # The oldest form.
        return Sharding(int(on), devices), []
    zero = root.section("zero_optimization")
    stage = zero.get("stage", kinds.integer(0, 3), 0) or 0
    zero.ignore_all(keys.ZERO_IGNORED)
    zero.refuse_all(keys.ZERO_REFUSED)
    if "zenflow" in zero:  # Even an empty section switches it on.
        raise zero.refuse("zenflow", "Every weight is updated at every step. Remove it.")

    def switch(key: str) -> bool:
        on = zero.get(key, kinds.flag, False, fill=False)
        if on and stage < 3:
            zero.ignore(key, keys.NEEDS_STAGE_3)
        return on and stage == 3

    shard_size = _group(zero, "mics_shard_size", stage, devices, least=1) or devices
    tier, folder = offload.read(zero, stage)
    sharding = Sharding(
        stage=stage,
        shard_size=shard_size,
        secondary_size=_group(zero, "zero_hpz_partition_size", stage, shard_size, least=2),
        offload=tier,
        offload_dir=folder,
        min_size=_min_size(zero, stage),
        quantize_weights="int8" if switch("zero_quantized_weights") else None,
        quantize_grads="int4" if switch("zero_quantized_gradients") else None,
    )
    zero.close()
    return sharding, zero.names()


def _group(zero: Section, key: str, stage: int, devices: int, least: int) -> int | None:
    """The size of the groups that a key divides the devices into, or None if below `least`."""
    size = zero.get(key, kinds.integer(-1), 0, fill=0)
    if size < least:
        return None
    if stage < 3 or size == devices:
        zero.ignore(
            key, keys.NEEDS_STAGE_3 if stage < 3 else f"One group holds all {size} devices."
        )
        return None
    if devices % size:
        divisors = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise ValueError(
            f"{zero.name(key)} is {size}, which does not divide the {devices} devices that share "
            f"the params. Use one of {divisors}."
        )
    return size


def _min_size(zero: Section, stage: int) -> int:
    key, cap_key = (
        zero.spelling(f"stage3_{name}_persistence_threshold", f"{name}_persistence_threshold")
        for name in ("param", "model")
    )
    if stage < 3:
        zero.ignore_all(dict.fromkeys([key, cap_key], keys.NEEDS_STAGE_3))
        return 0
    # A leaf that is replicated here has replicated state too. So where the config names no
    # threshold, sharding everything is what stays within DeepSpeed's memory.
    fill, keywords = -1, zero.keywords
    if (
        auto.is_auto(zero.raw(key))
        and key not in keywords.given
        and "hidden_size" in keywords.given
    ):
        fill = 10 * convert(keywords.take("hidden_size"), kinds.integer(1), "hidden_size=")
    threshold = zero.get(key, kinds.integer(0), -1, fill=fill)
    if threshold < 0:
        zero.ignore(key, 'Without hidden_size=, "auto" shards every weight.')
    if zero.get(cap_key, kinds.integer(0), _NO_CAP, fill=_NO_CAP) < _NO_CAP:
        zero.ignore(key, f"Every weight is sharded, so as to stay under {cap_key}.")
        return 0
    return threshold + 1 if threshold > 0 else 0
