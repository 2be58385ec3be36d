"""Fast convolutions for JAX that respect boundaries."""

from jax_rrconv import _lowering as _lowering  # registers the lowering rules
from jax_rrconv import megengine
from jax_rrconv._drop_in import conv_general_dilated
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
from jax_rrconv._packing import (
    regions_from_cumulative_lengths,
    regions_from_lengths,
    regions_from_positions,
)
from jax_rrconv._streaming import CausalState, causal_conv_step
from jax_rrconv._version import __version__ as __version__

__all__ = [
    "CausalState",
    "Explanation",
    "KernelChoice",
    "causal_conv_step",
    "conv1x1_matmul",
    "conv_general_dilated",
    "conv_pool",
    "explain",
    "grouped_conv",
    "masked_conv",
    "megengine",
    "propagate_mask",
    "propagate_regions",
    "quantized_conv",
    "region_conv",
    "regions_from_cumulative_lengths",
    "regions_from_lengths",
    "regions_from_positions",
]
