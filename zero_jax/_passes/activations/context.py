"""What the passes on activations are told about a call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zero_jax._core.mesh import Axes
from zero_jax._passes.activations.facts import Facts


class WeightBytes(NamedTuple):
    """What a weight adds to a device's temporaries.

    Attributes:
      is_gathered: Whether each use makes a whole copy, from shards or from the host.
      gradient: The bytes of its reduced gradient, or 0 if it has none.
      whole: The bytes that it takes if it is gathered once for the step, or 0 if it may not be.
      is_reread: Whether a forward pass reads it many times, as in sampling.
      regroups: Whether its first dimension can be split in two with no copy.
    """

    is_gathered: bool
    gradient: int
    whole: int = 0
    is_reread: bool = False
    regroups: bool = False


class ActivationContext(NamedTuple):
    """A call, and the memory that it may spend. All positions are among the program's inputs.

    Attributes:
      axes: The mesh and its roles.
      facts: About each input.
      weights: For each weight.
      reduce_dtype: The dtype of unreduced gradients.
      budget: The bytes of temporaries on each device, or None for no limit.
      is_strict: Whether a budget that cannot be met is an error.
      has_backward: Whether the program is differentiated.
      reserved: The part of the budget that the caller holds meanwhile.
      repeats: How many times in a step the program runs.
      has_aux: Whether only its first output is differentiated.
    """

    axes: Axes
    facts: Sequence[Facts]
    weights: Mapping[int, WeightBytes]
    reduce_dtype: np.dtype
    budget: int | None = None
    is_strict: bool = False
    has_backward: bool = True
    reserved: int = 0
    repeats: int = 1
    has_aux: bool = False
