"""The training problem that every contender solves, in NumPy."""

import dataclasses
from typing import NamedTuple

import numpy as np

OURS, QUANTIZED, PLAIN, ALONE = "zero_jax", "zero_jax, ZeRO++", "plain jit", "no communication"
KEPT = "zero_jax, weights kept"
DEEPSPEED, FSDP2 = "DeepSpeed", "FSDP2"
PEERS = {DEEPSPEED: "deepspeed", FSDP2: "torch"}  # With the module that each needs.

LEARNING_RATE, BETAS, ADAM_EPSILON, WEIGHT_DECAY, MAX_NORM = 3e-4, (0.9, 0.95), 1e-8, 0.1, 1.0
HEAD_SIZE, NORM_EPSILON = 64, 1e-6
FREQUENCIES = tuple(10_000 ** (-2 * i / HEAD_SIZE) for i in range(HEAD_SIZE // 2))


@dataclasses.dataclass(frozen=True)
class Problem:
    """A Llama with untied embeddings, and `rows` sequences of `length` tokens on each device."""

    layers: int = 4
    width: int = 512
    hidden: int = 1408
    vocabulary: int = 8192
    rows: int = 4
    length: int = 128

    head_size, frequencies, epsilon, tied = HEAD_SIZE, FREQUENCIES, NORM_EPSILON, False
    learning_rate = LEARNING_RATE

    @property
    def heads(self) -> int:
        return self.width // HEAD_SIZE

    @property
    def key_value_heads(self) -> int:
        return self.heads

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The weights by their Flax paths. A kernel is (inputs, outputs)."""
        width, hidden = self.width, self.hidden
        layer = {
            "input_layernorm/scale": (width,),
            **{f"self_attn/{name}_proj/kernel": (width, width) for name in "qkvo"},
            "post_attention_layernorm/scale": (width,),
            "mlp/gate_proj/kernel": (width, hidden),
            "mlp/up_proj/kernel": (width, hidden),
            "mlp/down_proj/kernel": (hidden, width),
        }
        return {
            "embed_tokens/embedding": (self.vocabulary, width),
            **{f"layers_{i}/{name}": s for i in range(self.layers) for name, s in layer.items()},
            "norm/scale": (width,),
            "lm_head/kernel": (width, self.vocabulary),
        }

    def weights(self) -> dict[str, np.ndarray]:
        random = np.random.default_rng(0)
        return {
            name: _truncated(0.02 * random.standard_normal(shape, np.float32))
            if len(shape) > 1
            else np.ones(shape, np.float32)
            for name, shape in self.shapes().items()
        }

    def tokens(self, step: int, device: int) -> np.ndarray:
        """Each device's own rows. Low tokens are more common, so that the loss has room to fall."""
        uniform = np.random.default_rng([step, device]).random((self.rows, self.length + 1))
        return (self.vocabulary**uniform - 1).astype(np.int32)


class Entry(NamedTuple):
    """A contender and how it trains."""

    contender: str
    stage: int
    dtype: str


def _truncated(x: np.ndarray) -> np.ndarray:
    """To bfloat16's values, so that every contender's masters start out equal."""
    return (x.view(np.uint32) & 0xFFFF0000).view(np.float32)
