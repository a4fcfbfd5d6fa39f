"""Fits the activations of a function into a budget, before it is differentiated."""
