"""`quantized_conv` where no int8 kernel runs. Its rounding rule is safe from XLA's rewrites."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.derivatives import convolve
from jax_rrconv._src.core.epilogue import ACTIVATIONS, spread_bias
from jax_rrconv._src.core.spec import Arrays, Op, Spec, channels

# From this many products of int8 values, a sum can leave int32.
PRODUCTS_THAT_WRAP = 2**31 // 128**2
# Float32 holds any sum of this many.
_EXACT_PRODUCTS = 2**24 // 128**2

_FRACTION_BITS = 23
_ONE = 1 << _FRACTION_BITS
_EXPONENT_BIAS = 127


def _split(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The biased exponent and the 24-bit significand of a normal float32."""
    bits = lax.bitcast_convert_type(jnp.abs(value), jnp.int32)
    return bits >> _FRACTION_BITS, bits & (_ONE - 1) | _ONE


def divide_exactly(a: jax.Array, b: jax.Array) -> jax.Array:
    """``a / b`` in float32, correctly rounded wherever all three are normal numbers.

    XLA turns division by a constant into a product, and its division on a GPU is off by up to two
    units in the last place. The integer remainder of such an estimate says how to correct it.
    """
    (a_exponent, top), (b_exponent, bottom) = _split(a), _split(b)
    smaller = (top < bottom).astype(jnp.int32)
    top, exponent = top << smaller, a_exponent - b_exponent - smaller + _EXPONENT_BIAS
    estimate = (top.astype(jnp.float32) / bottom.astype(jnp.float32) * _ONE).astype(jnp.int32)
    # Both products wrap, but their difference is small. A quotient is never an exact tie.
    remainder = top * _ONE - estimate * bottom
    significand = estimate + (2 * remainder + bottom) // (2 * bottom)
    exact = lax.bitcast_convert_type((exponent - 1) * _ONE + significand, jnp.float32)

    is_normal = lambda exponent: (exponent > 0) & (exponent < 255)
    applies = is_normal(a_exponent) & is_normal(b_exponent) & is_normal(exponent)
    return jnp.where(applies, jnp.where((a < 0) == (b < 0), exact, -exact), a / b)


def requantize(
    spec: Spec, arrays: Arrays, sums: jax.Array, estimates: jax.Array | None = None
) -> jax.Array:
    """From int32 sums, without the bias, to int8 results.

    Sums that may have wrapped come with float32 ``estimates``, which tell how often they did.
    """
    bias = spread_bias(spec, arrays["bias"]) if "bias" in arrays else 0
    # Halves of 16 bits cannot overflow and are exact in float32, so the total is rounded once.
    high = ((sums >> 16) + (bias >> 16)).astype(jnp.float32)
    low = ((sums & 0xFFFF) + (bias & 0xFFFF)).astype(jnp.float32)
    if estimates is not None:
        high += jnp.round((estimates - sums.astype(jnp.float32)) / 2.0**32) * 2.0**16
    real = (high * 2.0**16 + low) * spread_bias(spec, arrays["scale"])
    if spec.activation == "hard_swish":
        # This equals clip(real + 3, 0, 6), whose sum XLA would fuse with the product above.
        real = divide_exactly(real * (jnp.clip(real, -3, 3) + 3), jnp.float32(6))
    elif spec.activation is not None:
        real = ACTIVATIONS[spec.activation](real)
    units = divide_exactly(real, spread_bias(spec, arrays["out_scale"]))
    rounded = jnp.clip(lax.round(units, lax.RoundingMethod.AWAY_FROM_ZERO), -128, 127)
    return jnp.where(jnp.isnan(units), 0, rounded).astype(jnp.int8)


def suits_float32(spec: Spec, arrays: Arrays) -> bool:
    """XLA has no fast matrix product of integers. A depthwise call needs none."""
    taps, ins = spec.window.taps, channels(arrays)[0]
    return ins > 1 and taps <= _EXACT_PRODUCTS and taps * ins < PRODUCTS_THAT_WRAP


def in_float32(op: Op, arrays: Arrays) -> list[jax.Array]:
    """On our float kernels, each of which takes so few input channels that its sums are exact."""
    spec = dataclasses.replace(op.spec.linear(), implementation="native")
    step = _EXACT_PRODUCTS // spec.window.taps

    def part(first: int) -> jax.Array:
        own = slice(first, first + step)
        factors = {"x": arrays["x"][..., own], "kernel": arrays["kernel"][..., own, :, :]}
        return convolve(spec, jax.tree.map(jnp.float32, factors)).astype(jnp.int32)

    sums = sum(map(part, range(step, channels(arrays)[0], step)), part(0))
    return [jnp.broadcast_to(requantize(op.spec, arrays, sums), op.result_shapes(arrays)["y"])]
