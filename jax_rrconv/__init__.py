"""Fast convolutions for JAX that respect boundaries."""

from jax_rrconv import _lowering as _lowering  # registers the lowering rules
from jax_rrconv._explain import Explanation, KernelChoice, explain
from jax_rrconv._labels import propagate_regions
from jax_rrconv._ops import grouped_conv, region_conv

__all__ = [
    "Explanation",
    "KernelChoice",
    "explain",
    "grouped_conv",
    "propagate_regions",
    "region_conv",
]
