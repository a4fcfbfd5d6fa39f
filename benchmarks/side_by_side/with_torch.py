"""The contenders in PyTorch: DeepSpeed and FSDP2."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from side_by_side import problem as settings
from side_by_side.problem import DEEPSPEED, Problem
from side_by_side.real_problem import RealProblem, Savings
from side_by_side.torch_llama import Block, Llama
from side_by_side.worker import Job, Place

if os.environ.get("DS_ACCELERATOR"):  # Imported here, so that it is not counted as training memory.
    import deepspeed

_DEEPSPEED_SIZES = (
    "reduce_bucket_size",
    "stage3_max_live_parameters",
    "stage3_prefetch_bucket_size",
    "sub_group_size",
)


def adamw(model: Llama) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        model.parameters(),
        model.problem.learning_rate,
        settings.BETAS,
        settings.ADAM_EPSILON,
        settings.WEIGHT_DECAY,
        fused=True,
    )


def make_moments(optimizer: torch.optim.Optimizer, params: Iterable[torch.Tensor]) -> None:
    """PyTorch makes them at the end of the first step, whose peak would then be too low."""
    for param in params:
        moments = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[param] = {"step": torch.zeros((), device=param.device), **moments}


class Trainer:
    """What the two have in common. `train` runs the backward pass and the optimizer."""

    version, budget = f"torch {torch.__version__}", 0
    model: Any

    def __init__(self, problem: Problem | RealProblem, place: Place):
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
    def __init__(self, job: Job, place: Place):
        super().__init__(job.problem, place)
        savings = job.savings or Savings(reshards=job.entry.stage == 3)
        self.model, dtype = Llama(job.problem, savings), getattr(torch, job.entry.dtype)
        options: dict[str, Any] = {
            "mesh": init_device_mesh(self.device.type, (place.processes,)),
            "mp_policy": MixedPrecisionPolicy(dtype, dtype),
        }
        for layer in self.model.layers:
            fully_shard(layer, reshard_after_forward=savings.reshards, **options)
        # The root keeps the embedding and the head whole until its backward pass, as it advises.
        fully_shard(self.model, **options)
        self.optimizer = adamw(self.model)
        make_moments(self.optimizer, self.model.parameters())

    def train(self, loss: torch.Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), settings.MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


class DeepSpeed(Trainer):
    def __init__(self, job: Job, place: Place):
        problem, entry = job.problem, job.entry
        super().__init__(problem, place)
        self.version = f"deepspeed {deepspeed.__version__}, {self.version}"
        # Its shared-memory transport would go around the link that is being measured.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        on_gpu = place.platform == "gpu"
        tuning: dict[str, Any] = (
            {"overlap_comm": True} if on_gpu else {"reduce_bucket_size": 5_000_000}
        )
        # The small model is no faster on the CPU when it is compiled.
        savings = job.savings or Savings(compiles=on_gpu)
        if savings.reshards:  # Its defaults for these sizes would each hold the whole model.
            tuning |= dict.fromkeys(_DEEPSPEED_SIZES, 5_000_000) | {"stage3_max_reuse_distance": 0}
        config = {
            "train_micro_batch_size_per_gpu": problem.rows,
            "gradient_clipping": settings.MAX_NORM,
            "bf16": {"enabled": entry.dtype == "bfloat16"},
            "zero_optimization": {"stage": entry.stage, **tuning},
            "steps_per_print": 10**9,
        }
        model = Llama(problem, savings)
        if savings.compiles:  # One gather for a layer, and no hook within what is compiled.
            deepspeed.utils.set_z3_leaf_modules(model, [Block])
        self.model, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)
        if entry.stage == 3:
            zero = self.model.optimizer
            make_moments(zero.optimizer, zero.fp32_partitioned_groups_flat)

    def train(self, loss: torch.Tensor) -> None:
        self.model.backward(loss)
        self.model.step()


def trainer(job: Job, place: Place) -> Trainer:
    if place.platform == "gpu":
        torch.cuda.set_device(place.rank)
    else:
        torch.set_num_threads(1)
    address = Path(place.folder, "store").as_uri()
    backend = "nccl" if place.platform == "gpu" else "gloo"
    dist.init_process_group(backend, address, rank=place.rank, world_size=place.processes)
    return (DeepSpeed if job.entry.contender == DEEPSPEED else Fsdp2)(job, place)
