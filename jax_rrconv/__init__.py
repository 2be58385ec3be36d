"""Fast convolutions for JAX that respect boundaries."""

import sys as _sys

from jax_rrconv import megengine
from jax_rrconv._src.api.causal_state import CausalState
from jax_rrconv._src.api.convolutions import (
    conv1x1_matmul,
    conv_pool,
    grouped_conv,
    masked_conv,
    partial_conv,
    quantized_conv,
    region_conv,
)
from jax_rrconv._src.api.drop_in import conv_general_dilated
from jax_rrconv._src.api.explain import Explanation, KernelChoice, explain
from jax_rrconv._src.api.exporting import export_checks
from jax_rrconv._src.api.pack import pack, pack_batches, unpack
from jax_rrconv._src.api.packing import (
    regions_from_cumulative_lengths,
    regions_from_lengths,
    regions_from_positions,
)
from jax_rrconv._src.api.propagate import propagate_mask, propagate_regions
from jax_rrconv._src.api.resampling import region_conv_transpose, region_pool
from jax_rrconv._src.api.sequences import causal_conv1d, causal_conv1d_update
from jax_rrconv._src.api.statistics import region_broadcast, region_norm, region_reduce
from jax_rrconv._src.api.streaming import causal_conv_step
from jax_rrconv._src.core.packed import Packed
from jax_rrconv._src.lowering import rules as _rules  # noqa: F401 (it registers lowerings)
from jax_rrconv._src.transforms.accelerate import accelerate, convolutions_saveable
from jax_rrconv._src.transforms.map_items import map_items
from jax_rrconv._src.transforms.per_item import per_item
from jax_rrconv._src.transforms.per_region import per_region
from jax_rrconv._src.version import __version__ as __version__

__all__ = [
    "CausalState",
    "Explanation",
    "KernelChoice",
    "Packed",
    "accelerate",
    "causal_conv1d",
    "causal_conv1d_update",
    "causal_conv_step",
    "conv1x1_matmul",
    "conv_general_dilated",
    "conv_pool",
    "convolutions_saveable",
    "explain",
    "export_checks",
    "grouped_conv",
    "map_items",
    "masked_conv",
    "megengine",
    "pack",
    "pack_batches",
    "partial_conv",
    "per_item",
    "per_region",
    "propagate_mask",
    "propagate_regions",
    "quantized_conv",
    "region_broadcast",
    "region_conv",
    "region_conv_transpose",
    "region_norm",
    "region_pool",
    "region_reduce",
    "regions_from_cumulative_lengths",
    "regions_from_lengths",
    "regions_from_positions",
    "unpack",
]

# A pickle names the module of each class and function in it. New ones name this package, and those
# of version 0.1 name modules that it had, which stand for the package too.
for _name in set(__all__) - {"megengine"}:
    globals()[_name].__module__ = __name__
for _name in ("drop_in", "explain", "labels", "mask", "ops", "packing", "streaming"):
    _sys.modules[f"{__name__}._{_name}"] = _sys.modules[__name__]
