"""ZeRO for JAX: sharded training of unmodified Flax models with optax."""

from zero_jax import checkpoint, weights
from zero_jax._core.hosts import host_mesh
from zero_jax._core.padding import Padded
from zero_jax._deepspeed import DeepSpeedSetup, from_deepspeed
from zero_jax._optim.clipping import clip_by_global_norm
from zero_jax._optim.loss_scaling import DynamicLossScale
from zero_jax._optim.master_weights import master_weights
from zero_jax._optim.metrics import Metrics, master_params, metrics, seed_masters
from zero_jax._optim.skip_nonfinite import skip_nonfinite
from zero_jax._planning import Estimate, Plan, Report, estimate, plan, report
from zero_jax._sharding.layout import Specs
from zero_jax._zero import Zero

__version__ = "0.1.0"

__all__ = [
    "DeepSpeedSetup",
    "DynamicLossScale",
    "Estimate",
    "Metrics",
    "Padded",
    "Plan",
    "Report",
    "Specs",
    "Zero",
    "checkpoint",
    "clip_by_global_norm",
    "estimate",
    "from_deepspeed",
    "host_mesh",
    "master_params",
    "master_weights",
    "metrics",
    "plan",
    "report",
    "seed_masters",
    "skip_nonfinite",
    "weights",
]
