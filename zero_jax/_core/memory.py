"""The tiers of memory in which an array can be kept between steps, and moves between them."""

import enum
from typing import Any

import jax


class Tier(enum.Enum):
    """Its value is the memory space by which an array's type shows it."""

    DEVICE = jax.memory.Space.Device
    HOST = jax.memory.Space.Host


def is_offloaded(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == Tier.HOST.value


def tier_of(x: Any) -> Tier:
    return Tier.HOST if is_offloaded(x) else Tier.DEVICE


def move(x: Any, tier: Tier) -> Any:
    return x if tier_of(x) is tier else jax.device_put(x, tier.value)


def to_device(x: Any) -> Any:
    """Fetches an offloaded array, and returns anything else as it is."""
    return move(x, Tier.DEVICE)
