"""`Step`, which takes its arguments apart, and runs the program that they call for."""

import collections
from collections.abc import Hashable
from typing import Any

import jax
import optax

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.trees import Path, PyTree, has_tracers, is_array
from zero_jax._grad.api import Differentiation
from zero_jax._grad.ordered_effects import check_ordered_effects
from zero_jax._optim.sharded import ShardedOptimizer
from zero_jax._optim.state import ZeroState
from zero_jax._sharding.agreement import check_same_arguments
from zero_jax._step import on_disk
from zero_jax._step.arguments import Arguments
from zero_jax._step.program import Program, Selection, without_scalars


class Step:
    """What `Zero.step` returns."""

    def __init__(
        self, differentiation: Differentiation, tx: optax.GradientTransformation, wrt: Any
    ):
        self.partitioner = differentiation.partitioner
        self._differentiation, self._wrt = differentiation, wrt
        self._optimizer = _optimizer_of(tx, differentiation)
        self._programs: dict[Hashable, Program] = {}

    def init(self, params: PyTree) -> ZeroState:
        """Returns the optimizer's state for the leaves that are trained, abstract if they are."""
        arguments = Arguments(params, (), {})
        trained = Selection(params, arguments, self._wrt).trained_part(params, arguments.pure[0])
        create, layouts, finish = self._optimizer.initializer(on_disk.abstract(trained))
        shardings, leaves = [x.sharding for x in layouts], jax.tree.leaves(trained)
        folder = self.partitioner.offload_dir
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
            types = jax.eval_shape(create, on_disk.abstract(trained))
            return finish([on_disk.placed(*x, folder) for x in zip(types, layouts, strict=True)])
        if folder and not has_tracers(leaves):
            return finish(
                on_disk.Compiled(create, (trained,), lambda *_: shardings, folder)(trained)
            )
        return finish(jax.jit(create, out_shardings=shardings)(trained))

    def __call__(
        self, params: PyTree, opt_state: ZeroState, *args: Any, **kwargs: Any
    ) -> tuple[PyTree, ZeroState, Any]:
        """Returns the new params, the new state, and what the loss function returned."""
        arguments = Arguments(params, args, kwargs)
        check_same_arguments(self.partitioner.axes.mesh, "zero.step", arguments.pure)
        program, operands = self._program(params, opt_state, arguments)
        _check_donated(operands[:2], operands[2:])
        changed, opt_state, result = program(*operands)
        return arguments.updated(changed), opt_state, result

    def trace(
        self, params: PyTree, opt_state: ZeroState, *args: Any, **kwargs: Any
    ) -> jax.stages.Traced:
        """Traces a call. With `offload="disk"`, host memory stands for the files."""
        program, operands = self._program(params, opt_state, Arguments(params, args, kwargs))
        return program.jitted.trace(*on_disk.abstract(operands))

    def lower(
        self, params: PyTree, opt_state: ZeroState, *args: Any, **kwargs: Any
    ) -> jax.stages.Lowered:
        """Lowers a call, for a look at its memory and its collectives."""
        traced = self.trace(params, opt_state, *args, **kwargs)
        check_ordered_effects(traced.jaxpr)  # Host memory may stand for files here.
        return traced.lower()

    def _trained(self, params: PyTree) -> list[Path]:
        """The paths of the leaves that the optimizer updates."""
        return Selection(params, Arguments(params, (), {}), self._wrt).trained

    def _program(
        self, params: PyTree, opt_state: ZeroState, arguments: Arguments
    ) -> tuple[Program, tuple[Any, ...]]:
        if not isinstance(opt_state, ZeroState):
            raise TypeError(
                f"Expected the state that `step.init` returned, got a {type(opt_state).__name__}. "
                "Call `step(params, opt_state, batch)`."
            )
        # `wrt` may ask for a leaf's shape or dtype.
        types = tuple((x.shape, x.dtype) for x in jax.tree.leaves(arguments.pure[0]) if is_array(x))
        if (key := (arguments.structure, types)) not in self._programs:
            selection = Selection(params, arguments, self._wrt)
            self._programs[key] = Program(
                self._differentiation, self._optimizer, arguments.emptied(), selection
            )
        program, kept = self._programs[key], dict(arguments.arrays)
        donated = {i: kept.pop(i) for i in program.donated}
        state, scalars = without_scalars(opt_state)
        return program, (donated, state, kept, scalars)


def _check_donated(donated: PyTree, kept: PyTree) -> None:
    counts = collections.Counter(map(id, jax.tree.leaves((donated, kept))))
    for x in jax.tree.leaves(donated):
        is_buffer = isinstance(x, jax.Array | DiskArray) and not isinstance(x, jax.core.Tracer)
        if counts[id(x)] > 1 and is_buffer:
            raise ValueError(
                f"An array of type {x.dtype}{list(x.shape)} is passed twice, and the step "
                "overwrites it. Pass a copy in one of the two places, such as `zero.shard(params)` "
                "for a reference model."
            )


def _optimizer_of(tx: Any, differentiation: Differentiation) -> ShardedOptimizer:
    optimizer = getattr(getattr(tx, "update", None), "__self__", None)
    if not isinstance(optimizer, ShardedOptimizer):
        raise TypeError(
            "zero.step takes the transformation that `zero.optimizer` returned, with nothing "
            "around it. Pass `zero.optimizer(tx)`, with any chain inside, and freeze weights with "
            "`wrt=`."
        )
    if optimizer.partitioner != differentiation.partitioner:
        raise ValueError(
            "The optimizer is that of a `Zero` with other options, so it would lay out its state "
            "in another way. Call `optimizer` and `step` on the same `Zero`."
        )
    return optimizer
