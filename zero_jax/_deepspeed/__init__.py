"""Reads DeepSpeed configs, in two steps.

`read_settings` turns a config into plain values for a number of devices, and touches none of them.
`from_deepspeed` then builds the mesh, the `Zero` and the optax transformation that those describe.
"""

from zero_jax._deepspeed.api import DeepSpeedSetup, from_deepspeed
from zero_jax._deepspeed.settings import Settings, read_settings

__all__ = ["DeepSpeedSetup", "Settings", "from_deepspeed", "read_settings"]
