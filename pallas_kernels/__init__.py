"""The home of zero_jax's Pallas kernels. It exports nothing yet, and never imports zero_jax."""

__all__: list[str] = []
