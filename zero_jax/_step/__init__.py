"""`zero.step`: the gradient and the update as one compiled, donating function."""
