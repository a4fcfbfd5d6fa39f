"""`zero.optimizer`, and the optax transformations that it is made of."""
