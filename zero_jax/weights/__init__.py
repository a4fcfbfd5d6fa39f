"""Pretrained weights in and out, as safetensors."""

from zero_jax._core.quantized import Quantized
from zero_jax.weights._load import load, load_masters
from zero_jax.weights._names import Tensor
from zero_jax.weights._quantize import quantize
from zero_jax.weights._save import save
from zero_jax.weights._save_adapter import save_adapter

__all__ = ["Quantized", "Tensor", "load", "load_masters", "quantize", "save", "save_adapter"]
