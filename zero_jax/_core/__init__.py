"""Meshes, pytrees, memory and processes: what every other layer builds on."""
