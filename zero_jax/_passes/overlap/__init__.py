"""Passes that decide when weights and gradients travel, and which of them travel together."""
