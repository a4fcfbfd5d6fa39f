"""`zero.apply` and `zero.value_and_grad`: a traced call, evaluated with weights gathered at use."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from zero_jax._core.stored import is_stored
from zero_jax._core.trees import PyTree, flatten, is_array, plain_key
from zero_jax._grad.budget import Budget
from zero_jax._grad.execution import Execution, trace
from zero_jax._grad.microbatches import Accumulation, check_whole_batch
from zero_jax._grad.scheduled import scheduled
from zero_jax._grad.tracing import Call, Traced
from zero_jax._grad.wrt import select
from zero_jax._sharding.layout import Partitioner
from zero_jax._sharding.zeropp import CommConfig

# Is shown the gradients and the params while they are traced.
Witness = Callable[[PyTree, PyTree], None]


def apply(
    partitioner: Partitioner,
    reduce_dtype: np.dtype,
    comm: CommConfig,
    budget: Budget | None,
    fn: Callable[..., Any],
) -> Any:
    @functools.wraps(fn)
    def applied(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        traced = trace(partitioner, fn, Call(params, args, kwargs))

        def run(
            execution: Execution, inputs: list[Any], consts: list[Any], varied: Sequence[int] = ()
        ) -> dict[int, Any]:
            inputs, consts = execution.enter(inputs, consts)
            with execution.mode():
                outputs = execution.fitted(varied, has_aux=False).forward(inputs, consts)
            return execution.leave(outputs)

        execution = Execution.of(partitioner, reduce_dtype, comm, budget, traced)
        # What fits a forward pass may not fit the derivative that a caller takes of it.
        for_grad = functools.partial(run, execution, varied=execution.trainable)
        has_limit = budget is not None and budget.has_limit
        return traced.finish(
            _execute(run, execution, traced.operands, for_grad if has_limit else None)
        )

    return applied


def value_and_grad(
    partitioner: Partitioner,
    reduce_dtype: np.dtype,
    comm: CommConfig,
    budget: Budget | None,
    fn: Callable[..., Any],
    *,
    has_aux: bool,
    microbatches: int,
    weight: Callable[[PyTree], Any] | None,
    wrt: Any,
    witnesses: Callable[[], list[Witness]],
) -> Any:
    if type(microbatches) is bool or not hasattr(microbatches, "__index__") or microbatches < 1:
        raise ValueError(f"microbatches must be an integer of at least 1, got {microbatches!r}.")
    if weight is not None and not callable(weight):
        raise TypeError(
            f"weight must be a function of a micro-batch, such as `lambda b: b['mask'].sum()`, "
            f"got {weight!r}."
        )

    loss_fn = checked_loss(fn, has_aux)

    @functools.wraps(fn)
    def differentiated(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        call = Call(params, args, kwargs)
        chosen = select(params, call.weights.leaves, wrt)
        backward: Callable[..., Any]
        if microbatches == 1:
            check_whole_batch(call, partitioner.axes)
            backward, traced = _backward, trace(partitioner, loss_fn, call)
        else:
            accumulation, traced = Accumulation.trace(
                partitioner, loss_fn, call, chosen, microbatches, weight
            )
            backward = accumulation.run

        def run(execution: Execution, inputs: list[Any], consts: list[Any]) -> Any:
            inputs, consts = execution.enter(inputs, consts)
            with execution.mode():
                outputs, grads = backward(execution, inputs, consts, chosen)
            return execution.leave(outputs), execution.leave_gradients(grads)

        execution = Execution.of(partitioner, reduce_dtype, comm, budget, traced)
        outputs, grads = _witnessed(run, execution, traced, witnesses())
        return traced.finish(outputs), _gradient_tree(params, call, grads, chosen)

    return differentiated


def _witnessed(
    run: Callable[..., Any], execution: Execution, traced: Traced, witnesses: list[Witness]
) -> Any:
    def shown(inputs: list[Any], consts: list[Any]) -> Any:
        outputs, grads = _execute(run, execution, (inputs, consts))
        for witness in witnesses:
            witness(traced.call.weights.rebuild(grads), inputs[: len(grads)])
        return outputs, grads

    is_eager = not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(traced.operands))
    return (jax.jit(shown) if witnesses and is_eager else shown)(*traced.operands)


def _backward(
    execution: Execution, inputs: list[Any], consts: list[Any], chosen: Sequence[int]
) -> Any:
    execution, inputs = execution.fitted(chosen).with_weights_kept(inputs)
    return execution.backward(inputs, consts, chosen)


def _execute(
    run: Callable[..., Any],
    execution: Execution,
    operands: Sequence[Any],
    for_grad: Callable[..., Any] | None = None,
) -> Any:
    return scheduled(
        functools.partial(run, execution),
        execution.reader.axes,
        *operands,
        for_checkify=functools.partial(run, dataclasses.replace(execution, at_use=False)),
        for_grad=for_grad,
    )


def checked_loss(fn: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    """Makes sure that the first output is a loss."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                "With has_aux=True the function must return a pair (loss, aux), got "
                f"{_describe(result)}. Return a pair, or drop has_aux."
            )
        loss = result[0] if has_aux else result
        loss = jnp.asarray(loss) if isinstance(loss, float) else loss
        if getattr(loss, "shape", None) != () or not jnp.issubdtype(loss.dtype, jnp.floating):
            raise TypeError(
                f"The loss must be a floating-point scalar, got {_describe(loss)}. Take its mean, "
                "or pass has_aux=True and return (loss, aux)."
            )
        return (loss, result[1]) if has_aux else loss

    return checked


def _describe(x: Any) -> str:
    return jax.typeof(x).str_short() if isinstance(x, jax.Array) else f"a {type(x).__name__}"


def _gradient_tree(params: PyTree, call: Call, grads: list[Any], chosen: Sequence[int]) -> PyTree:
    """Shapes the gradients like the params. A module's hold only what was differentiated."""
    leaves, structure = flatten(call.weights.rebuild(grads))
    # As in Equinox, what is no array in a module has no gradient.
    tree = structure.unflatten(
        None if x.in_module and x.box is None and not is_array(x.value) else x.value for x in leaves
    )
    paths = {call.weights.leaves[i].path for i in chosen}
    prefixes = {path[:end] for path in paths for end in range(len(path) + 1)}

    def part(keys: Any, original: Any, gradient: Any) -> Any:
        if not _is_module(original):
            return gradient
        root = tuple(map(plain_key, keys))
        return nnx.filter_state(gradient, lambda path, _: (*root, *path) in prefixes)

    return jax.tree.map_with_path(
        part, params, tree, is_leaf=lambda x: _is_module(x) or is_stored(x)
    )


def _is_module(x: Any) -> bool:
    return isinstance(x, nnx.Pytree)
