"""Pretrained weights in and out, as safetensors."""

from zero_jax.weights._load import load, load_masters
from zero_jax.weights._names import Tensor
from zero_jax.weights._save import save

__all__ = ["Tensor", "load", "load_masters", "save"]
