"""Runs the fused kernels of a model on each device's rows."""
