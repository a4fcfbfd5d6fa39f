"""Recognizes the integer arithmetic with which a model sorts, counts and looks up its tokens."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import aval_of, is_integer, run_equations, shape_of
from zero_jax._jaxpr.primitives import HINTS, MOVEMENT, named, operation_of
from zero_jax._jaxpr.rewrite import Atom, flattened, variables

_KEEP_ORDER = HINTS | named("broadcast_in_dim convert_element_type reshape squeeze stop_gradient")


class Idioms:
    """Answers questions about the values of one list of equations, in which calls are inlined."""

    def __init__(self, eqns: Sequence[JaxprEqn]):
        self._graph, self._constants = Graph(eqns), set[Var]()
        for eqn in eqns:
            if not eqn.effects and all(map(self.is_constant, eqn.invars)):
                self._constants.update(eqn.outvars)

    def is_constant(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or atom in self._constants

    def producer(self, atom: Atom, primitive: Any) -> JaxprEqn | None:
        eqn = self._graph.producer.get(atom) if isinstance(atom, Var) else None
        return eqn if eqn and operation_of(eqn) in named(primitive) else None

    def source(self, atom: Atom) -> Atom:
        """The first value with the same entries in the same order, in whatever shape."""
        while isinstance(atom, Var) and (eqn := self._graph.producer.get(atom)):
            if operation_of(eqn) not in _KEEP_ORDER:
                break
            before, after = aval_of(eqn.invars[0]), aval_of(atom)
            is_transposed = eqn.primitive is lax.reshape_p and eqn.params["dimensions"]
            is_exact = before.dtype == after.dtype or (
                is_integer(eqn.invars[0]) and is_integer(atom) and after.dtype.itemsize >= 4
            )
            if is_transposed or before.size != after.size or not is_exact:
                break
            atom = eqn.invars[0]
        return atom

    def index(self, atom: Atom) -> Atom:
        """As `source`, and past what `jnp` does about negative indices."""
        atom = self.source(atom)
        if eqn := self.producer(atom, "select_n"):
            test = self.producer(eqn.invars[0], "lt")
            if test and test.invars[0] is eqn.invars[1] and self.is_all(test.invars[1], 0):
                return self.index(eqn.invars[1])
        if eqn := self.producer(atom, "max"):
            for bound, x in (eqn.invars, eqn.invars[::-1]):
                if shape_of(x) == shape_of(atom) and self.is_all(bound, 0):
                    return self.index(x)
        return atom

    def is_non_negative(self, atom: Atom) -> bool:
        """Whether that follows from how it is made, as it does for the indices of `top_k`."""
        if isinstance(atom, Literal):
            return bool(np.all(atom.val >= 0))
        if (eqn := self._graph.producer.get(atom)) is None or not is_integer(atom):
            return not jnp.issubdtype(aval_of(atom).dtype, jnp.signedinteger) and is_integer(atom)
        op, operands = operation_of(eqn), eqn.invars
        if op in named("approx_top_k argmax argmin iota top_k"):
            return atom is eqn.outvars[-1]
        if op is lax.max_p:
            return any(map(self.is_non_negative, operands))
        if op is lax.sort_p:
            operands = [operands[eqn.outvars.index(atom)]]
        elif op is lax.select_n_p:
            operands = operands[1:]
        elif op in named("clamp dynamic_slice gather rem") or self.source(atom) is not atom:
            operands = operands[:1]
        elif op not in MOVEMENT | named("add div min mul"):
            return False
        return all(map(self.is_non_negative, operands))

    def compute(self, atom: Atom, given: Mapping[Var, Any]) -> np.ndarray:
        """Computes a value that depends on nothing but constants and the `given` ones."""
        eqns, _ = self._graph.backward_slice([atom], lambda x: given.keys().isdisjoint(x.outvars))
        with jax.ensure_compile_time_eval(), jax.sharding.use_abstract_mesh(_NO_MESH):
            return np.asarray(run_equations(eqns, dict(given), [atom], _compute)[0])

    def is_all(self, atom: Atom, value: Any) -> bool:
        while eqn := self.producer(atom, "broadcast_in_dim convert_element_type"):
            atom = eqn.invars[0]
        return isinstance(atom, Literal) and not shape_of(atom) and bool(atom.val == value)

    def is_arange(self, atom: Atom) -> bool:
        """Whether it counts along its last dimension."""
        if eqn := self.producer(atom, "broadcast_in_dim"):
            keeps_last = eqn.params["broadcast_dimensions"][-1:] == (len(shape_of(atom)) - 1,)
            same_size = shape_of(eqn.invars[0])[-1:] == shape_of(atom)[-1:]
            return keeps_last and same_size and self.is_arange(eqn.invars[0])
        eqn = self.producer(source := self.source(atom), "iota")
        is_last = eqn and eqn.params["dimension"] == len(shape_of(source)) - 1
        return bool(is_last) and shape_of(source)[-1:] == shape_of(atom)[-1:]

    def is_repeated_along(self, atom: Atom, dim: int) -> bool:
        while eqn := self.producer(atom, "convert_element_type"):
            atom = eqn.invars[0]
        if not (eqn := self.producer(atom, "broadcast_in_dim")):
            return False
        sizes = zip(eqn.params["broadcast_dimensions"], shape_of(eqn.invars[0]), strict=True)
        return dict(sizes).get(dim, 1) == 1

    def is_argsort(self, eqn: JaxprEqn) -> bool:
        """Whether it gives a vector of integers in sorted order, and where each came from."""
        if eqn.primitive is not lax.sort_p or len(eqn.invars) != 2:
            return False
        keys, positions = eqn.invars
        return len(shape_of(keys)) == 1 and is_integer(keys) and self.is_arange(positions)

    def counted(self, counts: Atom) -> Atom | None:
        """The integers of which `counts` is the histogram, by `bincount` or a sum of `one_hot`.

        A negative one sorts first, so it must count as 0, as in `bincount`, or be ruled out.
        """
        while eqn := self.producer(counts := self.source(counts), "convert_element_type slice"):
            if eqn.primitive is lax.slice_p and not (is_prefix(eqn) and len(shape_of(counts)) == 1):
                return None
            counts = eqn.invars[0]
        if eqn := self.producer(counts, "scatter-add"):
            zeros, indices, ones = eqn.invars
            clips = eqn.params["mode"] == lax.GatherScatterMode.CLIP
            is_plain = len(shape_of(zeros)) == 1 and is_by_rows(eqn) and not clips
            is_count = is_plain and self.is_all(zeros, 0) and self.is_all(ones, 1)
            return self.index(indices) if is_count and self.is_non_negative(indices) else None
        if math.prod(shape_of(counts)[:-1]) != 1:
            return None
        while eqn := self.producer(counts, "convert_element_type reduce_sum reshape"):
            before = shape_of(eqn.invars[0])
            if (
                len(before) - 1 in eqn.params.get("axes", ())
                or before[-1:] != shape_of(counts)[-1:]
            ):
                return None
            counts = eqn.invars[0]
        eqn = self.producer(counts, "eq")
        for keys, classes in (eqn.invars, eqn.invars[::-1]) if eqn else ():
            is_one_hot = shape_of(keys) == (*shape_of(counts)[:-1], 1) and self.is_arange(classes)
            if is_one_hot and shape_of(classes)[-1:] == shape_of(counts)[-1:]:
                return self.source(keys) if self.is_non_negative(keys) else None
        return None

    def repeats(self, eqn: JaxprEqn) -> Atom | None:
        """The counts, if this is where `jnp.repeat` numbers each entry's group, starting at 1."""
        starts = eqn.primitive is lax.cumsum_p and self.producer(eqn.invars[0], "scatter-add")
        if not starts or len(shape_of(eqn.outvars[0])) != 1:
            return None
        result, groups = aval_of(eqn.outvars[0]), shape_of(starts.invars[1])[0]
        pattern, last = _repeat(groups, result.size, result.dtype)
        found: set[Atom] = set()

        def matches(expected: Atom, atom: Atom) -> bool:
            if isinstance(expected, Literal):
                return self.is_all(atom, expected.val)
            if (wanted := pattern.producer.get(expected)) is None:
                found.add(atom)
                return isinstance(atom, Var)
            actual = self._graph.producer.get(atom) if isinstance(atom, Var) else None
            is_alike = actual is not None and _signature(actual) == _signature(wanted)
            return is_alike and all(map(matches, wanted.invars, actual.invars))  # type: ignore[union-attr]

        return found.pop() if matches(last, eqn.outvars[0]) and len(found) == 1 else None


def pads_rows(eqn: JaxprEqn) -> bool:
    """Whether it only appends rows, as a model does to fill the last tile of a kernel."""
    if eqn.primitive is not lax.pad_p or not eqn.params["padding_config"]:
        return False
    (before, after, between), *rest = eqn.params["padding_config"]
    return after > 0 and not any([before, between, *map(any, rest)])


def is_prefix(eqn: JaxprEqn) -> bool:
    """Whether it takes the first rows."""
    if eqn.primitive is not lax.slice_p or any(eqn.params["start_indices"]):
        return False
    is_dense = set(eqn.params["strides"] or [1]) == {1}
    return is_dense and shape_of(eqn.outvars[0])[1:] == shape_of(eqn.invars[0])[1:]


def is_by_rows(eqn: JaxprEqn) -> bool:
    """Whether a gather or a scatter reads or writes whole rows, as `x[i]` and `x.at[i]` do."""
    shape, rank = shape_of(eqn.invars[0]), len(shape_of(eqn.invars[1])) - 1
    window, numbers = tuple(range(rank, rank + len(shape) - 1)), eqn.params["dimension_numbers"]
    is_gather = eqn.primitive is lax.gather_p
    rows: Atom = eqn.outvars[0] if is_gather else eqn.invars[2]
    expected = (lax.GatherDimensionNumbers if is_gather else lax.ScatterDimensionNumbers)(
        window, (0,), (0,)
    )
    return numbers == expected and shape_of(rows)[rank:] == shape[1:]


_NO_MESH = jax.sharding.AbstractMesh((), ())


def _compute(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    if operation_of(eqn) in HINTS:
        return operands[:1]
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def _signature(eqn: JaxprEqn) -> Any:
    params = {name: x for name, x in eqn.params.items() if not name.endswith(("jaxpr", "sharding"))}
    return eqn.primitive, params, list(map(shape_of, eqn.outvars))


@functools.cache
def _repeat(groups: int, length: int, dtype: np.dtype) -> tuple[Graph, Atom]:
    """How this version of JAX spells a repeat, up to its last cumulative sum."""
    traced = jax.make_jaxpr(lambda n: jnp.repeat(jnp.arange(groups), n, total_repeat_length=length))
    eqns = flattened(traced(jax.ShapeDtypeStruct((groups,), dtype)).jaxpr, lambda _: True).eqns
    return Graph(eqns), variables(x.outvars[0] for x in eqns if x.primitive is lax.cumsum_p)[-1]
