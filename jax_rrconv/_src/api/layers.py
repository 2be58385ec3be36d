"""What the NNX and Linen layers share: from the fields of Flax's ``Conv`` to our functions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_rrconv._src.api.causal_state import CausalState
from jax_rrconv._src.api.convolutions import conv_pool, grouped_conv, partial_conv, region_conv
from jax_rrconv._src.api.drop_in import conv_general_dilated, lax_conv
from jax_rrconv._src.api.resampling import region_conv_transpose
from jax_rrconv._src.api.streaming import causal_conv_step
from jax_rrconv._src.arguments.checks import ArrayInput, as_numbers
from jax_rrconv._src.arguments.geometry import parse_kernel_size, per_axis, positive_ints

# A layer is a Flax Conv with the fields activation, implementation and padding_mode, and a method
# _operands(x) that gives its Operands.
Layer = Any

_R = TypeVar("_R")


class Operands(NamedTuple):
    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    # The type of the computation, unless they all have it already.
    dtype: DTypeLike | None

    @classmethod
    def of(
        cls, layer: Layer, promoted: Sequence[Any], stored: Sequence[Any], only_casts: bool
    ) -> "Operands":
        """Where promotion only casts, the convolution does that to the stored parameters itself.

        Their gradients are then not rounded to the type of the computation.
        """
        x, kernel, bias = promoted
        if (preferred := getattr(layer, "preferred_element_type", None)) is not None:
            x, kernel, bias = jax.tree.map(lambda a: a.astype(preferred), (x, kernel, bias))
        elif only_casts and x.dtype.itemsize == 2:
            return cls(x, stored[1], stored[2], x.dtype)
        return cls(x, kernel, bias, None)


def as_input(layer: Layer, x: ArrayInput) -> jax.Array:
    array, rank = as_numbers("x", x), len(parse_kernel_size(layer.kernel_size))
    if array.ndim <= rank:
        raise ValueError(
            f"{type(layer).__name__}: x has shape {array.shape}, but "
            f"kernel_size={layer.kernel_size!r} needs (*batch, *spatial, channels) with {rank} "
            "spatial axes."
        )
    return array


def masked_kernel(layer: Layer, kernel: jax.Array) -> jax.Array:
    if layer.mask is None:
        return kernel
    if layer.mask.shape != kernel.shape:
        raise ValueError(
            f"{type(layer).__name__}: the constructor's mask multiplies the kernel, so its shape "
            f"{layer.mask.shape} must be {kernel.shape}."
        )
    return kernel * layer.mask


def _steps(layer: Layer, field: str) -> tuple[int, ...]:
    value = getattr(layer, field)
    return positive_ints(
        field, 1 if value is None else value, len(parse_kernel_size(layer.kernel_size))
    )


def _options(layer: Layer) -> dict[str, Any]:
    is_known = layer.conv_general_dilated in (None, lax_conv, conv_general_dilated)
    if not is_known or getattr(layer, "conv_general_dilated_cls", None) is not None:
        raise ValueError(
            f"{type(layer).__name__} runs its own convolution, so it cannot use a custom "
            "conv_general_dilated. Pass that to Flax's Conv."
        )
    fields = ("activation", "kernel_dilation", "feature_group_count", "precision", "implementation")
    return {field: getattr(layer, field) for field in fields}


def _padding_mode(layer: Layer) -> Any:
    return getattr(layer, "padding_mode", "zeros")  # a layer that version 0.1 stored has none


def apply(layer: Layer, conv: Callable[..., _R], x: ArrayInput, *labels: Any, **more: Any) -> _R:
    x, kernel, bias, dtype = layer._operands(as_input(layer, x))
    options = _options(layer) | {"bias": bias, "padding": layer.padding, "dtype": dtype}
    dilation = _steps(layer, "input_dilation")
    if max(dilation) > 1:
        if conv in (region_conv, partial_conv) or isinstance(layer.padding, str):
            raise ValueError(
                f"{type(layer).__name__}: input_dilation={layer.input_dilation!r} needs padding "
                "in numbers, as in Flax, and a layer without labels or holes."
            )
        is_plain = max(_steps(layer, "strides")) == 1 and _padding_mode(layer) == "zeros"
        if conv is grouped_conv and is_plain:
            return cast(_R, region_conv_transpose(x, kernel, strides=dilation, **options))
        gaps = [0] * (x.ndim - 1 - len(dilation)) + [step - 1 for step in dilation] + [0]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, gap) for gap in gaps])
    options |= {"strides": layer.strides, "padding_mode": _padding_mode(layer)}
    return conv(x, kernel, *labels, **options, **more)


def _label_options(layer: Layer) -> dict[str, Any]:
    defaults = {"pad_label": None, "normalize": None, "empty_value": 0}
    return {field: getattr(layer, field, default) for field, default in defaults.items()}


def region(
    layer: Layer, x: ArrayInput, regions: ArrayInput | None, out_regions: ArrayInput | None
) -> jax.Array:
    return apply(layer, region_conv, x, regions, out_regions, **_label_options(layer))


def pooled(layer: Layer, x: ArrayInput) -> jax.Array:
    fields = ("pool_window", "pool_strides", "pool_padding", "pool")
    return apply(layer, conv_pool, x, **{field: getattr(layer, field) for field in fields})


def _transposed_options(layer: Layer) -> dict[str, Any]:
    fields = ("strides", "padding", "kernel_dilation", "transpose_kernel", "precision")
    return {f: getattr(layer, f) for f in (*fields, "activation", "pad_label", "implementation")}


def transposed(
    layer: Layer, x: ArrayInput, regions: ArrayInput | None, out_regions: ArrayInput | None
) -> jax.Array:
    x, kernel, bias, dtype = layer._operands(as_input(layer, x))
    options = _transposed_options(layer)
    return region_conv_transpose(x, kernel, regions, out_regions, bias=bias, dtype=dtype, **options)


def _is_transposed(layer: Layer) -> bool:
    return hasattr(layer, "transpose_kernel")


def _stream_geometry(layer: Layer) -> dict[str, Any]:
    """What a state and a step must agree on. They then continue the layer's own call."""
    if not _is_transposed(layer) and max(_steps(layer, "input_dilation")) > 1:
        raise ValueError(
            f"{type(layer).__name__}: streaming needs input_dilation=1; got "
            f"{layer.input_dilation!r}. RegionConvTranspose streams in its place."
        )
    steps = {field: _steps(layer, field) for field in ("strides", "kernel_dilation")}
    return steps | {"padding": layer.padding, "transpose": _is_transposed(layer)}


class Streaming:
    """The methods of a layer that can run a chunk at a time."""

    def empty_state(
        self: Layer, input_shape: Sequence[int], dtype: DTypeLike | None = None
    ) -> CausalState:
        """The state for `step`, for chunks of shape ``(*batch, any length, *frame, channels)``.

        The default ``dtype`` is the layer's, or else at least float32. It needs no parameters, and
        so in Linen no ``apply``.
        """
        rank = len(parse_kernel_size(self.kernel_size))
        if not isinstance(input_shape, Sequence) or len(input_shape) <= rank:
            raise ValueError(
                f"{type(self).__name__}: input_shape={input_shape!r} must be the shape of a chunk, "
                f"(*batch, length, *frame_shape, channels) with {rank} spatial axes."
            )
        if dtype is None:
            fields = (getattr(self, "preferred_element_type", None), self.dtype)
            wide = jnp.float64 if self.param_dtype == jnp.float64 else jnp.float32
            dtype = next((field for field in fields if field is not None), wide)
        return CausalState.empty(
            input_shape[: -1 - rank],
            self.kernel_size,
            input_shape[-1],
            frame_shape=input_shape[-rank:-1],
            dtype=dtype,
            **_stream_geometry(self),
        )

    def step(
        self: Layer,
        state: CausalState,
        x: ArrayInput,
        regions: ArrayInput | None = None,
        *,
        reset: ArrayInput | None = None,
        lengths: ArrayInput | None = None,
        positions: ArrayInput | None = None,
    ) -> tuple[jax.Array, CausalState]:
        """`causal_conv_step`, if the layer's padding is causal along its first spatial axis."""
        x, kernel, bias, dtype = self._operands(as_input(self, x))
        if dtype is not None:
            kernel, bias = jax.tree.map(lambda array: array.astype(dtype), (kernel, bias))
        if _is_transposed(self):
            options = _transposed_options(self)
        else:
            modes = per_axis("padding_mode", _padding_mode(self), kernel.ndim - 2, "string")
            options = _options(self) | _label_options(self) | {"padding_mode": modes}
        options |= _stream_geometry(self)
        options |= {"reset": reset, "lengths": lengths, "positions": positions}
        return causal_conv_step(state, x, kernel, regions, bias=bias, **options)


class StreamingWithoutLabels(Streaming):
    def step(  # type: ignore[override]
        self: Layer,
        state: CausalState,
        x: ArrayInput,
        *,
        reset: ArrayInput | None = None,
        lengths: ArrayInput | None = None,
        positions: ArrayInput | None = None,
    ) -> tuple[jax.Array, CausalState]:
        """`causal_conv_step`, if the layer's padding is causal along its first spatial axis."""
        return Streaming.step(self, state, x, reset=reset, lengths=lengths, positions=positions)
