"""Layers for Flax NNX.

Each convolution but `RegionConvTranspose` is an ``nnx.Conv``, with its constructor arguments,
initialisers and parameters, so checkpoints load either way. Each also takes
``activation``, ``padding_mode`` and
``implementation``, as `region_conv` does, and ``out_sharding`` in a call, as ``nnx.Conv`` does.
``input_dilation`` is for the layers without labels, a custom ``conv_general_dilated`` is an error,
and ``preferred_element_type`` becomes the type of the operands.
"""

from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes

from jax_rrconv._src.api import layers
from jax_rrconv._src.api.convolutions import grouped_conv, masked_conv, partial_conv
from jax_rrconv._src.api.statistics import group_norm_layer
from jax_rrconv._src.arguments.checks import Activation, ArrayInput
from jax_rrconv._src.arguments.geometry import IntsLike, PaddingLike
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


def _operands(layer: Any, x: jax.Array) -> layers.Operands:
    kernel = layers.masked_kernel(layer, layer.kernel[...])
    bias = None if layer.bias is None else layer.bias[...]
    promoted = layer.promote_dtype((x, kernel, bias), dtype=layer.dtype)
    only_casts = layer.promote_dtype is dtypes.promote_dtype
    return layers.Operands.of(layer, promoted, (x, kernel, bias), only_casts)


class _Conv(nnx.Conv):
    _operands = _operands

    def __init__(
        self,
        *args: Any,
        activation: Activation = None,
        padding_mode: PaddingMode = "zeros",
        implementation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.padding_mode = padding_mode
        self.implementation = implementation

    def _sharded(self, y: jax.Array, out_sharding: Any) -> jax.Array:
        """As in ``nnx.Conv``, the sharding describes the output with exactly one batch axis."""
        if out_sharding is None:
            return y
        flat = y.reshape(-1, *y.shape[-1 - len(self.kernel_size) :])
        return jax.reshard(flat, out_sharding).reshape(y.shape)


class RegionConv(_Conv, layers.Streaming):
    """`region_conv` as a layer, with its keywords ``pad_label``, ``normalize``, ``empty_value``."""

    def __init__(
        self,
        *args: Any,
        pad_label: int | None = None,
        normalize: str | None = None,
        empty_value: float = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.pad_label = pad_label
        self.normalize = normalize
        self.empty_value = empty_value

    def __call__(  # type: ignore[override]
        self,
        x: ArrayInput,
        regions: ArrayInput | None = None,
        out_regions: ArrayInput | None = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        return self._sharded(layers.region(self, x, regions, out_regions), out_sharding)


class GroupedConv(_Conv, layers.StreamingWithoutLabels):
    """`grouped_conv` as a layer: ``nnx.Conv`` with the bias and activation fused."""

    def __call__(self, x: ArrayInput, out_sharding: Any = None) -> jax.Array:
        return self._sharded(layers.apply(self, grouped_conv, x), out_sharding)


class MaskedConv(_Conv):
    """`masked_conv` as a layer. The constructor's ``mask`` is Flax's, and masks the kernel."""

    def __call__(  # type: ignore[override]
        self, x: ArrayInput, mask: ArrayInput, out_sharding: Any = None
    ) -> jax.Array:
        return self._sharded(layers.apply(self, masked_conv, x, mask), out_sharding)


class PartialConv(_Conv):
    """`partial_conv` as a layer. It gives the result and the mask for the next layer."""

    def __call__(  # type: ignore[override]
        self, x: ArrayInput, mask: ArrayInput, out_sharding: Any = None
    ) -> tuple[jax.Array, jax.Array]:
        y, kept = layers.apply(self, partial_conv, x, mask)
        return self._sharded(y, out_sharding), kept


class ConvPool(_Conv):
    """`conv_pool` as a layer, with its keywords ``pool_window``, ``pool_strides``,
    ``pool_padding`` and ``pool``.
    """

    def __init__(
        self,
        *args: Any,
        pool_window: IntsLike,
        pool_strides: IntsLike | None = None,
        pool_padding: PaddingLike = "VALID",
        pool: str = "max",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.pool_window = pool_window
        self.pool_strides = pool_strides
        self.pool_padding = pool_padding
        self.pool = pool

    def __call__(self, x: ArrayInput, out_sharding: Any = None) -> jax.Array:
        return self._sharded(layers.pooled(self, x), out_sharding)


class RegionConvTranspose(nnx.ConvTranspose, layers.Streaming):
    """`region_conv_transpose` as an ``nnx.ConvTranspose``, with its arguments and parameters.

    It also takes ``activation``, ``pad_label`` and ``implementation``. With ``padding="VALID"`` it
    can stream, and `step` gives the first ``length * stride`` outputs.
    """

    _operands = _operands

    def __init__(
        self,
        *args: Any,
        activation: Activation = None,
        pad_label: int | None = None,
        implementation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.pad_label = pad_label
        self.implementation = implementation

    def __call__(
        self,
        x: ArrayInput,
        regions: ArrayInput | None = None,
        out_regions: ArrayInput | None = None,
    ) -> jax.Array:
        return layers.transposed(self, x, regions, out_regions)


class RegionGroupNorm(nnx.GroupNorm):
    """`region_norm` as an ``nnx.GroupNorm``, with its keywords ``activation`` and ``pad_label``."""

    def __init__(
        self, *args: Any, activation: Activation = None, pad_label: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.pad_label = pad_label

    def __call__(self, x: ArrayInput, regions: ArrayInput, num_regions: int) -> jax.Array:  # type: ignore[override]
        scale, bias = (None if p is None else p[...] for p in (self.scale, self.bias))
        return group_norm_layer(self, x, regions, num_regions, scale, bias)
