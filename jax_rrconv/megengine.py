"""MegEngine's region-restricted convolution on its own layouts, and converters for its weights."""

import jax
import jax.numpy as jnp

from jax_rrconv._src.api.convolutions import region_conv
from jax_rrconv._src.arguments.checks import ArrayInput, as_numbers, names_errors
from jax_rrconv._src.arguments.geometry import IntsLike, parse_int

__all__ = [
    "from_nchw4",
    "kernel_from_weight",
    "region_restricted_conv",
    "to_nchw4",
    "weight_from_kernel",
]


def _parse_mode(name: str, value: str, choices: tuple[str, str]) -> str:
    if not (isinstance(value, str) and value.lower() in choices):
        raise ValueError(f"{name}={value!r} must be {choices[0]!r} or {choices[1]!r}.")
    return value.lower()


def _orient(kernel: jax.Array, conv_mode: str) -> jax.Array:
    mode = _parse_mode("conv_mode", conv_mode, ("cross_correlation", "convolution"))
    return kernel[::-1, ::-1] if mode == "convolution" else kernel


def _kernel(weight: jax.Array, conv_mode: str) -> jax.Array:
    if weight.ndim not in (4, 5):
        raise ValueError(
            f"weight has shape {weight.shape}; it must be (out, in, height, width) or "
            "(groups, out // groups, in // groups, height, width)."
        )
    return _orient(jax.lax.collapse(weight, 0, weight.ndim - 3).transpose(2, 3, 1, 0), conv_mode)


@names_errors
def kernel_from_weight(weight: ArrayInput, conv_mode: str = "cross_correlation") -> jax.Array:
    """A MegEngine weight as the ``kernel`` of this library and of Flax.

    Args:
        weight: ``(out, in, height, width)``, or grouped,
            ``(groups, out // groups, in // groups, height, width)``.
        conv_mode: The mode that the weight was used with. ``"convolution"`` flips the window.

    Returns:
        ``(height, width, in // groups, out)``.
    """
    return _kernel(as_numbers("weight", weight), conv_mode)


@names_errors
def weight_from_kernel(
    kernel: ArrayInput, groups: int = 1, conv_mode: str = "cross_correlation"
) -> jax.Array:
    """The inverse of `kernel_from_weight`. As in ``Conv2d``, one group gives no group axis."""
    array, groups = as_numbers("kernel", kernel), parse_int("groups", groups)
    if array.ndim != 4 or groups < 1 or array.shape[-1] % groups:
        raise ValueError(
            f"kernel has shape {array.shape}; it must be (height, width, in // groups, out), and "
            f"groups={groups} must divide out."
        )
    weight = _orient(array, conv_mode).transpose(3, 2, 0, 1)
    return (
        weight if groups == 1 else weight.reshape(groups, len(weight) // groups, *weight.shape[1:])
    )


@names_errors
def from_nchw4(array: ArrayInput) -> jax.Array:
    """``(..., channels // 4, height, width, 4)`` as ``(..., channels, height, width)``.

    It serves activations, biases and weights alike.
    """
    packed = as_numbers("array", array)
    if packed.ndim < 4 or packed.shape[-1] != 4:
        raise ValueError(
            f"array has shape {packed.shape}; it must be (..., channels // 4, height, width, 4)."
        )
    return jax.lax.collapse(jnp.moveaxis(packed, -1, -3), packed.ndim - 4, packed.ndim - 2)


@names_errors
def to_nchw4(array: ArrayInput) -> jax.Array:
    """The inverse of `from_nchw4`."""
    plain = as_numbers("array", array)
    if plain.ndim < 3 or plain.shape[-3] % 4:
        raise ValueError(
            f"array has shape {plain.shape}; it must be (..., channels, height, width), with a "
            "multiple of 4 channels."
        )
    *leading, channels, height, width = plain.shape
    return jnp.moveaxis(plain.reshape(*leading, channels // 4, 4, height, width), -3, -1)


@names_errors
def region_restricted_conv(
    inp: ArrayInput,
    weight: ArrayInput,
    rin: ArrayInput,
    rout: ArrayInput,
    bias: ArrayInput | None = None,
    stride: IntsLike = 1,
    padding: IntsLike = 0,
    dilation: IntsLike = 1,
    groups: int = 1,
    conv_mode: str = "cross_correlation",
    compute_mode: str = "default",
) -> jax.Array:
    """``megengine.functional.region_restricted_conv``, for any groups, strides and float type.

    Args:
        inp: ``(batch, in, height, width)``.
        weight: ``(groups, out // groups, in // groups, window height, window width)``. With one
            group, that axis may be missing.
        rin: The inputs' labels, ``(batch, height, width)``.
        rout: The outputs' labels, ``(batch, out height, out width)``.
        bias: ``(1, out, 1, 1)`` or ``(out,)``.
        stride: An int, or ``(height, width)``.
        padding: Likewise; added to both sides.
        dilation: Likewise.
        groups: Any divisor of both channel counts.
        conv_mode: ``"cross_correlation"``, or ``"convolution"``, which flips the window.
        compute_mode: ``"default"`` or ``"float32"``. Half types accumulate in float32 with either.

    Returns:
        ``(batch, out, out height, out width)``.
    """
    _parse_mode("compute_mode", compute_mode, ("default", "float32"))
    weight, groups = as_numbers("weight", weight), parse_int("groups", groups)
    kernel = _kernel(weight, conv_mode)
    if groups != (len(weight) if weight.ndim == 5 else 1):
        raise ValueError(
            f"weight has shape {weight.shape}, but groups={groups} needs "
            f"({groups}, out // groups, in // groups, height, width)."
        )
    if bias is not None:
        bias = as_numbers("bias", bias)
        bias = bias.ravel() if bias.shape == (1, kernel.shape[-1], 1, 1) else bias
    return region_conv(
        inp,
        kernel,
        rin,
        rout,
        bias=bias,
        strides=stride,
        padding=padding,
        kernel_dilation=dilation,
        feature_group_count=groups,
        dimension_numbers=("NCHW", "HWIO", "NCHW"),
    )
