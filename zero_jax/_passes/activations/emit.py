"""Writes a program out again, with a choice's checkpoints and loops over tiles."""

import abc
import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Literal, Var

from zero_jax._jaxpr.interpret import bind, settings, source_of
from zero_jax._jaxpr.rewrite import Atom
from zero_jax._jaxpr.subjaxprs import (
    Construct,
    construct_of,
    params_of,
    prevents_cse,
    retrace,
    shard_map_like,
)
from zero_jax._passes.activations.costs import Choice, Costs
from zero_jax._passes.activations.nesting import in_groups
from zero_jax._passes.activations.outline import Block
from zero_jax._passes.activations.program import Node, Program, Scope
from zero_jax._passes.activations.regions import Region, Unit
from zero_jax._passes.activations.tile_costs import saved_maxima
from zero_jax._passes.activations.tiles import Tiler
from zero_jax._passes.policy import OFFLOADED, SAVED, SAVED_BY_TILE, Policy

Env = MutableMapping[Var, Any]


class Replay(abc.ABC):
    """A program as a function. A subclass divides its scopes into parts, and runs its regions."""

    def __init__(self, program: Program):
        self.program = program

    def __call__(self, *args: Any) -> list[Any]:
        return self.scope(self.program.root, args, self.program.constants)

    @abc.abstractmethod
    def parts(self, scope: Scope) -> Sequence[Any]: ...

    def region(self, region: Region, env: Env) -> list[Any]:
        return self.results(region.nodes, region.writes, env)

    def results(self, parts: Sequence[Any], wanted: list[Var], env: Env) -> list[Any]:
        self.run(parts, env)
        return [env[x] for x in wanted]

    def scope(self, scope: Scope, args: Sequence[Any], outer: Env) -> list[Any]:
        own = {var: x for var, x in zip(scope.inputs, args, strict=True) if var}
        self.run(self.parts(scope), env := collections.ChainMap(own, outer))
        return [read(x, env) for x in scope.results]

    def run(self, parts: Sequence[Any], env: Env) -> None:
        for part in parts:
            env.update(zip(part.writes, self.part(part, env), strict=True))

    def part(self, part: Any, env: Env) -> list[Any]:
        if isinstance(part, Region):
            return self.region(part, env)
        with source_of(part.eqn):
            if not part.is_open:
                return bind(part.eqn, [read(x, env) for x in part.eqn.invars])
            with settings(part.eqn.ctx):
                return self.construct(part, env)

    def construct(self, node: Node, env: Env) -> list[Any]:
        """Runs a loop, a branch, a checkpoint or a `shard_map`."""
        eqn = node.eqn
        if construct_of(eqn) is Construct.SHARD_MAP:
            specs = (list(eqn.params["in_specs"]),), list(eqn.params["out_specs"])
            body = functools.partial(self.scope, node.scopes[0], outer=self.program.constants)
            return shard_map_like(eqn, body, *specs)([read(x, env) for x in eqn.invars])

        def run(i: int, args: list[Any], _: None) -> tuple[list[Any], None]:
            return self.scope(node.scopes[i], args, env), None

        return retrace(eqn, _operands(node, env), run)[0]


class Emitter(Replay):
    """Runs a program as a choice says."""

    def __init__(self, costs: Costs, choice: Choice):
        super().__init__(costs.program)
        self._costs, self._choice = costs, choice

    def parts(self, scope: Scope) -> Sequence[Unit | Block]:
        return self._costs.outline.parts(scope, self._choice.span)

    def part(self, part: Unit | Block, env: Env) -> list[Any]:
        if isinstance(part, Block):
            policy = Policy(self._costs.holds_weights(part.units))
            run = functools.partial(self.results, part.units, part.writes)
            return self._checkpointed(run, part, env, policy, True)
        if isinstance(part, Region) and part not in self._choice.tilings:
            return super().region(part, env)
        pairs = zip(part.writes, super().part(part, env), strict=True)
        return [
            self._row_major(checkpoint_name(self._row_major(x), SAVED))
            if var in self._choice.saved
            else x
            for var, x in pairs
        ]

    def region(self, region: Region, env: Env) -> list[Any]:
        eqns, edges = [node.eqn for node in region.nodes], set(region.reads)
        uses = ((eqn, i, x) for eqn in eqns for i, x in enumerate(eqn.invars) if isinstance(x, Var))
        given = {(eqn, i): env[x] for eqn, i, x in uses if x in edges}
        loops, operations = self._choice.tilings[region].loops, self._costs.operations
        maxima = saved_maxima(eqns, loops, operations)
        names = {x: SAVED if x in self._choice.saved else SAVED_BY_TILE for x in maxima}
        relay = self._costs.relay(region, self._choice.tilings[region])
        tiler = Tiler(self.program.slicer, operations.is_weight, names, relay)
        return tiler.run(eqns, given, region.writes, loops)

    def construct(self, node: Node, env: Env) -> list[Any]:
        if size := self._choice.nested.get(node):
            body = functools.partial(self.scope, node.scopes[0], outer=env)
            return in_groups(node.eqn, size, _operands(node, env), body)
        if self._choice.offloads and construct_of(node.eqn) is Construct.SCAN:
            # XLA writes to a stack on the host only one slice at a time.
            node = dataclasses.replace(
                node, eqn=node.eqn.replace(params=node.eqn.params | {"unroll": 1})
            )
        if construct_of(node.eqn) is not Construct.REMAT:
            return super().construct(node, env)
        (scope,), own = node.scopes, params_of(node.eqn)["policy"]
        own = None if own is jax.checkpoint_policies.nothing_saveable else own
        policy = Policy(own is None and self._costs.holds_weights(scope.nodes), own)
        run = functools.partial(self.scope, scope, scope.inputs)
        return self._checkpointed(run, node, env, policy, prevents_cse(node.eqn))

    def _checkpointed(
        self,
        run: Callable[[Env], list[Any]],
        owner: Block | Node,
        env: Env,
        policy: Policy,
        prevent_cse: bool,
    ) -> list[Any]:
        reads, boundary = owner.reads, self._costs.boundary(owner.reads)
        offloaded = self._costs.offloaded(owner) if self._choice.offloads else ()

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=prevent_cse)
        def checkpointed(values: list[Any]) -> list[Any]:
            inner = dict(zip(reads, values, strict=True))
            inner |= {x: checkpoint_name(inner[x], OFFLOADED) for x in offloaded}
            inner |= {x: self._row_major(inner[x]) for x in boundary}
            return run(collections.ChainMap(inner, self.program.constants))

        return checkpointed([self._row_major(env[x]) if x in boundary else env[x] for x in reads])

    def _row_major(self, x: jax.Array) -> jax.Array:
        """Fixes the layout of a saved value, on its way into a loop's stack and out again."""
        if not self._costs.operations.context.axes.backend.transposes_stacks or x.ndim < 2:
            return x
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _operands(node: Node, env: Env) -> list[Any]:
    """The bodies read the other operands from `env`, or make them anew."""
    return [None if i in node.constant else read(x, env) for i, x in enumerate(node.eqn.invars)]


def read(atom: Atom, env: Mapping[Var, Any]) -> Any:
    return atom.val if isinstance(atom, Literal) else env[atom]
