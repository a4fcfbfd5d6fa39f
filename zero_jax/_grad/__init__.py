"""`zero.apply` and `zero.value_and_grad`."""
