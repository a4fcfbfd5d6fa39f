"""Holds what a step sends at stage 3 to ZeRO's formula."""

import collections

import jax
import jax.numpy as jnp


def assert_follows_formula(report, params, devices, statistics=0):
    """Each weight is gathered for each pass at most, and its gradient is scattered in float32.

    Args:
      report: Of a step that takes one gradient.
      params: The weights, all of which are sharded and trained.
      devices: How many share them.
      statistics: How many numbers the model takes over the whole batch.
    """
    weights = [x for x in jax.tree.leaves(params) if isinstance(x, jax.Array)]
    share = (devices - 1) / devices
    stored = share * sum(x.nbytes for x in weights)
    gradients = share * sum(4 * x.size for x in weights if jnp.issubdtype(x.dtype, jnp.floating))
    sent = collections.Counter()
    for collective in report.collectives:
        sent[collective.kind] += collective.bytes
    found = f"{sent} for {stored} of weights and {gradients} of gradients"
    assert not report.fallbacks
    assert stored <= sent.pop("all-gather") <= 2 * stored, found
    # A normalization may use its scale twice.
    assert gradients <= sent.pop("reduce-scatter") <= 1.02 * gradients, found
    # All-reduces of the loss, the norm, the count of resyncs, and each statistic in both passes.
    assert sent.total() <= 2 * share * 4 * (3 + 2 * statistics), found
