"""Mixtures of experts that sort their tokens and multiply them with `ragged_dot`."""
