"""The backward passes that an optimizer with a loss scale knows of, apart from its own program.

Gradients may have been edited since their pass, so a pass is matched to params by their shapes.
"""

import collections
import dataclasses
import enum
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._core.padding import Shape
from zero_jax._jaxpr.subjaxprs import containing
from zero_jax._optim import origins
from zero_jax._optim.scale_analysis import Fact, Scaling
from zero_jax._optim.scale_values import KnownScales

Shapes = collections.Counter[Shape]


class Status(enum.Enum):
    """What the updates have made of a pass."""

    EARLIER = enum.auto()  # It was compiled before the optimizer was made.
    NEW = enum.auto()  # None has been judged since it ran.
    REPORTED = enum.auto()  # One was refused. The user may have mended the loss since.
    ASIDE = enum.auto()  # It serves another end.
    EXCUSED = enum.auto()  # Its gradients turned out to have the scale.


class Results(NamedTuple):
    """The shapes of what a pass returns: of all, of the gradients, and of those that are scaled."""

    every: Shapes
    gradients: Shapes
    scaled: frozenset[Shape]

    @classmethod
    def of(cls, results: Iterable[tuple[Any, Fact]]) -> "Results":
        pairs = list(results)
        gradients = [(x, fact) for x, fact in pairs if fact.cotangent]
        scaled = frozenset(_shape(x) for x, fact in gradients if fact.scaled)
        return cls(shapes_of(x for x, _ in pairs), shapes_of(x for x, _ in gradients), scaled)

    def verdicts(self, params: Shapes) -> list[bool]:
        """Whether each gradient of these params may have the scale. Empty if they are of others."""
        # A frozen param's gradient is a constant, and a scalar may be a statistic of gradients.
        arrays = Shapes({x: n for x, n in self.gradients.items() if x})
        if params <= self.gradients or (params <= self.every and arrays <= params):
            return [x in self.scaled for x in self.gradients if x in params]
        # Those of each example or device have one more dimension.
        if params <= Shapes(x[1:] for x in arrays.elements()):
            return [x in self.scaled for x in arrays if x[1:] in params]
        return []


@dataclasses.dataclass(eq=False)
class Pass:
    """A backward pass.

    Attributes:
      site: The line that ran it.
      inputs: The arrays that it ran on, if they are known.
      program: Returns its jaxpr for as long as the user can run it again unannounced.
      took_params: Whether its inputs have turned out to be the params of an update.
      took_scale: Whether it was handed the scale when it was compiled, or None if that is unknown.
      peak: A bound on its gradients' elements, or 0 if none is known.
    """

    results: Results
    site: origins.Site | None
    inputs: list[weakref.ref[Any]] | None = None
    program: Callable[[], Any] | None = None
    is_float16: bool = False
    took_params: bool = False
    took_scale: bool | None = True
    peak: float = 0.0
    status: Status = Status.NEW

    def may_have_taken(self, params: list[Any]) -> bool:
        return self.inputs is None or bool({id(x()) for x in self.inputs} & set(map(id, params)))

    def can_run_again(self) -> bool:
        if self.program and self.program():
            gc.collect()  # A function that has been dropped may linger in a cycle.
        return bool(self.program and self.program())


class History:
    """The passes that have run since it was made, and the compiled ones that still can."""

    def __init__(self, scales: KnownScales):
        self._scales = scales
        self._passes: dict[Any, Pass] = {}
        self._earlier = _programs.keyrefs()  # Not analyzed until an update needs them.
        self._searched: list[Shapes] = []
        _histories.add(self)

    @property
    def has_read_scale(self) -> bool:
        """Whether any code has read the scale in a state."""
        return self._scales.has_been_read

    def of(self, shapes: Shapes, sites: Iterable[Any] = ()) -> tuple[list[Pass], list[Pass]]:
        """The passes of params with these shapes that may have the scale, and those without it.

        Earlier ones may be of any other run, so they count if they are all, or at one of `sites`.
        """
        if shapes not in self._searched:
            self._searched.append(shapes)
            self._add_earlier(shapes)
        found = [x for x in list(self._passes.values()) if x.results.verdicts(shapes)]
        recent = [x for x in found if x.status is not Status.EARLIER]
        unexplained = set(sites) - {x.site for x in recent}
        found = [x for x in found if x in recent or x.site in unexplained] or found
        scaled = [x for x in found if all(x.results.verdicts(shapes))]
        return scaled, [x for x in found if x not in scaled and x.status is not Status.EXCUSED]

    def report(self, shapes: Shapes) -> list[str]:
        """Notes that an update is refused, and returns the lines of the passes to blame."""
        lacking = self.of(shapes)[1]
        for x in lacking:
            x.status = Status.REPORTED if x.status is Status.NEW else x.status
        return sorted({str(x.site) for x in lacking if x.site})

    def add(self, new: Pass) -> None:
        """Notes a pass. One that a line has run before, as on another batch, keeps its status."""
        key = new.site, new.program is None, frozenset(new.results.gradients), new.results.scaled
        if (old := self._passes.get(key)) and old.status is not Status.REPORTED:
            new.status, new.took_params = old.status, old.took_params
        elif new.results.scaled:  # It may be a loss that has been mended.
            for x in list(self._passes.values()):
                x.status = Status.ASIDE if x.status is Status.REPORTED else x.status
        self._passes[key] = new

    def _add_earlier(self, shapes: Shapes) -> None:
        for program in filter(None, (ref() for ref in self._earlier)):
            if _may_return(program, shapes) and origins.has_backward_pass(program):
                found = self._analyzed(program)
                self._passes[found], found.status = found, Status.EARLIER

    def _add_program(self, program: ClosedJaxpr) -> None:
        found = self._analyzed(program)
        found.inputs = references(origins.running_arguments())
        found.is_float16 = containing(_computes_in_float16)(program.jaxpr)
        if found.results.scaled and not self._is_handed_scale(found, program, self._scales.include):
            may_be = self._is_handed_scale(found, program, self._scales.resemble)
            found.took_scale = None if may_be else False
        self.add(found)

    def _is_handed_scale(
        self, found: Pass, program: ClosedJaxpr, judge: Callable[[Any], bool]
    ) -> bool:
        """Whether its gradients still have the scale once the values of its arguments count."""
        facts = Scaling(self._scales.include_number, judge).of_results(
            origins.running_call(program)
        )
        return Results.of(zip(program.out_avals, facts, strict=True)).scaled == found.results.scaled

    def _add_eager(self, grad: origins.EagerGrad) -> None:
        factors = [*grad.factors, *(1 / x for x in grad.divisors)]
        fact = Fact(True, frozenset(x for x in factors if x > 1 and self._scales.include_number(x)))
        if not fact.scaled and any(map(self._scales.may_be_over_count, grad.factors)):
            return  # It cannot be told.
        results = Results.of((x, fact) for x in grad.params)
        found = Pass(results, origins.running_site(), references(grad.params))
        found.is_float16 = containing(_computes_in_float16)(grad.linear)
        self.add(found)

    def _analyzed(self, program: ClosedJaxpr) -> Pass:
        facts = Scaling(self._scales.include_number).of_results(
            (program, [None] * len(program.in_avals))
        )
        results = Results.of(zip(program.out_avals, facts, strict=True))
        return Pass(results, _programs[program], program=weakref.ref(program))


def shapes_of(arrays: Iterable[Any]) -> Shapes:
    return collections.Counter(map(_shape, arrays))


def references(arrays: list[Any]) -> list[weakref.ref[Any]] | None:
    return [weakref.ref(x) for x in arrays if origins.is_concrete(x)] or None


def _shape(x: Any) -> Shape:
    return getattr(x, "shape", ())


def _may_return(program: ClosedJaxpr, shapes: Shapes) -> bool:
    outputs = shapes_of(program.out_avals)
    return shapes <= outputs + Shapes(x[1:] for x in outputs.elements())


def _computes_in_float16(eqn: JaxprEqn) -> bool:
    return any(getattr(x.aval, "dtype", None) == jnp.float16 for x in eqn.outvars)


_histories: weakref.WeakSet[History] = weakref.WeakSet()
_programs: weakref.WeakKeyDictionary[ClosedJaxpr, origins.Site | None] = weakref.WeakKeyDictionary()


@origins.on_lowering
def _note_lowering() -> None:
    """Listens from the import on, since a gradient may be compiled before its optimizer is made."""
    histories = list(_histories)
    if origins.is_in_backward_pass():
        if histories and (grad := origins.running_grad()):
            for history in histories:
                history._add_eager(grad)
    elif (program := origins.program_being_lowered()) is not None:
        _programs[program] = origins.running_site()
        if histories and origins.has_backward_pass(program):
            for history in histories:
                history._add_program(program)
