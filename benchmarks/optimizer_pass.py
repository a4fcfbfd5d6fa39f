"""Times the optimizer's pass on one device, beside a plain pass over the same bytes.

With `--target` it runs nothing, and counts the bytes that the kernels for those GPUs move.
"""

import argparse
import itertools
import math
import pathlib
import statistics
import sys
import time
from typing import Any

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from side_by_side import with_jax
from side_by_side.problem import Problem

import zero_jax
from zero_jax._planning import targets
from zero_jax._planning.hlo import Computation, Instruction, Module

SCOPE = "optimizer_pass"
VIEWS = ("bitcast", "constant", "get-tuple-element", "parameter", "tuple")
COLLECTIVES = ("all-gather", "all-reduce", "async", "collective-permute", "reduce-scatter")


def bytes_moved(text: str) -> float:
    """The operands and results of each kernel that has a part in `SCOPE`, and of copies for them.

    Collectives are not counted.
    """
    module = Module(text)
    entry = module.computations[module.entry]

    def body(x: Instruction) -> Computation:
        return module.computations[x.callees[0][1]] if x.opcode == "fusion" else {x.name: x}

    def size(x: Instruction) -> float:
        return sum(count for _, count in x.arrays)

    def read(x: Instruction) -> float:
        """A kernel that only takes slices of an operand, such as a bucket, reads only those."""
        total = 0.0
        for operand in body(x).values() if x.opcode == "fusion" else map(entry.get, x.operands):
            if operand and (x.opcode != "fusion" or operand.opcode == "parameter"):
                readers = [y for y in body(x).values() if operand.name in y.operands]
                is_sliced = all(y.opcode in ("slice", "dynamic-slice") for y in readers)
                total += min(sum(map(size, readers)), size(operand)) if is_sliced else size(operand)
        return total

    def source(name: str) -> str:
        x = entry[name]
        return source(x.operands[0]) if x.opcode in ("bitcast", "get-tuple-element") else name

    kernels = [
        x for x in entry.values() if x.opcode not in VIEWS and not x.opcode.startswith(COLLECTIVES)
    ]
    own = {x.name for x in kernels if any(SCOPE in y.attributes for y in body(x).values())}
    inputs = {source(name) for x in own for name in entry[x].operands}
    for x in kernels:
        # The compiler's own copies, as for donation, have no scope.
        sources = set(map(source, x.operands))
        is_copy = all(y.opcode in (*VIEWS, "copy") for y in body(x).values())
        if is_copy and (x.name in inputs or sources & (own | inputs)):
            own.add(x.name)
    return sum(read(entry[name]) + size(entry[name]) for name in own)


def compiled_ratio(
    zero: zero_jax.Zero, problem: Problem, loss_scale: Any = None, *, in_step: bool = False
) -> float:
    """The bytes that the pass moves on a device, over the least that it could.

    That is to read each gradient twice, to read and write the state, and to write the params.
    """
    shapes = {name: jax.ShapeDtypeStruct(x, jnp.bfloat16) for name, x in problem.shapes().items()}
    abstract = traverse_util.unflatten_dict(shapes, sep="/")
    params, loss = zero.shard(abstract), with_jax.loss_of(problem, "bfloat16")
    tx = zero.optimizer(with_jax.clipped_adamw(), loss_scale=loss_scale)
    state = zero.shard(jax.eval_shape(tx.init, params))

    @jax.named_scope(SCOPE)
    def update(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        grad_fn = zero.value_and_grad(lambda params, tokens, scale: loss(params, tokens) * scale)
        return update(params, state, grad_fn(params, tokens, zero_jax.metrics(state).loss_scale)[1])

    def nbytes(tree: Any) -> int:
        local = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree))
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in local)

    grads = jax.tree.map(
        lambda x, spec: x.update(
            dtype=zero.reduce_dtype, sharding=jax.NamedSharding(zero.mesh, spec)
        ),
        abstract,
        zero.specs(abstract).state,
    )
    tokens = jax.ShapeDtypeStruct((problem.rows * zero.mesh.size, problem.length + 1), jnp.int32)
    fn, last = (step, zero.shard_batch(tokens)) if in_step else (update, grads)
    text: Any = jax.jit(fn, donate_argnums=(0, 1)).lower(params, state, last).compile().as_text()
    return bytes_moved(text) / (2 * nbytes(grads) + 2 * nbytes(state) + nbytes(params))


def count_for(target: str, stage: int, problem: Problem) -> None:
    print(f"jax {jax.__version__} for {target}, stage {stage}, compiled and not run")
    print("bytes read and written, over one pass for the norm and one for the state:")
    for dtype, scale in itertools.product(("bfloat16", "float32"), (None, "dynamic")):
        mesh = targets.named(target).mesh()
        zero = zero_jax.Zero(stage, mesh, reduce_dtype=dtype, activation_memory=None)
        alone, within = (compiled_ratio(zero, problem, scale, in_step=x) for x in (False, True))
        label = f"{dtype} gradients, {scale or 'no'} loss scale"
        print(f"{label:40} alone {alone:.3f}  in a step {within:.3f}", flush=True)


def time_here(problem: Problem, rounds: int) -> None:
    weights = problem.weights()
    zero = zero_jax.Zero(3, jax.sharding.Mesh(jax.devices()[:1], ("data",)))
    tx = zero.optimizer(with_jax.clipped_adamw(), loss_scale=1024.0)

    def update(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def stream(params: Any, state: Any, grads: Any) -> Any:
        """Reads each gradient once, and reads and writes each param, master and moment once."""
        return jax.tree.map(jnp.add, params, grads), jax.tree.map(
            lambda x: x + 1 if x.ndim else x, state
        )

    grads, compiled, arrays = zero.shard(weights, jnp.bfloat16), {}, {}
    for fn in (update, stream):
        params = zero.shard(weights, jnp.bfloat16)
        arrays[fn] = params, tx.init(params)
        compiled[fn] = jax.jit(fn, donate_argnums=(0, 1)).lower(*arrays[fn], grads).compile()
    seconds: dict[Any, list[float]] = {fn: [] for fn in compiled}
    for _ in range(rounds):
        for fn, run in compiled.items():
            start = time.perf_counter()
            arrays[fn] = jax.block_until_ready(run(*arrays[fn], grads))
            seconds[fn].append(time.perf_counter() - start)

    ours, plain = (statistics.median(seconds[fn]) for fn in (update, stream))
    state = sum(x.nbytes for x in jax.tree.leaves(arrays[update][1]))
    memory: Any = compiled[update].memory_analysis()
    extra = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    count = sum(x.size for x in weights.values())
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {count / 1e6:.0f}M weights")
    print(
        f"optimizer {1e3 * ours:.1f} ms, streaming {1e3 * plain:.1f} ms: {ours / plain:.2f} times"
    )
    print(f"memory beside the arguments: {extra / state:.3f} of the state")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--target", help="GPUs to compile for, such as 1xH100 or 8xH100")
    parser.add_argument("--stage", type=int, default=3, help="with --target")
    args = parser.parse_args()
    problem = Problem(args.layers, args.width, args.width * 11 // 4)
    if not args.target:
        return time_here(problem, args.rounds)
    with targets.offline():
        return count_for(args.target, args.stage, problem)


if __name__ == "__main__":
    main()
