"""What is known about a consumer of weights before it runs."""

from typing import NamedTuple

from jax.sharding import PartitionSpec

from zero_jax._core.mesh import Names
from zero_jax._jaxpr.interpret import Op
from zero_jax._passes.gather.lifetime import Lifetime


class OperandSharding(NamedTuple):
    """How an operand or a result is divided among devices: the mesh axes for each dimension."""

    shape: tuple[int, ...]
    entries: tuple[Names, ...]


class ConsumerSpec(NamedTuple):
    """Everything about a consumer of weights but its arrays.

    Attributes:
      op: The consumer.
      operands: How each operand is divided.
      result: How the result is divided.
      result_type: The result's spec in a program with Explicit types.
      lifetime: How long the gathered weights may live.
    """

    op: Op
    operands: tuple[OperandSharding, ...]
    result: OperandSharding
    result_type: PartitionSpec
    lifetime: Lifetime
