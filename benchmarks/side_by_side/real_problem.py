"""The real work: a pretrained Llama on real text, and what a contender may do to save memory."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

# A rate for fine-tuning, yet enough to move weights that are rounded to bfloat16.
LEARNING_RATE = 1e-4


@dataclasses.dataclass(frozen=True)
class RealProblem:
    """A model's folder and sizes, a file of token ids, and the rows of each device."""

    folder: str
    text: str
    vocabulary: int
    layers: int
    width: int
    hidden: int
    heads: int
    key_value_heads: int
    head_size: int
    frequencies: Sequence[float]
    epsilon: float
    tied: bool
    devices: int
    rows: int
    length: int

    learning_rate = LEARNING_RATE

    def tokens(self, step: int, device: int) -> np.ndarray:
        """The text in order. It starts again when it ends."""
        count = self.rows * (self.length + 1)
        places = (step * self.devices + device) * count + np.arange(count)
        return np.load(self.text).take(places, mode="wrap").reshape(self.rows, -1).astype(np.int32)

    def flops_a_token(self) -> int:
        """What training needs: no recomputation, and only the causal half of attention."""
        attention = 2 * (self.heads + self.key_value_heads) * self.head_size
        matrices = self.width * (self.layers * (attention + 3 * self.hidden) + self.vocabulary)
        return 6 * (matrices + self.layers * self.heads * self.head_size * self.length)


class Savings(NamedTuple):
    """How a contender saves memory. The defaults save none.

    Attributes:
      checkpointed: How many of a peer's layers are recomputed in the backward pass.
      reshards: Whether a peer drops gathered weights between the passes.
      tiles_loss: Whether a peer has DeepSpeed's tiled loss, which repeats no FLOPs.
      tiles_mlp: Whether a peer has DeepSpeed's tiled MLP.
      compiles: Whether a peer has `torch.compile`.
      heap: What the C library does with a freed array. "kept" is the fastest, as on an
        accelerator, and "returned" takes the least memory.
      reserve: The bytes of the cap that zero_jax leaves to the compiler and the runtime.
    """

    checkpointed: int = 0
    reshards: bool = False
    tiles_loss: bool = False
    tiles_mlp: bool = False
    compiles: bool = True
    heap: Literal["usual", "kept", "returned"] = "usual"
    reserve: int = 0
