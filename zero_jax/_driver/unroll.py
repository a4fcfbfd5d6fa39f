"""Unrolls a program into tasks."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.sharding import NamedSharding

from zero_jax._core.memory import Tier
from zero_jax._driver.pieces import schedule_pieces
from zero_jax._driver.programs import Program, plain, signature
from zero_jax._driver.rows import joins_rows, row_read_by
from zero_jax._driver.schedule import Schedule, Stack, Value
from zero_jax._driver.stages import Segment, Shardings, Stages, cut
from zero_jax._driver.tasks import File, Slot
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import aval_of, run_equations
from zero_jax._jaxpr.rewrite import Atom, types_of
from zero_jax._jaxpr.subjaxprs import bodies
from zero_jax._sharding.sliced import sliced_p


class Unroller:
    """Interprets a program without calls on slots and files, which stand for its arrays.

    Args:
      schedule: Receives the tasks.
      on_disk: The values that are kept in files.
      results: How the program's results in device memory are to be sharded.
    """

    def __init__(self, schedule: Schedule, on_disk: Shardings, results: Shardings):
        self._schedule, self._on_disk, self._results = schedule, on_disk, results
        self._stages: dict[Jaxpr, Stages] = {}
        self._programs: dict[int, Program] = {}  # By the ids of their segments.

    def run(self, jaxpr: Jaxpr, args: Sequence[Value]) -> list[Value]:
        """`args` begin with the constants."""
        if jaxpr not in self._stages:
            self._stages[jaxpr] = cut(jaxpr, self._on_disk)
        (steps, moves), schedule = self._stages[jaxpr], self._schedule
        env: dict[Var, Value] = {}

        def define(var: Var, value: Value) -> None:
            if var in self._on_disk:
                value = schedule.on_disk(value, self._on_disk[var])
            env[var] = value
            for moved in moves.get(var, ()):
                define(moved, value)

        def read(atom: Atom) -> Value:
            if isinstance(atom, Literal):
                return schedule.constant(atom.val, aval_of(atom).dtype)
            return env[atom]

        def load(atom: Atom) -> Slot:
            slot = schedule.in_memory(read(atom), Tier(aval_of(atom).memory_space))
            if isinstance(atom, Var) and atom not in self._on_disk:
                env[atom] = slot
            return slot

        for var, value in zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True):
            define(var, value)
        for step in steps:
            results: Sequence[Value]
            if isinstance(step, Segment):
                results = schedule.launch(self._program(step, moves), list(map(load, step.inputs)))
            elif step.primitive is sliced_p:
                operands = list(map(read, step.invars))
                results = schedule_pieces(schedule, step.params["function"], operands)
            elif (index := row_read_by(step)) is not None:
                results = [schedule.row(read(step.invars[0]), index, plain(step.outvars[0].aval))]
            elif joins_rows(step):
                rows, (stack,) = list(map(read, step.invars)), step.outvars
                results = [schedule.join(rows, plain(stack.aval), self._on_disk.get(stack))]
            else:
                # What was fetched ahead of a loop is not to be read again in each iteration.
                for atom in step.invars[: compat.scan_arity(step)[0]]:
                    if isinstance(read(atom), File) and atom not in self._on_disk:
                        load(atom)
                results = self._scan(step, list(map(read, step.invars)))
            outputs = step.outputs if isinstance(step, Segment) else step.outvars
            for var, value in zip(outputs, results, strict=True):
                define(var, value)
        return list(map(read, jaxpr.outvars))

    def _scan(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        schedule, (n_consts, n_carry) = self._schedule, compat.scan_arity(eqn)
        body: ClosedJaxpr = bodies(eqn)[0].jaxpr
        own = zip(body.consts, body.jaxpr.constvars, strict=True)
        consts = [
            *(schedule.constant(x, aval_of(var).dtype) for x, var in own),
            *operands[:n_consts],
        ]
        carry = operands[n_consts : n_consts + n_carry]
        xs = list(map(schedule.by_layers, operands[n_consts + n_carry :]))
        order = slice(None, None, -1 if eqn.params["reverse"] else 1)
        ys = []
        for i in range(eqn.params["length"])[order]:
            results = self.run(body.jaxpr, [*consts, *carry, *(schedule.layer(x, i) for x in xs)])
            carry = results[:n_carry]
            ys.append(results[n_carry:])
        stacked = enumerate(eqn.outvars[n_carry:])
        return [*carry, *(Stack(plain(var.aval), [y[i] for y in ys[order]]) for i, var in stacked)]

    def _program(self, segment: Segment, moves: dict[Var, list[Var]]) -> Program:
        def sharding(var: Var) -> NamedSharding | None:
            stored = (self._on_disk[x] for x in moves.get(var, ()) if x in self._on_disk)
            if aval_of(var).memory_space != Tier.DEVICE.value:
                return None
            return next(stored, self._results.get(var))

        def make() -> Program:
            run = functools.partial(_evaluate, segment)
            return Program(run, types_of(segment.inputs), self._schedule.mesh, shardings)

        if id(segment) not in self._programs:
            shardings = tuple(map(sharding, segment.outputs))
            key = signature(*segment), shardings
            self._programs[id(segment)] = self._schedule.program(key, make)
        return self._programs[id(segment)]


def _evaluate(segment: Segment, *args: Any) -> list[Any]:
    env = dict(zip(segment.inputs, args, strict=True))
    return run_equations(segment.eqns, env, segment.outputs)
