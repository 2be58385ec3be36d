"""The rounding rule of `quantized_conv` in JAX operations, safe from XLA's rewrites."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.epilogue import ACTIVATIONS, spread_bias
from jax_rrconv._src.core.spec import Arrays, Spec

# From this many products of int8 values, a sum can leave int32.
PRODUCTS_THAT_WRAP = 2**31 // 128**2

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
