"""Imports every module of both packages, and fails if that started a backend. It prints nothing."""

import importlib
import pkgutil

import jax

import pallas_kernels
import zero_jax

for package in (zero_jax, pallas_kernels):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)

jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once a backend has started.
assert len(jax.devices("cpu")) == 3
