"""Block-scaled quantization and quantized collectives, with Pallas kernels for TPU and GPU.

This package stands alone: it imports nothing of `zero_jax`.
"""

from pallas_kernels._arrays import dequantize, quantize
from pallas_kernels._collectives import quantized_all_gather, quantized_psum_scatter
from pallas_kernels._dispatch import check_implementation
from pallas_kernels._quantized import Quantized

__all__ = [
    "Quantized",
    "check_implementation",
    "dequantize",
    "quantize",
    "quantized_all_gather",
    "quantized_psum_scatter",
]
