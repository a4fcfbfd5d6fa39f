"""How long a sequence fits, by the estimate that `activation_memory` goes by."""

import bisect
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from zero_jax._core.backend import Backend
from zero_jax._core.trees import is_array
from zero_jax._grad.api import checked_loss
from zero_jax._grad.execution import Execution
from zero_jax._grad.inputs import trace
from zero_jax._grad.tracing import Call
from zero_jax._grad.wrt import select
from zero_jax._jaxpr.subjaxprs import notes_in
from zero_jax._passes.activations.summary import Activations
from zero_jax._planning.jobs import Job
from zero_jax._zero import Zero

# Four to each doubling, from 128 to 16M.
LENGTHS = [(4 + quarter) * 2**power for power in range(5, 22) for quarter in range(4)] + [2**24]


def given_length(job: Job) -> int | None:
    """The tokens in a row of the batch, if it has any. One more may be the last label."""
    arrays = [x for x in jax.tree.leaves(job.batch) if is_array(x) and x.ndim == 2]
    return next((x.shape[1] // 2 * 2 for x in arrays if jnp.issubdtype(x.dtype, jnp.integer)), None)


def longest_sequence(job: Job, zero: Zero, backend: Backend) -> int | None:
    """The last of `LENGTHS` that fits, or 0. None if there are no tokens, or is no limit."""
    if (given := given_length(job)) is None or zero._budget is None or not zero._budget.has_limit:
        return None
    fits = functools.cache(functools.partial(_fits, job, zero, backend, given))
    # A model with a table of positions fails beyond it, and another may take one length only.
    count = bisect.bisect(LENGTHS, False, key=lambda length: not fits(length))
    return LENGTHS[count - 1] if count else None if fits(LENGTHS[0]) is None else 0


def _fits(job: Job, zero: Zero, backend: Backend, given: int, length: int) -> bool | None:
    options, partitioner = job.training.options, zero._partitioner
    partitioner = dataclasses.replace(
        partitioner, axes=dataclasses.replace(zero._axes, backend=backend)
    )
    repeats = job.microbatches

    def resized(x: Any) -> Any:
        if not is_array(x) or not x.ndim:
            return x
        rest = (
            n - given + length if n - given in (0, 1) and (dim == 0 or x.dtype == bool) else n
            for dim, n in enumerate(x.shape[1:])
        )
        return jax.ShapeDtypeStruct((x.shape[0] // repeats, *rest), x.dtype)

    call = Call(job.params, (jax.tree.map(resized, job.batch), *job.args), {})
    try:
        traced = trace(
            partitioner, checked_loss(job.training.loss_fn, options.get("has_aux", False)), call
        )
    except Exception:
        return None
    budget = zero._budget._replace(is_strict=False)  # type: ignore[union-attr]
    execution = Execution.of(partitioner, zero.reduce_dtype, zero._comm, budget, traced)
    execution = dataclasses.replace(execution, stores=bool(zero.offload))
    chosen = select(job.params, call.weights.leaves, options.get("wrt"))
    with execution.mode():
        fitted = execution.fitted(
            chosen, repeats, repeats > 1 and zero.stage < 2 and not zero.offload
        )
    return all(x.fits for x in notes_in(fitted.program.jaxpr, Activations))
