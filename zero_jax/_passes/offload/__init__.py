"""The passes that time the moves of weights, gradients and activations to and from the host."""
