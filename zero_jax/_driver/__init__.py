"""Runs a jaxpr from Python, with files in place of its values in host memory."""

from zero_jax._driver.driver import Driver

__all__ = ["Driver"]
