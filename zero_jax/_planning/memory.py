"""The peak memory of a compiled step."""

import dataclasses
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Memory:
    """The bytes on each device at a step's peak, as its compiler assigns them.

    Attributes:
      arguments: The params, the optimizer's state and the batch.
      outputs: The results that take no donated argument's place.
      temporaries: Gradients, activations and gathered weights.
      code: The program itself.
      host: The offloaded arguments, which are not part of the above.
      host_temporaries: Offloaded gradients and activations, and the offloaded results that take no
        argument's place. The CPU's compiler counts these among `temporaries` and `outputs`.
    """

    arguments: int
    outputs: int
    temporaries: int
    code: int
    host: int
    host_temporaries: int

    @classmethod
    def of(cls, compiled: jax.stages.Compiled, offloaded: int) -> "Memory":
        stats: Any = compiled.memory_analysis()
        # The CPU's compiler counts host memory among the device's.
        counted_twice = 0 if stats.host_argument_size_in_bytes else offloaded
        return cls(
            stats.argument_size_in_bytes - counted_twice,
            stats.output_size_in_bytes - stats.alias_size_in_bytes,
            stats.temp_size_in_bytes,
            stats.generated_code_size_in_bytes,
            stats.host_argument_size_in_bytes + counted_twice,
            stats.host_temp_size_in_bytes
            + stats.host_output_size_in_bytes
            - stats.host_alias_size_in_bytes,
        )

    @property
    def peak(self) -> int:
        return self.arguments + self.outputs + self.temporaries + self.code
