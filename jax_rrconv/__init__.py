"""Fast convolutions for JAX that respect boundaries."""

from jax_rrconv import _lowering as _lowering  # registers the lowering rules
from jax_rrconv._explain import Explanation, KernelChoice, explain
from jax_rrconv._labels import propagate_regions
from jax_rrconv._mask import propagate_mask
from jax_rrconv._ops import (
    conv1x1_matmul,
    conv_pool,
    grouped_conv,
    masked_conv,
    quantized_conv,
    region_conv,
)

__all__ = [
    "Explanation",
    "KernelChoice",
    "conv1x1_matmul",
    "conv_pool",
    "explain",
    "grouped_conv",
    "masked_conv",
    "propagate_mask",
    "propagate_regions",
    "quantized_conv",
    "region_conv",
]
