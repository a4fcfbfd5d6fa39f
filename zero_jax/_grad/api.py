"""`zero.apply` and `zero.value_and_grad`: a traced call, evaluated with weights gathered at use."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from zero_jax._core.padding import Padded
from zero_jax._core.stored import is_stored
from zero_jax._core.trees import Path, PyTree, flatten, is_array, plain_key
from zero_jax._grad.budget import Budget
from zero_jax._grad.execution import Execution
from zero_jax._grad.inputs import trace
from zero_jax._grad.jax_options import check_not_in_files, through_apply, with_float0
from zero_jax._grad.microbatches import Accumulation, check_whole_batch
from zero_jax._grad.scheduled import scheduled
from zero_jax._grad.tracing import Call, Traced
from zero_jax._grad.wrt import select
from zero_jax._sharding.agreement import check_same_arguments
from zero_jax._sharding.fetched import fetched
from zero_jax._sharding.layout import Partitioner
from zero_jax._sharding.zeropp import CommConfig

# Is shown the gradients and the params while they are traced. Outside `jit`, what it returns is
# shown the gradients' values.
Witness = Callable[[PyTree, PyTree], Callable[[PyTree, PyTree], None]]


def apply(
    partitioner: Partitioner,
    reduce_dtype: np.dtype,
    comm: CommConfig,
    budget: Budget | None,
    fn: Callable[..., Any],
) -> Any:
    @functools.wraps(fn)
    def applied(params: PyTree, *args: Any, **kwargs: Any) -> Any:
        call = Call(params, args, kwargs)
        check_same_arguments(partitioner.axes.mesh, "zero.apply", call.pure)
        traced = trace(partitioner, fn, call)

        def run(
            execution: Execution,
            inputs: list[Any],
            consts: list[Any],
            varied: Sequence[int] = (),
            reread: Collection[int] = (),
        ) -> dict[int, Any]:
            inputs, consts = execution.enter(inputs, consts)
            with execution.mode():
                fitted = execution.fitted(varied, has_aux=False, reread=reread)
                if reread:
                    fitted, inputs, consts = fitted.with_weights_kept(inputs, consts)
                outputs = fitted.forward(inputs, consts)
            return execution.leave(outputs)

        execution = Execution.of(partitioner, reduce_dtype, comm, budget, traced)
        forward = functools.partial(run, reread=(reread := execution.reread()))
        # What fits a forward pass may not fit the derivative that a caller takes of it.
        for_grad = functools.partial(run, execution, varied=execution.trainable)
        differs = bool(reread) or (budget is not None and budget.has_limit)
        return traced.finish(
            _execute(forward, execution, traced.operands, for_grad if differs else None)
        )

    return applied


@dataclasses.dataclass(frozen=True)
class Differentiation:
    """A loss, and how its gradient is taken. The options are those of `Zero.value_and_grad`."""

    partitioner: Partitioner
    reduce_dtype: np.dtype
    comm: CommConfig
    budget: Budget | None
    fn: Callable[..., Any]
    has_aux: bool
    microbatches: int
    weight: Callable[[PyTree], Any] | None

    def __post_init__(self) -> None:
        count, weight = self.microbatches, self.weight
        if type(count) is bool or not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"microbatches must be an integer of at least 1, got {count!r}.")
        if weight is not None and not callable(weight):
            raise TypeError(
                "weight must be a function of a micro-batch, such as `lambda b: b['mask'].sum()`, "
                f"got {weight!r}."
            )

    def value_and_grad(
        self,
        wrt: Any,
        witnesses: Callable[[], list[Witness]],
        argnums: int | Sequence[int],
        holomorphic: bool,
        allow_int: bool,
    ) -> Any:
        is_tuple = isinstance(argnums, Sequence)
        if holomorphic or argnums not in (0, (0,), [0]):
            return self._by_jax(wrt, argnums=argnums, holomorphic=holomorphic, allow_int=allow_int)

        @functools.wraps(self.fn)
        def differentiated(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
            call, watching = Call(params, args, kwargs), witnesses()
            check_not_in_files([leaf.array for leaf in call.leaves])
            check_same_arguments(self.partitioner.axes.mesh, "zero.value_and_grad", call.pure)
            chosen = select(params, call.weights.leaves, wrt)
            run, execution, traced = self._trace(call, chosen)
            is_eager = not any(
                isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(traced.operands)
            )
            # Only an update within the same trace could take an offloaded gradient.
            stores = self.partitioner.offload in ("optimizer", "all") and not is_eager
            execution = dataclasses.replace(execution, stores=stores)

            def with_zeros(execution: Execution, *operands: Any) -> Any:
                outputs, grads = run(execution, *operands)
                every = range(len(execution.weights))
                return outputs, [
                    grads[i] if i in grads else execution.no_gradient(i) for i in every
                ]

            def shown(inputs: list[Any], consts: list[Any]) -> Any:
                for_grad = functools.partial(
                    with_zeros, dataclasses.replace(execution, is_differentiated=True)
                )
                outputs, grads = _execute(
                    with_zeros, execution, (inputs, consts), for_grad if stores else None
                )
                for i in filter(execution.is_stored, chosen):
                    grads[i] = fetched(grads[i], functools.partial(execution.fetch_gradient, i))
                for witness in watching:
                    measures.append(witness(call.weights.rebuild(grads), inputs[: len(grads)]))
                return outputs, grads

            measures: list[Callable[[PyTree, PyTree], None]] = []
            outputs, grads = (jax.jit(shown) if watching and is_eager else shown)(*traced.operands)
            for measure in measures:
                measure(call.weights.rebuild(grads), params)
            paths = {call.weights.leaves[i].path for i in chosen}
            grads = with_float0(grads, call.weights.leaves) if allow_int else grads
            gradient = part_of(params, call.weights.rebuild(grads), paths)
            return traced.finish(outputs), (gradient,) if is_tuple else gradient

        return differentiated

    def _by_jax(self, wrt: Any, **options: Any) -> Any:
        if self.microbatches > 1 or wrt is not None:
            raise ValueError(
                "`microbatches` and `wrt` are for the gradient of a real loss with respect to the "
                f"params alone, got argnums={options['argnums']!r} and "
                f"holomorphic={options['holomorphic']}. Put all that is differentiated into the "
                "first argument, as in `fn((params, other), batch)`, or drop those two options."
            )
        applied = apply(self.partitioner, self.reduce_dtype, self.comm, self.budget, self.fn)
        return through_apply(applied, has_aux=self.has_aux, **options)

    def for_update(
        self, call: Call, chosen: Sequence[int], scale: jax.Array | None
    ) -> tuple[Any, dict[int, Any]]:
        """The result, and the gradients of `scale` times the loss, offloaded if the state is."""
        run, execution, traced = self._trace(call, chosen)
        execution = dataclasses.replace(execution, stores=bool(self.partitioner.offload))
        operands = *traced.operands, *([] if scale is None else [scale])
        on_disk = self.partitioner.offload_dir is not None
        outputs, grads = _execute(run, execution, operands, on_disk=on_disk)
        for i in filter(execution.is_stored, chosen):
            if grads[i].shape != (shape := execution.weights[i].gradient.shape):
                grads[i] = Padded(grads[i], shape)
        return traced.finish(outputs), grads

    def _trace(
        self, call: Call, chosen: Sequence[int]
    ) -> tuple[Callable[..., Any], Execution, Traced]:
        partitioner, loss_fn = self.partitioner, checked_loss(self.fn, self.has_aux)
        backward: Callable[..., Any]
        if self.microbatches == 1:
            check_whole_batch(call, partitioner.axes)
            backward, traced = _backward, trace(partitioner, loss_fn, call)
        else:
            accumulation, traced = Accumulation.trace(
                partitioner, loss_fn, call, chosen, self.microbatches, self.weight
            )
            backward = accumulation.run

        def run(execution: Execution, inputs: list[Any], consts: list[Any], *scale: Any) -> Any:
            inputs, consts = execution.enter(inputs, consts)
            (seed,) = (scale if execution.program.typed else partitioner.axes.enter(scale)) or [1]
            # JAX gives the tangents of what a loop keeps on the host the wrong types.
            stores = execution.stores and execution.at_use and not execution.is_differentiated
            with execution.mode():
                inner = dataclasses.replace(execution, stores=stores)
                outputs, grads = backward(inner, inputs, consts, chosen, seed)
            return execution.leave(outputs), execution.leave_gradients(grads)

        return (
            run,
            Execution.of(partitioner, self.reduce_dtype, self.comm, self.budget, traced),
            traced,
        )


def _backward(
    execution: Execution, inputs: list[Any], consts: list[Any], chosen: Sequence[int], scale: Any
) -> Any:
    fitted = execution.fitted(chosen)
    execution, inputs, consts = fitted.with_weights_kept(inputs, consts, runs_once=True)
    return execution.backward(inputs, consts, chosen, scale=scale)


def _execute(
    run: Callable[..., Any],
    execution: Execution,
    operands: Sequence[Any],
    for_grad: Callable[..., Any] | None = None,
    on_disk: bool = False,
) -> Any:
    return scheduled(
        functools.partial(run, execution),
        execution.reader.axes,
        *operands,
        for_checkify=functools.partial(run, dataclasses.replace(execution, at_use=False)),
        for_grad=for_grad,
        on_disk=on_disk,
        is_driven=execution.partitioner.offload_dir is not None,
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


def part_of(params: PyTree, pure: PyTree, paths: Collection[Path]) -> PyTree:
    """Trims a tree like the state of `params`, such as its gradients: a module keeps `paths`."""
    leaves, structure = flatten(pure)
    # As in Equinox, what is no array in a module has no gradient.
    tree = structure.unflatten(
        None if x.in_module and x.box is None and not is_array(x.value) else x.value for x in leaves
    )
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
