"""How much of stage 3's traffic the real compilers overlap with compute. Nothing is run."""

import functools

import at_scale
import jax
import jax.numpy as jnp
import pytest
import targets

from zero_jax import Zero, report

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="not compiled: the figures are 0.12's"
)


def test_four_fifths_of_a_llama_overlap_on_tpus_and_no_less_than_under_plain_jit():
    targets.need("v5e-8")
    ours, plain = (at_scale.measure("1B", "v5e-8", x, {}).report for x in ("zero_jax", "plain"))
    assert ours.overlap >= max(0.8, plain.overlap)


@functools.cache
def llama_on_h100s(variant):
    targets.need("8xH100")
    return at_scale.measure("7B", "8xH100", variant, {})


@pytest.mark.parametrize("variant", at_scale.OPTIONS)
def test_nine_tenths_of_a_llama_overlap_on_h100s(variant):
    assert llama_on_h100s(variant).report.overlap >= 0.9


def test_it_takes_no_more_flops_or_memory_than_with_constraints_by_hand():
    ours, by_hand = llama_on_h100s("zero_jax"), llama_on_h100s("annotated")
    # Six for each weight and token, and two more where a layer is recomputed.
    assert 6 < ours.flops / (6.6e9 * at_scale.TOKENS) < 8
    assert ours.flops <= by_hand.flops
    assert ours.report.memory.peak <= by_hand.report.memory.peak


# The last two have gathers that are small enough for a GPU's compiler to merge.
@pytest.mark.parametrize(
    ("chip", "width", "options"),
    [
        ("v5e", 2048, {}),
        ("h100", 2048, {}),
        ("h100", 1024, {}),
        ("h100", 2048, {"quantize_weights": "int8"}),
    ],
)
def test_four_fifths_of_a_stack_of_matrices_overlap(chip, width, options):
    @jax.checkpoint
    def layer(x, matrices):
        for w in matrices:
            x = jnp.tanh(x @ w)
        return x, None

    def loss(stacks, x):
        return jax.lax.scan(layer, x, stacks)[0].astype(float).mean()

    zero = Zero(3, targets.mesh(chip), reduce_dtype=jnp.bfloat16, activation_memory=None, **options)
    params = zero.shard([jax.ShapeDtypeStruct((16, width, width), jnp.bfloat16)] * 6)
    x = zero.shard_batch(jax.ShapeDtypeStruct((8192, width), jnp.bfloat16))
    ours = report(zero, zero.value_and_grad(loss), params, x).overlap
    plain = report(zero, jax.value_and_grad(loss), params, x).overlap
    print(f"{chip}: {ours:.0%}, and {plain:.0%} under plain jit")
    assert ours >= max(0.8, plain)
