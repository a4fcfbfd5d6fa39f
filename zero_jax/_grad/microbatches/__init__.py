"""Gradient accumulation that changes memory, and not the answer."""

from zero_jax._grad.microbatches.accumulation import Accumulation
from zero_jax._grad.microbatches.rules import RuleNote
from zero_jax._grad.microbatches.split import check_whole_batch

__all__ = ["Accumulation", "RuleNote", "check_whole_batch"]
