"""The peers' Llama, with what PyTorch and DeepSpeed offer for speed and for memory."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from side_by_side.problem import Problem
from side_by_side.real_problem import RealProblem, Savings

if os.environ.get("DS_ACCELERATOR"):  # Imported here, so that it is not counted as training memory.
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP

_TOKENS_IN_A_TILE = {"loss": 256, "mlp": 1024}
_PLAIN = Savings(compiles=False)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Block(nn.Module):
    def __init__(self, problem: Problem | RealProblem, savings: Savings, is_checkpointed: bool):
        super().__init__()
        width, hidden, self.head_size = problem.width, problem.hidden, problem.head_size
        queries, keys = problem.heads * self.head_size, problem.key_value_heads * self.head_size
        self.input_layernorm = nn.RMSNorm(width, problem.epsilon)
        self.q_proj, self.k_proj, self.v_proj = (linear(width, n) for n in (queries, keys, keys))
        self.o_proj = linear(queries, width)
        self.post_attention_layernorm = nn.RMSNorm(width, problem.epsilon)
        self.gate_proj, self.up_proj = linear(width, hidden), linear(width, hidden)
        self.down_proj = linear(hidden, width)
        self.savings, self.is_checkpointed = savings, is_checkpointed

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        run = Block.in_tiles if self.savings.tiles_mlp else _compiled(Block.whole, self.savings)
        if self.is_checkpointed:
            return checkpoint(run, self, x, cos, sin, use_reentrant=False)
        return run(self, x, cos, sin)

    def whole(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        return self.mlp(self.attention(x, cos, sin))

    def in_tiles(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        x = _compiled(Block.attention, self.savings)(self, x, cos, sin)
        parts = self.post_attention_layernorm, self.gate_proj, self.up_proj, self.down_proj
        mlp, weights = _compiled(Block.mlp, self.savings), [part.weight for part in parts]
        return TiledMLP.apply(mlp, self, x, _tiles(x, "mlp"), weights)

    def attention(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def heads(y: torch.Tensor) -> torch.Tensor:
            return y.unflatten(-1, (-1, self.head_size)).transpose(1, 2)

        def rotate(y: torch.Tensor) -> torch.Tensor:
            a, b = y.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        y = self.input_layernorm(x)
        query, key, value = heads(self.q_proj(y)), heads(self.k_proj(y)), heads(self.v_proj(y))
        y = F.scaled_dot_product_attention(
            rotate(query), rotate(key), value, is_causal=True, enable_gqa=key.shape != query.shape
        )
        return x + self.o_proj(y.transpose(1, 2).flatten(2))

    def mlp(self, x: torch.Tensor) -> torch.Tensor:
        y = self.post_attention_layernorm(x)
        return x + self.down_proj(F.silu(self.gate_proj(y)) * self.up_proj(y))


class Llama(nn.Module):
    def __init__(self, problem: Problem | RealProblem, savings: Savings = _PLAIN):
        super().__init__()
        self.problem, self.savings = problem, savings
        with torch.device("meta"):
            self.embed_tokens = nn.Embedding(problem.vocabulary, problem.width)
            self.layers = nn.ModuleList(
                Block(problem, savings, i < savings.checkpointed) for i in range(problem.layers)
            )
            self.norm = nn.RMSNorm(problem.width, problem.epsilon)
            self.lm_head = None if problem.tied else linear(problem.width, problem.vocabulary)
        angles = torch.arange(problem.length)[:, None] * torch.tensor(problem.frequencies)
        self.rotation = angles.cos(), angles.sin()
        self.load_state_dict(_weights(problem), assign=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed_tokens(tokens[:, :-1])
        cos, sin = (table.to(x) for table in self.rotation)
        for layer in self.layers:
            x = layer(x, cos, sin)
        x, labels = self.norm(x), tokens[:, 1:]
        if not self.savings.tiles_loss:
            return self.loss(x, labels)
        weights = [(self.lm_head or self.embed_tokens).weight]
        return TiledFusedLogitsLoss.apply(
            Llama.loss, self, x, labels, None, _tiles(x, "loss"), weights, "mean"
        )

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.lm_head(x) if self.lm_head else F.linear(x, self.embed_tokens.weight)
        return mean_loss(logits, labels)


@torch.compile
def mean_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.float().flatten(0, -2), labels.flatten())


@functools.cache
def _compiled(fn: Callable[..., torch.Tensor], savings: Savings) -> Callable[..., torch.Tensor]:
    return torch.compile(fn) if savings.compiles else fn


def _tiles(x: torch.Tensor, part: str) -> int:
    """A count that divides the tokens, since the loss is a mean of the tiles' means."""
    length = x.shape[1]
    most = max(length // _TOKENS_IN_A_TILE[part], 1)
    return next(n for n in range(most, 0, -1) if length % n == 0)


def _weights(problem: Problem | RealProblem) -> dict[str, torch.Tensor]:
    if isinstance(problem, Problem):
        return dict(map(_renamed, problem.weights().items()))
    from safetensors.torch import load_file

    found = {}
    for file in Path(problem.folder).glob("*.safetensors"):
        for name, x in load_file(file).items():
            path = (part for part in name.split(".") if part not in ("model", "self_attn", "mlp"))
            found[".".join(path)] = x.to(torch.float32, copy=True)
    return found


def _renamed(item: tuple[str, Any]) -> tuple[str, torch.Tensor]:
    *path, kind = (part for part in item[0].split("/") if part not in ("self_attn", "mlp"))
    name = ".".join([*path, "weight"]).replace("layers_", "layers.")
    return name, torch.from_numpy(item[1].T if kind == "kernel" else item[1]).contiguous()
