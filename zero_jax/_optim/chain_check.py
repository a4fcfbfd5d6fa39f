"""Refuses the optax transformations that cannot work outside the masters or the loss scale.

The update of a low-precision param is its distance to its rounded master: zero on most steps, and a
whole unit in the last place on the others. Scaled or averaged, it rounds away, and training stalls.

optax tells a transformation nothing of its neighbours, and the next step's params cannot tell such
a loss from weights that were loaded. So the enclosing transformations are read off the call stack.
This only ever raises: if a release of optax hides them, nothing else changes.
"""

import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._core.memory import is_offloaded
from zero_jax._core.trees import Leaf, Path, PyTree, flatten, is_array, path_name
from zero_jax._jaxpr.frames import callers
from zero_jax._jaxpr.interpret import interpret
from zero_jax._jaxpr.subjaxprs import callee
from zero_jax._optim.checks import params_to_update
from zero_jax._optim.clipping import needs_master

# These compute their own updates from those of the transformation that they wrap.
_REWRITING = ("lookahead", "mechanize", "sam", "schedule_free")
# These choose between its updates and arrays on the device, and JAX cannot if the memories differ.
_BRANCHING = ("MultiSteps", "apply_if_finite", "conditionally_mask", "conditionally_transform")
# These choose between its updates and arrays like the gradients, so the dtypes must agree.
_LIKE_GRADIENTS = ("apply_if_finite", "conditionally_mask", "conditionally_transform")
_NONLINEAR = (lax.min_p, lax.max_p, lax.clamp_p, lax.sqrt_p, lax.rsqrt_p, lax.sign_p)
_CHANGED, _PARAM = -1, -2

Transformation = tuple[Callable[..., Any], PyTree]  # An `update` and its state.
Rule = Callable[[JaxprEqn, list[int | None]], int | None]


def check_wrappers(params: PyTree, name: str) -> None:
    """Raises if the running `init` or `update` of `name` has a wrapper that belongs inside it."""
    for frame in _optax_frames():
        wrapper = frame.f_code.co_qualname.partition(".")[0]
        fix = f"Move it inside: {name}({wrapper}(...))."
        if wrapper in _REWRITING and (rounded := rounded_paths(params)):
            raise ValueError(f"optax's {wrapper} around {name} {loses_steps(rounded[0])} {fix}")
        if wrapper in _BRANCHING and any(map(is_offloaded, jax.tree.leaves(params))):
            raise ValueError(
                f'optax\'s {wrapper} cannot go around {name} with offload="all", since it makes '
                f"updates on the device, and JAX cannot add those to params on the host. {fix}"
            )
        if wrapper in _LIKE_GRADIENTS:
            dtypes = {x.path: x.array.dtype for x in flatten(params)[0] if _has_narrow_update(x)}
            for x in flatten(frame.f_locals.get("updates"))[0]:
                if x.path in dtypes and x.array.dtype != dtypes[x.path]:
                    raise ValueError(
                        f"optax's {wrapper} cannot go around {name} here: {x.name!r} has a "
                        f"{x.array.dtype} gradient and a {dtypes[x.path]} update. {fix}"
                    )


def _has_narrow_update(leaf: Leaf) -> bool:
    return leaf.is_attribute and needs_master(leaf.value)


def check_comes_last(state: PyTree, params: PyTree, name: str) -> None:
    """Raises if the `update` that is running on `state` has its rounded updates changed later."""
    check_wrappers(params, name)
    for chain, _, later in _chains_around(state):
        if later and (rounded := rounded_paths(params)):
            like = params_to_update(chain["updates"], chain["params"])
            sources = enumerate(_follow(later, chain, like, _source).items())
            changed = {path for i, (path, source) in sources if source not in (i, None, _PARAM)}
            for path in filter(changed.__contains__, rounded):
                raise ValueError(
                    f"A transform chained after {name} {loses_steps(path)} Move it inside: "
                    f"{name}(optax.chain(..., that_transform))."
                )


def check_not_clipped_first(state: PyTree, grads: PyTree, name: str) -> None:
    """Raises if the `update` that is running on `state` gets scaled gradients that were clipped."""
    for chain, earlier, _ in _chains_around(state):
        found = _follow(earlier, chain, chain["updates"], _nonlinearity) if earlier else {}
        if found and any(found.get(leaf.path) == _CHANGED for leaf in flatten(grads)[0]):
            raise ValueError(
                f"A transform chained before {name} clips, normalizes or adds to gradients that "
                f"still have the loss scale. Move it inside: {name}(optax.chain(that_transform, "
                "...), loss_scale=...)."
            )


def outer_arguments() -> Iterator[tuple[PyTree, PyTree, PyTree]]:
    """The gradients, params and state that each running transformation of optax's was given."""
    for caller in (frame.f_locals for frame in _optax_frames()):
        if "updates" in caller and "params" in caller:
            yield caller["updates"], caller["params"], caller.get("state")


def neighbours(state: PyTree) -> Iterator[tuple[Mapping[str, Any], Transformation]]:
    """What runs beside the `update` of `state` in each chain or partition, with its variables."""
    for chain, earlier, later in _chains_around(state):
        yield from ((chain, tx) for tx in earlier + later)
    for caller in (frame.f_locals for frame in _optax_frames()):
        if isinstance(caller.get("state"), optax.PartitionState) and "make_mask" in caller:
            for group, tx in caller["transforms"].items():
                masked = optax.masked(tx, caller["make_mask"](caller["labels"], group))
                yield caller, (masked.update, caller["state"].inner_states[group])


def rounded_paths(params: PyTree) -> list[Path]:
    return [leaf.path for leaf in flatten(params)[0] if needs_master(leaf.value)]


def loses_steps(path: Path) -> str:
    return (
        f"changes the update of {path_name(path)!r}, which is already rounded to the param's "
        "dtype, so small steps would be lost."
    )


def _optax_frames() -> Iterator[types.FrameType]:
    """The functions of optax's that are running, from the innermost outwards."""
    for frame in callers():
        # What is only being traced by `_follow` is not within the chain that is running.
        if frame.f_code is _follow.__code__:
            return
        if frame.f_globals.get("__name__", "").startswith("optax."):
            yield frame


def _chains_around(
    running: PyTree,
) -> Iterator[tuple[Mapping[str, Any], list[Transformation], list[Transformation]]]:
    """Each running chain's variables, and what it runs before and after this state's update."""
    for caller in (frame.f_locals for frame in _optax_frames()):
        if not all(name in caller for name in ("updates", "state", "params")):
            continue
        txs = _transformations(caller)
        for i, (_, state) in enumerate(txs):
            if _holds(state, running):
                yield caller, txs[:i], txs[i + 1 :]
        running = caller["state"]


def _transformations(caller: Mapping[str, Any]) -> list[Transformation]:
    state = caller["state"]
    if isinstance(state, tuple) and "update_fns" in caller:
        return list(zip(caller["update_fns"], state, strict=True))
    if isinstance(state, dict) and isinstance(caller.get("transforms"), list):
        return [(tx.update, state[name]) for name, tx in caller["transforms"]]
    return []


def _holds(tree: PyTree, part: PyTree) -> bool:
    return any(x is part for x in jax.tree.leaves(tree, is_leaf=lambda x: x is part))


def _follow(
    txs: list[Transformation], chain: Mapping[str, Any], like: PyTree, rule: Rule
) -> dict[Path, int | None]:
    """Numbers updates like `like`, and returns what `rule` makes of each through `txs`."""

    def run(updates: PyTree, params: PyTree) -> PyTree:
        for update, state in txs:
            updates, _ = update(updates, state, params, **chain.get("extra_args", {}))
        return updates

    def step(eqn: JaxprEqn, operands: list[int | None]) -> list[int | None]:
        if (body := callee(eqn)) is not None:
            return interpret(body, operands, step, lambda _: None)
        return [rule(eqn, operands)] * len(eqn.outvars)

    params = jax.tree.map(lambda x: x if is_array(x) else None, chain["params"])
    program = jax.make_jaxpr(run)(jax.tree.map(_update_type, like), params)
    paths = [leaf.path for leaf in flatten(like)[0]]
    inputs = [i if i < len(paths) else _PARAM for i in range(len(program.in_avals))]
    results = interpret(program, inputs, step, lambda _: None)
    return dict(zip(paths, results, strict=False))


def _update_type(param: jax.Array) -> Any:
    aval = jax.typeof(param)
    return aval.update(dtype=jnp.dtype(jnp.float32)) if needs_master(param) else aval


def _source(eqn: JaxprEqn, operands: list[int | None]) -> int | None:
    """The update that an equation passes on, None if it reads none, or else `_CHANGED`."""
    selects = eqn.primitive is lax.select_n_p
    read = {x for x in operands[selects:] if x not in (None, _PARAM)}
    return (read.pop() if selects and len(read) == 1 else _CHANGED) if read else None


def _nonlinearity(eqn: JaxprEqn, operands: list[int | None]) -> int | None:
    """`_CHANGED` from where a gradient is bounded, measured or added to a param."""
    read = [x for x in operands if x is not None and x != _PARAM]
    if not read:
        return _PARAM if _PARAM in operands else None
    decays = _PARAM in operands and eqn.primitive in (lax.add_p, lax.sub_p)
    return _CHANGED if decays or eqn.primitive in _NONLINEAR else min(read)
