"""Layers for Flax Linen.

Each is a ``linen.Conv``, ``ConvTranspose`` or ``GroupNorm``, with its fields and parameters,
and has the keywords and methods of its namesake in `jax_rrconv.nnx`. Linen names a layer after its
class, so pass ``name="Conv_0"`` and so on to load a checkpoint whose layers were named that way.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import linen

from jax_rrconv._src.api import layers
from jax_rrconv._src.api.convolutions import grouped_conv, masked_conv, partial_conv
from jax_rrconv._src.api.statistics import group_norm_layer
from jax_rrconv._src.arguments.checks import Activation, ArrayInput
from jax_rrconv._src.arguments.geometry import IntsLike, PaddingLike, parse_int, parse_kernel_size
from jax_rrconv._src.arguments.padding import PaddingMode

__all__ = [
    "ConvPool",
    "GroupedConv",
    "MaskedConv",
    "PartialConv",
    "RegionConv",
    "RegionConvTranspose",
    "RegionGroupNorm",
]


def _with_parameters(layer: Any, x: jax.Array, shape: tuple[int, ...]) -> layers.Operands:
    kernel = layer.param("kernel", layer.kernel_init, shape, layer.param_dtype)
    bias = None
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype)
    stored = x, layers.masked_kernel(layer, kernel), bias
    promoted = layer.promote_dtype(*stored, dtype=layer.dtype)
    only_casts = layer.promote_dtype is linen.dtypes.promote_dtype
    return layers.Operands.of(layer, promoted, stored, only_casts)


class _Conv(linen.Conv):
    activation: Activation = None
    implementation: str | None = None
    padding_mode: PaddingMode = dataclasses.field(default="zeros", kw_only=True)

    @linen.compact
    def _operands(self, x: jax.Array) -> layers.Operands:
        ins, groups = x.shape[-1], parse_int("feature_group_count", self.feature_group_count)
        if groups < 1 or ins % groups:
            raise ValueError(
                f"{type(self).__name__}: feature_group_count={groups} must divide the {ins} input "
                f"channels (x has shape {x.shape})."
            )
        shape = (*parse_kernel_size(self.kernel_size), ins // groups, self.features)
        return _with_parameters(self, x, shape)


class RegionConv(_Conv, layers.Streaming):
    """`region_conv` as a layer."""

    pad_label: int | None = None
    normalize: str | None = None
    empty_value: float = dataclasses.field(default=0, kw_only=True)

    def __call__(
        self,
        x: ArrayInput,
        regions: ArrayInput | None = None,
        out_regions: ArrayInput | None = None,
    ) -> jax.Array:
        return layers.region(self, x, regions, out_regions)

    # Linen names, and lets a user intercept, only the methods in a class's own body.
    step = layers.Streaming.step


class GroupedConv(_Conv, layers.StreamingWithoutLabels):
    """`grouped_conv` as a layer."""

    def __call__(self, x: ArrayInput) -> jax.Array:
        return layers.apply(self, grouped_conv, x)

    step = layers.StreamingWithoutLabels.step


class MaskedConv(_Conv):
    """`masked_conv` as a layer."""

    def __call__(self, x: ArrayInput, mask: ArrayInput) -> jax.Array:  # type: ignore[override]
        return layers.apply(self, masked_conv, x, mask)


class PartialConv(_Conv):
    """`partial_conv` as a layer."""

    def __call__(  # type: ignore[override]
        self, x: ArrayInput, mask: ArrayInput
    ) -> tuple[jax.Array, jax.Array]:
        return layers.apply(self, partial_conv, x, mask)


class ConvPool(_Conv):
    """`conv_pool` as a layer."""

    pool_window: IntsLike = dataclasses.field(kw_only=True)
    pool_strides: IntsLike | None = None
    pool_padding: PaddingLike = "VALID"
    pool: str = "max"

    def __call__(self, x: ArrayInput) -> jax.Array:
        return layers.pooled(self, x)


class RegionConvTranspose(linen.ConvTranspose, layers.Streaming):
    """`region_conv_transpose` as a layer."""

    activation: Activation = dataclasses.field(default=None, kw_only=True)
    pad_label: int | None = dataclasses.field(default=None, kw_only=True)
    implementation: str | None = dataclasses.field(default=None, kw_only=True)

    @linen.compact
    def _operands(self, x: jax.Array) -> layers.Operands:
        channels = (x.shape[-1], self.features)[:: -1 if self.transpose_kernel else 1]
        return _with_parameters(self, x, (*parse_kernel_size(self.kernel_size), *channels))

    def __call__(
        self,
        x: ArrayInput,
        regions: ArrayInput | None = None,
        out_regions: ArrayInput | None = None,
    ) -> jax.Array:
        return layers.transposed(self, x, regions, out_regions)

    step = layers.Streaming.step


class RegionGroupNorm(linen.GroupNorm):
    """`region_norm` as a layer."""

    activation: Activation = None
    pad_label: int | None = None

    @linen.compact
    def __call__(  # type: ignore[override]
        self, x: ArrayInput, regions: ArrayInput, num_regions: int
    ) -> jax.Array:
        shape, scale, bias = np.shape(x)[-1:], None, None
        if self.use_scale:
            scale = self.param("scale", self.scale_init, shape, self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)
        return group_norm_layer(self, x, regions, num_regions, scale, bias)
