"""zero_jax on the real model, with what the cap leaves as its budget for activations."""

import dataclasses
import functools

import jax
import numpy as np
import textbook
from jax.experimental import multihost_utils
from pretrained import Pretrained

import zero_jax
from side_by_side.real_problem import RealProblem
from side_by_side.with_jax import Trainer, join, with_zero
from side_by_side.worker import Job, Place


def trainer(job: Job, place: Place) -> Trainer:
    """The model has no `remat`, and makes every score and every logit. The budget does the rest."""
    problem = job.problem
    assert isinstance(problem, RealProblem) and job.cap and job.savings
    join(job, place)
    source, dtype = Pretrained.open(problem.folder), job.entry.dtype
    loss = functools.partial(textbook.loss, dataclasses.replace(source.config, dtype=dtype), ())
    zero = zero_jax.Zero(job.entry.stage, reduce_dtype=dtype)
    params = source.load(zero, dtype)
    state = jax.block_until_ready(with_zero(zero, loss, problem.learning_rate)[0](params))
    # Every process must compile the same program.
    left = job.cap - job.savings.reserve - (place.held() if place.platform == "cpu" else _in_use())
    budget = int(multihost_utils.process_allgather(np.int32(left // 2**20)).min()) * 2**20
    zero = zero_jax.Zero(job.entry.stage, reduce_dtype=dtype, activation_memory=max(budget, 1))
    found = Trainer(problem, zero, with_zero(zero, loss, problem.learning_rate)[1], params, state)
    found.budget = budget
    if place.platform == "cpu" and job.savings.heap == "returned":
        # An accelerator's scheduler minds memory. The CPU's starts all that it can, unless asked.
        found.options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return found


def _in_use() -> int:
    return max((x.memory_stats() or {}).get("bytes_in_use", 0) for x in jax.local_devices())
