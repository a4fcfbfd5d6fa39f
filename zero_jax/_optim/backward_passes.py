"""The backward passes that an optimizer with a loss scale knows of, apart from its own program.

Gradients may have been edited since their pass, so a pass is matched to params by their shapes.
"""

import collections
import dataclasses
import enum
import gc
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._core.padding import Shape
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.subjaxprs import containing
from zero_jax._optim import origins
from zero_jax._optim.scale_analysis import Fact, Scaling
from zero_jax._optim.state import LossScaleState

Shapes = collections.Counter[Shape]


class Status(enum.Enum):
    """What the updates have made of a pass."""

    EARLIER = enum.auto()  # It was compiled before the optimizer was made.
    NEW = enum.auto()  # None has been judged since it ran.
    REPORTED = enum.auto()  # One was refused. The user may have mended the loss since.
    ASIDE = enum.auto()  # It serves another end.
    EXCUSED = enum.auto()  # Its gradients turned out to have the scale.


@dataclasses.dataclass(eq=False)
class Pass:
    """A backward pass.

    Attributes:
      arrays: The shapes of what it takes and returns, among which are those of its params.
      scaled: For the shape of each of its gradients, whether one of them may have the scale.
      site: The line that ran it.
      inputs: The arrays that it ran on, if they are known.
      program: Returns its jaxpr for as long as the user can run it again unannounced.
      is_in_training: Whether its gradients may be meant for the optimizer: it ran on the very
        params that an update was given, or it computes in float16, and so needs the scale anyway.
      peak: A bound on its gradients' elements, or 0 if none is known.
    """

    arrays: Shapes
    scaled: dict[Shape, bool]
    site: origins.Site | None
    inputs: list[weakref.ref[Any]] | None = None
    program: Callable[[], Any] | None = None
    is_in_training: bool = False
    peak: float = 0.0
    status: Status = Status.NEW

    def verdicts(self, shapes: Shapes) -> list[bool]:
        """Whether its gradients may have the scale, if it is a pass of params with these shapes."""
        if not shapes <= self.arrays:
            return []
        own = [scaled for shape, scaled in self.scaled.items() if shape in shapes]
        # Those of each example or device have one more dimension.
        return own or [scaled for shape, scaled in self.scaled.items() if shape[1:] in shapes]

    def may_have_taken(self, params: list[Any]) -> bool:
        return self.inputs is None or bool({id(x()) for x in self.inputs} & set(map(id, params)))

    def can_run_again(self) -> bool:
        if self.program and self.program():
            gc.collect()  # A function that has been dropped may linger in a cycle.
        return bool(self.program and self.program())


class History:
    """The passes that have run since it was made, and the compiled ones that still can."""

    def __init__(self, scaling: Scaling):
        self._scaling, self._reads = scaling, LossScaleState._reads
        self._passes: dict[Any, Pass] = {}
        self._earlier = _programs.keyrefs()  # Not analyzed until an update needs them.
        self._searched: list[Shapes] = []
        _histories.add(self)

    @property
    def has_read_scale(self) -> bool:
        """Whether any code has read the scale in a state."""
        return self._reads != LossScaleState._reads

    def of(self, shapes: Shapes, sites: Container[Any] = ()) -> tuple[list[Pass], list[Pass]]:
        """The passes of params with these shapes that may have the scale, and those without it.

        Earlier ones may be of any other run, so they count if they are all, or at one of `sites`.
        """
        if shapes not in self._searched:
            self._searched.append(shapes)
            self._add_earlier(shapes)
        found = [x for x in list(self._passes.values()) if x.verdicts(shapes)]
        found = [x for x in found if x.status is not Status.EARLIER or x.site in sites] or found
        scaled = [x for x in found if all(x.verdicts(shapes))]
        return scaled, [x for x in found if x not in scaled and x.status is not Status.EXCUSED]

    def report(self, shapes: Shapes) -> list[str]:
        """Notes that an update is refused, and returns the lines of the passes to blame."""
        lacking = self.of(shapes)[1]
        for x in lacking:
            if x.status is Status.NEW and not x.can_run_again():
                x.status = Status.REPORTED
        return sorted({str(x.site) for x in lacking if x.site})

    def add(self, new: Pass) -> None:
        """Notes a pass. One that a line has run before, as on another batch, keeps its status."""
        key = new.site, new.program is None, frozenset(new.scaled.items())
        if (old := self._passes.get(key)) and old.status is not Status.REPORTED:
            new.status, new.arrays = old.status, old.arrays | new.arrays
            new.is_in_training |= old.is_in_training
        self._passes[key] = new

    def _add_earlier(self, shapes: Shapes) -> None:
        for program in filter(None, (ref() for ref in self._earlier)):
            if shapes <= _arrays_of(program) and origins.has_backward_pass(program):
                found = self._analyzed(program, _programs[program])
                self._passes[found], found.status = found, Status.EARLIER

    def _add_program(self, program: ClosedJaxpr) -> None:
        found = self._analyzed(program, origins.running_site())
        found.inputs = references(origins.running_arguments())
        found.is_in_training = containing(_computes_in_float16)(program.jaxpr)
        self.add(found)

    def _add_eager(self, grad: origins.EagerGrad) -> None:
        shapes = shapes_of(grad.params)
        is_scaled = any(map(self._scaling.may_be_scale, grad.factors))
        if not is_scaled and grad.has_computed_factor and self.has_read_scale:
            return  # It cannot be told. The factor may be the scale over a number of tokens.
        scaled = dict.fromkeys(shapes, is_scaled)
        found = Pass(shapes, scaled, origins.running_site(), references(grad.params))
        found.is_in_training = containing(_computes_in_float16)(grad.linear)
        self.add(found)

    def _analyzed(self, program: ClosedJaxpr, site: origins.Site | None) -> Pass:
        facts = self._scaling.of_results(compat.consts_as_inputs(program))
        scaled = by_shape(zip(map(_shape, program.out_avals), facts, strict=True))
        return Pass(_arrays_of(program), scaled, site, program=weakref.ref(program))


def by_shape(results: Iterable[tuple[Shape, Fact]]) -> dict[Shape, bool]:
    gradients = [(shape, fact.scaled) for shape, fact in results if fact.cotangent]
    scaled = {shape for shape, is_scaled in gradients if is_scaled}
    return {shape: shape in scaled for shape, _ in gradients}


def shapes_of(arrays: Iterable[Any]) -> Shapes:
    return collections.Counter(map(_shape, arrays))


def references(arrays: list[Any]) -> list[weakref.ref[Any]] | None:
    return [weakref.ref(x) for x in arrays if origins.is_concrete(x)] or None


def _shape(x: Any) -> Shape:
    return getattr(x, "shape", ())


def _arrays_of(program: ClosedJaxpr) -> Shapes:
    return shapes_of([*program.consts, *program.in_avals]) | shapes_of(program.out_avals)


def _computes_in_float16(eqn: JaxprEqn) -> bool:
    return any(getattr(x.aval, "dtype", None) == jnp.float16 for x in eqn.outvars)


_histories: weakref.WeakSet[History] = weakref.WeakSet()
_programs: weakref.WeakKeyDictionary[ClosedJaxpr, origins.Site | None] = weakref.WeakKeyDictionary()


@origins.on_lowering
def _note_lowering() -> None:
    """Listens from the import on, since a gradient may be compiled before its optimizer is made."""
    if origins.is_in_backward_pass():
        for history in list(_histories):
            if grad := origins.running_grad():
                history._add_eager(grad)
    elif (program := origins.program_being_lowered()) is not None:
        _programs[program] = origins.running_site()
        for history in list(_histories):
            if origins.has_backward_pass(program):
                history._add_program(program)
