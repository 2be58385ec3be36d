"""A mixer's sums, tap by tap, for weights or inputs that no convolution can express."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.primitives import vary_alike
from jax_rrconv._src.core.slices import SHORT_WINDOW
from jax_rrconv._src.core.spec import Arrays, accumulator, rounded

# From a tap to each token's input for it, and whether that counts. A long window's tap is traced.
Reader = Callable[[Any], tuple[jax.Array, jax.Array]]


def sum_over_taps(arrays: Arrays, read: Reader) -> jax.Array:
    """With the bias, in the accumulator's type. What does not count, even NaN, adds nothing."""
    x, (window, channels) = arrays["x"], arrays["kernel"].shape
    wide, leading = accumulator(x.dtype), range(x.ndim - 1)
    parameter = lambda row: jnp.expand_dims(rounded(row, x.dtype).astype(wide), leading)

    def term(tap: Any) -> jax.Array:
        weights, (inputs, counts) = parameter(arrays["kernel"][tap]), read(tap)
        if "token_kernel" in arrays:
            own = arrays["token_kernel"][..., tap, :].astype(wide)
            weights += jnp.repeat(own, channels // own.shape[-1], -1)
        counting = lambda values: jnp.where(counts[..., None], values, 0)
        return counting(counting(inputs.astype(wide)) * counting(weights))

    if window <= SHORT_WINDOW:
        sums = sum(map(term, range(1, window)), term(0))
    else:
        add = jax.checkpoint(lambda tap, sums: sums + term(tap), prevent_cse=False)
        sums = lax.fori_loop(1, window, add, vary_alike([term(0), *arrays.values()])[0])
    return sums + parameter(arrays["bias"]) if "bias" in arrays else sums
