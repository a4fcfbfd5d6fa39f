"""Finds the kernels that the compiler would have to partition, without importing Pallas."""

import functools
import sys
from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn

from zero_jax._jaxpr.backward import is_fragile
from zero_jax._jaxpr.frames import JAX_FOLDER
from zero_jax._jaxpr.primitives import operation_of
from zero_jax._jaxpr.subjaxprs import (
    CUSTOM_DERIVATIVES,
    Construct,
    bodies,
    construct_of,
    inner_jaxprs,
)
from zero_jax._passes.kernels.derivatives import Rules

_KERNELS = ("pallas_call", "core_map", "mpmd_map")
# What is within these already runs on one device's arrays.
_PARTITIONED = ("shard_map", "custom_partitioning")


def may_have_kernels() -> bool:
    return "jax.experimental.pallas" in sys.modules


class Finder:
    """Remembers what it has read, so that a function that is called often is read once."""

    def __init__(self) -> None:
        self.rules = functools.cache(Rules)
        self.in_jaxpr = functools.cache(lambda jaxpr: any(map(self.in_equation, jaxpr.eqns)))
        self._kernels = functools.cache(
            lambda jaxpr: [kernel for eqn in jaxpr.eqns for kernel in self.kernels(eqn)]
        )

    def kernels(self, eqn: JaxprEqn) -> Iterator[JaxprEqn]:
        """The kernels that an equation runs, not counting those of its derivative."""
        if eqn.primitive.name in _KERNELS:
            yield eqn
        for jaxpr in _within(eqn):
            yield from self._kernels(jaxpr)

    def in_equation(self, eqn: JaxprEqn) -> bool:
        """Whether an equation or its derivative runs a kernel."""
        if eqn.primitive.name in _KERNELS or any(map(self.in_jaxpr, _within(eqn))):
            return True
        if construct_of(eqn) not in CUSTOM_DERIVATIVES or not bodies(eqn) or _is_jaxs_own(eqn):
            return False
        if is_fragile(eqn):  # Its rule can be read only once it is differentiated.
            return True
        try:
            traced = self.rules(eqn).jaxprs()
        except Exception:  # The rule may never be needed. If it is, it raises this again.
            return False
        return any(self._kernels(rule.jaxpr) for rule in traced)


def _is_jaxs_own(eqn: JaxprEqn) -> bool:
    """Whether it is a `custom_jvp` such as `relu`. Models have many, and their rules are plain."""
    file = bodies(eqn)[0].jaxpr.jaxpr.debug_info.func_filename or ""
    return construct_of(eqn) is Construct.CUSTOM_JVP and file.startswith(JAX_FOLDER)


def _within(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    if eqn.primitive.name not in _KERNELS and operation_of(eqn) not in _PARTITIONED:
        yield from inner_jaxprs(eqn)
