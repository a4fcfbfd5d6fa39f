"""Gather at use: the pass that gathers each weight only where it is consumed."""
