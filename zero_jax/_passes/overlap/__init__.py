"""Decides when weights and gradients travel, and which of them travel together.

Gather at use leaves a program with one collective at each use. These passes rewrite it once it has
been differentiated, when the order of all its uses is known. They never change a value.
"""

from zero_jax._passes.overlap.inline import scheduled, with_shared_gathers
from zero_jax._passes.scheduled import call_with_shard_maps_unchecked, program_of

__all__ = ["call_with_shard_maps_unchecked", "program_of", "scheduled", "with_shared_gathers"]
