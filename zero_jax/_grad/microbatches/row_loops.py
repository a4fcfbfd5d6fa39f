"""Recognizes the carry of a loop that only adds to it."""

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.primitives import named, operation_of


class _RunningSum(Analysis[int]):
    """Counts how often a value has one carry added to it. Any other use of it counts as two."""

    def constant(self) -> int:
        return 0

    def join(self, a: int, b: int) -> int:
        return a if a == b else 2

    def transfer(self, eqn: JaxprEqn, facts: list[int]) -> list[int]:
        op = operation_of(eqn)
        is_sum = op in named("add convert_element_type") or (op is lax.sub_p and not facts[1])
        return [min(sum(facts) * (1 if is_sum else 2), 2)] * len(eqn.outvars)


def is_running_sum(body: ClosedJaxpr, carry: int, result: int) -> bool:
    return (
        _RunningSum().run(body, [int(i == carry) for i in range(len(body.in_avals))])[result] == 1
    )
