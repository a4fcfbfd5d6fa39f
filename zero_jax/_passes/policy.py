"""The policy of the checkpoints that `fit_activations` writes, which `gather_at_use` can read."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.ad_checkpoint import Offloadable, Recompute, Saveable
from jax.extend.core import Primitive, primitives

SAVED, OFFLOADED = "zero_saved", "zero_offloaded"
# What a tile saves, and the checkpoint around its loop makes again.
SAVED_BY_TILE = "zero_saved_by_tile"

# A region that reads no more matrices than this counts as one layer, and may hold them all. An
# LSTM has 8, and a transformer's decoder block with cross-attention and a gated MLP has 11.
MATRICES_IN_A_LAYER = 12


@dataclasses.dataclass(frozen=True)
class Policy:
    """Saves or offloads the activations with those names, and whatever the user's own policy does.

    Attributes:
      holds_weights: Whether the backward pass reads the weights that the recomputation gathered.
      own: The user's policy.
    """

    holds_weights: bool
    own: Callable[..., Any] | None = None

    def __call__(self, primitive: Primitive, *avals: Any, **params: Any) -> Any:
        name = params["name"] if primitive is primitives.name_p else None
        if name == OFFLOADED:
            return Offloadable(src="device", dst="pinned_host")
        if name == SAVED:
            return Saveable
        return self.own(primitive, *avals, **params) if self.own else Recompute
