"""Compiles a training step of the example GPT with each offload, and prints its memory.

It needs the target's compiler (the `compilers` extra) and no accelerator. Nothing is run.
"""

import argparse
import os
import pathlib
import sys
from typing import Any

# Without these, libtpu asks a cloud metadata server which TPU it is on.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
import optax
from gpt import GPT, Config

import zero_jax
from zero_jax._planning import targets

OPTIMIZERS = {"adamw": optax.adamw, "lamb": optax.lamb}
MIB = 2**20


def compile_step(zero: zero_jax.Zero, model: GPT, inner: optax.GradientTransformation) -> Any:
    tokens = zero.shard_batch(jax.ShapeDtypeStruct((zero.mesh.size, 257), jnp.int32))
    tx = zero.optimizer(optax.chain(zero_jax.clip_by_global_norm(1.0), inner))
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.zeros((1, 8), jnp.int32)))
    params = zero.shard(shapes, dtype=jnp.bfloat16)
    opt_state = zero.shard(jax.eval_shape(tx.init, params))

    def step(params: Any, opt_state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = zero.value_and_grad(model.loss)(params, tokens)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return jax.jit(step, donate_argnums=(0, 1)).lower(params, opt_state, tokens).compile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="8xH100", help="such as 1xH100 or v5e-8")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--looped", action="store_true", help="unroll the layers; default: scan")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--stage", type=int, choices=range(4), default=3)
    args = parser.parse_args()

    mesh = targets.named(args.target).mesh()
    model = GPT(Config(8192, args.layers, args.width, heads=16, scan=not args.looped, remat=True))
    print(f"jax {jax.__version__}, MiB on each chip, compiled and not run")
    print(
        f"{'stage':>5}{'offload':>11}{'device':>8}{'temporary':>11}{'host':>7}   saved / offloaded"
    )
    resident = 0
    for offload in (None, "optimizer", "all")[: 3 if args.stage == 3 else 2]:
        zero = zero_jax.Zero(args.stage, mesh, offload=offload, activation_memory=None)
        memory = compile_step(zero, model, OPTIMIZERS[args.optimizer](1e-3)).memory_analysis()
        temporary, host = memory.temp_size_in_bytes, memory.host_argument_size_in_bytes
        fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        device = memory.argument_size_in_bytes + fresh_outputs + temporary
        resident = resident if offload else device
        saved = f"{(resident - device) / host:>20.0%}" if offload else ""
        sizes = f"{device // MIB:>8}{temporary // MIB:>11}{host // MIB:>7}"
        print(f"{args.stage:>5}{offload or '-':>11}{sizes}{saved}", flush=True)


if __name__ == "__main__":
    main()
