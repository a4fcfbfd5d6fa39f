"""The contenders in PyTorch: DeepSpeed and FSDP2."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from side_by_side import problem as settings
from side_by_side.problem import DEEPSPEED, Entry, Problem
from side_by_side.worker import Place

if os.environ.get("DS_ACCELERATOR"):  # Imported here, so that it is not counted as training memory.
    import deepspeed


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Block(nn.Module):
    def __init__(self, problem: Problem):
        super().__init__()
        width, hidden = problem.width, problem.hidden
        self.input_layernorm = nn.RMSNorm(width, settings.NORM_EPSILON)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (linear(width, width) for _ in "qkvo")
        self.post_attention_layernorm = nn.RMSNorm(width, settings.NORM_EPSILON)
        self.gate_proj, self.up_proj = linear(width, hidden), linear(width, hidden)
        self.down_proj = linear(hidden, width)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def heads(y: torch.Tensor) -> torch.Tensor:
            return y.unflatten(-1, (-1, settings.HEAD_SIZE)).transpose(1, 2)

        def rotate(y: torch.Tensor) -> torch.Tensor:
            a, b = y.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        y = self.input_layernorm(x)
        query, key, value = heads(self.q_proj(y)), heads(self.k_proj(y)), heads(self.v_proj(y))
        y = F.scaled_dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
        x = x + self.o_proj(y.transpose(1, 2).flatten(2))
        y = self.post_attention_layernorm(x)
        return x + self.down_proj(F.silu(self.gate_proj(y)) * self.up_proj(y))


class Llama(nn.Module):
    def __init__(self, problem: Problem):
        super().__init__()
        self.embed_tokens = nn.Embedding(problem.vocabulary, problem.width)
        self.layers = nn.ModuleList(Block(problem) for _ in range(problem.layers))
        self.norm = nn.RMSNorm(problem.width, settings.NORM_EPSILON)
        self.lm_head = linear(problem.width, problem.vocabulary)
        angles = torch.arange(problem.length)[:, None] * torch.tensor(settings.FREQUENCIES)
        self.rotation = angles.cos(), angles.sin()
        self.load_state_dict(dict(map(_renamed, problem.weights().items())))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed_tokens(tokens[:, :-1])
        cos, sin = (table.to(x) for table in self.rotation)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return mean_loss(self.lm_head(self.norm(x)), tokens[:, 1:])


@torch.compile
def mean_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def _renamed(item: tuple[str, Any]) -> tuple[str, torch.Tensor]:
    *path, kind = (part for part in item[0].split("/") if part not in ("self_attn", "mlp"))
    name = ".".join([*path, "weight"]).replace("layers_", "layers.")
    return name, torch.from_numpy(item[1].T if kind == "kernel" else item[1])


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        model.parameters(),
        settings.LEARNING_RATE,
        settings.BETAS,
        settings.ADAM_EPSILON,
        settings.WEIGHT_DECAY,
        fused=True,
    )


class Trainer:
    """What the two have in common. `train` runs the backward pass and the optimizer."""

    version = f"torch {torch.__version__}"
    model: Any

    def __init__(self, problem: Problem, place: Place):
        self.problem, self.place = problem, place
        self.device = (
            torch.device("cuda", place.rank) if place.platform == "gpu" else torch.device("cpu")
        )

    def load(self, step: int) -> None:
        tokens = self.problem.tokens(step, self.place.rank)
        self.tokens = torch.from_numpy(tokens).long().to(self.device)

    def step(self) -> float:
        loss = self.model(self.tokens)
        self.train(loss)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return loss.item()

    def train(self, loss: torch.Tensor) -> None:
        raise NotImplementedError

    def device_peak(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.device.type == "cuda" else None


class Fsdp2(Trainer):
    def __init__(self, problem: Problem, entry: Entry, place: Place):
        super().__init__(problem, place)
        self.model, dtype = Llama(problem), getattr(torch, entry.dtype)
        options: dict[str, Any] = {
            "mesh": init_device_mesh(self.device.type, (place.processes,)),
            "mp_policy": MixedPrecisionPolicy(dtype, dtype),
        }
        for layer in self.model.layers:
            layer.compile()
            fully_shard(layer, reshard_after_forward=entry.stage == 3, **options)
        # The root keeps the embedding and the head whole until its backward pass, as it advises.
        fully_shard(self.model, **options)
        self.optimizer = adamw(self.model)

    def train(self, loss: torch.Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), settings.MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


class DeepSpeed(Trainer):
    def __init__(self, problem: Problem, entry: Entry, place: Place):
        super().__init__(problem, place)
        self.version = f"deepspeed {deepspeed.__version__}, {self.version}"
        # Its shared-memory transport would go around the link that is being measured.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        on_gpu = place.platform == "gpu"
        tuning = {"overlap_comm": True} if on_gpu else {"reduce_bucket_size": 5_000_000}
        config = {
            "train_micro_batch_size_per_gpu": problem.rows,
            "gradient_clipping": settings.MAX_NORM,
            "bf16": {"enabled": entry.dtype == "bfloat16"},
            "zero_optimization": {"stage": entry.stage, **tuning},
            "steps_per_print": 10**9,
        }
        model = Llama(problem)
        for layer in model.layers if on_gpu else ():  # On the CPU this made it no faster.
            layer.compile()
        self.model, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)

    def train(self, loss: torch.Tensor) -> None:
        self.model.backward(loss)
        self.model.step()


def trainer(problem: Problem, entry: Entry, place: Place) -> Trainer:
    if place.platform == "gpu":
        torch.cuda.set_device(place.rank)
    else:
        torch.set_num_threads(1)
    address = Path(place.folder, "store").as_uri()
    backend = "nccl" if place.platform == "gpu" else "gloo"
    dist.init_process_group(backend, address, rank=place.rank, world_size=place.processes)
    return (DeepSpeed if entry.contender == DEEPSPEED else Fsdp2)(problem, entry, place)
