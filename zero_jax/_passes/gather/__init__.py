"""Gather at use: evaluates a jaxpr with each weight gathered only where it is consumed."""

from zero_jax._jaxpr.dimensions import REDUCTIONS
from zero_jax._passes.gather.batch import BatchDims, seed_batch_dims, through_jaxpr
from zero_jax._passes.gather.consume import cut
from zero_jax._passes.gather.fallbacks import (
    AT_USE,
    Fallback,
    fallbacks_in,
    gathers_at_use,
    scopes_in,
)
from zero_jax._passes.gather.interpreter import Interpreter
from zero_jax._passes.gather.lazy import Storage, stored
from zero_jax._passes.gather.lifetime import after_the_rest
from zero_jax._passes.gather.reader import Reader
from zero_jax._passes.gather.vjp import seeds_for

__all__ = [
    "AT_USE",
    "REDUCTIONS",
    "BatchDims",
    "Fallback",
    "Interpreter",
    "Reader",
    "Storage",
    "after_the_rest",
    "cut",
    "fallbacks_in",
    "gathers_at_use",
    "scopes_in",
    "seed_batch_dims",
    "seeds_for",
    "stored",
    "through_jaxpr",
]
