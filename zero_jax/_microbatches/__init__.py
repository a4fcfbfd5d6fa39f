"""Gradient accumulation that changes memory, and not the answer."""

from zero_jax._microbatches.accumulation import Accumulation
from zero_jax._microbatches.rules import rules_in
from zero_jax._microbatches.split import check_whole_batch

__all__ = ["Accumulation", "check_whole_batch", "rules_in"]
