"""The transformations in which DeepSpeed's optimizers differ from optax's of the same name."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
import optax.contrib

from zero_jax._core.trees import Leaf, PyTree, flatten


def scale_by_moments(
    b1: Any, b2: Any, eps: float, eps_inside_sqrt: bool = False
) -> optax.GradientTransformation:
    """Adam's rescaling without its bias correction."""

    def divide(mu: jax.Array, nu: jax.Array) -> jax.Array:
        return mu / (jnp.sqrt(nu + eps) if eps_inside_sqrt else jnp.sqrt(nu) + eps)

    def update(grads: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        mu = optax.tree.update_moment(grads, state.mu, b1, 1)
        nu = optax.tree.update_moment_per_elem_norm(grads, state.nu, b2, 2)
        count = optax.safe_increment(state.count)
        return jax.tree.map(divide, mu, nu), optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def scale_by_lamb(
    b1: Any,
    b2: Any,
    *,
    eps: float,
    eps_inside_sqrt: bool,
    weight_decay: float,
    min_coeff: float,
    max_coeff: float,
    bias_correction: bool,
) -> optax.GradientTransformation:
    """Unlike `optax.lamb`, this bounds the trust ratio, and corrects the bias only after it."""

    def trusted(update: jax.Array, param: jax.Array) -> jax.Array:
        weight, step = optax.tree.norm(param), optax.tree.norm(update)
        ratio = jnp.clip(weight / step, min_coeff, max_coeff)
        return update * jnp.where((weight == 0) | (step == 0), 1, ratio)

    def correction(count: jax.Array) -> Any:
        return jnp.sqrt(1 - b2 ** (count + 1)) / (1 - b1 ** (count + 1)) if bias_correction else 1

    return optax.chain(
        scale_by_moments(b1, b2, eps, eps_inside_sqrt),
        optax.add_decayed_weights(weight_decay),
        optax.stateless_with_tree_map(trusted),
        optax.scale_by_schedule(correction),
    )


def scale_by_adagrad(initial: float, eps: float) -> optax.GradientTransformation:
    """Unlike `optax.scale_by_rss`, this adds `eps` outside the root."""

    def update(grads: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        squares = jax.tree.map(lambda g, sq: sq + g * g, grads, state.sum_of_squares)
        updates = jax.tree.map(lambda g, sq: g / (jnp.sqrt(sq) + eps), grads, squares)
        return updates, optax.ScaleByRssState(squares)

    return optax.GradientTransformation(optax.scale_by_rss(initial).init, update)


def scale_by_muon(momentum: float) -> optax.GradientTransformation:
    """Unlike optax's Muon, this does not correct the bias of its Nesterov momentum."""

    def orthogonalize(update: jax.Array, _: Any) -> jax.Array:
        # Flax's kernels end in (inputs, outputs). As in DeepSpeed, one with four dimensions is a
        # convolution, and any other is a stack of matrices.
        inputs = (0, 1, 2) if update.ndim == 4 else (update.ndim - 2,)
        dims = optax.contrib.MuonDimensionNumbers(inputs, update.ndim - 1)
        newton_schulz = optax.contrib.scale_by_muon(
            beta=0.0, nesterov=False, eps=1e-7, weight_dimension_numbers=dims
        )
        aspect = update.shape[-1] / math.prod(update.shape[dim] for dim in inputs)
        orthogonal, _ = newton_schulz.update(update, newton_schulz.init(update))
        return orthogonal * math.sqrt(max(1, aspect))

    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.scale(1 - momentum),
        optax.stateless_with_tree_map(orthogonalize),
    )


def muon_labels(params: PyTree) -> PyTree:
    """Muon takes the matrices, except for embeddings and the output layer. Adam takes the rest."""

    def label(leaf: Leaf) -> str:
        outer = "embed" in leaf.name.lower() or "lm_head" in leaf.name.lower()
        vectors = leaf.path[-1:] in [("scale",), ("bias",)]  # A scan stacks them into a matrix.
        return "adam" if len(leaf.shape) < 2 or outer or vectors else "muon"

    leaves, treedef = flatten(params)
    return treedef.unflatten(map(label, leaves))
