"""Trains the example GPT with and without ZeRO++ on a 2 x 4 mesh, and plots the validation loss.

It needs 8 devices, which it simulates if there is no accelerator.
"""

import argparse
import functools
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import corpus
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from gpt import GPT, Config

import zero_jax

SETTINGS: dict[str, dict[str, Any]] = {"exact": {}} | {
    f"{format} weights, hpZ, int4 gradients": {
        "quantize_weights": format,
        "secondary_axes": "device",
        "quantize_grads": "int4",
    }
    for format in ("int8", "fp8", "int4")
}
ROWS, CONTEXT, VALIDATION_ROWS, EVALUATIONS = 16, 64, 256, 10


def curves(options: dict[str, Any], steps: int, seeds: int) -> Iterator[list[float]]:
    """Yields the validation loss of the stored, unrounded weights through each seed's run."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("host", "device"))
    zero = zero_jax.Zero(3, mesh, shard_axes=mesh.axis_names, **options)
    text = corpus.Corpus.of(corpus.python_reference(), CONTEXT)
    model = GPT(Config(len(text.alphabet), layers=3, width=128))
    rate = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 20, steps)
    tx = zero.optimizer(optax.chain(zero_jax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95)))
    held_out = corpus.windows(
        text.validation, VALIDATION_ROWS, CONTEXT + 1, np.random.default_rng(0)
    )
    evaluate = jax.jit(model.loss)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: tuple[Any, Any], tokens: jax.Array) -> tuple[Any, Any]:
        params, opt_state = state
        _, grads = zero.value_and_grad(model.loss)(params, tokens)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    for seed in range(seeds):
        rng, losses = np.random.default_rng(seed), []
        params = zero.init(model.init, jax.random.key(seed), held_out[:1], dtype=jnp.bfloat16)
        state = params, tx.init(params)
        for number in range(1, steps + 1):
            tokens = zero.shard_batch(corpus.windows(text.train, ROWS, CONTEXT + 1, rng))
            state = jax.block_until_ready(step(state, tokens))
            if number % (steps // EVALUATIONS) == 0:
                losses.append(float(evaluate(zero.unshard(state[0]), held_out)))
        yield losses


def plot(results: dict[str, np.ndarray], steps: int, path: pathlib.Path) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    at = np.arange(1, EVALUATIONS + 1) * (steps // EVALUATIONS)
    for i, (name, losses) in enumerate(results.items()):
        left.plot(at, losses.mean(0), color=f"C{i}", label=name)
        right.plot(at, 100 * (losses / results["exact"] - 1).T, color=f"C{i}", linewidth=1)
    left.set(xlabel="step", ylabel="validation loss, mean of the seeds")
    right.set(xlabel="step", ylabel="% above the exact run, each seed")
    left.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=pathlib.Path, default=pathlib.Path("convergence.png"))
    args = parser.parse_args()
    if args.steps <= 0 or args.steps % EVALUATIONS or args.seeds <= 0:
        parser.error(f"--steps must be a positive multiple of {EVALUATIONS}, and --seeds positive")
    jax.config.update("jax_num_cpu_devices", 8)
    if jax.device_count() < 8:
        parser.error("this needs 8 devices; set JAX_PLATFORMS=cpu to simulate them")

    print(f"jax {jax.__version__}: final validation loss of each seed, and how far above exact")
    results = {}
    for name, options in SETTINGS.items():
        results[name] = np.array(list(curves(options, args.steps, args.seeds)))
        final, exact = results[name][:, -1], results["exact"][:, -1]
        each = "".join(f"{a:9.4f} ({a / b - 1:+.2%})" for a, b in zip(final, exact, strict=True))
        print(f"{name:36}{each}   mean {final.mean() / exact.mean() - 1:+.2%}", flush=True)
    plot(results, args.steps, args.plot)


if __name__ == "__main__":
    main()
