"""Normalised and partial convolution: sums, scaled by how much of the window they kept."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core.derivatives import convolve
from jax_rrconv._src.core.epilogue import epilogue, flatten_pixels
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import Arrays, ForcedFamily, Spec, accumulator

# The room that products and quotients of the smallest weights get before they leave the type.
_HEADROOM = 2.0**48


class Normalization(NamedTuple):
    kind: str  # "count" or "weight"
    empty_value: jax.Array | np.ndarray  # the quotient where the divisor is 0


def _lift_tiny_weights(kernel: jax.Array, rank: int) -> jax.Array:
    """Scales up the channels whose weights reach the bottom of the type, as a Gaussian's do.

    The quotient stays the same. Without this, products with those weights would flush to zero, and
    cotangents divided by them would overflow.
    """
    size, axes = jnp.abs(lax.stop_gradient(kernel)), tuple(range(-3 - rank, -2))
    is_tiny = (size > 0) & (size < jnp.finfo(kernel.dtype).tiny * _HEADROOM)
    lifted = is_tiny.any(axes, keepdims=True) & (size < 2**16).all(axes, keepdims=True)
    return kernel * jnp.where(lifted, _HEADROOM, 1).astype(kernel.dtype)


def _divide(dividend: jax.Array, divisor: jax.Array, empty_value: jax.Array) -> jax.Array:
    """``dividend / divisor``, or ``empty_value`` where the divisor is 0.

    The derivative of a quotient squares the divisor, which can underflow or overflow. So both are
    first multiplied by the power of two that brings the divisor near 1, which rounds nothing.
    """
    info, empty = jnp.finfo(divisor.dtype), divisor == 0
    divisor, one = jnp.where(empty, 1, divisor), info.maxexp - 1  # the biased exponent of 1
    exponent = lax.bitcast_convert_type(jnp.abs(divisor), f"int{info.bits}") >> info.nmant
    scale = lax.bitcast_convert_type(jnp.maximum(2 * one - exponent, 1) << info.nmant, info.dtype)
    return jnp.where(empty, empty_value, (dividend * scale) / (divisor * scale))


def _divisor_spec(spec: Spec) -> Spec:
    """A divisor has other channel counts than its sums, which a forced family may not take."""
    forced = isinstance(spec.implementation, ForcedFamily)
    return (dataclasses.replace(spec, implementation="native") if forced else spec).linear()


def normalized_conv(spec: Spec, arrays: Arrays, normalization: Normalization) -> jax.Array:
    labels = {role: arrays[role] for role in LABELS if role in arrays}
    # The sums can overflow a half type where their quotient does not.
    dtype = accumulator(arrays["x"].dtype)
    x, kernel = arrays["x"].astype(dtype), arrays["kernel"].astype(dtype)

    window, shared = spec.window, (1,) * len(spec.batch_of("x", x))
    if normalization.kind == "count":
        weights, scale = jnp.ones((*shared, *window.shape, 1, 1, 1), dtype), window.taps
    else:
        kernel = _lift_tiny_weights(kernel, window.rank)
        weights, scale = kernel.sum(-3, keepdims=True), 1
    sums = convolve(spec.linear(), {"x": x, "kernel": kernel, **labels})
    ones = jnp.ones((*shared, *window.in_shape, weights.shape[-2], 1), dtype)
    divisor = convolve(_divisor_spec(spec), {"x": ones, "kernel": weights, **labels})

    dividend, divisor = flatten_pixels(spec, sums) * scale, flatten_pixels(spec, divisor)
    quotient = _divide(dividend, divisor, jnp.asarray(normalization.empty_value, dtype))
    return epilogue(spec, arrays, quotient.reshape(sums.shape)).astype(arrays["x"].dtype)


def partial_conv(spec: Spec, arrays: Arrays, valid: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The result, and which outputs had a valid input.

    ``valid`` is bool and broadcasts against x. Zeros take the place of the other inputs, so the
    convolution needs no labels and runs on the fastest path for its channels.
    """
    x, window = arrays["x"], spec.window
    sums = convolve(spec.linear(), {"x": jnp.where(valid, x, 0), "kernel": arrays["kernel"]})
    dtype, slots = accumulator(x.dtype), window.taps * valid.shape[-1]
    shared = (1,) * len(spec.batch_of("x", x))
    ones = jnp.ones((*shared, *window.shape, 1, valid.shape[-2], 1), dtype)
    in_pixel = valid.sum(-1, dtype, keepdims=True)
    counts = convolve(_divisor_spec(spec), {"x": in_pixel, "kernel": ones})
    z = sums.astype(dtype) * (slots / jnp.maximum(counts, 1))
    # An output without valid inputs is 0, as if it had the pad label, but for each group apart.
    kept = counts > 0
    if "residual" in arrays:
        arrays = {**arrays, "residual": jnp.where(kept, arrays["residual"], 0)}
    y = jnp.where(kept, epilogue(spec, arrays, z), 0).astype(x.dtype)
    return y, jnp.broadcast_to(kept.any((-2, -1)), y.shape[:-2])
