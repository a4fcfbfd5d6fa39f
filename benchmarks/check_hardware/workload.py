"""The examples' Llama, with random weights and tokens that are made in NumPy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
from side_by_side.problem import FREQUENCIES, HEAD_SIZE, NORM_EPSILON, Problem

Setting = dict[str, Any]  # The keyword arguments of a `Zero`.


def model(problem: Problem, dtype: str) -> llama.Llama:
    heads = problem.width // HEAD_SIZE
    sizes = problem.vocabulary, problem.layers, problem.width, problem.hidden
    attention = heads, heads, HEAD_SIZE, FREQUENCIES
    return llama.Llama(llama.Config(*sizes, *attention, NORM_EPSILON, tied=False, dtype=dtype))


def shapes(problem: Problem) -> Any:
    init = model(problem, "float32").init
    return jax.eval_shape(lambda: init(jax.random.key(0), jnp.zeros((1, 1), int)))


@functools.cache
def weights(problem: Problem) -> Any:
    """In float32, with values that bfloat16 holds exactly, so that every run starts alike."""
    random = np.random.default_rng(0)

    def draw(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        x = 0.02 * random.standard_normal(like.shape, np.float32) + (path[-1].key == "scale")
        return x.astype(jnp.bfloat16).astype(np.float32)

    return jax.tree.map_with_path(draw, shapes(problem))


def tokens(problem: Problem, devices: int, step: int = 0) -> np.ndarray:
    return np.concatenate([problem.tokens(step, device) for device in range(devices)])
